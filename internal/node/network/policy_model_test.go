//go:build linux

package network

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// A model evaluates policies as the API's comments describe them, one connection at a time.
// It shares no code with the compiler.
type model struct {
	namespaces map[string]map[string]string // their labels
	stored     map[string]*networkingv1.NetworkPolicy
}

// A party is one end of a connection.
type party struct {
	name  string
	place place
	addr  netip.Addr
	pod   *corev1.Pod // as selectors see it, if they do
	local bool        // it is a pod of the node under test
	node  bool        // it is that node itself
	mark  int
}

func (m *model) allows(from, to *party, protocol corev1.Protocol, port int32) bool {
	out := !from.local || m.allowsOneWay(networkingv1.PolicyTypeEgress, from, to, to, protocol, port)
	in := !to.local || from.node || m.allowsOneWay(networkingv1.PolicyTypeIngress, to, from, to, protocol, port)
	return out && in
}

func (m *model) allowsOneWay(direction networkingv1.PolicyType, subject, other, server *party, protocol corev1.Protocol, port int32) bool {
	isolated := false
	for _, p := range m.stored {
		selects := p.Namespace == subject.pod.Namespace && labelsMatch(&p.Spec.PodSelector, subject.pod.Labels)
		if !selects || !slices.Contains(p.Spec.PolicyTypes, direction) {
			continue
		}
		isolated = true
		rules := p.Spec.Ingress
		if direction == networkingv1.PolicyTypeEgress {
			rules = nil
			for _, r := range p.Spec.Egress {
				rules = append(rules, networkingv1.NetworkPolicyIngressRule{From: r.To, Ports: r.Ports})
			}
		}
		for _, r := range rules {
			peerOK, portOK := len(r.From) == 0, len(r.Ports) == 0
			for _, peer := range r.From {
				peerOK = peerOK || m.peerMatches(p.Namespace, peer, other)
			}
			for _, allowed := range r.Ports {
				portOK = portOK || *allowed.Protocol == protocol && portMatches(allowed, server.pod, port)
			}
			if peerOK && portOK {
				return true
			}
		}
	}
	return !isolated
}

func (m *model) peerMatches(namespace string, peer networkingv1.NetworkPolicyPeer, other *party) bool {
	switch {
	case peer.IPBlock != nil:
		inside := func(addr netip.Addr) bool {
			holds := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(addr) }
			return holds(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, holds)
		}
		// A block with the node's address stands for its gateway too.
		return inside(other.addr) || other.name == "dns" && inside(netip.MustParseAddr("192.0.2.1"))
	case other.pod == nil:
		return false
	case peer.NamespaceSelector == nil:
		return other.pod.Namespace == namespace && labelsMatch(peer.PodSelector, other.pod.Labels)
	}
	return labelsMatch(peer.NamespaceSelector, m.namespaces[other.pod.Namespace]) && labelsMatch(peer.PodSelector, other.pod.Labels)
}

func portMatches(allowed networkingv1.NetworkPolicyPort, server *corev1.Pod, port int32) bool {
	switch {
	case allowed.Port == nil:
		return true
	case allowed.EndPort != nil:
		return allowed.Port.IntVal <= port && port <= *allowed.EndPort
	case allowed.Port.Type == intstr.Int:
		return allowed.Port.IntVal == port
	}
	return server != nil && slices.ContainsFunc(server.Spec.Containers[0].Ports, func(p corev1.ContainerPort) bool {
		return p.Name == allowed.Port.StrVal && p.Protocol == *allowed.Protocol && p.ContainerPort == port
	})
}

func labelsMatch(s *metav1.LabelSelector, labels map[string]string) bool {
	if s == nil {
		return true
	}
	for key, value := range s.MatchLabels {
		if labels[key] != value {
			return false
		}
	}
	for _, e := range s.MatchExpressions {
		value, has := labels[e.Key]
		listed := has && slices.Contains(e.Values, value)
		if !map[metav1.LabelSelectorOperator]bool{"In": listed, "NotIn": !listed, "Exists": has, "DoesNotExist": !has}[e.Operator] {
			return false
		}
	}
	return true
}

