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
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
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
				if claimsPorts(w, svc) || svc.Name == lookup.APIService {
					w.Add(all)
				}
			}),
			controller.OnEither(kinds.EndpointSlices, func(w controller.Waker, set *discoveryv1.EndpointSlice) {
				if set.Labels[discoveryv1.LabelServiceName] == lookup.APIService {
					w.Add(all)
				}
			}),
			controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
				if AddressOf(old) != AddressOf(node) {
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

// claimsPorts reports whether a plan has anything to give to svc, or to refuse it.
func claimsPorts(state store.Reader, svc *corev1.Service) bool {
	ports := directPorts(svc)
	return isOurs(svc) || len(ports) > 0 && lookup.ReservedPorts(state).Check(ports...) != nil
}

// directPorts returns the ports that svc asks of the nodes without waiting for an address from this controller.
func directPorts(svc *corev1.Service) (ports []lookup.Port) {
	for _, p := range svc.Spec.Ports {
		if len(svc.Spec.ExternalIPs) > 0 {
			ports = append(ports, lookup.Port{Protocol: p.Protocol, Number: p.Port})
		}
		if p.NodePort != 0 {
			ports = append(ports, lookup.Port{Protocol: p.Protocol, Number: p.NodePort})
		}
	}
	return ports
}

// AddressOf returns where outside clients reach a Ready node, or "".
func AddressOf(node *corev1.Node) string {
	if node == nil || !objects.NodeReady(node) {
		return ""
	}
	if _, excluded := node.Labels[corev1.LabelNodeExcludeBalancers]; excluded {
		return ""
	}
	// A node writes its own address, and one that is malformed would have every status refused.
	if address := objects.NodeAddress(node); address.IsValid() {
		return address.WithZone("").Unmap().String()
	}
	return ""
}

// Addresses returns those of the first Ready nodes.
func Addresses(state store.Reader) (addresses []string) {
	for node := range kinds.Nodes.List(state, "") {
		if a := AddressOf(node); a != "" && !slices.Contains(addresses, a) {
			addresses = append(addresses, a)
			if len(addresses) == maxAddresses {
				break
			}
		}
	}
	return addresses
}

// Plan publishes the addresses. With no Ready node it leaves every status as it
// is, so that a restart takes no address away.
func Plan(state controller.State, _ store.Key) []controller.Action {
	addresses := Addresses(state)
	if len(addresses) == 0 {
		return nil
	}
	holders := lookup.ReservedPorts(state)
	actions := planServices(state, addresses, holders)
	return append(actions, planIngresses(state, addresses, holders)...)
}

// planServices gives each Service all of its ports or none, and adds it to holders.
func planServices(state controller.State, addresses []string, holders lookup.PortHolders) (actions []controller.Action) {
	var services []*corev1.Service
	for svc := range kinds.Services.List(state, "") {
		if isOurs(svc) {
			services = append(services, svc)
		}
		if err := holders.Check(directPorts(svc)...); err != nil {
			actions = append(actions, controller.Warning(svc, "PortInUse", "Not served on the nodes' own addresses: %v", err))
		}
	}
	// A Service that has its addresses keeps them; then the oldest comes first.
	served := func(svc *corev1.Service) int { return min(len(svc.Status.LoadBalancer.Ingress), 1) }
	slices.SortStableFunc(services, func(a, b *corev1.Service) int {
		return cmp.Or(cmp.Compare(served(b), served(a)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	for _, svc := range services {
		var ports []lookup.Port
		for _, p := range svc.Spec.Ports {
			ports = append(ports, lookup.Port{Protocol: p.Protocol, Number: p.Port})
		}
		var status []corev1.LoadBalancerIngress
		if err := holders.Check(ports...); err != nil {
			actions = append(actions, controller.Warning(svc, "PortInUse", "No address yet: %v", err))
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

func planIngresses(state controller.State, addresses []string, holders lookup.PortHolders) (actions []controller.Action) {
	for in := range kinds.Ingresses.List(state, "") {
		if !lookup.ServesIngress(state, in) {
			continue
		}
		ports := []lookup.Port{{Protocol: corev1.ProtocolTCP, Number: 80}}
		if len(objects.IngressTLS(in)) > 0 {
			ports = append(ports, lookup.Port{Protocol: corev1.ProtocolTCP, Number: 443})
		}
		var status []networkingv1.IngressLoadBalancerIngress
		if err := holders.Check(ports...); err != nil {
			actions = append(actions, controller.Warning(in, "PortInUse", "No address yet: %v", err))
		} else {
			for _, a := range addresses {
				status = append(status, networkingv1.IngressLoadBalancerIngress{IP: a})
			}
		}
		sameIP := func(a, b networkingv1.IngressLoadBalancerIngress) bool { return a.IP == b.IP }
		if !slices.EqualFunc(status, in.Status.LoadBalancer.Ingress, sameIP) {
			actions = append(actions, controller.UpdateStatus(in, func(in *networkingv1.Ingress) {
				in.Status.LoadBalancer.Ingress = status
			}))
		}
	}
	return actions
}
