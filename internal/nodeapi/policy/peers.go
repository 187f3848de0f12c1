package policy

import (
	"encoding/json"
	"iter"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// The name server and the edge are no pods. Selectors see each as a pod of kube-system with this one label.
const (
	appLabel   = "k8s-app"
	nameServer = "kube-dns"
)

// peers leaves out the pods that have no address of their own. It believes no address outside the range of the pod's node.
func (c *compiler) peers(pods iter.Seq[*corev1.Pod]) iter.Seq2[Pod, *corev1.Pod] {
	return func(yield func(Pod, *corev1.Pod) bool) {
		for pod := range pods {
			var peer Pod
			switch addr, _ := netip.ParseAddr(pod.Status.PodIP); {
			case pod.Spec.HostNetwork || objects.PodFinished(pod):
				continue
			case pod.Spec.NodeName == c.node:
				peer.UID = pod.UID
			case c.ranges[pod.Spec.NodeName].Contains(addr):
				peer.Address = addr
			default:
				continue
			}
			if !yield(peer, pod) {
				return
			}
		}
	}
}

// group adds the pods that a peer of a namespace's policy selects, and returns their name. Equal peers have one group.
func (c *compiler) group(namespace string, peer networkingv1.NetworkPolicyPeer) string {
	key, _ := json.Marshal(peer) // nothing in it can fail
	if peer.NamespaceSelector == nil {
		key = append(key, namespace...)
	}
	name := "pods/" + digest(key)
	if _, done := c.Groups[name]; done {
		return name
	}
	namespaces := []string{namespace}
	if peer.NamespaceSelector != nil {
		namespaces = nil
		for ns := range matching(peer.NamespaceSelector, kinds.Namespaces.List(c.state, "")) {
			namespaces = append(namespaces, ns.Name)
		}
	}
	c.Groups[name] = nil
	for _, namespace := range namespaces {
		for pod := range c.peers(matching(peer.PodSelector, kinds.Pods.List(c.state, namespace))) {
			c.Groups[name] = append(c.Groups[name], pod)
		}
	}
	return name
}

// selectorOf takes no selector to mean everything, as a peer does.
func selectorOf(s *metav1.LabelSelector) labels.Selector {
	if s == nil {
		return labels.Everything()
	}
	selector, err := metav1.LabelSelectorAsSelector(s)
	if err != nil { // Validation has refused any such.
		return labels.Nothing()
	}
	return selector
}

func selects(s *metav1.LabelSelector, set labels.Set) bool { return selectorOf(s).Matches(set) }

func matching[T metav1.Object](s *metav1.LabelSelector, all iter.Seq[T]) iter.Seq[T] {
	selector := selectorOf(s)
	return func(yield func(T) bool) {
		all(func(obj T) bool { return !selector.Matches(labels.Set(obj.GetLabels())) || yield(obj) })
	}
}

// selectsSystem reports whether a rule of a namespace's policy has a selector for one of Wherry's own parts.
func (c *compiler) selectsSystem(namespace string, w written, app string) bool {
	system := kinds.Namespaces.Get(c.state, "", metav1.NamespaceSystem)
	return slices.ContainsFunc(w.peers, func(peer networkingv1.NetworkPolicyPeer) bool {
		inNamespace := namespace == metav1.NamespaceSystem
		if peer.NamespaceSelector != nil {
			inNamespace = system != nil && selects(peer.NamespaceSelector, system.Labels)
		}
		return peer.IPBlock == nil && inNamespace && selects(peer.PodSelector, labels.Set{appLabel: app})
	})
}

// addEdge admits every node's edge to an ingress rule that selects it.
func (c *compiler) addEdge(r *Rule, namespace string, w written) {
	const group = "edge"
	if !c.selectsSystem(namespace, w, names.Edge) {
		return
	}
	r.Groups = append(r.Groups, group)
	if c.Groups[group] == nil {
		c.Groups[group] = c.edges()
	}
}

// edges returns the nodes' gateways, from which their edges connect.
func (c *compiler) edges() (edges []Pod) {
	for _, node := range slices.Sorted(maps.Keys(c.ranges)) {
		edges = append(edges, Pod{Address: c.ranges[node].Addr().Next()})
	}
	return edges
}

// nameServerProtocols returns those by which an egress rule allows DNS. The name server is in no
// group, because its address is the node's, whose other ports a selector must not open.
func (c *compiler) nameServerProtocols(namespace string, w written) (allowed []corev1.Protocol) {
	if len(w.peers) > 0 && !c.selectsSystem(namespace, w, nameServer) {
		return nil
	}
	for _, served := range []corev1.ContainerPort{
		{Name: "dns", Protocol: corev1.ProtocolUDP}, {Name: "dns-tcp", Protocol: corev1.ProtocolTCP}, // as CoreDNS names them
	} {
		if len(w.ports) == 0 || slices.ContainsFunc(w.ports, func(port networkingv1.NetworkPolicyPort) bool {
			if numbers, ok := numbered(port); ok {
				return numbers.Protocol == served.Protocol && numbers.First <= 53 && 53 <= numbers.Last
			}
			return protocolOf(port) == served.Protocol && port.Port.StrVal == served.Name
		}) {
			allowed = append(allowed, served.Protocol)
		}
	}
	return allowed
}
