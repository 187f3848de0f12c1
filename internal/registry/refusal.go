package registry

import (
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/store"
)

// Refusal is an error that says what would lift it. The same write will be refused
// again until one object changes, or the configuration of admission does, so a
// controller waits for that. Any other error is retried on a timer. Clients see
// only the status.
type Refusal struct {
	*apierrors.StatusError
	// Until is the object that has to appear, change or go.
	Until store.Key
}

func (r *Refusal) Unwrap() error { return r.StatusError }

// RefuseUntil returns err as a Refusal that a change to the object at key may lift.
// If a mutating webhook or policy has had a say in the write, it may answer differently
// next time with no change to that object, so err is returned as it is.
func RefuseUntil(w *Write, key store.Key, err *apierrors.StatusError) error {
	if w.Unpredictable {
		return err
	}
	return &Refusal{StatusError: err, Until: key}
}
