//go:build linux

package network

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

func policyOf(name, spec string) *networkingv1.NetworkPolicy {
	p := &networkingv1.NetworkPolicy{ObjectMeta: objectstest.Meta(name)}
	check(yaml.UnmarshalStrict([]byte(spec), &p.Spec))
	return p
}

// guardDB lets only the pods with the label app=web reach those with app=db.
func guardDB() *networkingv1.NetworkPolicy {
	return policyOf("db", `{podSelector: {matchLabels: {app: db}}, policyTypes: [Ingress],
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]}`)
}

// addApp stores a labelled pod before it attaches it, as a cluster does, and waits for nothing.
func (n *node) addApp(name, app string) *pod {
	p := &pod{place: newPlace(n.t), object: &corev1.Pod{ObjectMeta: objectstest.Meta(name)}}
	p.object.Labels, p.object.Spec.NodeName = map[string]string{"app": app}, n.cfg.Node
	n.store.Put(p.object)
	return n.attach(p)
}

func (p *pod) server() string { return p.addr.String() + ":8080" }

func policyState() []string {
	return slices.DeleteFunc(kernelState(), func(line string) bool { return !strings.HasPrefix(line, "chain "+policyTableName) })
}

func TestPoliciesAreInForceAtAttach(t *testing.T) {
	asked := 0
	n := startNode(t, func(c *Config) {
		c.PodRange = netip.MustParsePrefix("10.244.0.0/29")
		c.Peers = func(context.Context, *corev1.Pod) { asked++ }
	})
	n.stop()
	n.Network = must(Open(n.cfg)) // and not run, so that nothing follows the store
	defer func() { check(n.Close()) }()
	other := n.addApp("other", "other")
	if asked > 0 || len(policyState()) > 0 {
		t.Errorf("with no policy, other nodes were asked %d times, and there is %v", asked, policyState())
	}

	n.store.Put(guardDB())
	db, web := n.addApp("db", "db"), n.addApp("web", "web")
	other.expectSilence(t, db.server())
	web.expect(t, "udp", db.server(), "db "+web.addr.String())
	machine.expect(t, "tcp", db.server(), "db 10.244.0.1")
	if asked != 2 {
		t.Errorf("other nodes were asked %d times, want once for each new pod", asked)
	}

	t.Log("another node's new pod has this node catch up")
	web.object.Labels["app"] = "other"
	n.store.Put(web.object)
	brief, cancel := context.WithCancel(t.Context())
	cancel() // The edge is not running, and is not waited for.
	n.Release(brief, farPod(0, "new"))
	web.expectSilence(t, db.server())
	web.object.Labels["app"] = "web"
	n.store.Put(web.object)

	t.Log("the next pod at an address has neither the rights nor the flows of the last")
	flow := must(db.dial("udp", web.server(), patience))
	defer func() { _ = flow.Close() }()
	exchange(flow)
	n.addApp("fourth", "other")
	n.addApp("fifth", "other")
	web.expect(t, "tcp", db.server(), "db "+web.addr.String())
	check(n.Detach(web.object.UID))
	expectError(t, "no free address")(n.Attach(&corev1.Pod{ObjectMeta: objectstest.Meta("early")}, string(newPlace(t))))
	n.store.Delete(web.object)
	heir := &corev1.Pod{ObjectMeta: objectstest.Meta("heir"), Spec: corev1.PodSpec{NodeName: "one"}}
	n.store.Put(heir)
	there := newPlace(t)
	if addr := must(n.Attach(heir, string(there))); addr != web.addr {
		t.Fatalf("the new pod has %s, and not %s", addr, web.addr)
	}
	there.expectSilence(t, db.server())
	there.do(func() {
		reply := must(net.DialUDP("udp", &net.UDPAddr{Port: 8080}, flow.LocalAddr().(*net.UDPAddr)))
		must(reply.Write([]byte("late")))
		check(reply.Close())
	})
	check(flow.SetDeadline(time.Now().Add(150 * time.Millisecond)))
	if _, err := flow.Read(make([]byte, 10)); err == nil {
		t.Error("the new pod reached the database through the old one's flow")
	}
}

