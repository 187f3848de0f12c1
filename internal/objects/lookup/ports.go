package lookup

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// APIService is the name of the Service, in the default namespace, that leads to the API.
	APIService = "kubernetes"
	// TunnelPort is the UDP port of the tunnel between nodes. It is Linux's
	// default for VXLAN, which leaves IANA's to Docker's overlays.
	TunnelPort = 8472
)

// A Port is a port of the cluster's machines.
type Port struct {
	Protocol corev1.Protocol
	Number   int32
}

// PortHolders says who has each port.
type PortHolders map[Port]string

// Check returns an error that names the holder of the first port that has one.
func (h PortHolders) Check(ports ...Port) error {
	for _, p := range ports {
		if holder, taken := h[p]; taken {
			return fmt.Errorf("%s port %d of the nodes belongs to %s", p.Protocol, p.Number, holder)
		}
	}
	return nil
}

// Servers returns an EndpointSlice for each of the servers that share an etcd, whose ports may
// differ. The slice that has the Service's own name is left out: it is for other clients.
func Servers(state store.Reader) []*discoveryv1.EndpointSlice {
	sets := EndpointSlices(state, metav1.NamespaceDefault, APIService)
	return slices.DeleteFunc(sets, func(set *discoveryv1.EndpointSlice) bool { return set.Name == APIService })
}

// ReservedPorts returns the ports that no Service or pod may have on any address of
// a node or a server, because taking one would lock the administrator out, cut the cluster apart or catch credentials.
func ReservedPorts(state store.Reader) PortHolders {
	const api = "the API server"
	holders := PortHolders{
		{corev1.ProtocolTCP, 22}:                  "the nodes' SSH servers",
		{corev1.ProtocolTCP, objects.KubeletPort}: "the nodes' metrics", // Scrapers send their tokens there, and check no certificate.
		{corev1.ProtocolUDP, TunnelPort}:          "the tunnel between nodes",
	}
	if svc := kinds.Services.Get(state, metav1.NamespaceDefault, APIService); svc != nil {
		for _, p := range svc.Spec.Ports {
			holders[Port{corev1.ProtocolTCP, p.TargetPort.IntVal}] = api
		}
	}
	for _, server := range Servers(state) {
		holders[Port{corev1.ProtocolTCP, 2379}], holders[Port{corev1.ProtocolTCP, 2380}] = "etcd", "etcd"
		for _, p := range server.Ports {
			holders[Port{corev1.ProtocolTCP, ptr.Deref(p.Port, 0)}] = api
		}
	}
	delete(holders, Port{corev1.ProtocolTCP, 0}) // it stands for no port
	return holders
}
