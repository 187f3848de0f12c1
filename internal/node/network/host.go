//go:build linux

package network

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// linkPrefix starts the name of every link that Wherry makes.
	linkPrefix = "wherry"
	// gatewayLink holds the node's address in the pod range, and gives the
	// Service range a route on a machine with no default one. It is a veth
	// pair because a kernel that runs pods has those, and may lack dummy links.
	gatewayLink = linkPrefix + "0"
	gatewayPeer = linkPrefix + "0-peer"
	// podInterface is a pod's end of its link.
	podInterface = "eth0"

	ethernetMTU = 1500
)

// lockMachine keeps a second node out of this network namespace. An abstract
// socket belongs to the namespace, and goes with the process that holds it.
func lockMachine() (io.Closer, error) {
	lock, err := net.ListenPacket("unixgram", "@wherry-network")
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, errors.New("another Wherry node is running on this machine: stop it first, or use --runtime simulated")
	}
	return lock, err
}

// ourLinks lists the links that Wherry made, and the owner that they bear.
func ourLinks() (links []netlink.Link, owner string, err error) {
	all, err := redump(netlink.LinkList)
	if err != nil {
		return nil, "", fmt.Errorf("list network links: %w", err)
	}
	for _, l := range all {
		name := l.Attrs().Name
		if _, isPod := podLinkAddress(name); isPod || name == gatewayLink || name == vxlanLink {
			links = append(links, l)
		}
		if name == gatewayLink {
			owner = l.Attrs().Alias
		}
	}
	return links, owner, nil
}

// ownerTag fits an owner into a link's alias.
func ownerTag(owner string) string {
	const aliasLimit = 255
	return owner[max(0, len(owner)-aliasLimit):]
}

// findUplink returns the address by which other machines know this one, and
// its link's MTU. It prefers the link of the default route. With no address
// at all, the node goes by its gateway address.
func (c *Config) findUplink() (netip.Addr, int, error) {
	addrs, err := listAddresses(nil)
	if err != nil {
		return netip.Addr{}, 0, fmt.Errorf("list addresses: %w", err)
	}
	addrs = slices.DeleteFunc(addrs, func(a netlink.Addr) bool {
		return strings.HasPrefix(a.Label, linkPrefix) || !a.IP.IsGlobalUnicast()
	})
	for _, a := range addrs {
		for _, p := range []netip.Prefix{c.ClusterRange, c.ServiceRange} {
			if p.Contains(toAddr(a.IP)) {
				return netip.Addr{}, 0, fmt.Errorf("address %s of %s lies in %s, which the cluster needs for itself: "+
					"remove that address, or what made it", a.IP, a.Label, p)
			}
		}
	}
	routes, err := redump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(unix.AF_INET, &netlink.Route{}, netlink.RT_FILTER_DST)
	})
	if err != nil {
		return netip.Addr{}, 0, fmt.Errorf("list routes: %w", err)
	}
	chosen := slices.IndexFunc(addrs, func(a netlink.Addr) bool {
		if c.Address.IsValid() {
			return toAddr(a.IP) == c.Address
		}
		return len(routes) == 0 || a.LinkIndex == routes[0].LinkIndex
	})
	switch {
	case chosen < 0 && c.Address.IsValid():
		return netip.Addr{}, 0, fmt.Errorf("%s is not an address of this machine: give --node-ip one that is, or 0.0.0.0", c.Address)
	case len(addrs) == 0:
		return c.gateway(), ethernetMTU, nil
	}
	addr := addrs[max(chosen, 0)]
	link, err := netlink.LinkByIndex(addr.LinkIndex)
	if err != nil {
		return netip.Addr{}, 0, fmt.Errorf("read link %s: %w", addr.Label, err)
	}
	return toAddr(addr.IP), min(link.Attrs().MTU, ethernetMTU), nil
}

// setUpGateway is safe to repeat, and disturbs no traffic when it is.
func (c *Config) setUpGateway() error {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName = gatewayLink, gatewayPeer
	if err := netlink.LinkAdd(veth); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("create link %s: %w", gatewayLink, err)
	}
	var link netlink.Link
	for _, name := range []string{gatewayPeer, gatewayLink} {
		var err error
		if link, err = netlink.LinkByName(name); err == nil {
			err = bringUp(link)
		}
		if err != nil {
			return fmt.Errorf("set up link %s: %w", name, err)
		}
	}
	if err := netlink.LinkSetAlias(link, ownerTag(c.Owner)); err != nil {
		return fmt.Errorf("label link %s: %w", gatewayLink, err)
	}
	own := []netip.Addr{c.gateway(), c.prober()}
	for _, addr := range own {
		if err := netlink.AddrReplace(link, &netlink.Addr{IPNet: single(addr)}); err != nil {
			return fmt.Errorf("give %s the address %s: %w", gatewayLink, addr, err)
		}
	}
	// A node that has joined anew may have had another range, which may now be another node's.
	addrs, err := listAddresses(link)
	for _, a := range addrs {
		if !slices.Contains(own, toAddr(a.IP)) {
			err = errors.Join(err, netlink.AddrDel(link, &a))
		}
	}
	if err != nil {
		return fmt.Errorf("remove the old addresses of %s: %w", gatewayLink, err)
	}
	// The cluster range ends here too, so that packets for a pod that is gone
	// do not leave by the default route.
	for _, p := range []netip.Prefix{c.ServiceRange, c.ClusterRange} {
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: toIPNet(p), Src: c.gateway().AsSlice(), Scope: netlink.SCOPE_LINK}
		if err := netlink.RouteReplace(route); err != nil {
			return fmt.Errorf("route %s: %w", p, err)
		}
	}
	return enable("net/ipv4/ip_forward")
}

// bringUp starts one of Wherry's links, with no IPv6, over which a pod could
// reach the machine unfiltered. The guard chain polices route_localnet.
func bringUp(link netlink.Link) error {
	name := link.Attrs().Name
	if err := enable("net/ipv6/conf/" + name + "/disable_ipv6"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := enable("net/ipv4/conf/" + name + "/route_localnet"); err != nil {
		return err
	}
	return netlink.LinkSetUp(link)
}

func enable(sysctl string) error {
	path := "/proc/sys/" + sysctl
	if value, err := os.ReadFile(path); err != nil || strings.TrimSpace(string(value)) == "1" {
		return err
	}
	return os.WriteFile(path, []byte("1"), 0)
}

// hardwareAddress derives a link's address from the IP address behind it, so
// that neighbours are known without ARP.
func hardwareAddress(addr netip.Addr) net.HardwareAddr {
	return append(net.HardwareAddr{0x02, 0x77}, addr.AsSlice()...)
}

func neighbour(link netlink.Link, addr netip.Addr) *netlink.Neigh {
	return &netlink.Neigh{
		LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(), HardwareAddr: hardwareAddress(addr),
	}
}

// deleteLink removes a link, with its routes, if it is still there.
func deleteLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err == nil || errors.As(err, new(netlink.LinkNotFoundError)) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("delete link %s: %w", name, err)
}