func TestPoliciesOutlastTheProcess(t *testing.T) {
	clean := kernelState()
	n := startNode(t)
	n.store.Put(guardDB())
	other, db, web := n.addApp("other", "other"), n.addApp("db", "db"), n.addApp("web", "web")
	holds := func() {
		t.Helper()
		other.expectSilence(t, db.server())
		web.expect(t, "tcp", db.server(), "db "+web.addr.String())
	}

	t.Log("restarts let nothing slip through, and cut nothing off")
	kept, flood := must(web.dial("tcp", db.server(), patience)), must(other.dial("udp", db.server(), patience))
	defer func() { _, _ = kept.Close(), flood.Close() }()
	ctx, enough := context.WithTimeout(t.Context(), patience)
	var load sync.WaitGroup
	load.Go(func() {
		for ctx.Err() == nil {
			_, _ = flood.Write([]byte("hello"))
			if got := exchange(kept); !strings.HasPrefix(got, "db ") {
				t.Errorf("an allowed connection got %q", got)
				return
			}
		}
	})
	for range 5 {
		n.stop()
		holds()
		n.start()
	}
	enough()
	load.Wait()
	check(flood.SetDeadline(time.Now().Add(150 * time.Millisecond)))
	if _, err := flood.Read(make([]byte, 100)); err == nil {
		t.Error("a denied datagram was answered")
	}

	t.Log("what a firewall flushes comes back")
	want, conn := policyState(), &nftables.Conn{}
	conn.FlushTable(policyTableRef())
	check(conn.Flush())
	objectstest.Eventually(t, func() error {
		n.mu.Lock()
		defer n.mu.Unlock()
		if diff := cmp.Diff(want, policyState()); diff != "" {
			return fmt.Errorf("the rules differ:\n%s", diff)
		}
		return nil
	})
	holds()

	t.Log("after a reboot each pod has its address again, in whichever order they start")
	n.stop()
	check(Reset(n.cfg.Owner))
	if diff := cmp.Diff(clean, kernelState()); diff != "" {
		t.Errorf("left by a reset:\n%s", diff)
	}
	n.start()
	n.addApp("new", "other")
	for _, p := range []*pod{web, db, other} {
		if addr := must(n.Attach(p.object, string(p.place))); addr != p.addr {
			t.Errorf("%s has %s, and had %s", p.object.Name, addr, p.addr)
		}
	}
	holds()

	t.Log("a pod that was deleted by force is cut off, and the last policy takes the table with it")
	n.store.Delete(db.object)
	n.settle()
	web.expectSilence(t, db.server())
	n.store.Delete(guardDB())
	n.settle()
	if left := policyState(); len(left) > 0 {
		t.Errorf("with no policy there is %v", left)
	}
}

func TestAShareThatCannotBeEnforcedStartsNoPod(t *testing.T) {
	reports := make(chan error, 10)
	n := startNode(t, func(c *Config) { c.Report = func(err error) { reports <- err } })
	db, other := n.addApp("db", "db"), n.addApp("other", "other")
	feed := func(rules string) {
		share := &policy.Share{Pods: map[types.UID]policy.Isolation{"db": {Ingress: []string{rules}}, "other": {}, "new": {}}}
		check(must(n.store.Update(func(tx *store.Tx) error {
			for key, record := range share.Records() {
				tx.Put(key, record)
			}
			return nil
		})).Wait(t.Context()))
	}
	feed("closed")
	n.settle()
	feed(strings.Repeat("a name that the kernel refuses", 10))
	expectError(t, "the NetworkPolicy rules: ")(nil, <-reports)
	fresh := &corev1.Pod{ObjectMeta: objectstest.Meta("new")}
	expectError(t, "write the NetworkPolicies' nftables rules")(n.Attach(fresh, string(newPlace(t))))
	other.expectSilence(t, db.server())

	feed("closed")
	if err := <-reports; err != nil {
		t.Fatalf("the node did not recover: %v", err)
	}
	must(n.Attach(fresh, string(newPlace(t))))
}

func TestAPolicyEndsOpenConnections(t *testing.T) {
	n := startNode(t)
	db, other := n.addApp("db", "db"), n.addApp("other", "other")
	in, out := must(other.dial("tcp", db.server(), patience)), must(db.dial("tcp", other.server(), patience))
	defer func() { _, _ = in.Close(), out.Close() }()
	exchange(in)
	n.put(guardDB())
	if got := exchange(in); !strings.HasSuffix(got, "connection reset by peer") {
		t.Errorf("a connection that is now denied got %q", got)
	}
	if got := exchange(out); got != "other "+db.addr.String() {
		t.Errorf("a connection from the isolated pod got %q", got)
	}
}

func TestADeniedConnectionWakesNoPod(t *testing.T) {
	n := startNode(t)
	s := n.addSleeper("db")
	s.object.Labels = map[string]string{"app": "db"}
	n.put(s.object, guardDB())
	web, other := n.addApp("web", "web"), n.addApp("other", "other")
	s.awaitIdle()
	s.sleep()
	other.expectSilence(t, s.address)
	s.Collect()
	if used := must(s.InUse()); used || s.Wanted() {
		t.Errorf("after a denied connection, in use: %t, wanted: %t", used, s.Wanted())
	}
	answer := make(chan string)
	go func() { answer <- web.ask("tcp", s.address) }()
	<-s.asked
	s.wake()
	if got := <-answer; got != "db "+web.addr.String() {
		t.Errorf("an allowed connection got %q", got)
	}
}

