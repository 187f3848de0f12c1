//go:build linux

package network

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

const refused = "connection refused"

func expectServers(t *testing.T, from place, address string, want ...string) {
	t.Helper()
	if got := slices.Sorted(maps.Keys(from.servers(address))); !slices.Equal(got, want) {
		t.Errorf("%s was answered by %q, want %q", address, got, want)
	}
}

func TestClusterIPOnAMachineWithNoRoutes(t *testing.T) {
	n := startNode(t)
	a, b, client := n.addPod("a"), n.addPod("b"), n.addPod("client")
	if got := n.Address().String(); got != "10.244.0.1" {
		t.Errorf("the node's address is %s, want its gateway", got)
	}
	machine.expect(t, "tcp", "10.244.0.2:8080", "a 10.244.0.1")
	client.expect(t, "tcp", "10.244.0.3:8080", "b 10.244.0.4")

	web := objectstest.Service("web", "10.96.0.5")
	n.put(web, objectstest.Slice("web", a.endpoint))
	for _, network := range []string{"tcp", "udp"} {
		machine.expect(t, network, "10.96.0.5:80", "a 10.244.0.1")
		client.expect(t, network, "10.96.0.5:80", "a 10.244.0.4")
		a.expect(t, network, "10.96.0.5:80", "a 10.244.0.1") // hairpin
		client.expect(t, network, "10.96.0.5:81", refused)
	}

	n.put(objectstest.Slice("web", a.endpoint, b.endpoint))
	expectServers(t, client.place, "10.96.0.5:80", "a", "b")
	n.put(objectstest.Slice("web", objectstest.Terminating(a.endpoint), b.endpoint))
	expectServers(t, client.place, "10.96.0.5:80", "b")
	n.put(objectstest.Slice("web", objectstest.Terminating(a.endpoint)))
	expectServers(t, client.place, "10.96.0.5:80", "a")
	n.put(objectstest.Slice("web"))
	machine.expect(t, "tcp", "10.96.0.5:80", refused)
	client.expect(t, "tcp", "10.96.0.5:80", refused)
}

func TestTrafficFromAndToOtherMachines(t *testing.T) {
	other := addNeighbour(t)
	other.serve(t, "other")
	n := startNode(t)
	a := n.addPod("a", corev1.ContainerPort{Protocol: "TCP", HostPort: 81, ContainerPort: 8080},
		corev1.ContainerPort{Protocol: "UDP", HostIP: "192.0.2.1", HostPort: 82, ContainerPort: 8080})
	a.expect(t, "tcp", "192.0.2.2:8080", "other 192.0.2.1")
	other.expect(t, "tcp", "192.0.2.1:81", "a 192.0.2.2")
	other.expect(t, "udp", "192.0.2.1:82", "a 192.0.2.2")
	machine.expect(t, "tcp", "127.0.0.1:81", "a 10.244.0.1")

	web := objectstest.Service("web", "10.96.0.5")
	web.Spec.Ports[0].NodePort = 30080
	web.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: n.Address().String()}}
	n.put(web, objectstest.Slice("web", a.endpoint))
	other.expect(t, "tcp", "192.0.2.1:30080", "a 192.0.2.2")
	other.expect(t, "tcp", "192.0.2.1:80", "a 192.0.2.2")
	machine.expect(t, "tcp", "127.0.0.1:30080", "a 10.244.0.1")
	a.expect(t, "tcp", "192.0.2.1:30080", "a 10.244.0.1")

	web.Spec.LoadBalancerSourceRanges = []string{"10.244.0.0/16"}
	n.put(web)
	other.expectSilence(t, "192.0.2.1:80")
	a.expect(t, "tcp", "192.0.2.1:80", "a 10.244.0.1")

	// An endpoint outside the cluster must answer through this node.
	n.put(objectstest.Slice("web", objectstest.Endpoint("other", netip.MustParseAddr("192.0.2.2"))))
	other.expect(t, "tcp", "192.0.2.1:30080", "other 192.0.2.1")
	machine.expect(t, "tcp", "10.96.0.5:80", "other 192.0.2.1")

	other.do(func() {
		check(netlink.RouteAdd(&netlink.Route{Dst: toIPNet(netip.MustParsePrefix("10.0.0.0/8")), Gw: net.IP{192, 0, 2, 1}}))
	})
	other.expectSilence(t, "10.244.0.2:8080")
	other.expectSilence(t, "10.96.0.5:80")

	check(n.Detach("a"))
	other.expect(t, "tcp", "192.0.2.1:81", refused)
}

