package hub

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A link is the way to a joined node, for as long as one feed lasts.
type link struct {
	calls chan *nodeapi.Call
	ended <-chan struct{}
	end   context.CancelFunc
	// waiting holds the calls that have no answer yet, by ID. It is guarded by Hub.mu.
	waiting map[string]*waiter
}

type waiter struct {
	answer chan net.Conn // nil answers a call that is not a Dial
	gone   chan struct{}
}

// connect replaces a node's link. The context ends when it is replaced in turn.
func (h *Hub) connect(ctx context.Context, name string) (_ context.Context, _ *link, disconnect func()) {
	ctx, cancel := context.WithCancel(ctx)
	l := &link{calls: make(chan *nodeapi.Call), ended: ctx.Done(), end: cancel, waiting: map[string]*waiter{}}
	h.mu.Lock()
	defer h.mu.Unlock()
	if old := h.links[name]; old != nil {
		old.end()
	}
	h.links[name] = l
	close(h.linked)
	h.linked = make(chan struct{})
	return ctx, l, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		cancel()
		if h.links[name] == l {
			delete(h.links, name)
		}
	}
}

// call returns a node's answer. It waits for a node that is between servers,
// and asks again if the link breaks.
func (h *Hub) call(ctx context.Context, name string, call nodeapi.Call) (net.Conn, error) {
	call.ID = rand.Text()
	for {
		h.mu.Lock()
		l, linked := h.links[name], h.linked
		h.mu.Unlock()
		if l != nil {
			if conn, err := h.callOver(ctx, l, &call); !errors.Is(err, errUnlinked) {
				return conn, err
			}
		}
		select {
		case <-linked:
		case <-ctx.Done():
			return nil, errUnlinked
		}
	}
}

func (h *Hub) callOver(ctx context.Context, l *link, call *nodeapi.Call) (net.Conn, error) {
	w := &waiter{answer: make(chan net.Conn), gone: make(chan struct{})}
	h.mu.Lock()
	l.waiting[call.ID] = w
	h.mu.Unlock()
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(l.waiting, call.ID)
		close(w.gone)
	}()
	for calls := l.calls; ; {
		select {
		case calls <- call:
			calls = nil
		case conn := <-w.answer:
			return conn, nil
		case <-l.ended:
			return nil, errUnlinked
		case <-ctx.Done():
			return nil, errors.New("its agent does not answer")
		}
	}
}

func (h *Hub) serveAnswer(c *api.Call, id nodeauth.Identity) error {
	var w *waiter
	h.mu.Lock()
	if l := h.links[id.Name]; l != nil {
		w = l.waiting[c.Query().Get("id")]
	}
	h.mu.Unlock()
	if w == nil {
		return apistatus.Errorf(http.StatusGone, metav1.StatusReasonGone, "nobody waits for this answer")
	}
	var tunnel net.Conn
	if c.Request.Header.Get("Upgrade") == nodeapi.TunnelProtocol {
		var err error
		if tunnel, err = nodeapi.AcceptUpgrade(c.Writer); err != nil {
			return apierrors.NewBadRequest(err.Error())
		}
	}
	select {
	case w.answer <- tunnel:
	case <-w.gone:
		if tunnel != nil {
			_ = tunnel.Close()
		}
	}
	return nil
}

// dialTimeout is how long a node has to open a tunnel.
const dialTimeout = 15 * time.Second

// tunnel returns a new connection to a joined node's agent.
func (h *Hub) tunnel(ctx context.Context, name string) (net.Conn, error) {
	if n := kinds.Nodes.Get(h.store.Durable(), "", name); !joined(n) || !objects.NodeReady(n) && !h.isLinked(name) {
		return nil, errUnlinked
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := h.call(ctx, name, nodeapi.Call{Dial: true})
	if err == nil && conn == nil {
		err = errors.New("its agent opened no tunnel")
	}
	return conn, err
}

// transport returns a way to make one request, within ctx, of a joined node.
func (h *Hub) transport(ctx context.Context, name string) http.RoundTripper {
	dial := func(context.Context, string, string) (net.Conn, error) { return h.tunnel(ctx, name) }
	return &http.Transport{DisableKeepAlives: true, DisableCompression: true, DialContext: dial}
}

func (h *Hub) isLinked(name string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.links[name] != nil
}

func joined(n *corev1.Node) bool { return n != nil && n.Annotations[names.NodeKey] != "" }

// Drain returns once every Ready node but the pod's own has stopped sending it
// traffic, or when ctx ends.
func (h *Hub) Drain(ctx context.Context, pod *corev1.Pod) {
	var others sync.WaitGroup
	defer others.Wait()
	if local := h.Local(); local != nil && !local.Serves(pod.Spec.NodeName) {
		others.Go(func() { local.Release(ctx, pod) })
	}
	// Other nodes have no right to the rest of the pod.
	outline := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, DeletionTimestamp: pod.DeletionTimestamp},
		Status:     corev1.PodStatus{PodIP: pod.Status.PodIP},
	}
	h.callAll(ctx, nodeapi.Call{Release: outline}, pod.Spec.NodeName)
}

// SyncEdges returns once the edge of every Ready node serves what is now durable, or when ctx ends.
func (h *Hub) SyncEdges(ctx context.Context) {
	if local := h.Local(); local != nil {
		local.SyncEdge(ctx)
	}
	h.callAll(ctx, nodeapi.Call{SyncEdge: true}, "")
}

// callAll waits for the answers of the joined nodes that are Ready, except for one.
func (h *Hub) callAll(ctx context.Context, call nodeapi.Call, except string) {
	var calls sync.WaitGroup
	defer calls.Wait()
	for n := range kinds.Nodes.List(h.store.Durable(), "") {
		if n.Name != except && joined(n) && objects.NodeReady(n) {
			calls.Go(func() {
				if conn, _ := h.call(ctx, n.Name, call); conn != nil {
					_ = conn.Close()
				}
			})
		}
	}
}

// serveDrain lasts until the node, which bounds the drain, gives up.
func (h *Hub) serveDrain(c *api.Call, id nodeauth.Identity) error {
	var ref corev1.ObjectReference
	if err := decode(c, &ref); err != nil {
		return err
	}
	pod := kinds.Pods.Get(h.store.Durable(), ref.Namespace, ref.Name)
	if pod == nil || pod.UID != ref.UID || pod.Spec.NodeName != id.Name {
		return apierrors.NewNotFound(corev1.Resource("pods"), ref.Name)
	}
	h.Drain(c.Context(), pod)
	return c.Context().Err()
}
