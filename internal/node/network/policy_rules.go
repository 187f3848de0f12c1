//go:build linux

package network

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/edge/process"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
)

// The two maps of the policy table, from the address of an isolated pod to its chain.
const ingressMap, egressMap = "ingress-pods", "egress-pods"

// policyBuilder spells out a Share.
//
// A packet of an isolated pod goes to that pod's chain, which tries the chain of each policy that
// selects it. Those name other pods through sets, so a pod that comes or goes changes only elements.
//
// Replies always pass. Every packet in the other direction is judged, and not just a connection's
// first, so that a policy also ends the connections that were open before it.
type policyBuilder struct {
	contents
	cfg   *Config
	share *policy.Share
	pods  map[types.UID]netip.Addr
}

// policyRules returns what the policy table should hold, given the addresses of the attached pods.
func (c *Config) policyRules(share *policy.Share, pods map[types.UID]netip.Addr) contents {
	if share == nil {
		return contents{}
	}
	b := policyBuilder{contents{map[string]policyChain{}, map[string]policySet{}}, c, share, pods}
	b.addSourceHook()
	for uid, addr := range pods {
		isolation, known := share.Pods[uid]
		if !known || len(isolation.Ingress) > 0 {
			b.addPod(ingressMap, addr, isolation.Ingress, source)
		}
		if !known || len(isolation.Egress) > 0 {
			b.addPod(egressMap, addr, isolation.Egress, destination)
		}
	}
	if b.filters() {
		b.addFilterHooks()
	}
	return b.contents
}

// filters reports whether any pod is isolated.
func (c contents) filters() bool {
	return len(c.sets[ingressMap].elements)+len(c.sets[egressMap].elements) > 0
}

func (b policyBuilder) hook(name string, kind nftables.ChainType, at *nftables.ChainHook, order nftables.ChainPriority, rules ...fragment) {
	b.chains[name] = policyChain{kind: kind, hook: at, priority: &order, rules: rules}
}

// addSourceHook leaves the gateway's address to the edge, so that other nodes can tell that from
// the rest of this machine and from what its node ports pass on. Those take the prober's.
func (b policyBuilder) addSourceHook() {
	c := b.cfg
	tunnelled := rule(fragment{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: first}}, equals([]byte(vxlanLink+"\x00")))
	b.hook("source", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-1,
		rule(tunnelled, not(fromEdge()), within(source, netip.PrefixFrom(c.gateway(), 32)), sendAs(c.prober())),
		rule(tunnelled, not(fromEdge()), not(within(source, c.ClusterRange)), sendAs(c.prober())),
	)
}

// addFilterHooks judges packets after a Service has chosen their pod, and before their source is translated.
func (b policyBuilder) addFilterHooks() {
	const filter = nftables.ChainTypeFilter
	usual, beforeNAT := *nftables.ChainPriorityFilter, *nftables.ChainPriorityNATDest-1
	ingress := rule(loadAddress(destination, first), b.lookUp(ingressMap, policySet{key: nftables.TypeIPAddr, verdicts: true}))
	egress := rule(loadAddress(source, first), b.lookUp(egressMap, policySet{key: nftables.TypeIPAddr, verdicts: true}))
	// Both ends must agree, and accepting ends a hook, so each has its own.
	b.hook("forward-egress", filter, nftables.ChainHookForward, usual, egress)
	b.hook("forward-ingress", filter, nftables.ChainHookForward, usual, ingress)
	// The node reaches its own pods freely. Its edge does not, since that speaks for anybody.
	b.hook("edge", filter, nftables.ChainHookOutput, usual, rule(fromEdge(), ingress))
	// Questions are judged while they still have port 53, and not again.
	nameserver := netip.AddrPortFrom(b.cfg.gateway(), 53)
	b.hook("dns", filter, nftables.ChainHookPrerouting, beforeNAT, rule(b.toNameserver(), portIs(53), egress))
	b.hook("input", filter, nftables.ChainHookInput, usual,
		rule(b.toNameserver(), dialled(unix.IPPROTO_UDP, nameserver), accept()),
		rule(b.toNameserver(), dialled(unix.IPPROTO_TCP, nameserver), accept()),
		egress,
	)
}

func (b policyBuilder) toNameserver() fragment {
	return within(destination, netip.PrefixFrom(b.cfg.gateway(), 32))
}

// lookUp matches the registers against a set, which it adds unless that is there.
func (b policyBuilder) lookUp(name string, s policySet) fragment {
	if _, ok := b.sets[name]; !ok {
		b.sets[name] = s
	}
	return in(s.declare(name))
}

