package controller

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry/events"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Action is one step of a plan: a Write, an Atomic group, an Event, a WakeAt, a Start, a Forget, a Measure or a Remember.
//
// Writes succeed or are refused one by one. If one finds that its object has
// changed since the plan, the rest are dropped and the key is planned again; so a
// plan writes each object at most once.
type Action interface{ action() }

// Verb is what a Write does.
type Verb string

// The verbs.
const (
	Creates Verb = "create"
	Updates Verb = "update"
	Deletes Verb = "delete"
	Binds   Verb = "bind"
)

// Write creates, updates or deletes one object.
type Write struct {
	Verb        Verb
	Subresource string
	// Object is given up to the registry, unless it is to be deleted.
	Object  kinds.Object
	Options metav1.DeleteOptions
	// Holds, if set, must still be true when the write commits, or the plan is stale.
	Holds func(store.Reader) bool
	// BackOff marks a write that may need repeating without end, such as clearing
	// away a pod that fails at once. Plans that make one are spaced ever further apart.
	BackOff bool
	// Event is recorded if the write succeeds. A generated name is added to its message.
	Event *Event
	// Failure is recorded if the write is refused, with the error added to its message.
	// Nil means a FailedCreate, FailedUpdate or FailedDelete warning about the plan's subject.
	Failure *Event
	// Start is carried out if the write succeeds.
	Start *Start
}

// Atomic is writes to different objects that succeed or fail together.
// A refusal is reported as that of the first.
type Atomic []Write

// Event records an event.
type Event events.Event

// WakeAt has the key planned again no later than a time.
type WakeAt time.Time

func (Write) action()  {}
func (Atomic) action() {}
func (Event) action()  {}
func (WakeAt) action() {}

// Create creates obj, which must share no memory with a stored object.
func Create(obj kinds.Object) Write { return Write{Verb: Creates, Object: obj} }

// Update replaces a stored object with a deep copy that edit has changed.
func Update[T kinds.Object](obj T, edit func(T)) Write {
	edited := obj.DeepCopyObject().(T)
	edit(edited)
	return Write{Verb: Updates, Object: edited}
}

// UpdateStatus writes the status of a stored object. The copy that edit gets is
// shallow: it may assign fields, but not change what they refer to.
func UpdateStatus[T kinds.Object](obj T, edit func(T)) Write {
	edited := kinds.Shallow(obj)
	edit(edited)
	return Write{Verb: Updates, Subresource: "status", Object: edited}
}

// Delete deletes a stored object, and leaves its dependents to the garbage collector.
func Delete(obj kinds.Object) Write {
	return Write{Verb: Deletes, Object: obj, Options: metav1.DeleteOptions{
		Preconditions:     &metav1.Preconditions{UID: new(obj.GetUID())},
		PropagationPolicy: new(metav1.DeletePropagationBackground),
	}}
}

// DeletePod deletes a pod with its own grace period, in whichever way its finalizers ask.
func DeletePod(pod *corev1.Pod) Write {
	w := Delete(pod)
	w.Options.PropagationPolicy = nil
	return w
}

// Bind assigns a pod to a node.
func Bind(pod *corev1.Pod, node string) Write {
	return Write{Verb: Binds, Object: &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
		Target:     corev1.ObjectReference{Kind: "Node", Name: node},
	}}
}

// IfUnchanged makes a deletion stale if anything has written to its object since the plan.
func (w Write) IfUnchanged() Write {
	w.Options.Preconditions = &metav1.Preconditions{UID: new(w.Object.GetUID()), ResourceVersion: new(w.Object.GetResourceVersion())}
	return w
}

// Then records e once the write has succeeded.
func (w Write) Then(e Event) Write {
	w.Event = &e
	return w
}

// Else records e, in place of the usual warning, if the write is refused.
func (w Write) Else(e Event) Write {
	w.Failure = &e
	return w
}

// Normal returns an event that is no cause for concern.
func Normal(about kinds.Object, reason, format string, args ...any) Event {
	return Event{About: about, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Warning returns an event that says something is wrong.
func Warning(about kinds.Object, reason, format string, args ...any) Event {
	return Event{About: about, Warning: true, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Unrecorded drops the events that exist already. Repeating them at each change nearby would use up their allowance.
func Unrecorded(state State, warnings []Action) []Action {
	type said struct {
		about   types.UID
		message string
	}
	recorded, listed := map[said]bool{}, map[string]bool{}
	return slices.DeleteFunc(warnings, func(action Action) bool {
		warning := action.(Event)
		if namespace := warning.About.GetNamespace(); !listed[namespace] {
			listed[namespace] = true
			for e := range kinds.Events.List(state, namespace) {
				recorded[said{e.InvolvedObject.UID, e.Message}] = true
			}
		}
		return recorded[said{warning.About.GetUID(), warning.Message}]
	})
}
