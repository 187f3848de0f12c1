//go:build linux

package network

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A pod's link is the only record of its address: the link's name holds the
// address, and its alias, which is set last, holds the pod's UID.

func podLinkName(addr netip.Addr) string { return linkPrefix + hex.EncodeToString(addr.AsSlice()) }

func podLinkAddress(name string) (netip.Addr, bool) {
	digits, ok := strings.CutPrefix(name, linkPrefix)
	b, err := hex.DecodeString(digits)
	if !ok || err != nil || len(b) != 4 {
		return netip.Addr{}, false
	}
	return netip.AddrFrom4([4]byte(b)), true
}

func podKey(uid types.UID) string { return "pod/" + string(uid) }

// Attach gives the network namespace pinned at the path an eth0 with an
// address of its own, brings up its loopback, and opens the pod's host ports.
// Its NetworkPolicies are in force before it has a link.
// For a pod that is attached already, also by an earlier process, it returns
// the address that the pod has.
//
// Calls for different pods may overlap. Pods on the host's network need none.
func (n *Network) Attach(pod *corev1.Pod, namespace string) (netip.Addr, error) {
	if err := n.checkHostPorts(pod); err != nil {
		return netip.Addr{}, err
	}
	addr, err := n.allocate(pod)
	if err != nil {
		return netip.Addr{}, err
	}
	if err = n.isolate(pod, addr); err == nil {
		err = n.plug(pod.UID, addr, namespace)
	}
	if err == nil {
		err = n.edit(func() {
			n.table.setMember(n.table.hairpins, addressKey(addr, addr), true)
			n.table.set(podKey(pod.UID), n.cfg.hostPortRules(pod, addr))
		})
	}
	if err != nil {
		return netip.Addr{}, errors.Join(fmt.Errorf("connect the pod to the network: %w", err), n.Detach(pod.UID))
	}
	return addr, nil
}

// Detach undoes Attach. It does nothing for a pod that is not attached.
func (n *Network) Detach(uid types.UID) error {
	n.mu.Lock()
	addr, ok := n.pods[uid]
	n.mu.Unlock()
	if !ok {
		return nil
	}
	if err := deleteLink(podLinkName(addr)); err != nil {
		return err
	}
	return n.edit(func() {
		delete(n.pods, uid)
		n.policies.want(n.cfg.policyRules(n.share, n.pods))
		n.table.setMember(n.table.hairpins, addressKey(addr, addr), false)
		n.table.set(podKey(uid), ruleset{})
	})
}

// allocate goes round the range, so that an address rests for as long as
// possible before another pod gets it. An address in a pod's status stays that
// pod's, through a reboot too, because other nodes know the pod by it.
func (n *Network) allocate(pod *corev1.Pod) (netip.Addr, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if addr, ok := n.pods[pod.UID]; ok {
		return addr, nil
	}
	used := make(map[netip.Addr]bool, len(n.pods))
	for _, addr := range n.pods {
		used[addr] = true
	}
	if addr, ok := parseIPv4(pod.Status.PodIP); ok && n.cfg.isForPods(addr) && !used[addr] {
		n.pods[pod.UID] = addr
		return addr, nil
	}
	for other := range kinds.Pods.Find(n.cfg.Store.Durable(), kinds.OnNode(n.cfg.Node)) {
		if addr, ok := parseIPv4(other.Status.PodIP); ok && !objects.PodFinished(other) {
			used[addr] = true
		}
	}
	for range len(used) + 1 {
		n.latest = n.latest.Next()
		if !n.cfg.isForPods(n.latest) {
			n.latest = n.cfg.gateway().Next()
		}
		if !used[n.latest] {
			n.pods[pod.UID] = n.latest
			return n.latest, nil
		}
	}
	return netip.Addr{}, fmt.Errorf("no free address in this node's pod range %s", n.cfg.PodRange)
}

// isForPods leaves out the node's own addresses, and the range's last, which looks like a broadcast address to some programs.
func (c *Config) isForPods(addr netip.Addr) bool {
	return c.gateway().Less(addr) && c.PodRange.Contains(addr.Next())
}

// plug joins the namespace to the node with a routed veth pair.
func (n *Network) plug(uid types.UID, addr netip.Addr, namespace string) error {
	ns, err := netns.GetFromPath(namespace)
	if err != nil {
		return fmt.Errorf("open %s: %w", namespace, err)
	}
	defer func() { _ = ns.Close() }()
	inside, err := netlink.NewHandleAt(ns, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("enter %s: %w", namespace, err)
	}
	defer inside.Close()

	name, gateway := podLinkName(addr), n.cfg.gateway()
	if link, err := netlink.LinkByName(name); err == nil {
		if _, err := inside.LinkByName(podInterface); err == nil && link.Attrs().Alias == string(uid) {
			return nil
		}
		// The link leads to a namespace that the pod has left.
		if err := deleteLink(name); err != nil {
			return err
		}
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MTU, veth.HardwareAddr = name, n.mtu, hardwareAddress(gateway)
	veth.PeerName, veth.PeerNamespace, veth.PeerHardwareAddr = podInterface, netlink.NsFd(ns), hardwareAddress(addr)
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("create link %s: %w", name, err)
	}
	eth0, err := inside.LinkByName(podInterface)
	if err != nil {
		return err
	}
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
	return errors.Join(
		bringUp(veth),
		inside.LinkSetUp(loopback),
		inside.AddrAdd(eth0, &netlink.Addr{IPNet: single(addr)}),
		inside.LinkSetUp(eth0),
		inside.NeighSet(neighbour(eth0, gateway)),
		inside.RouteAdd(&netlink.Route{LinkIndex: eth0.Attrs().Index, Gw: gateway.AsSlice(), Flags: int(netlink.FLAG_ONLINK)}),
		netlink.NeighSet(neighbour(veth, addr)),
		netlink.RouteReplace(&netlink.Route{LinkIndex: veth.Index, Dst: single(addr), Src: gateway.AsSlice(), Scope: netlink.SCOPE_LINK}),
		netlink.LinkSetAlias(veth, string(uid)),
	)
}

// adopt takes over the links that an earlier process left.
func (n *Network) adopt() error {
	links, owner, err := ourLinks()
	if err != nil {
		return err
	}
	foreign := owner != "" && owner != ownerTag(n.cfg.Owner)
	var leftover []string
	for _, l := range links {
		name, uid := l.Attrs().Name, types.UID(l.Attrs().Alias)
		addr, isPod := podLinkAddress(name)
		switch {
		case isPod && foreign:
			return fmt.Errorf("pods of the cluster in %s are still on this machine: "+
				"remove them with `wherry reset --data-dir %s`", owner, owner)
		case isPod && uid != "" && n.cfg.PodRange.Contains(addr):
			n.pods[uid] = addr
			n.table.setMember(n.table.hairpins, addressKey(addr, addr), true)
			if n.latest.Less(addr) {
				n.latest = addr
			}
		case isPod || foreign:
			leftover = append(leftover, name)
		}
	}
	for _, name := range leftover {
		if err := deleteLink(name); err != nil {
			return err
		}
	}
	return nil
}
