//go:build linux

package network

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func (f frontend) isUDP() bool { return f.protocol == unix.IPPROTO_UDP }

// forgetMovedFlows drops the conntrack entries that tie UDP clients to
// endpoints that are gone. Such an entry lasts for as long as its client keeps
// sending, and nothing tells the client to start afresh.
func (t *table) forgetMovedFlows() error {
	if len(t.movedUDP) == 0 {
		return nil
	}
	addrs, err := listAddresses(nil)
	if err != nil {
		return fmt.Errorf("list addresses: %w", err)
	}
	filter := movedFlows{table: t}
	for _, a := range addrs {
		filter.host = append(filter.host, toAddr(a.IP))
	}
	if err := forgetFlows(filter); err != nil {
		return fmt.Errorf("forget UDP flows: %w", err)
	}
	clear(t.movedUDP)
	return nil
}

// movedFlows matches the flows that the table would no longer make.
type movedFlows struct {
	*table
	host []netip.Addr
}

func (m movedFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	dialled := toAddr(flow.Forward.DstIP)
	f := frontend{flow.Forward.Protocol, netip.AddrPortFrom(dialled, flow.Forward.DstPort)}
	if !m.movedUDP[f] && m.target(f) == "" && (dialled == localhost() || slices.Contains(m.host, dialled)) {
		f.address = netip.AddrPortFrom(netip.IPv4Unspecified(), flow.Forward.DstPort)
	}
	endpoint := netip.AddrPortFrom(toAddr(flow.Reverse.SrcIP), flow.Reverse.SrcPort)
	if !m.movedUDP[f] && m.target(f) == "" && m.cfg.ServiceRange.Contains(dialled) {
		f.address, endpoint = netip.AddrPortFrom(dialled, 0), netip.AddrPortFrom(endpoint.Addr(), 0)
	}
	if !m.movedUDP[f] {
		return false
	}
	keys := m.claims[f]
	return len(keys) == 0 || !m.rulesets[keys[0]].reaches(m.target(f), endpoint)
}

// reaches reports whether the named chain can lead to the endpoint.
func (r ruleset) reaches(name string, endpoint netip.AddrPort) bool {
	c := r.chains[slices.IndexFunc(r.chains, func(c chain) bool { return c.name == name })]
	return slices.Contains(c.endpoints, endpoint) ||
		slices.ContainsFunc(c.gates, func(g gate) bool { return r.reaches(g.next, endpoint) })
}
