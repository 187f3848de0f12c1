package api_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/controller/nodes"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/server"
	"github.com/wherry-k8s/wherry/internal/store"
)

// pass lets time go by, once the cluster has seen all that came before.
func (c *cluster) pass(d time.Duration) {
	c.t.Helper()
	c.settle()
	c.clock.Advance(d)
	c.settle()
}

// live is pass for a server that stays awake.
func (c *cluster) live(d time.Duration) {
	c.t.Helper()
	for step := nodes.Grace / 10; d > 0; d -= step {
		c.pass(min(d, step))
	}
}

// wantNode checks whether a node is Ready, and the effects of its taints.
func (c *cluster) wantNode(name string, ready bool, effects ...corev1.TaintEffect) {
	c.t.Helper()
	n := c.node(name)
	var got []corev1.TaintEffect
	for _, taint := range n.Spec.Taints {
		got = append(got, taint.Effect)
	}
	if objects.NodeReady(n) != ready || !slices.Equal(got, effects) {
		c.t.Fatalf("%s: got %v and %v, want Ready=%v and %v", name, n.Status.Conditions, n.Spec.Taints, ready, effects)
	}
}

const (
	// almost leaves room for the real time that a slow test takes.
	almost = nodes.Grace * 3 / 5
	bars   = corev1.TaintEffectNoSchedule
	evicts = corev1.TaintEffectNoExecute
)

func (c *cluster) register(name string) {
	c.post("/api/v1/nodes", `{metadata: {name: `+name+`}, status: {conditions: [{type: Ready, status: "True"}]}}`).want(201)
}

func TestASilentNodeLosesItsPods(t *testing.T) {
	c := startFull(t)
	j := c.joiner("far").join()
	c.patch("/api/v1/nodes/node-1", mergePatch, `{"spec": {"unschedulable": true}}`).want(200)
	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("web", 1), create))
	c.post(core+"services", `{metadata: {name: web}, spec: {selector: {app: web}, ports: [{port: 80}]}}`).want(201)
	const endpoints = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name=web"
	serving := func() bool { return strings.Contains(c.get(endpoints).body, `"ready":true`) }
	eventually(t, "the pod serves", serving)
	c.patch("/api/v1/nodes/node-1", mergePatch, `{"spec": {"unschedulable": false}}`).want(200)
	name := ok(c.CoreV1().Pods(ns).List(t.Context(), metav1.ListOptions{})).Items[0].Name

	j.stop()
	c.live(nodes.Grace)
	c.wantNode("far", false, bars, evicts)
	c.get(endpoints).want(200, `"ready":false`, `!"ready":true`)
	c.get(core+"pods/"+name+"/log").want(503, `node \"far\" cannot be reached`)

	// Back within the toleration, it has lost nothing.
	j.join()
	eventually(t, "the pod serves again", serving)
	j.stop()
	c.settle()
	c.wantNode("far", true)

	c.live(nodes.Grace)
	c.pass(4 * time.Minute)
	c.get(core+"pods").want(200, "!deletionTimestamp")
	c.pass(time.Minute)
	c.get(core+"pods/"+name).want(200, "deletionTimestamp")
	c.get(core+"pods").want(200, `"nodeName":"node-1"`)
	c.wantNode("node-1", true)
}

func TestALeaseOrAStatusKeepsANodeReady(t *testing.T) {
	c := startWith(t, server.Config{})
	const leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
	for _, name := range []string{"by-lease", "by-status", "silent"} {
		c.register(name)
	}
	c.post(leases, `{metadata: {name: by-lease}}`).want(201)
	for i := range 3 {
		c.live(almost)
		// Their clocks are years behind.
		c.patch(leases+"/by-lease", mergePatch, fmt.Sprintf(`{"spec": {"renewTime": "2001-01-01T00:00:0%d.000000Z"}}`, i)).want(200)
		c.patch("/api/v1/nodes/by-status/status", strategicPatch,
			fmt.Sprintf(`{"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": "2001-01-01T00:00:0%dZ"}]}}`, i)).want(200)
	}
	c.wantNode("by-lease", true)
	c.wantNode("by-status", true)
	c.wantNode("silent", false, bars, evicts)

	// With every node silent, none loses its pods, until one is back.
	c.live(nodes.Grace)
	c.wantNode("by-lease", false, bars)
	c.wantNode("silent", false, bars)
	c.patch("/api/v1/nodes/by-status/status", strategicPatch, `{"status": {"conditions": [{"type": "Ready", "status": "True"}]}}`).want(200)
	c.settle()
	c.wantNode("by-status", true)
	c.wantNode("silent", false, bars, evicts)
}