func TestTheOlderServiceKeepsAContestedAddress(t *testing.T) {
	other := addNeighbour(t)
	n := startNode(t)
	older, newer := objectstest.Service("z", "10.96.0.5"), objectstest.Service("a", "10.96.0.6")
	newer.CreationTimestamp.Time = time.Now()
	older.Spec.ExternalIPs = []string{"192.0.2.1", "10.96.0.6"}
	newer.Spec.ExternalIPs = []string{"192.0.2.1"}
	n.put(newer, objectstest.Slice("a", n.addPod("newer").endpoint))
	n.put(older, objectstest.Slice("z", n.addPod("older").endpoint))
	other.expect(t, "tcp", "192.0.2.1:80", "older 192.0.2.2")
	machine.expect(t, "tcp", "10.96.0.6:80", "newer 10.244.0.1")
	n.store.Delete(older)
	n.settle()
	other.expect(t, "tcp", "192.0.2.1:80", "newer 192.0.2.2")
}

func TestPodsReachTheAPIOnLoopbackAndNothingElseThere(t *testing.T) {
	api := must(net.Listen("tcp", "127.0.0.1:0"))
	serveLines(t, api, "api")
	n := startNode(t, func(c *Config) { c.API = addrPortOf(api) })
	a := n.addPod("a")
	n.put(objectstest.Service("kubernetes", "10.96.0.1"))
	a.expect(t, "tcp", "10.96.0.1:80", "api 10.244.0.2")
	machine.expect(t, "tcp", "10.96.0.1:80", "api 10.244.0.1")

	set := objectstest.Slice("web", objectstest.Endpoint("api", addrPortOf(api).Addr()))
	set.Ports[0].Port = new(int32(addrPortOf(api).Port()))
	n.put(objectstest.Service("web", "10.96.0.5"), set)
	a.expect(t, "tcp", "10.96.0.5:80", refused)

	// With no loopback of its own, the pod sends those packets to the node.
	a.do(func() {
		lo := must(netlink.LinkByName("lo"))
		check(netlink.AddrDel(lo, must(netlink.ParseAddr("127.0.0.1/8"))))
		check(enable("net/ipv4/conf/eth0/route_localnet"))
	})
	a.expectSilence(t, api.Addr().String())
}

func addrPortOf(l net.Listener) netip.AddrPort { return netip.MustParseAddrPort(l.Addr().String()) }

func TestAUDPClientFollowsItsEndpoint(t *testing.T) {
	n := startNode(t)
	a, b, client := n.addPod("a"), n.addPod("b"), n.addPod("client")
	web := objectstest.Service("web", "10.96.0.5")
	web.Spec.Ports[1].NodePort = 30080
	n.put(web)
	for _, address := range []string{"10.96.0.5:80", "10.244.0.1:30080"} {
		flow := must(client.dial("udp", address, patience))
		for _, p := range []*pod{a, b, a} {
			n.put(objectstest.Slice("web", p.endpoint))
			if got, want := exchange(flow), p.object.Name+" 10.244.0.4"; got != want {
				t.Errorf("%s: got %q, want %q", address, got, want)
			}
		}
		check(flow.Close())
	}
}

func TestSessionAffinityLastsThroughChangesAndRestarts(t *testing.T) {
	n := startNode(t)
	pods := map[string]*pod{"a": n.addPod("a"), "b": n.addPod("b"), "c": n.addPod("c")}
	web := objectstest.Service("web", "10.96.0.5")
	web.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	n.put(web, objectstest.Slice("web", pods["c"].endpoint))
	expectServers(t, machine, "10.96.0.5:80", "c")
	n.put(objectstest.Slice("web", pods["a"].endpoint, pods["b"].endpoint, pods["c"].endpoint))
	for range 3 {
		expectServers(t, machine, "10.96.0.5:80", "c")
		n.stop()
		n.start()
	}
	n.put(objectstest.Slice("web", pods["a"].endpoint, pods["b"].endpoint))
	if got := machine.servers("10.96.0.5:80"); len(got) != 1 || !got["a"] && !got["b"] {
		t.Errorf("answered by %v, want a alone or b alone", got)
	}
}

func TestTrafficFlowsThroughARestart(t *testing.T) {
	n := startNode(t)
	a, b := n.addPod("a", corev1.ContainerPort{Protocol: "TCP", HostPort: 81, ContainerPort: 8080}), n.addPod("b")
	gone := objectstest.Service("gone", "10.96.0.6")
	n.put(a.object, objectstest.Service("web", "10.96.0.5"), objectstest.Slice("web", a.endpoint),
		gone, objectstest.Slice("gone", a.endpoint))
	held := must(b.dial("tcp", "10.96.0.5:80", patience))
	defer func() { _ = held.Close() }()

	n.stop()
	n.store.Delete(gone)
	var load sync.WaitGroup
	load.Go(func() {
		for range 300 {
			b.expect(t, "tcp", "10.96.0.5:80", "a 10.244.0.3")
			b.expect(t, "tcp", "10.244.0.1:81", "a 10.244.0.3")
		}
	})
	n.start()
	load.Wait()

	if got := exchange(held); got != "a 10.244.0.3" {
		t.Errorf("a connection from before the restart got %q", got)
	}
	b.expect(t, "tcp", "10.96.0.6:80", refused)
	a.expect(t, "tcp", "10.96.0.5:80", "a 10.244.0.1")
	got := fmt.Sprint(n.Attached(), must(n.Attach(b.object, string(b.place))), n.addPod("c").addr)
	if got != "[a b] 10.244.0.3 10.244.0.4" {
		t.Errorf("attached pods, b's address and a new one: %s", got)
	}
	b.expectDNS(t, "web.default.svc.cluster.local.")
}

func (p place) expectDNS(t *testing.T, name string) {
	t.Helper()
	for _, network := range []string{"udp", "tcp"} {
		c := &dns.Conn{Conn: must(p.dial(network, "10.244.0.1:53", patience))}
		reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeA), c)
		check(c.Close())
		if err != nil || len(reply.Answer) != 1 {
			t.Errorf("DNS over %s: %v, %v", network, reply, err)
		}
	}
}

// kernelState describes every link, route, chain, rule and set element.
func kernelState() []string {
	var state []string
	for _, l := range must(netlink.LinkList()) {
		state = append(state, "link "+l.Attrs().Name)
	}
	for _, r := range must(netlink.RouteList(nil, netlink.FAMILY_V4)) {
		state = append(state, "route "+r.Dst.String())
	}
	conn := must(dialNftables())
	defer func() { check(conn.CloseLasting()) }()
	for _, c := range must(conn.ListChains()) {
		state = append(state, fmt.Sprint("chain ", c.Table.Name, " ", c.Name, " ", len(must(dumpRules(c)))))
	}
	for _, table := range must(conn.ListTables()) {
		for _, set := range must(conn.GetSets(table)) {
			for _, e := range must(conn.GetSetElements(set)) {
				state = append(state, fmt.Sprintf("element %s %x %q", set.Name, e.Key, e.Val))
			}
		}
	}
	slices.Sort(state)
	return state
}

func TestNothingIsLeftBehind(t *testing.T) {
	clean := kernelState()
	n := startNode(t, func(c *Config) { c.PodRange = netip.MustParsePrefix("10.244.0.0/29") })
	empty := kernelState()
	for i := range 5 {
		n.addPod(fmt.Sprint("p", i), corev1.ContainerPort{Protocol: "UDP", HostPort: 81, ContainerPort: 8080})
	}
	extra := &corev1.Pod{ObjectMeta: objectstest.Meta("extra")}
	expectError(t, "no free address in this node's pod range 10.244.0.0/29")(n.Attach(extra, string(newPlace(t))))
	for _, uid := range n.Attached() {
		check(n.Detach(uid))
		n.store.Delete(&corev1.Pod{ObjectMeta: objectstest.Meta(string(uid))})
	}
	expectError(t, "no such file")(n.Attach(extra, "/nowhere"))
	if diff := cmp.Diff(empty, kernelState()); diff != "" || len(n.Attached()) > 0 {
		t.Errorf("left by pods: %v\n%s", n.Attached(), diff)
	}

	a := n.addPod("a")
	second := n.cfg
	second.Owner = "/data/two"
	expectError(t, "another Wherry node is running")(Open(second))
	expectError(t, "another Wherry node is running")(nil, Reset(n.cfg.Owner))
	n.stop()
	expectError(t, "wherry reset --data-dir /data/one")(Open(second))
	check(Reset(second.Owner))
	machine.expect(t, "tcp", a.addr.String()+":8080", "a 10.244.0.1")

	check(Reset(n.cfg.Owner))
	if diff := cmp.Diff(clean, kernelState()); diff != "" {
		t.Errorf("left by Reset:\n%s", diff)
	}
}

func expectError(t *testing.T, want string) func(any, error) {
	return func(_ any, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want %q", err, want)
		}
	}
}

func TestRangesThatTheMachineUsesAreRefused(t *testing.T) {
	addNeighbour(t)
	before := kernelState()
	pods := netip.MustParsePrefix("10.244.0.0/24")
	expectError(t, "address 192.0.2.1 of lan lies in 192.0.2.0/24")(Open(Config{
		PodRange: pods, ClusterRange: pods, ServiceRange: netip.MustParsePrefix("192.0.2.0/24")}))
	if diff := cmp.Diff(before, kernelState()); diff != "" {
		t.Error(diff)
	}
}
