package server

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// apiService returns the Service by which pods reach the API. Whatever
// its endpoints, each node leads it to the server that the node itself uses.
func (p *Plane) apiService() *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault, Name: lookup.APIService,
			Labels: map[string]string{"component": "apiserver", "provider": "kubernetes"},
		},
		Spec: corev1.ServiceSpec{
			ClusterIP: p.ranges.APIAddress().String(),
			Ports:     []corev1.ServicePort{{Name: "https", Port: 443, TargetPort: intstr.FromInt(int(p.address.Port()))}},
		},
	}
}

// keepAPIService brings that Service back when it is deleted, as `kubectl delete all --all` does,
// and keeps the API's port in it, which reserves that port.
func keepAPIService(wanted *corev1.Service) controller.Controller {
	key := kinds.Services.Key(metav1.NamespaceDefault, lookup.APIService)
	return controller.Controller{
		Name: "kubernetes-service", Required: true, User: user.APIServerUser, Manager: manager,
		Watches: []controller.Watch{controller.Only(key)},
		Plan: func(state controller.State, _ store.Key) []controller.Action {
			wanted := wanted.DeepCopy() // the registry keeps what it is given
			switch stored := kinds.Services.Get(state, key.Namespace, key.Name); {
			case stored == nil:
				return []controller.Action{controller.Create(wanted)}
			case len(stored.Spec.Ports) == 1 && stored.Spec.Ports[0].TargetPort == wanted.Spec.Ports[0].TargetPort:
				return nil
			default:
				return []controller.Action{controller.Update(stored, func(svc *corev1.Service) { svc.Spec.Ports = wanted.Spec.Ports })}
			}
		},
	}
}
