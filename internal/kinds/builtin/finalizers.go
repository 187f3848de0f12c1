package builtin

import (
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
)

// restrictFinalizers makes k refuse a finalizer that has no domain, unless it
// is one of the few kinds for which upstream does not.
func restrictFinalizers(k *kinds.Kind) {
	switch k.GroupVersion.Group {
	case "admissionregistration.k8s.io", "apiextensions.k8s.io", "apiregistration.k8s.io", "coordination.k8s.io", "node.k8s.io":
		return
	}
	if k.Resource == kinds.Events.Resource() && k.View == nil {
		return
	}
	faults := check.Object(func(f check.Field, obj kinds.Object) { f.At("metadata.finalizers").Finalizers(obj.GetFinalizers()) })
	create, update := k.Validate, k.ValidateUpdate
	k.Validate = func(obj kinds.Object) field.ErrorList { return append(create(obj), faults(obj)...) }
	k.ValidateUpdate = func(obj, old kinds.Object) field.ErrorList { return append(update(obj, old), faults(obj)...) }
}
