//go:build linux

package network

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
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

// Interfaces returns the counts of the link that has the node's address, and of each pod's link as the pod sees it.
func (n *Network) Interfaces() (own *nodeapi.Interface, pods map[netip.Addr]*nodeapi.Interface) {
	// A scrape goes on without what cannot be listed.
	links, _ := redump(netlink.LinkList)
	addresses, _ := redump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, unix.AF_INET) })
	ownIndex := 0
	for _, a := range addresses {
		if toAddr(a.IP) == n.Address() {
			ownIndex = a.LinkIndex
		}
	}
	pods = map[netip.Addr]*nodeapi.Interface{}
	for _, link := range links {
		attrs, s := link.Attrs(), link.Attrs().Statistics
		if s == nil {
			continue
		}
		in := nodeapi.Flow{Bytes: s.RxBytes, Packets: s.RxPackets, Errors: s.RxErrors, Dropped: s.RxDropped}
		out := nodeapi.Flow{Bytes: s.TxBytes, Packets: s.TxPackets, Errors: s.TxErrors, Dropped: s.TxDropped}
		if addr, ok := podLinkAddress(attrs.Name); ok {
			pods[addr] = &nodeapi.Interface{Name: "eth0", Received: out, Transmitted: in}
		} else if attrs.Index == ownIndex {
			own = &nodeapi.Interface{Name: attrs.Name, Received: in, Transmitted: out}
		}
	}
	return own, pods
}
