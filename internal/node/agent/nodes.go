package agent

import (
	"context"
	"net/http"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Serves reports whether the named node is one of the agent's.
func (a *Agent) Serves(node string) bool { return a.openedNode(node) != nil }

// openedNode returns one of the agent's nodes as it was opened, or nil.
func (a *Agent) openedNode(name string) *corev1.Node {
	if n := a.nodes[name]; n != nil {
		return n
	}
	added, _ := a.added.Load(name)
	n, _ := added.(*corev1.Node)
	return n
}

// AddNode has the agent serve one more simulated node, which its runtime knows. The caller registers it afterwards.
func (a *Agent) AddNode(n *corev1.Node) { a.added.Store(n.Name, n) }

// SetDown has the agent leave a simulated node's pods as they are, as if its machine were off, or take them up again.
func (a *Agent) SetDown(node string, down bool) {
	if down {
		a.down.Store(node, true)
		return
	}
	a.down.Delete(node)
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, p := range a.pods {
		a.dirtyPods.Add(p)
	}
}

// IsDown reports what SetDown last said.
func (a *Agent) IsDown(node string) bool {
	_, down := a.down.Load(node)
	return down
}

// Nodes implements nodeapi.Agent.
func (a *Agent) Nodes() (nodes []*corev1.Node) {
	for _, n := range a.opened.Objects {
		nodes = append(nodes, a.describe(n.Name))
	}
	return nodes
}

func (a *Agent) describe(name string) *corev1.Node {
	a.mu.Lock()
	defer a.mu.Unlock()
	n := a.openedNode(name)
	for _, c := range a.conditions[name] {
		n = kinds.Shallow(n)
		n.Status.Conditions = withCondition(n.Status.Conditions, c)
	}
	return n
}

func withCondition(conditions []corev1.NodeCondition, c corev1.NodeCondition) []corev1.NodeCondition {
	return append(slices.DeleteFunc(slices.Clone(conditions), func(old corev1.NodeCondition) bool { return old.Type == c.Type }), c)
}

func (a *Agent) setCondition(node string, c corev1.NodeCondition) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.conditions[node] = withCondition(a.conditions[node], c)
	a.dirtyNodes.Add(node)
}

// reportNode stores a node's description. A condition that means trouble is an event too, which outlasts it.
func (a *Agent) reportNode(ctx context.Context, name string) {
	n := a.describe(name)
	if err := a.link.UpdateNode(ctx, n); err != nil {
		a.log.Debug("cannot update the node's status", "node", name, "error", err)
		a.dirtyNodes.AddAt(name, a.clock.Now().Add(retryDelay))
		return
	}
	for _, c := range n.Status.Conditions {
		if healthy := (c.Type == corev1.NodeReady) == (c.Status == corev1.ConditionTrue); !healthy {
			a.link.RecordEvent(ctx, &corev1.Event{
				InvolvedObject: corev1.ObjectReference{Kind: "Node", Name: name, UID: types.UID(name)}, // where kubectl describe looks
				Type:           corev1.EventTypeWarning, Reason: c.Reason, Message: c.Message,
				Source: corev1.EventSource{Component: nodeapi.Manager, Host: name},
			})
		}
	}
}

// whileOpen makes a server's call, unless the runtime has been closed.
func (a *Agent) whileOpen(call func()) {
	a.calls.RLock()
	defer a.calls.RUnlock()
	if !a.stopped {
		call()
	}
}

func (a *Agent) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	a.whileOpen(func() { a.streams.ServeHTTP(w, req) })
}

// Release implements nodeapi.Agent.
func (a *Agent) Release(ctx context.Context, pod *corev1.Pod) {
	if a.opened.Release != nil {
		a.whileOpen(func() { a.opened.Release(ctx, pod) })
	}
}

// TrustProxies implements nodeapi.Agent.
func (a *Agent) TrustProxies(ranges []netip.Prefix) {
	if a.opened.TrustProxies != nil {
		a.whileOpen(func() { a.opened.TrustProxies(ranges) })
	}
}

// Traffic implements nodeapi.Agent.
func (a *Agent) Traffic(ctx context.Context) (counts []traffic.Counts) {
	if a.opened.Traffic != nil {
		a.whileOpen(func() { counts = a.opened.Traffic(ctx) })
	}
	return counts
}

// SyncEdge implements nodeapi.Agent.
func (a *Agent) SyncEdge(ctx context.Context) {
	if a.opened.SyncEdge != nil {
		a.whileOpen(func() { a.opened.SyncEdge(ctx) })
	}
}

// SetAPI implements nodeapi.Agent.
func (a *Agent) SetAPI(server netip.AddrPort) {
	if a.opened.SetAPI != nil {
		a.whileOpen(func() { a.opened.SetAPI(server) })
	}
}
