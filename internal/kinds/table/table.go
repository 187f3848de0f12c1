// Package table holds the columns and cells that the kinds' tables share.
package table

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
)

// A Column describes one column of a table.
type Column = metav1.TableColumnDefinition

// Columns returns a column for the object's name, and then the others. Each is
// a heading, or has a type after a colon: "Desired:integer". The headings after
// [Wide] are shown only on request.
func Columns(headings ...string) []Column {
	return append([]Column{Name()}, Only(headings...)...)
}

// Name returns the column that holds the object's name.
func Name() Column { return Column{Name: "Name", Type: "string", Format: "name"} }

// Wide comes before the columns of `kubectl get -o wide`.
const Wide = "|"

// Only is Columns without the name.
func Only(headings ...string) []Column {
	var columns []Column
	var priority int32
	for _, h := range headings {
		if h == Wide {
			priority = 1
			continue
		}
		name, kind, _ := strings.Cut(h, ":")
		columns = append(columns, Column{Name: name, Type: cmp.Or(kind, "string"), Priority: priority})
	}
	return columns
}

// Age returns how long ago obj was created.
func Age(obj metav1.Object, now time.Time) string { return Since(obj.GetCreationTimestamp().Time, now) }

// Since returns how long ago t was.
func Since(t, now time.Time) string {
	if t.IsZero() {
		return "<unknown>"
	}
	return duration.HumanDuration(now.Sub(t))
}

// OrNone returns s, or a mark that there is none.
func OrNone[T ~string](s T) string { return cmp.Or(string(s), "<none>") }

// Or returns what p points to as text, or else the mark.
func Or[T any](p *T, mark string) string {
	if p == nil {
		return mark
	}
	return fmt.Sprint(*p)
}

// Join returns a cell that lists something of each item.
func Join[T any](items []T, separator string, text func(*T) string) string {
	texts := make([]string, len(items))
	for i := range items {
		texts[i] = text(&items[i])
	}
	return strings.Join(texts, separator)
}

// Few lists the first three items, and counts the rest.
func Few(items []string) string {
	if len(items) <= 3 {
		return strings.Join(items, ",")
	}
	return fmt.Sprintf("%s + %d more...", strings.Join(items[:3], ","), len(items)-3)
}

// Containers lists the names of a template's containers.
func Containers(t *corev1.PodTemplateSpec) string {
	return Join(t.Spec.Containers, ",", func(c *corev1.Container) string { return c.Name })
}

// Images lists the images of a template's containers.
func Images(t *corev1.PodTemplateSpec) string {
	return Join(t.Spec.Containers, ",", func(c *corev1.Container) string { return c.Image })
}