func TestARestartGivesEveryNodeAFreshGracePeriod(t *testing.T) {
	cfg := server.Config{DataDir: t.TempDir(), Nodes: simulated.Factory(1, nil)}
	c := startWith(t, cfg)
	c.post("/api/v1/nodes", `{metadata: {name: far},
		status: {conditions: [{type: Ready, status: "True", lastHeartbeatTime: "2001-01-01T00:00:00Z"}]}}`).want(201)
	c.live(almost)
	must(t, c.server.Close())

	c = startWith(t, cfg)
	c.live(almost)
	c.wantNode("far", true)
	c.live(almost)
	c.wantNode("far", false, bars, evicts)

	// The local node needs no heartbeat, and nothing more is written.
	c.pass(2 * time.Hour) // events expire
	before := c.server.Store.Durable().Revision()
	c.pass(24 * time.Hour)
	c.wantNode("node-1", true)
	if c.server.Store.Durable().Revision() != before {
		t.Error("an idle cluster wrote something")
	}
}

func TestAServerThatWasPausedBlamesNoNode(t *testing.T) {
	c := startFull(t)
	c.register("far")
	c.pass(2 * nodes.Grace)
	c.live(almost)
	c.wantNode("far", true)
	c.live(almost)
	c.wantNode("far", false, bars, evicts)
}

// relay is another address of a server, which can be made to fall silent.
type relay struct {
	net.Listener
	silent atomic.Bool
}

func (c *cluster) relay() *relay {
	r := &relay{Listener: ok(net.Listen("tcp", "127.0.0.1:0"))}
	var running sync.WaitGroup
	c.t.Cleanup(func() { _ = r.Close(); running.Wait() })
	pipe := func(to, from net.Conn) {
		defer to.Close()
		defer context.AfterFunc(c.t.Context(), func() { _ = from.Close() })()
		_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
			if r.silent.Load() {
				return len(p), nil
			}
			return to.Write(p)
		}), from)
	}
	running.Go(func() {
		for in, err := r.Accept(); err == nil; in, err = r.Accept() {
			if out, err := net.Dial("tcp", strings.TrimPrefix(c.config.Host, "https://")); err == nil {
				running.Go(func() { pipe(in, out) })
				running.Go(func() { pipe(out, in) })
			}
		}
	})
	return r
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func (r *relay) address() netip.AddrPort { return r.Addr().(*net.TCPAddr).AddrPort() }

func TestAnAgentMovesBetweenServers(t *testing.T) {
	t.Parallel()
	c := startFull(t)
	first, second := c.relay(), c.relay()
	ok(c.server.Store.Update(func(tx *store.Tx) error { // validation keeps loopback from clients
		tx.Put(kinds.EndpointSlices.Key(ns, "second"), &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: ns, Name: "second", Labels: map[string]string{discoveryv1.LabelServiceName: "kubernetes"},
			},
			AddressType: discoveryv1.AddressTypeIPv4, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"127.0.0.1"}}},
			Ports: []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(second.address().Port()))}},
		})
		return nil
	}))
	j := c.joiner("far")
	var api atomic.Value
	j.edit = func(_ runtime.Environment, n *runtime.Nodes) {
		n.SetAPI = func(a netip.AddrPort) { api.Store(a.Port()) }
	}
	j.cfg.Servers = []string{"https://" + first.address().String()}
	j.join()

	first.silent.Store(true)
	c.runOn("far", "one")
	eventually(t, "pods are led to the second server", func() bool { return api.Load() == second.address().Port() })

	// It has remembered the second, which it was never given, and which is no longer listed.
	must(t, c.DiscoveryV1().EndpointSlices(ns).Delete(t.Context(), "second", remove))
	mirror := <-j.mirror
	eventually(t, "the node has heard", func() bool { return kinds.EndpointSlices.Get(mirror.Durable(), ns, "second") == nil })
	j.stop()
	must(t, first.Close())
	j.join()
	c.runOn("far", "two")
}

