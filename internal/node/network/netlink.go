//go:build linux

package network

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// redump repeats a netlink listing that a concurrent change made inconsistent.
func redump[T any](list func() (T, error)) (T, error) {
	const attempts = 20
	result, err := list()
	for i := 1; i < attempts && errors.Is(err, netlink.ErrDumpInterrupted); i++ {
		result, err = list()
	}
	return result, err
}

// listAddresses returns those of a link, or with nil of every link.
func listAddresses(link netlink.Link) ([]netlink.Addr, error) {
	return redump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, unix.AF_INET) })
}

// forgetFlows deletes the conntrack entries that match.
func forgetFlows(filter netlink.CustomConntrackFilter) error {
	_, err := redump(func() (uint, error) {
		return netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, filter)
	})
	return err
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func toIPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), 32)}
}

func single(addr netip.Addr) *net.IPNet { return toIPNet(netip.PrefixFrom(addr, 32)) }
