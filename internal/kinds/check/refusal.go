package check

import (
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

const (
	// MaxFaults is how many causes a refusal lists. Validation stops at the next.
	MaxFaults = 100
	// maxText is how long a cause may be, and how much text makes a list of them end early.
	maxText = 64 << 10
	// moreFaults ends the message of a refusal that leaves causes out.
	moreFaults = ", and more that are not listed"
)

// Refusal is apierrors.NewInvalid for any number of faults. The library takes quadratic time to join them.
func Refusal(kind schema.GroupKind, name string, errs field.ErrorList) *apierrors.StatusError {
	var listed field.ErrorList
	for size := 0; len(listed) < min(len(errs), MaxFaults) && size < maxText; {
		e := *errs[len(listed)]
		length := len(e.Error())
		if length > maxText {
			e.BadValue, e.Field, e.Detail = field.OmitValueType{}, Shorten(e.Field, maxText/2), Shorten(e.Detail, maxText/2)
		}
		listed, size = append(listed, &e), size+length
	}
	refusal := apierrors.NewInvalid(kind, Shorten(name, maxText), listed)
	if len(listed) < len(errs) {
		refusal.ErrStatus.Message += moreFaults
	}
	return refusal
}

// Shorten cuts text that has more than limit bytes, and marks the cut.
func Shorten(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}
