package hub

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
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

// Connected reports whether a node can be asked anything now.
func (h *Hub) Connected(node string) bool { return h.isLocal(node) || h.isLinked(node) }

const maxFetchedBytes = 4 << 20

var errNoSuchPath = errors.New("its agent is of an earlier version")

// fetch decodes the JSON that a joined node answers a GET with.
func (h *Hub) fetch(ctx context.Context, name, path string, into any) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+name+path, nil)
	if err != nil {
		return err
	}
	resp, err := h.transport(ctx, name).RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusOK:
		return json.NewDecoder(io.LimitReader(resp.Body, maxFetchedBytes)).Decode(into)
	case http.StatusNotFound:
		return errNoSuchPath
	}
	return fmt.Errorf("its agent answered with the status %d", resp.StatusCode)
}
