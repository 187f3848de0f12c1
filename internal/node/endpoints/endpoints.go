// Package endpoints reads EndpointSlices the way that the Service rules, the
// ingress and DNS must agree on.
package endpoints

import (
	"net/netip"
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Of returns a Service's IPv4 EndpointSlices.
func Of(state store.Reader, namespace, service string) []*discoveryv1.EndpointSlice {
	sets := slices.Collect(kinds.EndpointSlices.Find(state, kinds.Labelled(namespace, discoveryv1.LabelServiceName, service)))
	return slices.DeleteFunc(sets, func(s *discoveryv1.EndpointSlice) bool { return s.AddressType != discoveryv1.AddressTypeIPv4 })
}

// Select returns, sorted, where new connections to the named Service port may
// go: the ready endpoints, or with none of those the terminating ones that
// still serve. A node's name limits the choice to that node.
func Select(sets []*discoveryv1.EndpointSlice, port, node string) []netip.AddrPort {
	var ready, terminating []netip.AddrPort
	for _, set := range sets {
		number, ok := Port(set, port)
		if !ok {
			continue
		}
		for i := range set.Endpoints {
			e := &set.Endpoints[i]
			addr, ok := Address(e)
			switch {
			case !ok || node != "" && ptr.Deref(e.NodeName, "") != node:
			case Ready(e):
				ready = append(ready, netip.AddrPortFrom(addr, number))
			case ptr.Deref(e.Conditions.Serving, true) && ptr.Deref(e.Conditions.Terminating, false):
				terminating = append(terminating, netip.AddrPortFrom(addr, number))
			}
		}
	}
	if len(ready) == 0 {
		ready = terminating
	}
	slices.SortFunc(ready, netip.AddrPort.Compare)
	return slices.Compact(ready)
}

// Ready reports whether e takes new connections. Unknown counts as ready.
func Ready(e *discoveryv1.Endpoint) bool { return ptr.Deref(e.Conditions.Ready, true) }

// Address returns e's IPv4 address. Loopback and link-local addresses are
// never endpoints: they would expose what the node keeps to itself.
func Address(e *discoveryv1.Endpoint) (netip.Addr, bool) {
	if len(e.Addresses) == 0 {
		return netip.Addr{}, false
	}
	addr, err := netip.ParseAddr(e.Addresses[0])
	return addr, err == nil && addr.Is4() && addr.IsGlobalUnicast()
}

// Port returns the number that the set's endpoints give to a Service port.
func Port(set *discoveryv1.EndpointSlice, name string) (uint16, bool) {
	for _, p := range set.Ports {
		if ptr.Deref(p.Name, "") == name && p.Port != nil {
			return uint16(*p.Port), true
		}
	}
	return 0, false
}
