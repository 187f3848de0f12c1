package proxy

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/filters"
)

// The timeouts that docs/ingress.md states. Each runs from the last byte that moved.
const (
	clientTimeout = time.Minute
	// podTimeout is long enough for long polling.
	podTimeout = 5 * time.Minute
)

// firstLook is when a watchdog begins to listen for its client's leaving, which most requests are over too soon to pay for.
const firstLook = 100 * time.Millisecond

var (
	errClientStalled = errors.New("the client stopped sending its body")
	errPodHung       = errors.New("the pod does not answer")
)

// A watchdog ends an attempt whose client has left, or in which bytes are owed and none moves. Nothing is
// owed in an upgraded connection, a gRPC call or an answer of unstated length, which may rest for any time.
type watchdog struct {
	w        http.ResponseWriter
	client   context.Context
	timeouts filters.Timeouts

	mu        sync.Mutex
	timer     *time.Timer // nil once the watchdog has stopped
	deadline  time.Time   // zero if nothing will be owed again
	uploading bool        // waiting for the client's body
	answering bool        // the answer has begun
	unlisten  func() bool // nil until the first look

	// To end the attempt is to set its cause, and to use whichever of the others it has.
	cause  error
	conn   io.Closer
	cancel context.CancelCauseFunc
}

// watch starts a watchdog, which the caller must stop before its handler returns.
func watch(w http.ResponseWriter, req *http.Request, timeouts filters.Timeouts) *watchdog {
	d := &watchdog{w: w, client: req.Context(), timeouts: timeouts}
	if !strings.HasPrefix(req.Header.Get("Content-Type"), "application/grpc") {
		d.deadline = time.Now().Add(cmp.Or(timeouts.Read, podTimeout))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.timer = time.AfterFunc(firstLook, d.look)
	return d
}

// context returns one that ends with the attempt. Call it at most once.
func (d *watchdog) context() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	ctx, cancel := context.WithCancelCause(d.client) // It ends with the request's.
	d.cancel = cancel
	if d.cause != nil {
		cancel(d.cause)
	}
	return ctx
}

// hold has a connection closed if the attempt is ended. With nil it lets go, and reports whether the connection is whole.
func (d *watchdog) hold(conn io.Closer) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.conn = conn
	if d.cause != nil {
		d.endLocked(d.cause)
	}
	return d.cause == nil
}

// err returns why the attempt was ended or its client left, or nil.
func (d *watchdog) err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return cmp.Or(d.cause, context.Cause(d.client))
}

func (d *watchdog) endLocked(cause error) {
	d.cause = cmp.Or(d.cause, cause)
	if d.conn != nil {
		_ = d.conn.Close()
	}
	if d.cancel != nil {
		d.cancel(cause)
	}
}

// awaitClient starts the wait for more of the request's body.
func (d *watchdog) awaitClient() { d.restart(true, clientTimeout) }

// awaitTaking starts the wait for the pod to take what has come.
func (d *watchdog) awaitTaking() { d.restart(false, cmp.Or(d.timeouts.Send, podTimeout)) }

// awaitPod starts the wait for the pod to send more.
func (d *watchdog) awaitPod() { d.restart(false, cmp.Or(d.timeouts.Read, podTimeout)) }

func (d *watchdog) restart(uploading bool, timeout time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer == nil || d.deadline.IsZero() {
		return
	}
	d.uploading, d.deadline = uploading, time.Now().Add(timeout)
	if d.unlisten != nil {
		d.timer.Reset(timeout)
	}
}

func (d *watchdog) look() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer == nil {
		return
	}
	if d.unlisten == nil {
		d.unlisten = context.AfterFunc(d.client, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.endLocked(context.Cause(d.client))
		})
	}
	control, past := http.NewResponseController(d.w), time.Unix(1, 0)
	switch left := time.Until(d.deadline); {
	case d.deadline.IsZero():
	case left > 0:
		d.timer.Reset(left)
	case d.uploading:
		d.endLocked(errClientStalled)
		_ = control.SetReadDeadline(past) // The transport does not return while it is reading the body.
	case d.answering:
		d.endLocked(errPodHung)
		_ = control.SetWriteDeadline(past) // It may be the client that has stopped taking the answer.
	default:
		d.endLocked(errPodHung)
	}
}

func (d *watchdog) stop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.timer.Stop()
	d.timer = nil
	if d.unlisten != nil {
		d.unlisten()
	}
}

// follow goes on timing an answer only if it has promised a length.
func (d *watchdog) follow(answer *http.Response) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.answering = true
	if answer.ContentLength <= 0 || answer.StatusCode == http.StatusSwitchingProtocols {
		d.deadline = time.Time{}
	}
}
