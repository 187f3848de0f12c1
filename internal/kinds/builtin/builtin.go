// Package builtin lists the kinds that every cluster serves.
package builtin

import (
	"slices"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/apps"
	"github.com/wherry-k8s/wherry/internal/kinds/batch"
	"github.com/wherry-k8s/wherry/internal/kinds/coordination"
	"github.com/wherry-k8s/wherry/internal/kinds/core"
	"github.com/wherry-k8s/wherry/internal/kinds/discovery"
	"github.com/wherry-k8s/wherry/internal/kinds/networking"
	"github.com/wherry-k8s/wherry/internal/kinds/policy"
	"github.com/wherry-k8s/wherry/internal/kinds/rbac"
	"github.com/wherry-k8s/wherry/internal/kinds/scheduling"
	"github.com/wherry-k8s/wherry/internal/kinds/storage"
)

// All returns the built-in kinds, with their groups in the order that discovery
// lists them: a client that finds a name in two groups takes the first.
func All() []*kinds.Kind {
	return slices.Concat(
		core.Kinds(),
		apps.Kinds(),
		batch.Kinds(),
		networking.Kinds(),
		policy.Kinds(),
		rbac.Kinds(),
		storage.Kinds(),
		scheduling.Kinds(),
		coordination.Kinds(),
		discovery.Kinds(),
	)
}