// addPod isolates a pod in one direction, in which peer is the field of the other end's address.
func (b policyBuilder) addPod(direction string, addr netip.Addr, policies []string, peer uint32) {
	rules := []fragment{
		rule(isReply(), accept()),
		rule(tracked(expr.CtKeySTATE, expr.CtStateBitRELATED), accept()),
	}
	for _, name := range policies {
		b.addPolicy(name, peer)
		rules = append(rules, jump(name))
	}
	// A new connection is dropped rather than refused, so that it succeeds at its
	// next try if it came from a pod that this node had yet to hear of.
	rules = append(rules, rule(tracked(expr.CtKeySTATE, expr.CtStateBitESTABLISHED), refuse(unix.IPPROTO_TCP)), drop())

	chain := direction + "/" + addr.String()
	b.chains[chain] = policyChain{rules: rules}
	if _, ok := b.sets[direction]; !ok {
		b.sets[direction] = policySet{key: nftables.TypeIPAddr, verdicts: true, elements: map[element]bool{}}
	}
	b.sets[direction].elements[element{key: addressKey(addr), chain: chain}] = true
}

// addPolicy gives a rule's ports a chain of their own, so that peers and ports add up and do not multiply.
func (b policyBuilder) addPolicy(name string, peer uint32) {
	if _, done := b.chains[name]; done {
		return
	}
	var rules []fragment
	for i, r := range b.share.Rules[name] {
		for _, protocol := range r.DNS {
			rules = append(rules, rule(b.toNameserver(), protocolIs(protocolNumber(protocol)), portIs(53), accept()))
		}
		verdict := accept()
		if !r.AnyPort {
			ports := fmt.Sprintf("%s/%d", name, i)
			b.chains[ports], verdict = policyChain{rules: b.portRules(r)}, jump(ports)
		}
		for _, match := range b.peerMatches(r, peer) {
			rules = append(rules, rule(match, verdict))
		}
	}
	b.chains[name] = policyChain{rules: rules}
}

func (b policyBuilder) portRules(r policy.Rule) (rules []fragment) {
	for _, p := range r.Ports {
		rules = append(rules, rule(protocolIs(protocolNumber(p.Protocol)), portBetween(p.First, p.Last), accept()))
	}
	for _, name := range r.NamedPorts {
		rules = append(rules, rule(loadAddress(destination, first), loadProtocol(second), loadPort(third), b.inNamedPort(name), accept()))
	}
	return rules
}

func (b policyBuilder) inNamedPort(name string) fragment {
	ports, done := b.sets[name]
	if !done {
		ports.key = nftables.MustConcatSetType(nftables.TypeIPAddr, nftables.TypeInetProto, nftables.TypeInetService)
		ports.elements = map[element]bool{}
		for _, p := range b.share.NamedPorts[name] {
			if addr, ok := b.address(p.Pod); ok {
				ports.elements[element{key: addressKey(addr) + portKey(protocolNumber(p.Protocol), p.Port)}] = true
			}
		}
	}
	return b.lookUp(name, ports)
}

// peerMatches returns the ways in which a packet can be of a rule's peers.
func (b policyBuilder) peerMatches(r policy.Rule, peer uint32) (matches []fragment) {
	if r.AnyPeer {
		return []fragment{nil}
	}
	for _, group := range r.Groups {
		matches = append(matches, rule(loadAddress(peer, first), b.inGroup(group)))
	}
	if len(r.Blocks) == 0 {
		return matches
	}
	inBlocks := rule(loadAddress(peer, first), b.inBlocks(r.Blocks))
	if peer == source {
		return append(matches, inBlocks)
	}
	// The kubernetes Service may lead to loopback or to the gateway. Policies know those by the node's address.
	loopback := within(destination, netip.PrefixFrom(localhost(), 8))
	if slices.ContainsFunc(r.Blocks, func(block policy.Block) bool { return block.Contains(b.cfg.Address) }) {
		return append(matches, inBlocks, loopback, b.toNameserver())
	}
	return append(matches, rule(not(loopback), inBlocks))
}

func (b policyBuilder) inGroup(name string) fragment {
	group, done := b.sets[name]
	if !done {
		group = policySet{key: nftables.TypeIPAddr, elements: map[element]bool{}}
		for _, pod := range b.share.Groups[name] {
			if addr, ok := b.address(pod); ok {
				group.elements[element{key: addressKey(addr)}] = true
			}
		}
	}
	return b.lookUp(name, group)
}

// inBlocks names a set for its content, so that one is never edited. Its elements only make sense in pairs.
func (b policyBuilder) inBlocks(blocks []policy.Block) fragment {
	s, content := policySet{key: nftables.TypeIPAddr, intervals: true, elements: map[element]bool{}}, sha256.New()
	for _, block := range blocks {
		s.elements[element{key: addressKey(block.First)}] = true
		if end := block.Last.Next(); end.IsValid() {
			s.elements[element{key: addressKey(end), end: true}] = true
		}
		_, _ = content.Write([]byte(addressKey(block.First, block.Last)))
	}
	return b.lookUp(fmt.Sprintf("blocks/%.16x", content.Sum(nil)), s)
}

// address is false for a pod of this node that is not attached.
func (b policyBuilder) address(pod policy.Pod) (netip.Addr, bool) {
	if pod.UID == "" {
		return pod.Address, pod.Address.Is4()
	}
	addr, ok := b.pods[pod.UID]
	return addr, ok
}

func fromEdge() fragment {
	mark := native(process.Mark)
	return rule(fragment{&expr.Meta{Key: expr.MetaKeyMARK, Register: first}}, bits(mark, native(0)), equals(mark))
}
