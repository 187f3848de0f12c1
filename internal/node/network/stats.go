//go:build linux

package network

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// OpenPorts returns the TCP ports on which the machine's own programs can be reached from another.
func (n *Network) OpenPorts() (ports []uint16) {
	listeners, err := listSockets("", listening)
	if err != nil {
		n.cfg.Log.Debug("cannot list the machine's ports", "error", err)
	}
	for _, l := range listeners {
		address := l.local.Addr()
		if !address.IsLoopback() && !n.cfg.ClusterRange.Contains(address) && !n.cfg.ServiceRange.Contains(address) {
			ports = append(ports, l.local.Port())
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// Interfaces returns the counts of the link that has the node's address, and of each pod's link as the pod sees it.
func (n *Network) Interfaces() (own *nodeapi.Interface, pods map[netip.Addr]*nodeapi.Interface) {
	// A scrape goes on without what cannot be listed.
	links, _ := redump(netlink.LinkList)
	addresses, _ := listAddresses(nil)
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
			pods[addr] = &nodeapi.Interface{Name: podInterface, Received: out, Transmitted: in}
		} else if attrs.Index == ownIndex {
			own = &nodeapi.Interface{Name: attrs.Name, Received: in, Transmitted: out}
		}
	}
	return own, pods
}
