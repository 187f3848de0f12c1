package controller

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Watch wakes the keys that a change concerns.
type Watch struct {
	// Resource is what to watch. Empty means everything, custom resources too.
	Resource string
	Wake     func(Waker, *store.Change)
}

// Waker marks keys dirty. It reads a state that includes the change, and may be later.
type Waker struct {
	*store.Snapshot
	Catalog *kinds.Catalog
	Signals *Signals

	runner *Runner
	loop   *loop
}

// Add has key planned.
func (w Waker) Add(key store.Key) { w.runner.queue.Add(job{w.loop, key}) }

// AddAt has key planned no later than at. Any plan cancels this, and so must ask again.
func (w Waker) AddAt(key store.Key, at time.Time) { w.runner.queue.AddAt(job{w.loop, key}, at) }

// AddAfter is AddAt for a time from now.
func (w Waker) AddAfter(key store.Key, d time.Duration) {
	w.AddAt(key, w.runner.registry.Clock.Now().Add(d))
}

// AddAll has every object of a resource planned. An empty namespace means all.
func (w Waker) AddAll(resource, namespace string) {
	for obj := range w.List(resource, namespace) {
		w.Add(store.Key{Resource: resource, Namespace: obj.GetNamespace(), Name: obj.GetName()})
	}
}

// AddOwner has obj's controller planned, if it is of the given resource.
func (w Waker) AddOwner(resource string, obj store.Object) {
	if ref := metav1.GetControllerOfNoCopy(obj); ref != nil {
		if kind := w.Catalog.ByResource(resource); kind != nil && kind.Name == ref.Kind {
			w.Add(kind.Key(obj.GetNamespace(), ref.Name))
		}
	}
}

// On watches a table. Old is nil for a new object, and obj for one that is gone.
func On[T store.Object](table store.Table[T], wake func(w Waker, old, obj T)) Watch {
	return Watch{table.Resource(), func(w Waker, c *store.Change) {
		old, _ := c.Old.(T)
		obj, _ := c.New.(T)
		wake(w, old, obj)
	}}
}

// OnEither watches a table, and calls wake with the object before the change and after it.
func OnEither[T store.Object](table store.Table[T], wake func(Waker, T)) Watch {
	return Watch{table.Resource(), func(w Waker, c *store.Change) {
		for _, obj := range []store.Object{c.Old, c.New} {
			if obj != nil {
				wake(w, obj.(T))
			}
		}
	}}
}

// Self wakes the key of each object of a table that changes.
func Self[T store.Object](table store.Table[T]) Watch {
	return Watch{table.Resource(), func(w Waker, c *store.Change) { w.Add(c.Key) }}
}

// Only wakes one key, when its object changes.
func Only(key store.Key) Watch {
	return Watch{key.Resource, func(w Waker, c *store.Change) {
		if c.Key == key {
			w.Add(key)
		}
	}}
}

// Owned wakes the owner that controls, or controlled, a changed object.
func Owned[T, O store.Object](table store.Table[T], owners store.Table[O]) Watch {
	return OnEither(table, func(w Waker, obj T) { w.AddOwner(owners.Resource(), obj) })
}
