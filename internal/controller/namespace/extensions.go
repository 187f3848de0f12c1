package namespace

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/apiregistration"
)

const emptyTask = "empty-extensions"

// Emptier has the servers of some APIServices delete what they hold in a namespace. It gives up on them soon.
type Emptier func(ctx context.Context, namespace string, apiServices []string)

type emptying struct {
	empty       Emptier
	namespace   *corev1.Namespace
	apiServices []string
}

func (e emptying) Do(ctx context.Context) any {
	e.empty(ctx, e.namespace.Name, e.apiServices)
	return nil
}

// emptyExtensions asks the available extension servers once. The namespace goes whatever they answer.
func emptyExtensions(s controller.State, ns *corev1.Namespace, empty Emptier) (steps []controller.Action, done bool) {
	task := s.Tasks[emptyTask]
	if last, started := task.Work.(emptying); started && last.namespace.UID == ns.UID {
		return nil, !task.Running()
	}
	work := emptying{empty: empty, namespace: ns}
	for service := range kinds.APIServices.List(s, "") {
		if service.Spec.Service != nil && apiregistration.Available(service) {
			work.apiServices = append(work.apiServices, service.Name)
		}
	}
	return []controller.Action{controller.Start{Name: emptyTask, Work: work}}, work.apiServices == nil
}
