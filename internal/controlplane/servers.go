package controlplane

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// PublishServers tells agents which servers share this cluster. Each is an
// EndpointSlice of the kubernetes Service, since their ports may differ.
func (p *Plane) PublishServers(ctx context.Context, servers []netip.AddrPort) error {
	var wanted []*discoveryv1.EndpointSlice
	for _, server := range servers {
		if server.Addr().IsGlobalUnicast() {
			wanted = append(wanted, serverSlice(server))
		}
	}
	var requests []registry.Request
	for stored := range kinds.EndpointSlices.Find(p.Store.Pending(), kinds.Labelled(metav1.NamespaceDefault, discoveryv1.LabelManagedBy, manager)) {
		if i := slices.IndexFunc(wanted, func(s *discoveryv1.EndpointSlice) bool { return s.Name == stored.Name }); i >= 0 {
			wanted = slices.Delete(wanted, i, i+1)
		} else {
			requests = append(requests, registry.Request{Verb: registry.Delete, Kind: p.Registry.Catalog.Of(stored), Namespace: stored.Namespace, Name: stored.Name, Starting: true})
		}
	}
	for _, slice := range wanted {
		requests = slices.Insert(requests, 0, registry.Request{Verb: registry.Create, Object: slice, Manager: manager, Starting: true})
	}
	for _, req := range requests {
		if _, err := p.Registry.Submit(ctx, req); err != nil {
			return fmt.Errorf("listing the servers in the kubernetes Service: %w", err)
		}
	}
	return nil
}

func serverSlice(server netip.AddrPort) *discoveryv1.EndpointSlice {
	family := discoveryv1.AddressTypeIPv4
	if server.Addr().Is6() {
		family = discoveryv1.AddressTypeIPv6
	}
	return &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault,
			Name:      fmt.Sprintf("kubernetes-%s-%d", strings.NewReplacer(".", "-", ":", "-").Replace(server.Addr().String()), server.Port()),
			Labels:    map[string]string{discoveryv1.LabelServiceName: "kubernetes", discoveryv1.LabelManagedBy: manager},
		},
		AddressType: family,
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{server.Addr().String()}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}}},
		Ports:       []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(server.Port())), Protocol: new(corev1.ProtocolTCP)}},
	}
}
