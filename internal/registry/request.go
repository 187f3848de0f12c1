package registry

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Verb is what a request does, in the words of admission.
type Verb string

// The verbs. Connect is only ever admitted, never stored.
const (
	Create  Verb = "CREATE"
	Update  Verb = "UPDATE"
	Delete  Verb = "DELETE"
	Connect Verb = "CONNECT"
)

// Request asks for one write.
type Request struct {
	Verb Verb
	// Kind, Namespace and Name are taken from Object when they are left out.
	Kind            *kinds.Kind
	Namespace, Name string
	Subresource     string

	// Object is what to create, or to replace the stored object with. The registry
	// owns it from here on. If it has a resourceVersion, that must be the current one.
	Object kinds.Object
	// Edit, in place of Object, derives the update from the current object, which it
	// must not change. It is called again if another writer gets in between.
	// With a Delete, it is an update that is stored verbatim, just before the deletion.
	Edit func(current kinds.Object) (kinds.Object, error)
	// Apply, in place of Object, is a server-side apply, which may create.
	Apply *Apply
	// Shared says that the new object shares memory with a stored one, as a
	// kinds.Shallow copy with a new status does, and so needs no defaulting.
	// It is for subresources only.
	Shared bool
	// Verbatim carries out an update or a delete as it is: no admission, ownership or validation.
	Verbatim bool
	// Starting keeps webhooks and policies from a write that the server cannot start
	// without: only a running server lets anyone repair them.
	Starting bool
	// Interruptible gives up between two steps of the write once its context has ended. It is for a client's request.
	Interruptible bool

	DeleteOptions metav1.DeleteOptions

	// Require runs under the write lock, and refuses the write by returning an error.
	Require func(store.Reader) error
	// MayCreate is asked before an update creates its object. Nil allows it.
	MayCreate func() error

	// User is who admission sees. Nil means System.
	User user.Info
	// Manager owns the fields that the write sets.
	Manager string
	DryRun  bool
	// Warn receives warnings. Nil drops them.
	Warn func(string)
}

// Apply is the intent of a server-side apply.
type Apply struct {
	Config *unstructured.Unstructured
	Force  bool
}

// System is the user of writes that the server makes for itself.
func System() user.Info {
	return &user.DefaultInfo{Name: user.APIServerUser, Groups: []string{user.SystemPrivilegedGroup, user.AllAuthenticated}}
}

// Result is the outcome of a request.
type Result struct {
	// Object is the object as it is now stored, or as it was last, in the form of Kind.Served. It is shared.
	Object kinds.Object
	// Created and Deleted say that the object came to be, or is gone.
	Created, Deleted bool
}

// Write is a request on its way to the store, as admission sees it.
type Write struct {
	// Request's Verb is what the write turned out to be: an apply may be a Create.
	Request
	// Old is nil for a Create, and New for a Delete. Both are of the request's kind.
	// A mutating step may edit or replace New; nothing may edit Old.
	Old, New kinds.Object
	// State is what the write was prepared from.
	State *store.Snapshot
	// Unpredictable says that a mutating webhook or policy has had a say in the write.
	Unpredictable bool

	// Before and After are the stored forms, which Admission.Enforce sees. After is
	// nil if the object goes, and is not nil for a Delete that only marks it.
	Before, After kinds.Object

	stages    []kinds.Object // states that watchers see on the way, each with a revision of its own
	last      kinds.Object   // the final state of an object that goes
	reply     kinds.Object   // what the client is shown, if that is neither After nor last
	unchanged bool
}

// Key returns the key of the object that is written.
func (w *Write) Key() store.Key { return w.Kind.Key(w.Namespace, w.Name) }

// interrupted returns an error if nobody waits for the write any more.
func (w *Write) interrupted(ctx context.Context) error {
	if w.Interruptible && ctx.Err() != nil {
		return statusError(ctx.Err())
	}
	return nil
}

// AddWarning passes a warning to the client, if there is one.
func (w *Write) AddWarning(text string) {
	if w.Warn != nil {
		w.Warn(text)
	}
}

// Admission is what decides on writes, each list in order.
type Admission struct {
	// Mutate runs before validation and Validate after it, outside the write lock.
	Mutate, Validate []func(context.Context, *Write) error
	// Enforce holds what must be true across objects. It runs under the write lock,
	// just before the write. It may edit After, and write other objects.
	Enforce []func(*store.Tx, *Write) error
}
