package gateway

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
)

// keepServices gives each Gateway that has a port the Service whose cluster IP is its own address.
func (p *planner) keepServices(gateways []*gateway.Gateway) {
	kept := map[types.UID]bool{}
	for _, g := range gateways {
		want := serviceOf(g)
		kept[g.UID] = len(want.Spec.Ports) > 0
		samePort := func(a, b corev1.ServicePort) bool { return a.Port == b.Port }
		switch have := kinds.Services.Get(p, want.Namespace, want.Name); {
		case !kept[g.UID], g.DeletionTimestamp != nil:
		case have == nil:
			p.actions = append(p.actions, controller.Create(want).Else(controller.Warning(g.Packed, "FailedCreate", "Error creating: ")))
		case !metav1.IsControlledBy(have, g): // The Gateway's status says so, if it needs the address.
		case !slices.EqualFunc(have.Spec.Ports, want.Spec.Ports, samePort),
			!includes(have.Labels, want.Labels), !includes(have.Annotations, want.Annotations):
			p.actions = append(p.actions, controller.Update(have, func(svc *corev1.Service) {
				svc.Spec.Ports = want.Spec.Ports
				svc.Labels, svc.Annotations = labels.Merge(svc.Labels, want.Labels), labels.Merge(svc.Annotations, want.Annotations)
			}))
		}
	}
	for svc := range kinds.Services.List(p, "") {
		owner := metav1.GetControllerOfNoCopy(svc)
		if svc.Labels[names.GatewayService] == "true" && owner != nil && !kept[owner.UID] && svc.DeletionTimestamp == nil {
			p.actions = append(p.actions, controller.Delete(svc))
		}
	}
}

func includes(have, want map[string]string) bool { return maps.Equal(labels.Merge(have, want), have) }

func serviceOf(g *gateway.Gateway) *corev1.Service {
	svc := &corev1.Service{ObjectMeta: metav1.ObjectMeta{
		Namespace: g.Namespace, Name: gateway.ServiceName(g.Name), Labels: map[string]string{}, Annotations: map[string]string{},
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(g, g.GroupVersionKind())},
	}}
	if extra := g.Spec.Infrastructure; extra != nil {
		for key, value := range extra.Labels {
			svc.Labels[string(key)] = string(value)
		}
		for key, value := range extra.Annotations {
			// Wherry's own would let whoever may edit a Gateway lead other addresses to the nodes' ports.
			if !strings.HasPrefix(string(key), names.Prefix) {
				svc.Annotations[string(key)] = string(value)
			}
		}
	}
	svc.Labels[names.GatewayService] = "true"
	if validation.IsValidLabelValue(g.Name) == nil {
		svc.Labels[gatewayv1.GatewayNameLabelKey] = g.Name
	}
	var ports []int32
	for _, l := range g.AllListeners() {
		if l.Refused == nil && g.Refused == nil {
			ports = append(ports, l.Port)
		}
	}
	slices.Sort(ports)
	for _, port := range slices.Compact(ports) {
		svc.Spec.Ports = append(svc.Spec.Ports, corev1.ServicePort{
			Name: fmt.Sprint("port-", port), Protocol: corev1.ProtocolTCP, Port: port, TargetPort: intstr.FromInt32(port),
		})
	}
	return svc
}
