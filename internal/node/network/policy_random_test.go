//go:build linux

package network

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/edge/process"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

var (
	policySeed   = flag.Uint64("policy-seed", 1, "the seed of the random policies")
	policyRounds = flag.Int("policy-rounds", 100, "how often they are changed")
)

// TestRandomPoliciesAgainstAPlainEvaluation changes policies, labels and pods, and each time sends
// packets between every two parties, by every way, to see that just those arrive which the model allows.
func TestRandomPoliciesAgainstAPlainEvaluation(t *testing.T) {
	w := newWorld(t, generator{rand.New(rand.NewPCG(*policySeed, 0))})
	conn, outcomes := w.policies.conn, map[bool]int{}
	for round := range *policyRounds {
		for range 1 + w.IntN(3) {
			w.change()
		}
		w.settle()
		attempts := w.attempts()
		for _, a := range attempts {
			outcomes[a.allowed]++
		}
		if wrong := try(attempts); len(wrong) > 0 {
			t.Fatalf("-policy-seed %d, round %d: %d wrong, such as %q\n%s", *policySeed, round, len(wrong), wrong[:min(len(wrong), 10)],
				must(yaml.Marshal([]any{w.namespaces, w.stored, slices.Collect(w.store.Durable().List("pods", ""))})))
		}
	}
	t.Logf("%d connections were allowed, and %d denied", outcomes[true], outcomes[false])
	if outcomes[false] < outcomes[true]/10 || outcomes[true] < outcomes[false]/10 {
		t.Error("the policies were too one-sided to show much")
	}

	w.stop()
	if w.policies.conn != conn {
		t.Error("the kernel refused an edit, and the table was rewritten")
	}
	edited, handle := kernelState(), nextHandle(must(nftables.New()), policyTableRef())
	w.start()
	// A table that is replaced, which can let a packet slip, numbers its rules anew.
	if diff := cmp.Diff(kernelState(), edited); diff != "" || w.nextPolicyHandle() < handle {
		t.Errorf("a start must keep the table, and leave it as it was (-started +edited):\n%s", diff)
	}
	w.stop()
	check(removeRules())
	w.start()
	if diff := cmp.Diff(kernelState(), edited); diff != "" {
		t.Errorf("-new +edited:\n%s", diff)
	}
}

// A world has pods on the node, pods and an edge on another, and a machine outside.
type world struct {
	*node
	model
	generator
	pods, clients, servers []*party
	outsider               *party
	made                   int
}

func newWorld(t *testing.T, g generator) *world {
	outside := addNeighbour(t)
	w := &world{node: startNode(t), generator: g, model: model{map[string]map[string]string{}, map[string]*networkingv1.NetworkPolicy{}}}
	for _, name := range []string{"x", "y", "kube-system"} {
		w.labelNamespace(name)
	}
	w.store.Put(nodeObject("one", "10.244.0.0/24", ""), nodeObject("two", "10.244.1.0/24", ""))
	far := addOtherNode(t, 5)
	for i := range 8 {
		p := &party{name: fmt.Sprint("pod", i), local: i < 5, place: far, addr: netip.AddrFrom4([4]byte{10, 244, 1, byte(i - 3)})}
		if p.local {
			p.place = newPlace(t)
		}
		w.replacePod(p)
		w.pods = append(w.pods, p)
	}
	system := func(app string, ports ...corev1.ContainerPort) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Labels: map[string]string{"k8s-app": app}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Ports: ports}}},
		}
	}
	gateway := w.Nameserver()
	w.outsider = &party{name: "outsider", place: outside, addr: netip.MustParseAddr("192.0.2.2")}
	host := &party{name: "node", addr: netip.MustParseAddr("192.0.2.1"), node: true}
	w.clients = append(slices.Clone(w.pods), host,
		&party{name: "edge", addr: gateway, pod: system("wherry-edge"), mark: process.Mark},
		&party{name: "far edge", place: far, addr: netip.MustParseAddr("10.244.1.1"), pod: system("wherry-edge")},
		&party{name: "far node", place: far, addr: netip.MustParseAddr("10.244.1.0")},
	)
	w.servers = append(slices.Clone(w.pods), host, w.outsider)
	for _, s := range w.servers {
		s.listen(t)
	}
	w.servers = append(w.servers, &party{name: "dns", addr: gateway, pod: system("kube-dns",
		corev1.ContainerPort{Name: "dns", Protocol: "UDP", ContainerPort: 53},
		corev1.ContainerPort{Name: "dns-tcp", Protocol: "TCP", ContainerPort: 53},
	)})
	return w
}

