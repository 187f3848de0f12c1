// Package owners is upstream's OwnerReferencesPermissionEnforcement, which OpenShift turns on. An owner
// reference can have an object deleted, or hold up its owner's deletion, so it takes the rights to do those.
package owners

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// Name is that of the step, as --enable-admission-plugins takes it.
const Name = "OwnerReferencesPermissionEnforcement"

// Check returns the step. It judges clients alone, since the built-in controllers have no roles.
func Check(catalog *kinds.Catalog) func(context.Context, *registry.Write) error {
	return func(_ context.Context, w *registry.Write) error {
		if w.New == nil || w.Verb == registry.Connect || !w.Interruptible {
			return nil
		}
		var before []metav1.OwnerReference
		if w.Old != nil {
			before = w.Old.GetOwnerReferences()
		}
		if equality.Semantic.DeepEqual(before, w.New.GetOwnerReferences()) {
			return nil
		}
		if w.Old != nil && !may(w, "delete", w.Kind, w.Subresource, w.Name) {
			return registry.Forbidden(w, errors.New("cannot set an ownerRef on a resource you can't delete: , <nil>"))
		}
		for _, ref := range w.New.GetOwnerReferences() {
			blockedAlready := func(old metav1.OwnerReference) bool { return old.UID == ref.UID && blocks(old) }
			if !blocks(ref) || slices.ContainsFunc(before, blockedAlready) || rbac.Privileged(w.User) {
				continue
			}
			owner := catalog.ByGVK(schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind))
			if owner == nil {
				return registry.Forbidden(w, fmt.Errorf(
					"cannot set blockOwnerDeletion in this case because cannot find RESTMapping for APIVersion %s Kind %s",
					ref.APIVersion, ref.Kind))
			}
			if !may(w, "update", owner, "finalizers", ref.Name) {
				return registry.Forbidden(w, errors.New(
					"cannot set blockOwnerDeletion if an ownerReference refers to a resource you can't set finalizers on: , <nil>"))
			}
		}
		return nil
	}
}

func blocks(ref metav1.OwnerReference) bool { return ptr.Deref(ref.BlockOwnerDeletion, false) }

func may(w *registry.Write, verb string, k *kinds.Kind, subresource, name string) bool {
	return rbac.May(w, verb, k.GroupVersion.Group, k.Plural+"/"+subresource, k.Key(w.Namespace, name).Namespace, name)
}
