//go:build linux

package network

import (
	"net/netip"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// setKubelets leads this machine's and its pods' connections to any node's kubelet port to the API
// server, which tells the nodes apart by the Host header. To other machines the port stays closed.
func (n *Network) setKubelets() {
	var r ruleset // It counts as older than any Service.
	server := chain{name: "kubelet/server", protocol: unix.IPPROTO_TCP, endpoints: []netip.AddrPort{n.cfg.API}}
	entry := chain{
		name: "kubelet", protocol: unix.IPPROTO_TCP, optional: true,
		gates: []gate{{from: n.cfg.PodRange, next: server.name}, {next: server.name}},
	}
	for node := range kinds.Nodes.List(n.state, "") {
		at := objects.KubeletAddress(node)
		// A node must not take a pod's or a Service's port by claiming its address.
		if n.cfg.API.IsValid() && at.Addr().Is4() && !at.Addr().IsUnspecified() && !n.cfg.assigns(at.Addr()) {
			r.add(server)
			r.expose(unix.IPPROTO_TCP, at.Addr(), objects.KubeletPort, r.add(entry))
		}
	}
	n.table.set("kubelet", r)
}

func kubeletMoved(c *store.Change) bool {
	old, _ := c.Old.(*corev1.Node)
	next, _ := c.New.(*corev1.Node)
	return objects.KubeletAddress(old) != objects.KubeletAddress(next)
}