// addOtherNode stands for the far end of the tunnel, with the first addresses of 10.244.1.0/24. It enforces nothing.
func addOtherNode(t testing.TB, addresses byte) place {
	const name = linkPrefix + "-far"
	far := newPlace(t)
	ns := must(netns.GetFromPath(string(far)))
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = name, podInterface, netlink.NsFd(ns)
	check(netlink.LinkAdd(veth))
	check(ns.Close())
	t.Cleanup(func() { check(deleteLink(name)) })
	route := func(link netlink.Link, to string) {
		check(netlink.LinkSetUp(link))
		check(netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: toIPNet(netip.MustParsePrefix(to))}))
	}
	route(veth, "10.244.1.0/24")
	check(enable("net/ipv4/conf/" + name + "/proxy_arp"))
	far.do(func() {
		link := must(netlink.LinkByName(podInterface))
		for i := range addresses {
			check(netlink.AddrAdd(link, &netlink.Addr{IPNet: single(netip.AddrFrom4([4]byte{10, 244, 1, i}))}))
		}
		route(link, "10.244.0.0/24")
	})
	return far
}

// listen answers on ports 80 to 82. A pod of the node keeps its sockets when it gets another address.
func (p *party) listen(t testing.TB) {
	addr := p.addr
	if p.local {
		addr = netip.IPv4Unspecified()
	}
	p.place.do(func() {
		for port := uint16(80); port <= 82; port++ {
			address := netip.AddrPortFrom(addr, port).String()
			serveLines(t, must(net.Listen("tcp4", address)), p.name)
			serveDatagrams(t, must(net.ListenPacket("udp4", address)), p.name)
		}
	})
}

func (w *world) labelNamespace(name string) {
	w.namespaces[name] = w.labels()
	w.store.Put(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: w.namespaces[name]}})
}

// replacePod puts a new pod in a party's place. On the node it has a host port, and a Service with a node port.
func (w *world) replacePod(p *party) {
	if p.pod != nil {
		check(w.Detach(p.pod.UID))
		w.store.Delete(p.pod)
	}
	w.made++
	p.pod = &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pick(w.generator, "x", "y"), Name: p.name, UID: types.UID(fmt.Sprint(w.made)), Labels: w.labels(),
		},
		Spec: corev1.PodSpec{NodeName: "two", Containers: []corev1.Container{{Ports: w.namedPorts()}}},
	}
	if p.local {
		p.pod.Spec.NodeName = "one"
		ports := &p.pod.Spec.Containers[0].Ports
		*ports = append(*ports, corev1.ContainerPort{Protocol: "TCP", ContainerPort: 82, HostPort: 9000 + p.number()})
		w.store.Put(p.pod)
		p.addr = must(w.Attach(p.pod, string(p.place)))
	}
	p.pod.Status.PodIP = p.addr.String()
	svc := objectstest.Service(p.name, fmt.Sprint("10.96.1.", p.number()))
	svc.Spec.Ports[0].NodePort = 30000 + p.number()
	set := objectstest.Slice(p.name, objectstest.Endpoint(p.name, p.addr))
	set.Ports[0].Port, set.Ports[1].Port = new(int32(81)), new(int32(81))
	w.store.Put(p.pod, svc, set)
}

func (p *party) number() int32 { return int32(p.name[len("pod")] - '0') }

