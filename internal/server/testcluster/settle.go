package testcluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/metrics"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/api"
)

const (
	// settleTimeout is how long a cluster may stay busy before it is taken never to rest.
	settleTimeout = 2 * time.Minute
	// Quiet is enough for clients in this process, and startQuiet for one that has opened a watch.
	// A manager that starts looks every 100 ms whether its caches are full, and does so twice in a row.
	Quiet, startQuiet = 150 * time.Millisecond, 400 * time.Millisecond
	lookInterval      = 2 * time.Millisecond

	// A work queue retries after firstRetry, and doubles that. One that has reached maxRetry is not waited for.
	firstRetry, maxRetry = 5 * time.Millisecond, 5 * time.Second
	// client-go repeats a call after clientRetry if it is told to, or loses its connection.
	clientRetry = time.Second
	// An informer lists again within firstRelist, and doubles that up to maxRelist.
	firstRelist, maxRelist = 5 * time.Second, time.Minute
)

var errRestless = fmt.Errorf("the cluster is still changing after %s", settleTimeout)

// idle asks the runtime before and after the plane, since either may hand work to the other meanwhile.
func (c *Cluster) idle() bool { return c.runtime.Idle() && c.Idle() && c.runtime.Idle() }

// Settle returns once the cluster's own controllers and nodes have nothing left to do but wait for the clock.
func (c *Cluster) Settle(ctx context.Context) error {
	deadline := time.Now().Add(settleTimeout)
	for pause := 20 * time.Microsecond; !c.idle(); pause = min(pause+pause/4, 10*time.Millisecond) {
		if time.Now().After(deadline) || ctx.Err() != nil {
			return errors.Join(errRestless, ctx.Err())
		}
		time.Sleep(pause)
	}
	return nil
}

// SettleAll is Settle for the clients too. Nothing shows what a client is about to do, so it waits until none has
// a call in flight, an event coming, a watch to regain or a retry due, and then until all have been silent for a while.
// That while passes more slowly as long as this process has work, so a slow machine does not cut it short.
func (c *Cluster) SettleAll(ctx context.Context, quiet time.Duration) error {
	deadline := time.Now().Add(settleTimeout)
	var seen uint64
	for silence := time.Duration(0); silence < max(quiet, c.traffic.leastQuiet()); time.Sleep(lookInterval) {
		if time.Now().After(deadline) || ctx.Err() != nil {
			return errors.Join(errRestless, ctx.Err())
		}
		switch calls, awaited := c.traffic.state(); {
		case calls != seen || awaited || !c.idle():
			seen, silence = calls, 0
		case processIsBusy():
			silence += lookInterval / 4
		default:
			silence += lookInterval
		}
	}
	c.traffic.noteSettled()
	return nil
}

func processIsBusy() bool {
	samples := []metrics.Sample{{Name: "/sched/goroutines/running:goroutines"}, {Name: "/sched/goroutines/runnable:goroutines"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64()+samples[1].Value.Uint64() > 1
}

// traffic is what the clients are doing, and may be expected to do.
type traffic struct {
	mu       sync.Mutex
	inFlight int
	ended    uint64
	// openedWatch says that a client has done so since they last settled.
	openedWatch bool

	// These are of the failures since the clients last settled, and retryBy is when the last will have been tried again.
	failures              int
	firstFailure, retryBy time.Time

	// relistBy has the watches that were taken from clients, and losses how often each has been.
	relistBy map[watchKey]time.Time
	losses   map[watchKey]int
}

type watchKey struct{ client, path string }

func keyOf(call *api.Call) watchKey { return watchKey{clientOf(call.User), call.Info.Path} }

// follow counts a call until it ends. A stream lasts, and so only its beginning counts.
func (t *traffic) follow(call *api.Call) (end func()) {
	end = t.busy(call)
	if call.Info.Verb == "watch" || call.Request.Header.Get("Upgrade") != "" || call.Query().Has("follow") {
		end()
		return func() {}
	}
	return end
}

// busy leaves out Leases, which a controller that leads renews for ever.
func (t *traffic) busy(call *api.Call) (end func()) {
	if call.Info.Resource == "leases" && call.Info.Verb != "create" {
		return func() {}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inFlight++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.inFlight--
		t.ended++
	}
}

// noteFailure expects a retry, as late as if every failure had been of one item in a work queue.
func (t *traffic) noteFailure(call *api.Call, err error) {
	verb := call.Info.Verb
	if verb == "get" && apierrors.IsNotFound(err) {
		return
	}
	interrupted := errors.Is(err, errDisconnected) || apierrors.IsServiceUnavailable(err) || apierrors.IsTooManyRequests(err)
	if interrupted && (verb == "watch" || verb == "list" && call.Query().Has("resourceVersion")) { // as an informer's does
		t.expectWatch(call)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if t.failures == 0 {
		t.firstFailure = now
	}
	t.failures++
	wait := min(firstRetry<<min(t.failures, 16), maxRetry)
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) {
		// These are common, and the event that mends the cache brings a retry at once. Without
		// such events, a wait that doubles is never much longer than the failures have lasted.
		wait = min(wait, now.Sub(t.firstFailure))
	}
	if _, told := apierrors.SuggestsClientDelay(err); told || errors.Is(err, errDisconnected) {
		wait = max(wait, clientRetry)
	}
	if now.Add(wait).After(t.retryBy) {
		t.retryBy = now.Add(wait)
	}
}

func (t *traffic) noteSettled() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failures, t.openedWatch = 0, false
}

func (t *traffic) leastQuiet() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.openedWatch {
		return startQuiet
	}
	return 0
}

// expectWatch notes that a client has lost a watch, and will be back for it.
func (t *traffic) expectWatch(call *api.Call) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.losses == nil {
		t.losses, t.relistBy = map[watchKey]int{}, map[watchKey]time.Time{}
	}
	key := keyOf(call)
	t.relistBy[key] = time.Now().Add(min(firstRelist<<min(t.losses[key], 16), maxRelist))
	t.losses[key]++
}

func (t *traffic) noteWatch(call *api.Call) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.relistBy, keyOf(call))
	t.openedWatch = true
}

// state returns a count that grows with all that clients do, and whether something more is known to be coming.
func (t *traffic) state() (calls uint64, awaited bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(t.relistBy, func(_ watchKey, by time.Time) bool { return by.Before(now) })
	return t.ended, t.inFlight > 0 || len(t.relistBy) > 0 || now.Before(t.retryBy)
}
