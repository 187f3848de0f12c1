package registry

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry/ownership"
)

func (r *Registry) prepareUpdate(ctx context.Context, w *Write) (err error) {
	k := w.Kind
	w.Before = w.State.Get(w.Key())
	if w.Before == nil {
		return r.prepareUpsert(ctx, w)
	}
	if w.Old, err = k.FromStored(w.Before); err != nil {
		return err
	}
	if w.New, err = r.updated(w); err != nil {
		return err
	}
	if err := w.interrupted(ctx); err != nil {
		return err
	}
	if err := checkIdentity(w); err != nil {
		return err
	}
	if err := checkVersion(w); err != nil {
		return err
	}
	if w.Verbatim {
		if w.After, err = k.ToStored(w.New); err != nil {
			return err
		}
		return settle(w)
	}

	if !w.Shared && w.Apply == nil { // an apply has its defaults already
		k.Default(w.New)
	}
	if w.Apply == nil {
		r.owners.Update(k, w.Subresource, w.Old, w.New, w.Manager, r.Now())
	}
	if err := run(ctx, r.Admission.Mutate, w); err != nil {
		return err
	}
	if err := checkIdentity(w); err != nil {
		return err
	}
	keepSystemFields(w.New, w.Old)
	if err := checkLongMetadata(w); err != nil {
		return err
	}
	dropRepeatedOwners(w)
	metadata := field.NewPath("metadata")
	errs := applyUpdateRules(k, w.Subresource, w.New, w.Old)
	errs = append(errs, apivalidation.ValidateObjectMetaAccessorUpdate(w.New, w.Old, metadata)...)
	errs = append(errs, apivalidation.ValidateFinalizers(w.New.GetFinalizers(), metadata.Child("finalizers"))...)

	if w.After, err = k.ToStored(w.New); err != nil {
		return err
	}
	if k.View != nil && !k.Custom() { // a custom kind's rules are all in its versions
		w.After = w.After.DeepCopyObject().(kinds.Object) // it shares parts with the old object
		k.Stored().Default(w.After)
		errs = append(errs, applyUpdateRules(k.Stored(), w.Subresource, w.After, w.Before)...)
	}
	if len(errs) > 0 {
		return invalid(w, errs)
	}
	if err := run(ctx, r.Admission.Validate, w); err != nil {
		return err
	}
	warn(w)
	shareWithEarlier(w.After, w.Before)
	return settle(w)
}

// shareWithEarlier keeps what shareWithSibling gained, which a client's copy of a pod has lost.
// A controller then finds the labels of all its pods in one place.
func shareWithEarlier(obj, earlier kinds.Object) {
	if pod, ok := obj.(*corev1.Pod); ok {
		pod.Namespace, pod.Name, pod.UID = earlier.GetNamespace(), earlier.GetName(), earlier.GetUID()
		if maps.Equal(pod.Labels, earlier.GetLabels()) {
			pod.Labels = earlier.GetLabels()
		}
	}
}

// prepareUpsert handles an update of an object that does not exist.
func (r *Registry) prepareUpsert(ctx context.Context, w *Write) error {
	if w.Object != nil {
		w.New = kinds.Shallow(w.Object)
		if err := checkIdentity(w); err != nil {
			return err
		}
	}
	creates := w.Apply != nil || w.Object != nil && w.Kind.CreateOnUpdate
	if !creates || w.Subresource != "" {
		return notFound(w)
	}
	if w.MayCreate != nil {
		if err := w.MayCreate(); err != nil {
			return err
		}
	}
	obj, err := r.updated(w)
	if err != nil {
		return err
	}
	if uid := obj.GetUID(); uid != "" {
		return conflict(w, fmt.Errorf("uid mismatch: the provided object specified uid %s, and no existing object was found", uid))
	}
	return r.prepareCreate(ctx, w, obj)
}

// updated returns the object that the request asks for.
func (r *Registry) updated(w *Write) (kinds.Object, error) {
	switch {
	case w.Apply != nil:
		return r.owners.Apply(w.Kind, w.Subresource, w.Old, w.Apply.Config, w.Manager, w.Apply.Force)
	case w.Edit != nil:
		return w.Edit(w.Old)
	case w.Object.GetResourceVersion() == "":
		return w.Object.DeepCopyObject().(kinds.Object), nil // a lost race needs it again
	}
	return kinds.Shallow(w.Object), nil
}

