package controller

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry/events"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Turn is one plan as it was carried out.
type Turn struct {
	Controller string
	Key        store.Key
	Done       []Outcome
}

// Outcome is a Write that was tried, or an Event.
type Outcome struct {
	Action Action
	// Before is the object as the plan saw it, and After as the write left it.
	Before, After kinds.Object
	Err           error
}

// turn is a Turn in progress.
type turn struct {
	Turn
	*Runner
	job     job
	state   State
	subject identity
	past    history
	result  result
	written int // writes that stored something
	pause   time.Duration
}

// identity is what must not change about a plan's subject.
type identity struct {
	uid        types.UID
	generation int64
	deleting   bool
}

func identify(obj kinds.Object) identity {
	if obj == nil {
		return identity{}
	}
	return identity{obj.GetUID(), obj.GetGeneration(), obj.GetDeletionTimestamp() != nil}
}

// takeTurn plans a key, carries out the plan, and queues the key again if need be.
func (r *Runner) takeTurn(ctx context.Context, j job) *turn {
	t := &turn{Turn: Turn{Controller: j.loop.Name, Key: j.key}, Runner: r, job: j}
	now := r.registry.Clock.Now()
	if until := r.memory.outageEnd(); now.Before(until) {
		r.queue.AddAt(j, until)
		return t
	}
	t.past = r.memory.begin(j)
	snapshot, visited := r.registry.Store.Pending(), 0
	t.subject = identify(snapshot.Get(j.key))
	if t.subject != t.past.subject {
		t.past = history{} // What was refused may be allowed with the new spec.
	}
	if j.loop.OnSignal != nil {
		r.signals.listen(now)
	}
	t.state = State{
		Snapshot: snapshot, Catalog: r.registry.Catalog, Now: now, Signals: &r.signals, Refusals: t.past.refusals,
		Tasks: r.tasks.of(j), Memo: r.standing.memo(j), visited: &visited,
	}

	t.result.panicked = r.recovering(j, func() {
		for _, action := range j.loop.Plan(t.state, j.key) {
			t.do(ctx, action)
			if t.result.stale || ctx.Err() != nil {
				return
			}
		}
	})
	if t.written < MaxBatch { // After a full batch the next plan has work already, and gains nothing by waiting for more.
		t.pause += pauseForReading(visited, j.loop.Effort)
	}
	t.past.subject = t.subject
	at, again := r.memory.end(j, t.past, t.result, t.changedSincePlan, r.registry.Clock.Now())
	if again {
		r.queue.AddAt(j, at)
	}
	return t
}

func (t *turn) do(ctx context.Context, action Action) {
	switch a := action.(type) {
	case Write:
		t.write(ctx, a)
	case Atomic:
		t.write(ctx, a...)
	case Event:
		t.events.Record(ctx, t.job.loop.source, events.Event(a))
		t.Done = append(t.Done, Outcome{Action: a})
	case WakeAt:
		t.queue.AddAt(t.job, time.Time(a))
	case Start:
		t.start(ctx, t.job, a)
	case Forget:
		t.tasks.forget(t.job, string(a))
	case Measure:
		t.standing.measure(t.job, a)
	case Remember:
		t.standing.remember(t.job, a.Memo)
	}
}
