package controller

import (
	"context"
	"errors"
	"path"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A write that takes this long is waiting on a webhook, and its worker is replaced.
const stuckAfter = 20 * time.Millisecond

var (
	errStale = errors.New("the state has changed since the plan")
	// A mutating webhook can defeat a write without refusing it. The next plan would
	// ask for the same again, so these count as refusals.
	errUndone   = errors.New("admission undid the change")
	errDisowned = errors.New("admission removed the new object's owner reference")
)

// write makes writes in one transaction, unless it is too soon to try. The first stands for them all.
func (t *turn) write(ctx context.Context, writes ...Write) {
	if len(writes) == 0 {
		return
	}
	targets := make([]Target, len(writes))
	for i, w := range writes {
		targets[i] = t.targetOf(w)
	}
	switch earlier := t.past.stillRefused(targets[0], t.state.Now); {
	case t.result.refused[targets[0]] != nil: // Of many pods from one template, the first speaks for the rest.
	case earlier != nil:
		t.result.refuse(Refusal{Target: targets[0], Err: earlier})
	case writes[0].BackOff && t.state.Now.Before(t.past.repeats.until):
		t.queue.AddAt(t.job, t.past.repeats.until)
	default:
		t.try(ctx, writes, targets)
	}
}

func (t *turn) try(ctx context.Context, writes []Write, targets []Target) {
	first, alone := writes[0], len(writes) == 1
	owned := first.Verb == Creates && metav1.GetControllerOfNoCopy(first.Object) != nil
	mustChange := first.Verb == Updates && (alone && first.Subresource == "" || first.Subresource == "scale")
	changed := func(target Target) bool { return t.changedSincePlan(target.Key) }

	results, err := t.submit(ctx, writes)
	switch {
	case err == nil && mustChange && !t.hadEffect(targets[0].Key, results[0]):
		t.refused(ctx, first, targets[0], errUndone)
	case err == nil && owned && metav1.GetControllerOfNoCopy(results[0].Object) == nil:
		t.refused(ctx, first, targets[0], errDisowned)
	case err == nil:
		for i, w := range writes {
			t.succeeded(ctx, w, targets[i].Key, results[i])
		}
	case alone && first.Verb == Deletes && apierrors.IsNotFound(err) && changed(targets[0]):
		t.result.wrote = true // Another writer has deleted it, which is as good.
	case errors.Is(err, errStale), mayBeRace(err) && slices.ContainsFunc(targets, changed):
		t.result.stale = true
	case ctx.Err() != nil: // The server is stopping, and will plan every key when it starts.
	default:
		t.refused(ctx, first, targets[0], err)
	}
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

// submit sends writes to the registry. While they are stuck, the queue has one more worker.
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

// mayBeRace reports whether err is of the sort that another writer causes.
func mayBeRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
}

// changedSincePlan reports whether an object is no longer the one that the plan saw.
func (t *turn) changedSincePlan(key store.Key) bool {
	return t.registry.Store.Pending().Get(key) != t.state.Get(key)
}

// hadEffect reports whether a write stored anything. Planning again after one that did not would never end.
func (t *turn) hadEffect(key store.Key, result registry.Result) bool {
	return result.Created || result.Deleted || t.changedSincePlan(key)
}

func (t *turn) succeeded(ctx context.Context, w Write, key store.Key, result registry.Result) {
	t.Done = append(t.Done, Outcome{Action: w, Before: t.state.Get(key), After: result.Object})
	if t.hadEffect(key, result) {
		t.result.wrote = true
		t.written++
	}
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
	if w.Start != nil {
		t.do(ctx, *w.Start)
	}
}

// refused remembers a refusal, and tells the user of it.
func (t *turn) refused(ctx context.Context, w Write, target Target, err error) {
	t.log.Debug("a controller's write was refused", "controller", t.Controller, "key", t.Key.String(), "error", err)
	t.result.refuse(Refusal{Target: target, Err: err})
	t.result.newRefusal = true
	t.Done = append(t.Done, Outcome{Action: w, Before: t.state.Get(target.Key), Err: err})
	if target.Key.Resource == kinds.Events.Resource() {
		return // A warning about an Event that cannot be deleted would be one more of them.
	}
	event := t.failure(w, target)
	event.Message += err.Error()
	t.do(ctx, event)
}

// failure returns the warning for a refused write, without the error.
func (t *turn) failure(w Write, target Target) Event {
	if w.Failure != nil {
		return *w.Failure
	}
	about := t.state.Get(t.Key)
	if about == nil {
		about = t.state.Get(target.Key)
	}
	if about == nil { // It was never created, and each attempt gives it a new UID.
		about = kinds.Shallow(w.Object)
		about.SetUID("")
	}
	switch w.Verb {
	case Creates:
		return Warning(about, "FailedCreate", "Error creating: ")
	case Deletes:
		return Warning(about, "FailedDelete", "Error deleting: ")
	}
	return Warning(about, "FailedUpdate", "Error updating %s: ", path.Join(target.Key.Resource, target.Key.Name, w.Subresource))
}
