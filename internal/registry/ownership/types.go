package ownership

import (
	"cmp"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/openapi"
)

func (v versions) ObjectToTyped(obj runtime.Object, opts ...typed.ValidationOptions) (*typed.TypedValue, error) {
	if v.kind.Versions != nil {
		return v.kind.Versions.ObjectToTyped(obj, opts...)
	}
	k, err := v.lookUp(obj.GetObjectKind().GroupVersionKind())
	if err != nil {
		return nil, err
	}
	t, err := openapi.MergeType(openapi.ModelName(k))
	if err != nil {
		return nil, err
	}
	return openapi.Typed(t, obj, opts...)
}

func (versions) TypedToObject(value *typed.TypedValue) (runtime.Object, error) {
	return managedfields.NewDeducedTypeConverter().TypedToObject(value)
}

// Types returns the merge schemas of what can be written to a kind: its objects, and a Scale, an Eviction or the like.
func Types(k *kinds.Kind) managedfields.TypeConverter { return writtenTo{versions{kind: k}} }

type writtenTo struct{ versions }

func (w writtenTo) ObjectToTyped(obj runtime.Object, opts ...typed.ValidationOptions) (*typed.TypedValue, error) {
	gvk := obj.GetObjectKind().GroupVersionKind()
	if gvk == w.kind.GVK() {
		return w.versions.ObjectToTyped(obj, opts...)
	}
	group, _, _ := strings.Cut(cmp.Or(gvk.Group, "core"), ".")
	t, err := openapi.MergeType("io.k8s.api." + group + "." + gvk.Version + "." + gvk.Kind)
	if err != nil {
		return nil, err
	}
	return openapi.Typed(t, obj, opts...)
}