// front returns the URL of another server of the cluster, which has its own way with requests.
func (c *cluster) front(handler http.HandlerFunc) string {
	f := ok(server.Listen(server.Config{}))
	c.t.Cleanup(func() { must(c.t, f.Close()) })
	f.Serve(c.t.Context(), c.server.Authority, handler)
	return f.URL()
}

func TestAnAgentLeavesAServerThatCannotServe(t *testing.T) {
	t.Parallel()
	c := startFull(t)
	j := c.joiner("far").join()
	j.stop()
	var refusals atomic.Int32
	j.cfg.Token, j.cfg.Servers = "", []string{c.front(func(w http.ResponseWriter, _ *http.Request) {
		refusals.Add(1)
		api.Unavailable(w, "the servers are choosing a leader", true)
	})}
	j.join()
	c.runOn("far", "web")
	if refusals.Load() == 0 {
		t.Error("the agent never tried the server that it was given")
	}
}

func TestAnAgentPassesOverWhatALaterServerAdds(t *testing.T) {
	t.Parallel()
	c := startFull(t)
	j := c.joiner("far")
	j.cfg.Servers = []string{c.front(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == nodeapi.FeedPath {
			novelty := nodeapi.Change{Key: store.Key{Resource: "novelties.node.k8s.io", Name: "a"}.String(), Value: []byte("\x0a\x00")}
			fmt.Fprintf(w, `{"novel": true, "changes": [%s]}`, ok(json.Marshal(novelty)))
		}
		c.server.ServeHTTP(w, r)
	})}
	j.join()
	c.runOn("far", "web")
}

func TestADrainWaitsForEveryReadyNode(t *testing.T) {
	t.Parallel()
	asked, answer := make(chan string, 10), make(chan struct{})
	peers := map[string]func(context.Context, *corev1.Pod){}
	holding := func(name string) func(runtime.Environment, *runtime.Nodes) {
		return func(env runtime.Environment, n *runtime.Nodes) {
			peers[name] = env.Peers
			n.Release = func(ctx context.Context, pod *corev1.Pod) {
				asked <- name + " releases " + pod.Name
				select {
				case <-answer:
				case <-ctx.Done():
				}
			}
		}
	}
	c := startWith(t, server.Config{Nodes: func(ctx context.Context, env runtime.Environment) (runtime.Nodes, error) {
		nodes, err := simulated.Factory(1, nil)(ctx, env)
		holding("node-1")(env, &nodes)
		return nodes, err
	}})
	c.register("foreign")
	for _, name := range []string{"a", "b"} {
		j := c.joiner(name)
		j.edit = holding(name)
		j.join()
	}
	for home, want := range map[string]string{"node-1": "a b", "a": "b node-1"} {
		p, drained := c.runOn(home, "on-"+home), make(chan struct{})
		c.patch(core+"pods/"+p.Name, mergePatch, `{"metadata": {"finalizers": ["example.com/stay"]}}`).want(200)
		must(t, c.CoreV1().Pods(ns).Delete(t.Context(), p.Name, remove))
		go func() { peers[home](t.Context(), p); close(drained) }()
		eventually(t, "two nodes are asked", func() bool { return len(asked) == 2 })
		got := []string{<-asked, <-asked}
		slices.Sort(got)
		if strings.ReplaceAll(strings.Join(got, " "), " releases "+p.Name, "") != want {
			t.Errorf("for a pod on %s: %v", home, got)
		}
		for range got {
			select {
			case <-drained:
				t.Fatal("the drain ended before every node had answered")
			case answer <- struct{}{}:
			}
		}
		<-drained
	}
}
