package server

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/server/hub"
	"github.com/wherry-k8s/wherry/internal/store"
)

// ownEndpoint returns where pods reach this server without its Service. For one
// on loopback there is no such place, and the Service's own address stands in.
func (p *Plane) ownEndpoint() netip.AddrPort {
	candidates := []netip.Addr{p.address.Addr()}
	if p.address.Addr().IsUnspecified() {
		ip, _ := utilnet.ChooseHostInterface() // There may be no default route.
		routed, _ := netip.AddrFromSlice(ip)
		candidates = append([]netip.Addr{p.cfg.NodeIP, routed.Unmap()}, hub.MachineAddresses()...)
	}
	for _, addr := range candidates {
		if addr.Is4() && addr.IsGlobalUnicast() {
			return netip.AddrPortFrom(addr, p.address.Port())
		}
	}
	return netip.AddrPortFrom(p.ranges.APIAddress(), 443)
}

// apiEndpoints returns the Endpoints and the EndpointSlice that have the kubernetes Service's name. They
// list the servers that are running on etcd, or else own. Clients such as Prometheus read them, and nodes do not.
func apiEndpoints(state store.Reader, own netip.AddrPort) (*corev1.Endpoints, *discoveryv1.EndpointSlice) {
	servers := objects.ServingEndpoints(lookup.Servers(state), "https", "")
	if len(servers) == 0 {
		servers = []netip.AddrPort{own}
	}
	endpoints := &corev1.Endpoints{ObjectMeta: metav1.ObjectMeta{
		Namespace: metav1.NamespaceDefault, Name: lookup.APIService, Labels: map[string]string{discoveryv1.LabelSkipMirror: "true"},
	}}
	slice := serverSlice(servers[0])
	slice.Name, slice.Labels, slice.Endpoints = lookup.APIService, map[string]string{discoveryv1.LabelServiceName: lookup.APIService}, nil
	for _, server := range servers {
		port := corev1.EndpointPort{Name: "https", Port: int32(server.Port()), Protocol: corev1.ProtocolTCP}
		i := slices.IndexFunc(endpoints.Subsets, func(s corev1.EndpointSubset) bool { return s.Ports[0].Port == port.Port })
		if i < 0 {
			i = len(endpoints.Subsets)
			endpoints.Subsets = append(endpoints.Subsets, corev1.EndpointSubset{Ports: []corev1.EndpointPort{port}})
		}
		endpoints.Subsets[i].Addresses = append(endpoints.Subsets[i].Addresses, corev1.EndpointAddress{IP: server.Addr().String()})
		if i == 0 { // A slice has one port. A server with another is in its own slice all the same.
			slice.Endpoints = append(slice.Endpoints, serverSlice(server).Endpoints...)
		}
	}
	return endpoints, slice
}

// keepAPIEndpoints keeps those two as apiEndpoints has them.
func keepAPIEndpoints(own netip.AddrPort) controller.Controller {
	key := kinds.Endpoints.Key(metav1.NamespaceDefault, lookup.APIService)
	return controller.Controller{
		Name: "kubernetes-endpoints", Required: true, User: user.APIServerUser, Manager: manager,
		Watches: []controller.Watch{
			controller.OnEither(kinds.Endpoints, func(w controller.Waker, e *corev1.Endpoints) {
				if kinds.Endpoints.KeyOf(e) == key {
					w.Add(key)
				}
			}),
			controller.OnEither(kinds.EndpointSlices, func(w controller.Waker, set *discoveryv1.EndpointSlice) {
				if set.Namespace == key.Namespace && set.Labels[discoveryv1.LabelServiceName] == key.Name {
					w.Add(key)
				}
			}),
		},
		Plan: func(state controller.State, _ store.Key) (actions []controller.Action) {
			endpoints, slice := apiEndpoints(state, own)
			if stored := kinds.Endpoints.Get(state, key.Namespace, key.Name); stored == nil {
				actions = append(actions, controller.Create(endpoints))
			} else if !check.Equal(stored.Subsets, endpoints.Subsets) || stored.Labels[discoveryv1.LabelSkipMirror] != "true" {
				actions = append(actions, controller.Update(stored, func(e *corev1.Endpoints) {
					metav1.SetMetaDataLabel(&e.ObjectMeta, discoveryv1.LabelSkipMirror, "true")
					e.Subsets = endpoints.Subsets
				}))
			}
			if stored := kinds.EndpointSlices.Get(state, key.Namespace, key.Name); stored == nil {
				actions = append(actions, controller.Create(slice))
			} else if !check.Equal(stored.Endpoints, slice.Endpoints) || !check.Equal(stored.Ports, slice.Ports) ||
				stored.Labels[discoveryv1.LabelServiceName] != key.Name {
				actions = append(actions, controller.Update(stored, func(set *discoveryv1.EndpointSlice) {
					metav1.SetMetaDataLabel(&set.ObjectMeta, discoveryv1.LabelServiceName, key.Name)
					set.Endpoints, set.Ports = slice.Endpoints, slice.Ports
				}))
			}
			return actions
		},
	}
}
