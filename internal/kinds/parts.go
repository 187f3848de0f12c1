package kinds

import (
	"maps"
	"reflect"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
)

// part is a top-level field, by its Go and its JSON name.
type part struct{ field, json string }

var (
	specPart   = part{"Spec", "spec"}
	statusPart = part{"Status", "status"}
)

// CopySpec makes dst share src's spec, if their kind has one. A nil src clears it.
func CopySpec(dst, src Object) { copyPart(dst, src, specPart) }

// copyPart makes dst share src's part. A nil src clears it.
func copyPart(dst, src Object, p part) {
	if u, ok := dst.(*unstructured.Unstructured); ok {
		delete(u.Object, p.json)
		if from, ok := src.(*unstructured.Unstructured); ok {
			if value, ok := from.Object[p.json]; ok {
				u.Object[p.json] = value
			}
		}
		return
	}
	switch to := reflect.ValueOf(dst).Elem().FieldByName(p.field); {
	case !to.IsValid():
	case src == nil:
		to.SetZero()
	default:
		to.Set(reflect.ValueOf(src).Elem().FieldByName(p.field))
	}
}

func partEqual(a, b Object, p part) bool {
	if u, ok := a.(*unstructured.Unstructured); ok {
		return reflect.DeepEqual(u.Object[p.json], b.(*unstructured.Unstructured).Object[p.json])
	}
	x, y := reflect.ValueOf(a).Elem().FieldByName(p.field), reflect.ValueOf(b).Elem().FieldByName(p.field)
	if !x.IsValid() {
		return true
	}
	// Equal encodings settle the usual case far sooner than reflection does.
	if m, ok := x.Addr().Interface().(message); ok && check.SameEncoding(m, y.Addr().Interface().(message)) {
		return true
	}
	return equality.Semantic.DeepEqual(x.Addr().Interface(), y.Addr().Interface())
}

// message is the protobuf side of a built-in type.
type message interface {
	Size() int
	Marshal() ([]byte, error)
	MarshalToSizedBuffer([]byte) (int, error)
	Unmarshal([]byte) error
}

// Equal reports whether two objects of one kind would be stored the same.
func Equal(a, b Object) bool {
	if m, ok := a.(message); ok {
		return check.SameEncoding(m, b.(message))
	}
	x, packed := a.(*Packed)
	if y, also := b.(*Packed); packed && also {
		return x.body.before == y.body.before && x.body.after == y.body.after && check.SameEncoding(&x.ObjectMeta, &y.ObjectMeta)
	}
	return reflect.DeepEqual(a, b)
}

// Shallow returns a copy of obj whose own fields and metadata fields may be
// assigned. Everything that they refer to is still shared.
func Shallow[T Object](obj T) T {
	if u, ok := any(obj).(*unstructured.Unstructured); ok {
		content := maps.Clone(u.Object)
		if metadata, ok := content["metadata"].(map[string]any); ok {
			content["metadata"] = maps.Clone(metadata)
		}
		return any(&unstructured.Unstructured{Object: content}).(T)
	}
	from := reflect.ValueOf(obj).Elem()
	to := reflect.New(from.Type())
	to.Elem().Set(from)
	return to.Interface().(T)
}
