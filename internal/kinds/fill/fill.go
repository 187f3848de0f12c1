// Package fill sets the defaults of fields that a client left out.
package fill

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Zero sets *field to value if it is zero.
func Zero[T comparable](field *T, value T) {
	var zero T
	if *field == zero {
		*field = value
	}
}

// Nil points *field at value if it is nil, and returns where it points.
func Nil[T any](field **T, value T) *T {
	if *field == nil {
		*field = new(value)
	}
	return *field
}

// Missing adds to *list each resource of from that it lacks.
func Missing(list *corev1.ResourceList, from corev1.ResourceList) {
	for name, q := range from {
		if _, ok := (*list)[name]; ok {
			continue
		}
		if *list == nil {
			*list = make(corev1.ResourceList, len(from))
		}
		(*list)[name] = q.DeepCopy()
	}
}

// Millis rounds quantities up to thousandths, the finest that is stored.
func Millis(lists ...corev1.ResourceList) {
	for _, list := range lists {
		for name, q := range list {
			if exact := q.RoundUp(resource.Milli); !exact {
				list[name] = q
			}
		}
	}
}

// Drop clears a field whose feature gate is off. Like the rest of this package
// it writes only what changes, since the parts of an object that a write left
// alone may be shared with the stored one.
func Drop[T any](field **T) {
	if *field != nil {
		*field = nil
	}
}
