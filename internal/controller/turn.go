package controller

import (
	"context"
	"errors"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/events"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// A key rests for about ten times what its plan cost, so that the changes to a
	// thousand pods share a few plans. The cost is counted and not timed, because a
	// busy machine would inflate a timing.
	pausePerObject = 15 * time.Microsecond
	pausePerByte   = 500 * time.Nanosecond
	// Objects past the first few thousand are not in the processor's cache, and cost more.
	cachedObjects, uncachedFactor = 2000, 3

	// A write that takes this long is waiting on a webhook, and its worker is replaced.
	stuckAfter = 20 * time.Millisecond
)

var errStale = errors.New("the state has changed since the plan")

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

// take plans a key and carries out the plan.
func (r *Runner) take(ctx context.Context, j job) *turn {
	t := &turn{Turn: Turn{Controller: j.loop.Name, Key: j.key}, Runner: r, job: j}
	now := r.registry.Clock.Now()
	if until := r.memory.outage(); now.Before(until) {
		r.queue.AddAt(j, until)
		return t
	}
	t.past = r.memory.begin(j)
	snapshot, visited := r.registry.Store.Pending(), 0
	if t.subject = identify(snapshot.Get(j.key)); t.subject != t.past.subject {
		t.past = history{} // what was refused or failed may do better now
	}
	t.state = State{snapshot, r.registry.Catalog, now, t.past.refusals, &visited}

	t.result.panicked = !r.contain(j, func() {
		for _, action := range j.loop.Plan(t.state, j.key) {
			if t.result.stale = !t.do(ctx, action); t.result.stale || ctx.Err() != nil {
				return
			}
		}
	})
	visited += max(visited-cachedObjects, 0) * (uncachedFactor - 1)
	t.pause += time.Duration(visited*max(j.loop.Effort, 1)) * pausePerObject
	t.past.subject = t.subject
	if again, ok := r.memory.end(j, t.past, t.result, r.registry.Clock.Now()); ok {
		r.queue.AddAt(j, again)
	}
	return t
}

// do carries out an action, and reports whether the plan still stands.
func (t *turn) do(ctx context.Context, action Action) bool {
	switch a := action.(type) {
	case Write:
		return t.write(ctx, a)
	case Atomic:
		return t.write(ctx, a...)
	case Event:
		t.events.Record(ctx, t.job.loop.source, events.Event(a))
		t.Done = append(t.Done, Outcome{Action: a})
	case WakeAt:
		t.queue.AddAt(t.job, time.Time(a))
	}
	return true
}

func (t *turn) write(ctx context.Context, writes ...Write) bool {
	targets := make([]Target, len(writes))
	for i, w := range writes {
		targets[i] = t.targetOf(w)
	}
	if len(writes) == 0 || t.held(writes[0], targets[0]) {
		return true
	}
	results, err := t.submit(ctx, writes)
	switch {
	case err == nil:
	case len(writes) == 1 && writes[0].Verb == Deletes && apierrors.IsNotFound(err) && t.moved(targets[0]):
		return true
	case errors.Is(err, errStale), raced(err) && slices.ContainsFunc(targets, t.moved):
		return false
	default:
		t.log.Debug("a controller's write was refused", "controller", t.Controller, "key", t.Key.String(), "error", err)
		t.result.refuse(Refusal{Target: targets[0], Err: err, Fresh: true})
		t.Done = append(t.Done, Outcome{Action: writes[0], Before: t.state.Get(targets[0].Key), Err: err})
		return true
	}
	for i, w := range writes {
		t.succeeded(ctx, w, targets[i].Key, results[i])
	}
	return true
}

func (t *turn) targetOf(w Write) Target {
	key := store.Key{Namespace: w.Object.GetNamespace(), Name: w.Object.GetName()}
	if w.Verb == Binds {
		key.Resource = kinds.Pods.Resource()
	} else if kind := t.registry.Catalog.Of(w.Object); kind != nil {
		key.Resource = kind.Resource
	}
	return Target{w.Verb, key, w.Subresource}
}

// held reports whether a write is to be left out for now, since it would only be
// refused again or is backing off.
func (t *turn) held(w Write, target Target) bool {
	if _, refused := t.result.refused[target]; refused {
		return true
	}
	if err := t.past.standing(target, t.state.Now); err != nil {
		t.result.refuse(Refusal{Target: target, Err: err})
		return true
	}
	if until := t.past.repeats.until; w.BackOff && t.state.Now.Before(until) {
		t.queue.AddAt(t.job, until)
		return true
	}
	return false
}

func (t *turn) submit(ctx context.Context, writes []Write) (_ []registry.Result, err error) {
	widened := make(chan struct{})
	stuck := time.AfterFunc(stuckAfter, func() {
		t.queue.Widen(1)
		close(widened)
	})
	defer func() {
		if !stuck.Stop() {
			<-widened
			t.queue.Widen(-1)
		}
	}()

	reqs := make([]registry.Request, len(writes))
	for i, w := range writes {
		if reqs[i], err = t.request(ctx, w); err != nil {
			return nil, err
		}
	}
	return t.registry.Submit(ctx, reqs...)
}

func (t *turn) request(ctx context.Context, w Write) (registry.Request, error) {
	req := registry.Request{
		Object: w.Object, Subresource: w.Subresource, Shared: w.Subresource == "status", DeleteOptions: w.Options,
		User: t.job.loop.source.User, Manager: t.job.loop.source.Manager,
		Require: func(now store.Reader) error {
			if identify(now.Get(t.Key)) != t.subject || w.Holds != nil && !w.Holds(now) {
				return errStale
			}
			return nil
		},
	}
	switch w.Verb {
	case Creates:
		req.Verb = registry.Create
	case Updates:
		req.Verb = registry.Update
	case Deletes:
		req.Verb = registry.Delete
	case Binds:
		return t.registry.Bind(ctx, req)
	}
	return req, nil
}

// raced reports whether err is of the sort that another writer causes.
func raced(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
}

// moved reports whether a write's object is no longer the one that the plan saw.
func (t *turn) moved(target Target) bool {
	return t.registry.Store.Pending().Get(target.Key) != t.state.Get(target.Key)
}

func (t *turn) succeeded(ctx context.Context, w Write, key store.Key, result registry.Result) {
	t.Done = append(t.Done, Outcome{Action: w, Before: t.state.Get(key), After: result.Object})
	t.result.repeated = t.result.repeated || w.BackOff
	switch {
	case key == t.Key && result.Deleted:
		t.subject = identity{}
	case key == t.Key:
		t.subject = identify(result.Object)
	}
	if w.Verb == Updates {
		t.pause = max(t.pause, time.Duration(t.registry.Catalog.Size(result.Object))*pausePerByte)
	}
	if w.Event != nil {
		event := *w.Event
		if key.Name == "" {
			event.Message += result.Object.GetName()
		}
		t.do(ctx, event)
	}
}
