//go:build linux

// Package network connects a node's pods: to the machine by routed veth links,
// to other nodes by VXLAN, and to Services by nftables rules written over
// netlink. It also enforces NetworkPolicies, keeps the node's edge running, and
// drains a pod before it is stopped.
//
// Pod and Service traffic is the kernel's business alone, so it flows while
// Wherry is stopped. The package keeps no files: Open reads back what an
// earlier process left in the kernel, and only Reset takes it away.
//
// Everything here is IPv4.
package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/process"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Config describes one node's network.
type Config struct {
	// Store is only read, and only its durable state. It must be loaded, since
	// Open replaces the Service rules with what it holds.
	Store *store.Store
	// Node is this node's name.
	Node string
	// Owner is the absolute path of the data directory. It labels what is left
	// in the kernel, for the next Open and for Reset.
	Owner string
	// Dir is the node's directory, which holds the edge's files.
	Dir string

	// PodRange is this node's part of ClusterRange, which holds every pod's
	// address. ServiceRange holds every cluster IP.
	PodRange, ClusterRange, ServiceRange netip.Prefix
	// Address is the node's InternalIP. The zero value picks one: see [Network.Address].
	Address netip.Addr
	// API is where the API server listens, on loopback or not.
	// The kubernetes Service leads there; with the zero value, to its endpoints.
	API netip.AddrPort
	// TrustedProxies may tell the edge whose requests they pass on.
	TrustedProxies []netip.Prefix

	// EdgeStarted, if set, is given the PID of each new process of the edge.
	EdgeStarted func(pid int)
	// Signal, if set, is given what the edge reports of its traffic.
	Signal func(context.Context, *traffic.Report)
	// Peers returns once [Network.Release] has returned for the pod on every
	// other Ready node, or ctx ends. It is nil where there are none.
	Peers func(ctx context.Context, pod *corev1.Pod)
	// Report, if set, is told why the network is not whole, and nil once it is again. It must not block.
	Report func(error)

	Log *slog.Logger
}

// gateway is the node's own address in its pod range.
func (c *Config) gateway() netip.Addr { return c.PodRange.Addr().Next() }

// prober is its other address there, from which it probes the pods that may sleep.
func (c *Config) prober() netip.Addr { return c.PodRange.Addr() }

// setAPI stores an address of the API server in the form that pods can be sent to.
func (c *Config) setAPI(api netip.AddrPort) {
	switch addr := api.Addr().Unmap(); {
	case addr.IsUnspecified():
		c.API = netip.AddrPortFrom(c.gateway(), api.Port())
	case addr.Is4():
		c.API = netip.AddrPortFrom(addr, api.Port())
	default:
		c.API = netip.AddrPort{}
	}
}

func (c *Config) check() error {
	for _, p := range []netip.Prefix{c.PodRange, c.ClusterRange, c.ServiceRange} {
		if !p.Addr().Is4() || p != p.Masked() || p.Bits() > 30 {
			return fmt.Errorf("%s is not a range of four or more IPv4 addresses", p)
		}
	}
	if !c.ClusterRange.Contains(c.PodRange.Addr()) || c.PodRange.Bits() < c.ClusterRange.Bits() {
		return fmt.Errorf("the node's pod range %s is outside the cluster's, %s", c.PodRange, c.ClusterRange)
	}
	if c.ClusterRange.Overlaps(c.ServiceRange) {
		return fmt.Errorf("the pod range %s overlaps the Service range %s", c.ClusterRange, c.ServiceRange)
	}
	return nil
}

// Network is a node's network. Its methods are safe for concurrent use.
type Network struct {
	cfg      Config
	mtu      int
	lock     io.Closer
	health   health
	firewall firewallWatch
	edge     *process.Keeper
	failed   chan struct{} // tells Run that an update is owed

	mu       sync.Mutex
	table    *table
	policies policyTable
	share    *policy.Share // what policies was last made from
	pods     map[types.UID]netip.Addr
	latest   netip.Addr      // the last address given out
	routed   bool            // whether the tunnel matches the Nodes of state
	state    *store.Snapshot // what the table was last told
	updated  chan struct{}   // closed and replaced after each commit
}

