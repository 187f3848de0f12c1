//go:build linux

package network

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

// withServices restarts the node with that many Services, s0 at 10.96.1.0 and up.
func (n *node) withServices(count int, e discoveryv1.Endpoint) {
	n.stop()
	for i := range count {
		svc := objectstest.Service(fmt.Sprint("s", i), fmt.Sprintf("10.96.%d.%d", 1+i/256, i%256))
		svc.Spec.Ports = svc.Spec.Ports[:1]
		n.store.Put(svc, objectstest.Slice(svc.Name, e))
	}
	n.start()
	n.put(objectstest.Slice("s0", e))
}

// nextHandle returns the number that the kernel gives to the next thing made in
// the table. Every chain and rule written takes one.
func (n *node) nextHandle() uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return nextHandle(n.table.conn, n.table.table) // a change by any other connection would be undone
}

func nextHandle(conn *nftables.Conn, table *nftables.Table) uint64 {
	probe := &nftables.Chain{Table: table, Name: "probe"}
	conn.AddRule(&nftables.Rule{Table: probe.Table, Chain: conn.AddChain(probe), Exprs: accept()})
	check(conn.Flush())
	handle := must(conn.GetRules(probe.Table, probe))[0].Handle
	conn.DelChain(probe)
	check(conn.Flush())
	return handle
}

func TestOneChangeAmong5000ServicesWritesOneRule(t *testing.T) {
	n := startNode(t)
	a, b := n.addPod("a"), n.addPod("b")
	n.withServices(5000, a.endpoint)
	before := n.nextHandle()
	n.put(objectstest.Slice("s7", b.endpoint))
	const probe = 2
	if written := n.nextHandle() - before - probe; written != 1 {
		t.Errorf("%d rules were written, want 1", written)
	}
	machine.expect(t, "tcp", "10.96.1.7:80", "b 10.244.0.1")
	machine.expect(t, "tcp", "10.96.20.135:80", "a 10.244.0.1")
}

func BenchmarkEndpointChange(b *testing.B) {
	for _, services := range []int{1, 5000} {
		b.Run(fmt.Sprint(services, " services"), func(b *testing.B) {
			n := startNode(b)
			pods := []*pod{n.addPod("a"), n.addPod("b")}
			n.withServices(services, pods[1].endpoint)
			for i := 0; b.Loop(); i++ {
				n.put(objectstest.Slice("s0", pods[i%2].endpoint))
			}
		})
	}
}

func TestEditsLeadToTheSameTableAsARewrite(t *testing.T) {
	n := startNode(t)
	random := rand.New(rand.NewPCG(1, 2))
	maybe := func() bool { return random.IntN(2) == 0 }
	conn := n.table.conn
	for range 150 {
		i := random.IntN(5)
		svc := objectstest.Service(fmt.Sprint("s", i), fmt.Sprint("10.96.0.", 10+i))
		svc.Spec.Ports = svc.Spec.Ports[random.IntN(2):]
		svc.Spec.Ports[0].NodePort = int32(random.IntN(3) * 15000)
		if maybe() {
			svc.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
			svc.Spec.LoadBalancerSourceRanges = []string{"192.0.2.0/24", "0.0.0.0/0", "2001:db8::/32"}[random.IntN(3):]
		}
		if maybe() {
			svc.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
			svc.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
		}
		if maybe() {
			svc.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "192.0.2.1"}}
		}
		set := objectstest.Slice(svc.Name)
		for j := range random.IntN(4) {
			set.Endpoints = append(set.Endpoints, objectstest.Endpoint("p", netip.AddrFrom4([4]byte{10, 244, 0, byte(2 + j)})))
		}
		if objects := []store.Object{svc, set}[random.IntN(2):]; random.IntN(5) == 0 {
			n.store.Delete(objects...)
		} else {
			n.store.Put(objects...)
		}
		if maybe() {
			n.settle()
		}
	}
	n.put(objectstest.Slice("last"))
	n.stop()
	if n.table.conn != conn {
		t.Error("the kernel refused an edit, and the table was rewritten")
	}
	edited := kernelState()
	check(Reset(n.cfg.Owner))
	n.start()
	if diff := cmp.Diff(kernelState(), edited); diff != "" {
		t.Errorf("-rewritten +edited:\n%s", diff)
	}
}
