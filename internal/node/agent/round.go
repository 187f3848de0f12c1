package agent

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// podState is what the agent remembers of a pod between rounds. It can all be
// lost: the runtime and the pod's status have what must survive a restart.
// Only the round in progress touches it, except where a field says otherwise.
type podState struct {
	uid types.UID
	// pod is the last version seen, or nil for one that only the runtime knows.
	pod        *corev1.Pod
	containers []*container // init, regular, then ephemeral
	startedAt  time.Time

	// cancelStart cancels the task that is bringing up the sandbox or a container.
	// There is one at a time, so containers start in order.
	cancelStart context.CancelFunc
	setup       *setup  // nil until it is needed
	ending      *ending // nil until the pod begins to stop
	sleep       *sleep  // nil unless the pod may sleep

	// admitted and eviction are shared with the guard. eviction is also set for a pod that was not admitted.
	admitted atomic.Bool
	eviction atomic.Pointer[eviction]

	sources        []store.Key
	sourcesChanged atomic.Bool // set by the watch

	mu       sync.Mutex
	outcomes []func(*round) // of tasks that have ended; guarded by mu
}

// round is one look at a pod.
type round struct {
	*Agent
	*podState
	ctx     context.Context
	now     time.Time
	gone    bool // the pod is no longer in the store
	sandbox runtime.Sandbox
	// projected is the size of the files that volumes has made so far.
	projected int
	// again asks for another round at once, and next for one at a time.
	again bool
	next  time.Time
}

// sync plays rounds until the pod has to wait for something, and reports the result.
func (a *Agent) sync(ctx context.Context, p *podState) {
	if p.pod != nil && a.IsDown(p.pod.Spec.NodeName) {
		return
	}
	var r *round
	for again := true; again; again = r.again {
		if ctx.Err() != nil {
			return
		}
		r = &round{Agent: a, podState: p, ctx: ctx, now: a.clock.Now()}
		r.observe()
		r.act()
	}
	r.releaseSessions()
	r.report()
	if !r.next.IsZero() {
		a.dirtyPods.AddAt(p, r.next)
	}
}

func (r *round) observe() {
	r.gone = true
	if r.pod != nil {
		if pod := kinds.Pods.Get(r.store.Durable(), r.pod.Namespace, r.pod.Name); pod != nil && pod.UID == r.uid {
			sameMetadata := maps.Equal(pod.Labels, r.pod.Labels) && maps.Equal(pod.Annotations, r.pod.Annotations)
			if pod.Generation != r.pod.Generation || !sameMetadata {
				r.sourcesChanged.Store(true) // the pod is a source too, of the downward API
			}
			r.pod, r.gone = pod, false
		}
	}
	r.podState.mu.Lock()
	outcomes := r.outcomes
	r.outcomes = nil
	r.podState.mu.Unlock()
	for _, apply := range outcomes {
		apply(r)
	}
	r.sandbox = r.runtime.Inspect(r.uid)
	if r.pod == nil {
		return
	}
	if r.startedAt.IsZero() {
		r.startedAt = r.now
		if t := r.pod.Status.StartTime; t != nil {
			r.startedAt = t.Time
		}
	}
	r.observeContainers()
}

func (r *round) act() {
	if r.ending == nil {
		r.ending = r.reasonToEnd()
	}
	if r.ending == nil && r.guard != nil && !r.admitted.Load() {
		r.admit()
	}
	r.followEviction()
	r.followShutdown()
	if r.ending != nil {
		r.end()
		return
	}
	if r.guard != nil && !r.admitted.Load() {
		return
	}
	if !r.sandbox.Up {
		r.startSandbox()
		return
	}
	r.refreshVolumes()
	if resting := r.rest(); !resting {
		for _, c := range r.containers {
			if c.run.Running() {
				r.checkRunning(c)
			}
		}
		r.startContainers()
	}
	switch {
	case r.sleep != nil && r.sleep.waking != nil:
		r.followWaking()
	case !r.sandbox.Asleep:
		r.watchForIdleness()
	}
}

// report writes the pod's status if it has changed, and lets a deleted pod go.
func (r *round) report() {
	if r.gone {
		if r.ending.removed {
			r.forget(r.podState)
		}
		return
	}
	if r.statusIsFrozen() {
		return
	}
	var err error
	if !objects.PodFinished(r.pod) {
		if status := r.status(); !check.SameEncoding(status, &r.pod.Status) {
			err = r.link.SetPodStatus(r.ctx, r.pod, status)
		}
	} else if grace := r.pod.DeletionGracePeriodSeconds; r.ending.removed && grace != nil && *grace > 0 {
		err = r.link.DeletePod(r.ctx, r.pod)
	}
	if err != nil && !overtaken(err) {
		r.retry("cannot update a pod", err)
	}
}

// due reports whether a time has come, and otherwise asks for a round when it does.
func (r *round) due(at time.Time) bool {
	if !at.After(r.now) {
		return true
	}
	if r.next.IsZero() || at.Before(r.next) {
		r.next = at
	}
	return false
}

// retry logs a failure that no user can remedy, and asks for another round.
func (r *round) retry(what string, err error) {
	if r.ctx.Err() != nil {
		return
	}
	name := string(r.uid)
	if r.pod != nil {
		name = r.pod.Namespace + "/" + r.pod.Name
	}
	if !errors.Is(err, nodeapi.ErrCutOff) { // which is logged once, and not for each pod
		r.log.Warn(what, "pod", name, "error", err)
	}
	r.due(r.now.Add(retryDelay))
}

// A task does something that may block. It must not touch the pod's state, but
// returns an outcome, which the next round applies.
type task func(ctx context.Context) (outcome func(*round))

// spawn starts a task, and returns a function that cancels it.
func (r *round) spawn(t task) context.CancelFunc {
	a, p := r.Agent, r.podState
	if a.can.Instant {
		p.deliver(t(r.ctx))
		r.again = true
		return func() {}
	}
	ctx, cancel := context.WithCancel(r.ctx)
	a.busyTasks.Add(1)
	a.tasks.Go(func() {
		defer a.busyTasks.Add(-1)
		defer cancel()
		p.deliver(t(ctx))
		a.dirtyPods.Add(p)
	})
	return cancel
}

// deliver leaves an outcome for the pod's next round.
func (p *podState) deliver(outcome func(*round)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.outcomes = append(p.outcomes, outcome)
}

// spawnStart starts the pod's one starting task.
func (r *round) spawnStart(t task) {
	r.cancelStart = r.spawn(func(ctx context.Context) func(*round) {
		outcome := t(ctx)
		return func(r *round) {
			r.cancelStart = nil
			outcome(r)
		}
	})
}

// The delays between attempts that keep failing.
const (
	firstBackOff = 10 * time.Second
	maxBackOff   = 5 * time.Minute
)

// backOff is a delay that doubles.
type backOff struct {
	delay time.Duration
	until time.Time
}

func (b *backOff) fail(at time.Time, first time.Duration) {
	b.delay = min(max(2*b.delay, first), maxBackOff)
	b.until = at.Add(b.delay)
}

func seconds[T int32 | int64](n T) time.Duration {
	const century = 100 * 365 * 24 * 60 * 60 // more would overflow
	return time.Duration(min(int64(n), century)) * time.Second
}
