package policy

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

// FuzzBlocks takes blocks that are parted by semicolons, each with its exceptions after it.
func FuzzBlocks(f *testing.F) {
	f.Add("0.0.0.0/0 10.0.0.0/8 10.1.0.0/16 255.255.255.255/32;10.1.2.0/24")
	f.Add("10.0.0.0/24 10.0.0.0/25 10.0.0.128/25;10.0.1.7/24;10.0.2.0/24 11.0.0.0/8 9.0.0.0/8")
	f.Add("::/0;10.0.0.0/8 bad;::ffff:10.0.0.0/104")
	f.Fuzz(func(t *testing.T, text string) {
		var peers []networkingv1.NetworkPolicyPeer
		var readable [][]netip.Prefix
		var samples []netip.Addr
		for block := range strings.SplitSeq(text, ";") {
			words := strings.Split(block, " ")
			peers = append(peers, networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: words[0], Except: words[1:]}})
			var prefixes []netip.Prefix
			for _, word := range words {
				if p, err := netip.ParsePrefix(word); err == nil && p.Addr().Is4() {
					prefixes, samples = append(prefixes, p), append(samples, p.Masked().Addr(), p.Masked().Addr().Prev())
				}
			}
			if len(prefixes) == len(words) {
				readable = append(readable, prefixes)
			}
		}
		blocks := blocksOf(peers)
		for i, b := range blocks {
			if b.Last.Less(b.First) || i > 0 && !blocks[i-1].Last.Less(b.First.Prev()) {
				t.Fatalf("%v are out of order, or touch", blocks)
			}
			samples = append(samples, b.First, b.Last, b.Last.Next())
		}
		for _, addr := range samples {
			holds := func(p netip.Prefix) bool { return p.Contains(addr) }
			want := slices.ContainsFunc(readable, func(p []netip.Prefix) bool { return holds(p[0]) && !slices.ContainsFunc(p[1:], holds) })
			if got := slices.ContainsFunc(blocks, func(b Block) bool { return b.Contains(addr) }); got != want {
				t.Errorf("%v hold %s: %t, want %t", blocks, addr, got, want)
			}
		}
	})
}

func podOn(node, name, address string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: objectstest.Meta(name), Spec: corev1.PodSpec{NodeName: node}, Status: corev1.PodStatus{PodIP: address}}
}

func ingressPolicy(name string, rules ...networkingv1.NetworkPolicyIngressRule) *networkingv1.NetworkPolicy {
	return &networkingv1.NetworkPolicy{
		ObjectMeta: objectstest.Meta(name),
		Spec:       networkingv1.NetworkPolicySpec{PolicyTypes: []networkingv1.PolicyType{ingress}, Ingress: rules},
	}
}

func TestWhichPodsArePeers(t *testing.T) {
	s := objectstest.NewStore(t)
	finished, host, own := podOn("two", "finished", "10.244.1.3"), podOn("one", "host", "192.0.2.1"), podOn("one", "own", "")
	finished.Status.Phase, host.Spec.HostNetwork = corev1.PodSucceeded, true
	ports := func(number int32) []corev1.ContainerPort {
		return []corev1.ContainerPort{{Name: "web", Protocol: corev1.ProtocolTCP, ContainerPort: number}}
	}
	sidecar := corev1.Container{Ports: ports(2), RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}
	own.Spec.InitContainers = []corev1.Container{{Ports: ports(1)}, sidecar}
	s.Put(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "two"}, Spec: corev1.NodeSpec{PodCIDR: "10.244.1.0/24"}},
		podOn("two", "far", "10.244.1.2"), podOn("two", "liar", "10.244.0.9"), podOn("gone", "orphan", "10.244.2.2"), finished, host, own)
	sources := Sources(s.Durable())
	if share := Compile(s.Durable(), "one"); share != nil || slices.Contains(sources, kinds.Pods.Resource()) {
		t.Errorf("with no policy there is the share %v, which follows %v", share, sources)
	}

	s.Put(ingressPolicy("all", networkingv1.NetworkPolicyIngressRule{
		From:  []networkingv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{}}},
		Ports: []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromString("web"))}},
	}))
	share := Compile(s.Durable(), "one")
	r := share.Rules["ingress/default/all"][0]
	if got, want := share.Groups[r.Groups[0]], []Pod{{Address: netip.MustParseAddr("10.244.1.2")}, {UID: "own"}}; !slices.Equal(got, want) {
		t.Errorf("the peers are %v, want %v", got, want)
	}
	named := share.NamedPorts[r.NamedPorts[0]]
	if want := []PodPort{{Pod{UID: "own"}, corev1.ProtocolTCP, 2}}; !slices.Equal(named, want) || len(share.Pods) != 1 {
		t.Errorf("the named port is %v, want the sidecar's, and the node has the pods %v", named, share.Pods)
	}
	if idle := Compile(s.Durable(), "three"); len(idle.Rules)+len(idle.Groups) > 0 {
		t.Errorf("a node with no selected pod is sent %v", idle)
	}
}

func TestAPolicyThatIsTooLargeAllowsNothing(t *testing.T) {
	s := objectstest.NewStore(t)
	long := strings.Repeat("p", 252)
	s.Put(podOn("one", "own", ""),
		ingressPolicy(long+"1", make([]networkingv1.NetworkPolicyIngressRule, maxEntries)...),
		ingressPolicy(long+"2", make([]networkingv1.NetworkPolicyIngressRule, maxEntries+1)...))
	share := Compile(s.Durable(), "one")
	if names := share.Pods["own"].Ingress; len(share.Rules[names[0]]) != maxEntries || len(share.Rules[names[1]]) != 0 {
		t.Errorf("the policies have %d and %d rules", len(share.Rules[names[0]]), len(share.Rules[names[1]]))
	}
}