func (w *world) change() {
	p, policy := pick(w.generator, w.pods...), w.policy(pick(w.generator, "x", "y"))
	key := policy.Namespace + "/" + policy.Name
	switch n := w.IntN(12); {
	case n < 5:
		w.stored[key] = policy
		w.store.Put(policy)
	case n < 8 && w.stored[key] != nil:
		delete(w.stored, key)
		w.store.Delete(policy)
	case n < 9:
		p.pod.Labels = w.labels()
		w.store.Put(p.pod)
	case n < 11:
		w.labelNamespace(pick(w.generator, "x", "y", "kube-system"))
	default:
		w.replacePod(p)
	}
}

// An attempt is one connection, or one datagram and its answer.
type attempt struct {
	from     *party
	to       netip.AddrPort
	protocol corev1.Protocol
	allowed  bool
}

func (w *world) attempts() (all []attempt) {
	add := func(from, to *party, protocol corev1.Protocol, port int32, dialled netip.Addr, dialledPort int32) {
		all = append(all, attempt{from, netip.AddrPortFrom(dialled, uint16(dialledPort)), protocol, w.allows(from, to, protocol, port)})
	}
	for _, to := range w.servers {
		isPod, ports := slices.Contains(w.pods, to), []int32{80, 81, 82}
		if to.name == "dns" {
			ports = []int32{53}
		}
		for _, from := range w.clients {
			for _, protocol := range []corev1.Protocol{"TCP", "UDP"} {
				for _, port := range ports {
					if from != to && (from.local || to.local) {
						add(from, to, protocol, port, to.addr, port)
					}
				}
				if from.local && isPod {
					add(from, to, protocol, 81, netip.AddrFrom4([4]byte{10, 96, 1, byte(to.number())}), 80)
				}
			}
		}
		if to.local {
			for _, from := range []*party{w.outsider, w.pods[0]} {
				add(from, to, "TCP", 81, w.Address(), 30000+to.number())
				add(from, to, "TCP", 82, w.Address(), 9000+to.number())
			}
		}
	}
	return all
}

// question is for the name server, and does for the others.
const question = "\x00\x01\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x07cluster\x05local\x00\x00\x01\x00\x01"

func (a attempt) begin() (fd int) {
	kind := map[corev1.Protocol]int{"TCP": unix.SOCK_STREAM, "UDP": unix.SOCK_DGRAM}[a.protocol]
	a.from.place.do(func() { fd = must(unix.Socket(unix.AF_INET, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)) })
	check(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, a.from.mark))
	check(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})) // so that no flow lingers
	check(unix.Bind(fd, &unix.SockaddrInet4{Addr: a.from.addr.As4()}))
	_ = unix.Connect(fd, &unix.SockaddrInet4{Addr: a.to.Addr().As4(), Port: int(a.to.Port())}) // A failure shows as no answer.
	if a.protocol == "UDP" {
		_, _ = unix.Write(fd, []byte(question))
	}
	return fd
}

func (a attempt) answered(fd int) bool {
	if a.protocol == "UDP" {
		n, _, _ := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK)
		return n > 0
	}
	_, err := unix.Getpeername(fd)
	return err == nil
}

// try makes the attempts, and describes those that go otherwise. It begins with the
// ones to be denied, so that they have had their chance once the others are answered.
func try(attempts []attempt) (wrong []string) {
	sockets := make([]int, len(attempts))
	for _, allowed := range []bool{false, true} {
		for i, a := range attempts {
			if a.allowed == allowed {
				sockets[i] = a.begin()
			}
		}
	}
	deadline := time.Now().Add(patience)
	for i, a := range attempts {
		for a.allowed && !a.answered(sockets[i]) && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
	}
	for i, a := range attempts {
		if a.answered(sockets[i]) != a.allowed {
			wrong = append(wrong, fmt.Sprintf("%s to %s %s: want allowed=%t", a.from.name, a.protocol, a.to, a.allowed))
		}
		check(unix.Close(sockets[i]))
	}
	return wrong
}
