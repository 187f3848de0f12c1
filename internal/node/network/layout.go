//go:build linux

package network

import (
	"hash/fnv"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

const (
	tableName = "wherry"
	// dnatStatus is conntrack's IPS_DST_NAT.
	dnatStatus = 1 << 5
	// affinitySize bounds the clients that session affinity remembers.
	affinitySize = 1 << 18
)

// layout is the shape of Wherry's nftables table. A new connection costs two
// map lookups and one Service's chain, however many Services there are.
//
// Chains pick their endpoint rule by rule rather than from an anonymous map:
// the kernel keeps sets in a list, so thousands of them make every change slow.
type layout struct {
	cfg   *Config
	table *nftables.Table

	addresses *nftables.Set // address . protocol . port, to a chain
	ports     *nftables.Set // protocol . port on any address of this machine, to a chain
	hairpins  *nftables.Set // address . the same address, for each local pod
	peers     *nftables.Set // the other nodes' addresses
	servers   *nftables.Set // the servers' addresses
	reserved  *nftables.Set // protocol . port that is never translated on an address of this machine, a peer or a server
	affinity  *nftables.Set // client . endpoint; filled by the kernel
}

func newLayout(cfg *Config) layout {
	t := &nftables.Table{Name: tableName, Family: nftables.TableFamilyIPv4}
	addr, protocol, port := nftables.TypeIPAddr, nftables.TypeInetProto, nftables.TypeInetService
	key := nftables.MustConcatSetType
	return layout{
		cfg:   cfg,
		table: t,
		addresses: &nftables.Set{Table: t, ID: 1, Name: "addresses", KeyType: key(addr, protocol, port),
			IsMap: true, DataType: nftables.TypeVerdict},
		ports:    &nftables.Set{Table: t, ID: 2, Name: "ports", KeyType: key(protocol, port), IsMap: true, DataType: nftables.TypeVerdict},
		hairpins: &nftables.Set{Table: t, ID: 3, Name: "hairpins", KeyType: key(addr, addr)},
		peers:    &nftables.Set{Table: t, ID: 4, Name: "peers", KeyType: addr},
		servers:  &nftables.Set{Table: t, ID: 6, Name: "servers", KeyType: addr},
		reserved: &nftables.Set{Table: t, ID: 7, Name: "reserved", KeyType: key(protocol, port)},
		affinity: &nftables.Set{Table: t, ID: 5, Name: "affinity", KeyType: key(addr, nftables.TypeMark),
			Dynamic: true, HasTimeout: true, Size: affinitySize},
	}
}

// A hook is a chain that the kernel calls.
type hook struct {
	*nftables.Chain
	rules []fragment
}

func (l *layout) hooks() []hook {
	at := func(name string, kind nftables.ChainType, where *nftables.ChainHook, priority *nftables.ChainPriority, rules ...fragment) hook {
		policy := new(nftables.ChainPolicyAccept)
		return hook{&nftables.Chain{Table: l.table, Name: name, Type: kind, Hooknum: where, Priority: priority, Policy: policy}, rules}
	}
	c := l.cfg
	loopback := netip.MustParsePrefix("127.0.0.0/8")
	fromPods, toPods := ours(expr.MetaKeyIIFNAME), ours(expr.MetaKeyOIFNAME)
	tunnel := rule(protocolIs(unix.IPPROTO_UDP), portIs(lookup.TunnelPort))
	reserved := rule(loadProtocol(first), loadPort(second), in(l.reserved))
	services := []fragment{
		// Every way to claim a port ends in one of the two maps, so these rules bind them all.
		rule(reserved, isHost(destination), accept()),
		rule(reserved, loadAddress(destination, first), in(l.peers), accept()),
		rule(reserved, loadAddress(destination, first), in(l.servers), accept()),
		// The rest of loopback is the machine's alone: 127.0.0.53 is often its resolver.
		rule(within(destination, loopback), not(within(destination, netip.PrefixFrom(localhost(), 32))), accept()),
		rule(loadAddress(destination, first), loadProtocol(second), loadPort(third), in(l.addresses)),
		rule(isHost(destination), loadProtocol(first), loadPort(second), in(l.ports)),
		rule(within(destination, c.ServiceRange), loadAddress(destination, first), loadProtocol(second), loadZero(third), in(l.addresses)),
		rule(within(destination, c.ServiceRange), refuse(unix.IPPROTO_TCP)),
		rule(within(destination, c.ServiceRange), refuse(unix.IPPROTO_UDP)),
	}
	return []hook{
		// Wherry's links route loopback addresses, so that pods reach an API
		// that listens on one, and node ports answer on one. Only translated
		// connections may use that.
		at("guard", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw,
			rule(fromPods, within(destination, loopback), drop()),
			rule(fromPods, spoofed(), drop()),
			// Cluster IPs are not published, even to a machine that routes them here.
			rule(not(fromPods), within(destination, c.ServiceRange), drop()),
		),
		at("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest, services...),
		at("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest, services...),
		at("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter,
			// Conntrack does not translate a stray segment, and the client
			// would answer it with a reset that ends the real connection.
			rule(fromPods, tracked(expr.CtKeySTATE, expr.CtStateBitINVALID), drop()),
			// Masqueraded, a pod's tunnel packet would pass for the node's.
			rule(fromPods, tunnel, loadAddress(destination, first), in(l.peers), drop()),
			// Other machines reach pods only through what is published.
			rule(toPods, not(fromPods),
				not(tracked(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)),
				not(tracked(expr.CtKeySTATUS, dnatStatus)), drop()),
		),
		at("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter,
			rule(tunnel, loadAddress(source, first), in(l.peers), accept()),
			rule(tunnel, drop()),
		),
		at("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource,
			rule(loadAddress(source, first), loadAddress(destination, second), in(l.hairpins), sendAs(c.gateway())),
			rule(toPods, within(source, loopback), sendAs(c.gateway())),
			// A reply from another node's pod must come back through this one.
			rule(toPods, not(within(destination, c.PodRange)), not(within(source, c.ClusterRange)), sendAs(c.gateway())),
			rule(toPods, accept()),
			rule(isHost(destination), accept()),
			rule(within(source, c.PodRange), masquerade()),
			rule(tracked(expr.CtKeyMARK, masqueradeBit), masquerade()),
		),
	}
}

// rules spells out a chain.
func (l *layout) rules(c chain) []fragment {
	var rules []fragment
	if c.hostOnly {
		rules = append(rules, rule(not(isHost(destination)), accept()))
	}
	for _, g := range c.gates {
		from := isHost(source)
		if g.from.IsValid() {
			from = within(source, g.from)
		}
		rules = append(rules, rule(from, goTo(g.next)))
	}
	draws := c.draws()
	if c.affinity > 0 {
		remember := fragment{&expr.Dynset{SrcRegKey: first, SetName: l.affinity.Name, SetID: l.affinity.ID,
			Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: c.affinity}}
		for _, e := range c.endpoints {
			rules = append(rules, rule(affinityKey(c, e), in(l.affinity), affinityKey(c, e), remember, l.deliver(c, e)))
		}
		for i, e := range c.endpoints {
			rules = append(rules, rule(draws[i], affinityKey(c, e), remember, l.deliver(c, e)))
		}
		// When the set is full those rules do not match, and the next ones serve.
	}
	for i, e := range c.endpoints {
		rules = append(rules, rule(draws[i], l.deliver(c, e)))
	}
	switch {
	case c.optional:
		rules = append(rules, accept())
	case c.silent:
		rules = append(rules, drop())
	case len(c.endpoints) == 0:
		rules = append(rules, refuse(c.protocol))
	}
	return rules
}

func (l *layout) deliver(c chain, to netip.AddrPort) fragment {
	if l.cfg.ClusterRange.Contains(to.Addr()) {
		return rule(protocolIs(c.protocol), sendTo(to))
	}
	return rule(protocolIs(c.protocol), markForMasquerade(), sendTo(to))
}

// affinityKey loads the client's address and a number for the endpoint. The
// number is the same in all the chains of one Service port.
func affinityKey(c chain, e netip.AddrPort) fragment {
	h := fnv.New32a()
	const portParts = 5 // service/namespace/name/protocol/port
	_, _ = h.Write([]byte(strings.Join(strings.Split(c.name, "/")[:portParts], "/") + e.String()))
	// The number is computed rather than loaded, since nft cannot print a
	// key that holds a constant, and `nft list ruleset` should work.
	return rule(loadAddress(source, first), fragment{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: second},
		&expr.Bitwise{SourceRegister: second, DestRegister: second, Len: 4, Mask: native(0), Xor: h.Sum(nil)},
	})
}

// element returns the map that holds f, and f's key there.
func (l *layout) element(f frontend) (*nftables.Set, []byte) {
	key := portKey(f.protocol, f.address.Port())
	if f.address.Addr().IsUnspecified() {
		return l.ports, []byte(key)
	}
	return l.addresses, []byte(addressKey(f.address.Addr()) + key)
}

// portKey pads each part to a register, as the kernel does.
func portKey(protocol uint8, port uint16) string {
	return string(slices.Concat([]byte{protocol, 0, 0, 0}, bigEndian(port), []byte{0, 0}))
}

func addressKey(addresses ...netip.Addr) (key string) {
	for _, a := range addresses {
		key += string(a.AsSlice())
	}
	return key
}

func localhost() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }
