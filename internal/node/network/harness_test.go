//go:build linux

package network

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wherry-k8s/wherry/internal/base/sandbox"
	"github.com/wherry-k8s/wherry/internal/edge/process"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

// The tests use the real kernel, in namespaces with no route out. A pod is a
// network namespace in which the test process holds sockets.
func TestMain(m *testing.M) {
	if os.Getenv(secondNodeVariable) == "" {
		sandbox.Main()
	}
	os.Exit(m.Run())
}

const patience = 30 * time.Second

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// node is a running Network.
type node struct {
	*Network
	t     testing.TB
	store objectstest.Store
	cfg   Config
	stop  func()
}

func startNode(t testing.TB, options ...func(*Config)) *node {
	n := &node{t: t, store: objectstest.NewStore(t)}
	n.cfg = Config{
		Store: n.store.Store, Node: "one", Owner: "/data/one", Dir: t.TempDir(),
		PodRange:     netip.MustParsePrefix("10.244.0.0/24"),
		ClusterRange: netip.MustParsePrefix("10.244.0.0/16"),
		ServiceRange: netip.MustParsePrefix("10.96.0.0/16"),
		Log:          slog.New(slog.NewTextHandler(t.Output(), nil)),
	}
	for _, option := range options {
		option(&n.cfg)
	}
	n.start()
	t.Cleanup(func() { n.stop(); check(Reset(n.cfg.Owner)); check(process.Reset(n.cfg.Dir)) })
	return n
}

func (n *node) start() {
	n.Network = must(Open(n.cfg))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { n.Run(ctx) })
	n.stop = sync.OnceFunc(func() { cancel(); running.Wait(); check(n.Close()) })
}

// put stores Services, EndpointSlices, Nodes or what policies depend on, and waits for their rules.
func (n *node) put(objects ...store.Object) { n.store.Put(objects...); n.settle() }

func (n *node) settle() {
	for {
		n.mu.Lock()
		done, updated := !n.table.stale, n.updated
		for _, resource := range followed() {
			done = done && len(store.Diff(n.state, n.store.Durable(), resource)) == 0
		}
		done = done && !n.policies.stale && reflect.DeepEqual(n.share, must(policy.Read(n.store.Durable(), n.cfg.Node)))
		n.mu.Unlock()
		if done {
			n.edge.Drain(n.t.Context(), netip.IPv4Unspecified()) // This brings the edge up to date.
			return
		}
		select {
		case <-updated:
		case <-time.After(2 * patience):
			n.t.Fatal("the rules were not updated")
		}
	}
}

// A place is the path of a network namespace.
type place string

const machine place = ""

func newPlace(t testing.TB) place {
	path := filepath.Join(t.TempDir(), "net")
	check(os.WriteFile(path, nil, 0o600))
	machine.do(func() {
		check(unix.Unshare(unix.CLONE_NEWNET))
		check(unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""))
	})
	t.Cleanup(func() { check(unix.Unmount(path, unix.MNT_DETACH)) })
	return place(path)
}

// do runs f on a thread that is in the namespace.
func (p place) do(f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home := must(netns.Get())
	defer func() { check(netns.Set(home)); check(home.Close()) }()
	if p != machine {
		ns := must(netns.GetFromPath(string(p)))
		check(netns.Set(ns))
		check(ns.Close())
	}
	f()
}

// serve answers each line or datagram on port 8080 with the name and the client's address.
func (p place) serve(t testing.TB, name string) {
	p.do(func() {
		serveLines(t, must(net.Listen("tcp", ":8080")), name)
		serveDatagrams(t, must(net.ListenPacket("udp4", ":8080")), name)
	})
}

func serveDatagrams(t testing.TB, udp net.PacketConn, name string) {
	t.Cleanup(func() { _ = udp.Close() })
	go func() {
		for buf := make([]byte, 100); ; {
			_, from, err := udp.ReadFrom(buf)
			if err != nil {
				return
			}
			_, _ = udp.WriteTo(fmt.Appendln(nil, name, from.(*net.UDPAddr).IP), from)
		}
	}()
}

func serveLines(t testing.TB, l net.Listener, name string) {
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer func() { _ = c.Close() }()
				for lines := bufio.NewScanner(c); lines.Scan(); {
					_, _ = fmt.Fprintln(c, name, c.RemoteAddr().(*net.TCPAddr).IP)
				}
			}()
		}
	}()
}

func (p place) dial(network, address string, timeout time.Duration) (c net.Conn, err error) {
	p.do(func() { c, err = net.DialTimeout(network, address, timeout) })
	return c, err
}

// exchange returns a server's answer, or what went wrong.
func exchange(c net.Conn) string {
	check(c.SetDeadline(time.Now().Add(patience)))
	_, err := io.WriteString(c, "hello\n")
	line := ""
	if err == nil {
		line, err = bufio.NewReader(c).ReadString('\n')
	}
	if err != nil {
		return err.Error()
	}
	return strings.TrimSpace(line)
}

func (p place) ask(network, address string) string {
	c, err := p.dial(network, address, patience)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = c.Close() }()
	return exchange(c)
}

func (p place) expect(t testing.TB, network, address, want string) {
	t.Helper()
	if got := p.ask(network, address); !strings.HasSuffix(got, want) {
		t.Errorf("%s %s: got %q, want %q", network, address, got, want)
	}
}

// expectSilence wants a TCP connection to get no answer at all.
func (p place) expectSilence(t testing.TB, address string) {
	t.Helper()
	c, err := p.dial("tcp", address, 150*time.Millisecond)
	if err == nil {
		_ = c.Close()
	}
	if !os.IsTimeout(err) {
		t.Errorf("tcp %s: got %v, want no answer", address, err)
	}
}

// servers returns who answers 60 connections.
func (p place) servers(address string) map[string]bool {
	names := map[string]bool{}
	for range 60 {
		name, _, _ := strings.Cut(p.ask("tcp", address), " ")
		names[name] = true
	}
	return names
}

type pod struct {
	place
	object   *corev1.Pod
	addr     netip.Addr
	endpoint discoveryv1.Endpoint
}

func (n *node) addPod(name string, ports ...corev1.ContainerPort) *pod {
	p := &pod{place: newPlace(n.t), object: &corev1.Pod{ObjectMeta: objectstest.Meta(name)}}
	p.object.Spec = corev1.PodSpec{NodeName: n.cfg.Node, Containers: []corev1.Container{{Ports: ports}}}
	return n.attach(p)
}

func (n *node) attach(p *pod) *pod {
	name := p.object.Name
	p.addr = must(n.Attach(p.object, string(p.place)))
	p.object.Status.PodIP = p.addr.String()
	p.endpoint = objectstest.Endpoint(name, p.addr)
	p.endpoint.NodeName = &n.cfg.Node
	p.serve(n.t, name)
	n.store.Put(p.object.DeepCopy())
	return p
}

// addNeighbour cables the machine, as 192.0.2.1, to another at 192.0.2.2.
func addNeighbour(t testing.TB) place {
	other := newPlace(t)
	ns := must(netns.GetFromPath(string(other)))
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = "lan", "lan", netlink.NsFd(ns)
	check(netlink.LinkAdd(veth))
	check(ns.Close())
	t.Cleanup(func() { check(deleteLink("lan")) })
	for p, addr := range map[place]string{machine: "192.0.2.1/24", other: "192.0.2.2/24"} {
		p.do(func() {
			link := must(netlink.LinkByName("lan"))
			check(netlink.AddrAdd(link, must(netlink.ParseAddr(addr))))
			check(netlink.LinkSetUp(link))
			check(netlink.LinkSetUp(must(netlink.LinkByName("lo"))))
		})
	}
	return other
}