func checkVersion(w *Write) error {
	if uid := w.New.GetUID(); uid != "" && uid != w.Old.GetUID() && w.Object != nil {
		return conflict(w, fmt.Errorf("Precondition failed: UID in precondition: %s, UID in object meta: %s", uid, w.Old.GetUID()))
	}
	switch revision, err := revisionOf(w.New); {
	case err != nil:
		return err
	case strconv.FormatUint(revision, 10) == w.Old.GetResourceVersion():
	case revision != 0:
		return conflict(w, errModified)
	case w.Kind.RequireVersion:
		path := field.NewPath("metadata", "resourceVersion")
		return invalid(w, field.ErrorList{field.Invalid(path, 0, "must be specified for an update")})
	}
	w.New.SetResourceVersion(w.Old.GetResourceVersion())
	return nil
}

// revisionOf returns the resourceVersion that obj names, or 0 for none. A malformed
// one is no conflict, which clients would answer by trying again.
func revisionOf(obj kinds.Object) (uint64, error) {
	revision, err := strconv.ParseUint(cmp.Or(obj.GetResourceVersion(), "0"), 10, 64)
	if err != nil {
		return 0, unclassified(fmt.Sprintf("metadata.resourceVersion %q is not one that the server gave", obj.GetResourceVersion()))
	}
	return revision, nil
}

// unclassified is a refusal that upstream's storage makes, with code 500 and no reason.
func unclassified(message string) error {
	return apistatus.Errorf(http.StatusInternalServerError, "", "%s", message)
}

// keepSystemFields carries over what only the server changes. A client that sets
// one of the others to something new is refused by validation.
func keepSystemFields(obj, old kinds.Object) {
	obj.SetResourceVersion(old.GetResourceVersion())
	obj.SetGeneration(old.GetGeneration())
	obj.SetCreationTimestamp(old.GetCreationTimestamp())
	obj.SetSelfLink("")
	if obj.GetUID() == "" {
		obj.SetUID(old.GetUID())
	}
	if at := old.GetDeletionTimestamp(); at != nil {
		obj.SetDeletionTimestamp(at)
	}
	if obj.GetDeletionGracePeriodSeconds() == nil {
		obj.SetDeletionGracePeriodSeconds(old.GetDeletionGracePeriodSeconds())
	}
}

// applyUpdateRules applies a kind's rules for an update through a subresource, or through none.
func applyUpdateRules(k *kinds.Kind, subresource string, obj, old kinds.Object) field.ErrorList {
	prepare, validate := k.PrepareUpdate, k.ValidateUpdate
	if sub := k.Subresource(subresource); sub != nil {
		prepare, validate = sub.Prepare, sub.Validate
	}
	prepare(obj, old)
	if k.Generation && subresource != "status" && obj.GetGeneration() == old.GetGeneration() && k.Changed(obj, old) {
		obj.SetGeneration(old.GetGeneration() + 1)
	}
	return validate(obj, old)
}

// settle turns an update that leaves a deleted object nothing to wait for into its
// removal, and one that changes nothing into no write at all. The first kind is
// never stored: its client sees the result, and watchers see the object as it was.
func settle(w *Write) (err error) {
	if w.After, err = kinds.Pack(w.After); err != nil {
		return err
	}
	switch {
	case w.After.GetDeletionTimestamp() != nil && removable(w.After, w.Kind):
		w.After, w.reply, w.last = nil, w.After, kinds.Shallow(w.Before)
	case sameButForTimes(w.After, w.Before):
		w.After, w.unchanged = w.Before, true
	}
	return nil
}

// sameButForTimes ignores when each manager last wrote: a write whose changes were
// all undone by defaults or admission has moved that and nothing else.
func sameButForTimes(obj, old kinds.Object) bool {
	managed, before := obj.GetManagedFields(), old.GetManagedFields()
	if !ownership.Same(managed, before) {
		return false
	}
	obj.SetManagedFields(before)
	same := kinds.Equal(obj, old)
	obj.SetManagedFields(managed)
	return same
}