func TestEgressToTheNode(t *testing.T) {
	addNeighbour(t)
	api, ssh := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", ":2222"))
	serveLines(t, api, "api")
	serveLines(t, ssh, "ssh")
	n := startNode(t, func(c *Config) { c.API = netip.MustParseAddrPort(api.Addr().String()) })
	system := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "kube-system"}}
	system.Labels = map[string]string{corev1.LabelMetadataName: system.Name}
	n.put(system, objectstest.Service("kubernetes", "10.96.0.1"), objectstest.Service("web", "10.96.0.5"))
	web := n.addApp("web", "web")
	allow := func(rule string) { n.put(policyOf("out", `{policyTypes: [Egress], egress: [`+rule+`]}`)) }

	for _, rule := range []string{
		`{to: [{namespaceSelector: {}}]}`,
		`{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [192.0.2.0/24, 10.0.0.0/8]}}]},
  {ports: [{protocol: UDP, port: dns}, {protocol: TCP, port: 53}]}`,
		`{to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}},
  podSelector: {matchLabels: {k8s-app: kube-dns}}}],
  ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]}`,
	} {
		allow(rule)
		web.expectDNS(t, "web.default.svc.cluster.local.")
		for _, address := range []string{"10.96.0.1:80", "10.244.0.1:2222", "192.0.2.1:2222"} {
			web.expectSilence(t, address)
		}
	}
	allow(fmt.Sprintf(`{to: [{ipBlock: {cidr: 192.0.2.1/32}}], ports: [{protocol: TCP, port: %d}]}`, n.cfg.API.Port()))
	web.expect(t, "tcp", "10.96.0.1:80", "api "+web.addr.String())
	web.expectSilence(t, "10.244.0.1:53")
}

func (n *node) nextPolicyHandle() uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return nextHandle(n.policies.conn, policyTableRef())
}

// writes counts the chains, rules and sets that change makes in the policy table.
func (n *node) writes(change func()) uint64 {
	before := n.nextPolicyHandle()
	change()
	const probe = 2
	return n.nextPolicyHandle() - before - probe
}

// withPolicies gives the node one pod that so many policies select, each with peers of its own, and 200 pods elsewhere.
func (n *node) withPolicies(count int) *pod {
	n.store.Put(nodeObject("two", "10.244.1.0/24", ""))
	for i := range 200 {
		n.store.Put(farPod(i, fmt.Sprint("a", i%count)))
	}
	for i := range count {
		n.store.Put(policyOf(fmt.Sprint("p", i), fmt.Sprintf(`{podSelector: {matchLabels: {app: db}}, policyTypes: [Ingress],
  ingress: [{from: [{podSelector: {matchLabels: {app: a%d}}}], ports: [{protocol: TCP, port: 8080}]}]}`, i)))
	}
	return n.addApp("db", "db")
}

func farPod(i int, app string) *corev1.Pod {
	p := &corev1.Pod{ObjectMeta: objectstest.Meta(fmt.Sprint("far", i)), Spec: corev1.PodSpec{NodeName: "two"}}
	p.Labels, p.Status.PodIP = map[string]string{"app": app}, fmt.Sprint("10.244.1.", 2+i)
	return p
}

func TestOnePodsChangeWritesNoOthersRules(t *testing.T) {
	n := startNode(t)
	db := n.withPolicies(100)
	var peer *pod
	if written := n.writes(func() { n.put(farPod(0, "a7"), farPod(200, "a8")); peer = n.addApp("peer", "a9") }); written != 0 {
		t.Errorf("%d rules were written for changes among the peers, want none", written)
	}
	peer.expect(t, "tcp", db.server(), "db "+peer.addr.String())
	const ownChain = 1 + 100 + 4 // itself, a jump to each policy, and the rules that every pod has
	if written := n.writes(func() { n.addApp("second", "db") }); written != ownChain {
		t.Errorf("%d rules were written for a new isolated pod, want %d", written, ownChain)
	}
}

func BenchmarkPeerChange(b *testing.B) {
	for _, policies := range []int{1, 100} {
		b.Run(fmt.Sprint(policies, " policies"), func(b *testing.B) {
			n := startNode(b)
			n.withPolicies(policies)
			for i := 0; b.Loop(); i++ {
				n.mu.Lock()
				updated := n.updated
				n.mu.Unlock()
				n.store.Put(farPod(0, fmt.Sprint("a", 1-i%2)))
				<-updated
			}
		})
	}
}
