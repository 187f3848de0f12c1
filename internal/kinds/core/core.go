// Package core declares the kinds of the core API group.
package core

import (
	"github.com/wherry-k8s/wherry/internal/kinds"
)

// Kinds returns the group's kinds.
func Kinds() []*kinds.Kind {
	return []*kinds.Kind{
		configMap(), endpoints(), event(), limitRange(), namespace(), node(), claim(), persistentVolume(), pod(),
		podTemplate(), replicationController(), resourceQuota(), secret(), serviceAccount(), service(),
	}
}