// A generator makes random policies, from few enough parts that they often match.
type generator struct{ *rand.Rand }

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func upTo[T any](g generator, most int, one func() T) (list []T) {
	for range g.IntN(most + 1) {
		list = append(list, one())
	}
	return list
}

func (g generator) labels() map[string]string {
	return pick(g, []map[string]string{nil, {"k8s-app": "a"}, {"k8s-app": "b"}, {"k8s-app": "a", "tier": "a"}}...)
}

func (g generator) selector() *metav1.LabelSelector {
	key, value := pick(g, "k8s-app", "k8s-app", "tier"), pick(g, "a", "a", "b", "kube-dns", "wherry-edge")
	e := metav1.LabelSelectorRequirement{Key: key, Operator: pick[metav1.LabelSelectorOperator](g, "In", "NotIn", "Exists", "DoesNotExist")}
	if e.Operator == "In" || e.Operator == "NotIn" {
		e.Values = []string{value, "b"}
	}
	return pick(g, &metav1.LabelSelector{}, &metav1.LabelSelector{MatchLabels: map[string]string{key: value}},
		&metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{e}})
}

func (g generator) peer() networkingv1.NetworkPolicyPeer {
	around := netip.MustParseAddr(pick(g, "10.244.0.3", "10.244.0.5", "10.244.1.2", "192.0.2.2"))
	size := pick(g, 0, 8, 24, 29, 30, 31)
	block := &networkingv1.IPBlock{CIDR: must(around.Prefix(size)).String()}
	block.Except = upTo(g, 3, func() string {
		near := around.As4()
		near[3] ^= byte(g.IntN(min(8, 1<<(32-size))))
		return must(netip.AddrFrom4(near).Prefix(max(size+1, pick(g, 16, 30, 32, 32)))).String()
	})
	return pick(g, []networkingv1.NetworkPolicyPeer{
		{PodSelector: g.selector()}, {NamespaceSelector: g.selector()}, {PodSelector: g.selector(), NamespaceSelector: g.selector()},
		{IPBlock: block}, {IPBlock: block}, {IPBlock: &networkingv1.IPBlock{CIDR: "::/0"}},
	}...)
}

func (g generator) port() networkingv1.NetworkPolicyPort {
	number := pick[int32](g, 53, 79, 80, 81, 82)
	port := pick(g, []networkingv1.NetworkPolicyPort{
		{}, {Port: new(intstr.FromInt32(number))}, {Port: new(intstr.FromInt32(number)), EndPort: new(number + pick[int32](g, 0, 1, 300))},
		{Port: new(intstr.FromString(pick(g, "web", "web", "admin", "dns", "dns-tcp")))},
	}...)
	port.Protocol = new(pick[corev1.Protocol](g, "TCP", "TCP", "UDP", "UDP", "SCTP"))
	return port
}

func (g generator) namedPorts() (ports []corev1.ContainerPort) {
	for _, name := range []string{"web", "admin"} {
		protocol := pick[corev1.Protocol](g, "TCP", "UDP")
		ports = append(ports, corev1.ContainerPort{Name: name, Protocol: protocol, ContainerPort: 80 + g.Int32N(3)})
	}
	return ports
}

func (g generator) policy(namespace string) *networkingv1.NetworkPolicy {
	p := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint("p", g.IntN(3))}}
	p.Spec.PodSelector = *g.selector()
	p.Spec.PolicyTypes = pick(g, [][]networkingv1.PolicyType{{"Ingress"}, {"Egress"}, {"Ingress", "Egress"}}...)
	p.Spec.Ingress = upTo(g, 3, func() networkingv1.NetworkPolicyIngressRule {
		return networkingv1.NetworkPolicyIngressRule{From: upTo(g, 3, g.peer), Ports: upTo(g, 3, g.port)}
	})
	p.Spec.Egress = upTo(g, 3, func() networkingv1.NetworkPolicyEgressRule {
		return networkingv1.NetworkPolicyEgressRule{To: upTo(g, 3, g.peer), Ports: upTo(g, 3, g.port)}
	})
	return p
}
