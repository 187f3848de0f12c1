// Package builtin lists the kinds that every cluster serves.
package builtin

import (
	"slices"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/admissionregistration"
	"github.com/wherry-k8s/wherry/internal/kinds/apiextensions"
	"github.com/wherry-k8s/wherry/internal/kinds/apiregistration"
	"github.com/wherry-k8s/wherry/internal/kinds/apps"
	"github.com/wherry-k8s/wherry/internal/kinds/autoscaling"
	"github.com/wherry-k8s/wherry/internal/kinds/batch"
	"github.com/wherry-k8s/wherry/internal/kinds/certificates"
	"github.com/wherry-k8s/wherry/internal/kinds/coordination"
	"github.com/wherry-k8s/wherry/internal/kinds/core"
	"github.com/wherry-k8s/wherry/internal/kinds/discovery"
	"github.com/wherry-k8s/wherry/internal/kinds/events"
	"github.com/wherry-k8s/wherry/internal/kinds/flowcontrol"
	"github.com/wherry-k8s/wherry/internal/kinds/networking"
	"github.com/wherry-k8s/wherry/internal/kinds/node"
	"github.com/wherry-k8s/wherry/internal/kinds/policy"
	"github.com/wherry-k8s/wherry/internal/kinds/rbac"
	"github.com/wherry-k8s/wherry/internal/kinds/resource"
	"github.com/wherry-k8s/wherry/internal/kinds/scheduling"
	"github.com/wherry-k8s/wherry/internal/kinds/storage"
)

// All returns the built-in kinds, with their groups in the order that discovery
// lists them: a client that finds a name in two groups takes the first.
func All() []*kinds.Kind {
	coreKinds := core.Kinds()
	event := coreKinds[slices.IndexFunc(coreKinds, func(k *kinds.Kind) bool { return k.Name == "Event" })]
	all := slices.Concat(
		coreKinds,
		apiregistration.Kinds(),
		apps.Kinds(),
		events.Kinds(event),
		autoscaling.Kinds(),
		batch.Kinds(),
		certificates.Kinds(),
		networking.Kinds(),
		policy.Kinds(),
		rbac.Kinds(),
		storage.Kinds(),
		admissionregistration.Kinds(),
		apiextensions.Kinds(),
		scheduling.Kinds(),
		coordination.Kinds(),
		node.Kinds(),
		discovery.Kinds(),
		resource.Kinds(),
		flowcontrol.Kinds(),
	)
	for _, k := range all {
		restrictFinalizers(k)
	}
	return all
}