// Open prepares the machine, takes over the pods that are attached already, and
// brings the Service rules up to date, without a gap in their traffic.
func Open(cfg Config) (_ *Network, err error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	cfg.setAPI(cfg.API)
	n := &Network{
		cfg:     cfg,
		health:  health{report: cfg.Report, failures: map[string]error{}},
		failed:  make(chan struct{}, 1),
		pods:    map[types.UID]netip.Addr{},
		latest:  cfg.gateway(),
		updated: make(chan struct{}),
	}
	n.firewall.writers = map[string]uint32{}
	n.table, n.policies = newTable(&n.cfg, &n.firewall), policyTable{firewall: &n.firewall, stale: true}
	if n.lock, err = lockMachine(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = n.Close()
		}
	}()

	if n.cfg.Address, n.mtu, err = cfg.findUplink(); err != nil {
		return nil, err
	}
	n.mtu -= vxlanOverhead
	if err := n.adopt(); err != nil {
		return nil, err
	}
	if err := cfg.setUpGateway(); err != nil {
		return nil, err
	}
	if err := n.openEdge(); err != nil {
		return nil, err
	}
	if err := n.firewall.open(); err != nil {
		return nil, err
	}
	if err := n.load(cfg.Store.Durable()); err != nil {
		return nil, err
	}
	return n, nil
}

// openEdge has DNS listen on free ports and sends port 53 there, which works beside a
// resolver of the machine's that has taken that port on every address.
func (n *Network) openEdge() (err error) {
	n.edge, err = process.Open(process.Config{
		Dir: n.cfg.Dir, Store: n.cfg.Store, Node: n.cfg.Node,
		Nameserver: n.Nameserver(), Pods: n.cfg.ClusterRange, TrustedProxies: n.cfg.TrustedProxies,
		Started: n.cfg.EdgeStarted, Signal: n.cfg.Signal,
		Report: func(failure error) { n.health.set("the edge", failure) }, Log: n.cfg.Log,
	})
	if err != nil {
		return err
	}
	var r ruleset
	nameserver := netip.AddrPortFrom(n.Nameserver(), 53)
	udp, tcp := n.edge.DNS()
	r.forward("dns", corev1.ProtocolUDP, nameserver, udp)
	r.forward("dns", corev1.ProtocolTCP, nameserver, tcp)
	n.table.set("dns", r)
	return nil
}

// Edge returns the keeper of the node's proxy and DNS server.
func (n *Network) Edge() *process.Keeper { return n.edge }

// Address returns the node's InternalIP. Unless configured, that is the address
// on the default route's link, or else any that the machine has, or else the
// first of the pod range.
func (n *Network) Address() netip.Addr { return n.cfg.Address }

// Nameserver returns the address for pods' resolv.conf. It serves the cluster's domain,
// to pods on the host's network too, and is the same after a restart.
func (n *Network) Nameserver() netip.Addr { return n.cfg.gateway() }

// Prober returns an address of the node from which connections pass every [Gate].
func (n *Network) Prober() netip.Addr { return n.cfg.prober() }

// Attached returns the UIDs of the pods that have an address, so that the
// caller can detach those that went away while it was stopped.
func (n *Network) Attached() []types.UID {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.pods))
}

// Run keeps the rules and the edge in step with the store until ctx ends. Call it once.
func (n *Network) Run(ctx context.Context) {
	var parts sync.WaitGroup
	parts.Go(func() { n.keepRunning(ctx, "the watch on the firewall", n.watchFirewall, n.rewatchFirewall) })
	parts.Go(func() { n.edge.Run(ctx) })
	parts.Go(func() { n.follow(ctx) })
	parts.Go(func() { n.followPolicies(ctx) })
	parts.Go(func() { n.retry(ctx) })
	parts.Wait()
}

// Close releases what this process holds, after Run has returned. Links, rules
// and the edge stay, and keep carrying traffic.
func (n *Network) Close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.table.close()
	n.policies.close()
	if n.edge != nil {
		n.edge.Close()
	}
	n.firewall.close()
	return n.lock.Close()
}

// Reset removes the links, routes and rules of the node whose Config.Owner was
// owner. It leaves another owner's alone, and refuses while the node runs.
func Reset(owner string) error {
	links, have, err := ourLinks()
	if err != nil || len(links) == 0 || have != "" && have != ownerTag(owner) {
		return err
	}
	lock, err := lockMachine()
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	for _, l := range links {
		if name := l.Attrs().Name; name != gatewayLink {
			err = errors.Join(err, deleteLink(name))
		}
	}
	if err != nil {
		return err
	}
	if err := removeRules(); err != nil {
		return fmt.Errorf("remove nftables rules: %w", err)
	}
	// This link names the owner, so it goes last, and a reset can be repeated.
	return deleteLink(gatewayLink)
}
