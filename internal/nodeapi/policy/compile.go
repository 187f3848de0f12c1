package policy

import (
	"crypto/sha256"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// maxEntries bounds a policy's rules, ports and peers with selectors, together. Each costs the kernel a chain, a rule or a set.
	maxEntries = 1000

	ingress, egress = networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress
)

// Compile returns a node's Share. Its cost grows with the policies that select the node's pods, and the peers that those select.
func Compile(state store.Reader, node string) *Share {
	if !exists(state) {
		return nil
	}
	c := newCompiler(state, node)
	own := map[string][]*corev1.Pod{} // by namespace
	for pod := range kinds.Pods.Find(state, kinds.OnNode(node)) {
		if !pod.Spec.HostNetwork {
			c.Pods[pod.UID] = Isolation{}
			own[pod.Namespace] = append(own[pod.Namespace], pod)
		}
	}
	for namespace, pods := range own {
		for p := range kinds.NetworkPolicies.List(state, namespace) {
			c.addPolicy(p, slices.Collect(matching(&p.Spec.PodSelector, slices.Values(pods))))
		}
	}
	c.resolvePorts()
	return c.Share
}

func exists(state store.Reader) bool {
	for range kinds.NetworkPolicies.List(state, "") {
		return true
	}
	return false
}

// tooLarge reports whether a policy is past maxEntries. Such a one isolates its pods, and allows nothing.
func tooLarge(p *networkingv1.NetworkPolicy) bool {
	entries := 0
	for _, r := range slices.Concat(rulesOf(p, ingress), rulesOf(p, egress)) {
		entries += 1 + len(r.ports)
		for _, peer := range r.peers {
			if peer.IPBlock == nil {
				entries++
			}
		}
	}
	return entries > maxEntries
}

// written is a rule of either direction, as its author wrote it.
type written struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

func rulesOf(p *networkingv1.NetworkPolicy, direction networkingv1.PolicyType) (rules []written) {
	if direction == ingress {
		for _, r := range p.Spec.Ingress {
			rules = append(rules, written{r.From, r.Ports})
		}
		return rules
	}
	for _, r := range p.Spec.Egress {
		rules = append(rules, written{r.To, r.Ports})
	}
	return rules
}

type compiler struct {
	*Share
	state         store.Reader
	node          string
	ranges        map[string]netip.Prefix // of each node's pods
	namedInEgress map[string]bool         // keys of NamedPorts
}

func newCompiler(state store.Reader, node string) *compiler {
	c := &compiler{
		Share: &Share{
			Pods: map[types.UID]Isolation{}, Rules: map[string][]Rule{}, Groups: map[string][]Pod{}, NamedPorts: map[string][]PodPort{},
		},
		state: state, node: node, ranges: map[string]netip.Prefix{}, namedInEgress: map[string]bool{},
	}
	for n := range kinds.Nodes.List(state, "") {
		if pods, err := netip.ParsePrefix(n.Spec.PodCIDR); err == nil && pods.Addr().Is4() {
			c.ranges[n.Name] = pods.Masked()
		}
	}
	return c
}

func (c *compiler) addPolicy(p *networkingv1.NetworkPolicy, pods []*corev1.Pod) {
	for _, direction := range []networkingv1.PolicyType{ingress, egress} {
		if len(pods) == 0 || !slices.Contains(p.Spec.PolicyTypes, direction) {
			continue
		}
		name := rulesName(p, direction)
		for _, pod := range pods {
			isolation := c.Pods[pod.UID]
			if direction == ingress {
				isolation.Ingress = append(isolation.Ingress, name)
			} else {
				isolation.Egress = append(isolation.Egress, name)
			}
			c.Pods[pod.UID] = isolation
		}
		c.Rules[name] = nil
		if tooLarge(p) {
			continue
		}
		for _, w := range rulesOf(p, direction) {
			r := c.rule(p.Namespace, w)
			if direction == ingress {
				c.addEdge(&r, p.Namespace, w)
			} else {
				r.DNS = c.nameServerProtocols(p.Namespace, w)
				for _, port := range r.NamedPorts {
					c.namedInEgress[port] = true
				}
			}
			c.Rules[name] = append(c.Rules[name], r)
		}
	}
}

// rulesName leaves room for a suffix within the 255 bytes of a name in nftables.
func rulesName(p *networkingv1.NetworkPolicy, direction networkingv1.PolicyType) string {
	const longest = 200
	name := strings.ToLower(string(direction)) + "/" + p.Namespace + "/" + p.Name
	if len(name) > longest {
		name = name[:longest] + digest([]byte(name))
	}
	return name
}

func digest(data []byte) string { return fmt.Sprintf("%.16x", sha256.Sum256(data)) }

// rule compiles what is the same in both directions.
func (c *compiler) rule(namespace string, w written) Rule {
	r := Rule{AnyPeer: len(w.peers) == 0, Blocks: blocksOf(w.peers), AnyPort: len(w.ports) == 0}
	for _, peer := range w.peers {
		if peer.IPBlock == nil {
			r.Groups = append(r.Groups, c.group(namespace, peer))
		}
	}
	for _, port := range w.ports {
		if numbers, ok := numbered(port); ok {
			r.Ports = append(r.Ports, numbers)
		} else {
			name := portName(protocolOf(port), port.Port.StrVal)
			r.NamedPorts, c.NamedPorts[name] = append(r.NamedPorts, name), nil
		}
	}
	return r
}

func protocolOf(port networkingv1.NetworkPolicyPort) corev1.Protocol {
	return ptr.Deref(port.Protocol, corev1.ProtocolTCP)
}

// numbered returns the range of a port that has no name.
func numbered(port networkingv1.NetworkPolicyPort) (Ports, bool) {
	if port.Port == nil {
		return Ports{protocolOf(port), 0, math.MaxUint16}, true
	}
	first := port.Port.IntVal
	return Ports{protocolOf(port), uint16(first), uint16(ptr.Deref(port.EndPort, first))}, port.Port.Type == intstr.Int
}

func portName(protocol corev1.Protocol, name string) string {
	return "ports/" + strings.ToLower(string(protocol)) + "/" + name
}

// resolvePorts looks up the rules' port names. A connection comes in only to the node's own pods, and may go out to any.
func (c *compiler) resolvePorts() {
	pods := kinds.Pods.Find(c.state, kinds.OnNode(c.node))
	if len(c.namedInEgress) > 0 {
		pods = kinds.Pods.List(c.state, "")
	}
	for peer, pod := range c.peers(pods) {
		for port := range objects.ServedPorts(pod) {
			name := portName(port.Protocol, port.Name)
			if found, named := c.NamedPorts[name]; named && (pod.Spec.NodeName == c.node || c.namedInEgress[name]) {
				c.NamedPorts[name] = append(found, PodPort{peer, port.Protocol, uint16(port.ContainerPort)})
			}
		}
	}
}
