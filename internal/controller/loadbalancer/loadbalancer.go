// Package loadbalancer gives LoadBalancer Services and Ingresses their
// addresses, which are the Ready nodes' own. The nodes do the serving.
//
// All of them share those addresses, and so compete for ports. That is why one
// key plans them all.
package loadbalancer

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/endpoints"
	"github.com/wherry-k8s/wherry/internal/node/ingress/class"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxAddresses keeps a status small in a large cluster.
const maxAddresses = 16

// New returns the controller.
func New() controller.Controller {
	all := store.Key{Resource: "loadbalancers.wherry", Name: "all"}
	return controller.Controller{
		Name: "load-balancer",
		Plan: Plan,
		Watches: []controller.Watch{
			controller.OnEither(kinds.Services, func(w controller.Waker, svc *corev1.Service) {
				if isOurs(svc) {
					w.Add(all)
				}
			}),
			controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
				if addressOf(old) != addressOf(node) {
					w.Add(all)
				}
			}),
			{Resource: kinds.Ingresses.Resource(), Wake: func(w controller.Waker, _ *store.Change) { w.Add(all) }},
			{Resource: kinds.IngressClasses.Resource(), Wake: func(w controller.Waker, _ *store.Change) { w.Add(all) }},
		},
	}
}

func isOurs(svc *corev1.Service) bool {
	return svc.Spec.Type == corev1.ServiceTypeLoadBalancer && svc.Spec.LoadBalancerClass == nil
}

// addressOf returns where outside clients reach a Ready node, or "".
func addressOf(node *corev1.Node) string {
	if node == nil || !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	}) {
		return ""
	}
	if _, excluded := node.Labels[corev1.LabelNodeExcludeBalancers]; excluded {
		return ""
	}
	for _, a := range node.Status.Addresses {
		if a.Type == corev1.NodeInternalIP {
			return a.Address
		}
	}
	return ""
}

type port struct {
	protocol corev1.Protocol
	number   int32
}

// Plan publishes the addresses. With no Ready node it leaves every status as it
// is, so that a restart takes no address away.
func Plan(state controller.State, _ store.Key) []controller.Action {
	var addresses []string
	for node := range kinds.Nodes.List(state, "") {
		if a := addressOf(node); a != "" && !slices.Contains(addresses, a) {
			if addresses = append(addresses, a); len(addresses) == maxAddresses {
				break
			}
		}
	}
	if len(addresses) == 0 {
		return nil
	}
	// A Service on one of these ports would lock the administrator out.
	holders := map[port]string{{corev1.ProtocolTCP, 22}: "the nodes' SSH servers"}
	for _, set := range endpoints.Of(state, "default", "kubernetes") {
		for _, p := range set.Ports {
			holders[port{corev1.ProtocolTCP, ptr.Deref(p.Port, 0)}] = "the API server"
		}
	}
	actions := planServices(state, addresses, holders)
	return append(actions, planIngresses(state, addresses, holders)...)
}

// planServices gives each Service all of its ports or none, and adds it to holders.
func planServices(state controller.State, addresses []string, holders map[port]string) (actions []controller.Action) {
	var services []*corev1.Service
	for svc := range kinds.Services.List(state, "") {
		if isOurs(svc) {
			services = append(services, svc)
		}
	}
	// A Service that has its addresses keeps them; then the oldest comes first.
	slices.SortStableFunc(services, func(a, b *corev1.Service) int {
		return cmp.Or(min(len(b.Status.LoadBalancer.Ingress), 1)-min(len(a.Status.LoadBalancer.Ingress), 1),
			a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	for _, svc := range services {
		var ports []port
		for _, p := range svc.Spec.Ports {
			ports = append(ports, port{p.Protocol, p.Port})
		}
		var status []corev1.LoadBalancerIngress
		if warning, taken := conflict(svc, ports, holders); taken {
			actions = append(actions, warning)
		} else {
			for _, p := range ports {
				holders[p] = fmt.Sprintf("Service %s/%s", svc.Namespace, svc.Name)
			}
			for _, a := range addresses {
				status = append(status, corev1.LoadBalancerIngress{IP: a, IPMode: new(corev1.LoadBalancerIPModeVIP)})
			}
		}
		if !slices.EqualFunc(status, svc.Status.LoadBalancer.Ingress, func(a, b corev1.LoadBalancerIngress) bool { return a.IP == b.IP }) {
			actions = append(actions, controller.UpdateStatus(svc, func(svc *corev1.Service) { svc.Status.LoadBalancer.Ingress = status }))
		}
	}
	return actions
}

func planIngresses(state controller.State, addresses []string, holders map[port]string) (actions []controller.Action) {
	for in := range kinds.Ingresses.List(state, "") {
		if !class.Serves(state, in) {
			continue
		}
		ports := []port{{corev1.ProtocolTCP, 80}}
		if len(in.Spec.TLS) > 0 {
			ports = append(ports, port{corev1.ProtocolTCP, 443})
		}
		var status []networkingv1.IngressLoadBalancerIngress
		if warning, taken := conflict(in, ports, holders); taken {
			actions = append(actions, warning)
		} else {
			for _, a := range addresses {
				status = append(status, networkingv1.IngressLoadBalancerIngress{IP: a})
			}
		}
		if !slices.EqualFunc(status, in.Status.LoadBalancer.Ingress, func(a, b networkingv1.IngressLoadBalancerIngress) bool { return a.IP == b.IP }) {
			actions = append(actions, controller.UpdateStatus(in, func(in *networkingv1.Ingress) { in.Status.LoadBalancer.Ingress = status }))
		}
	}
	return actions
}

func conflict(obj kinds.Object, ports []port, holders map[port]string) (controller.Event, bool) {
	for _, p := range ports {
		if holder, taken := holders[p]; taken {
			return controller.Warning(obj, "PortInUse", "No address yet: %s port %d of the nodes belongs to %s", p.protocol, p.number, holder), true
		}
	}
	return controller.Event{}, false
}
