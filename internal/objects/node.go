package objects

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"
)

// KubeletPort is where clients look for a node's metrics. No node listens there: a server answers for it.
const KubeletPort = 10250

// NodeAddress returns a node's InternalIP, or the zero value.
func NodeAddress(node *corev1.Node) netip.Addr {
	for _, a := range node.Status.Addresses {
		if addr, err := netip.ParseAddr(a.Address); err == nil && a.Type == corev1.NodeInternalIP {
			return addr
		}
	}
	return netip.Addr{}
}

// KubeletAddress returns where a node says that its metrics are. It is the zero value for a simulated one, or none.
func KubeletAddress(node *corev1.Node) netip.AddrPort {
	if node == nil || node.Status.DaemonEndpoints.KubeletEndpoint.Port != KubeletPort || !NodeAddress(node).IsValid() {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(NodeAddress(node), KubeletPort)
}
