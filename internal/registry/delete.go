package registry

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
)

// maxGraceSeconds keeps a deletion timestamp within what a time.Duration can add.
const maxGraceSeconds = 100 * 365 * 24 * 3600

func (r *Registry) prepareDelete(ctx context.Context, w *Write) (err error) {
	if w.Before = w.State.Get(w.Key()); w.Before == nil {
		return notFound(w)
	}
	if w.Old, err = w.Kind.FromStored(w.Before); err != nil {
		return err
	}
	if err := checkPreconditions(w); err != nil {
		return err
	}
	if err := run(ctx, r.Admission.Mutate, w); err != nil {
		return err
	}
	if err := run(ctx, r.Admission.Validate, w); err != nil {
		return err
	}

	obj := kinds.Shallow(w.Before)
	begins := obj.GetDeletionTimestamp() == nil
	if prepare := w.Kind.Stored().PrepareDelete; begins && prepare != nil {
		obj = obj.DeepCopyObject().(kinds.Object)
		prepare(obj)
	}
	setCascade(obj, w.Kind, w.DeleteOptions)
	var grace int64
	switch obj := obj.(type) {
	case *corev1.Pod:
		grace = podGrace(obj, w.DeleteOptions)
	case *corev1.Namespace:
		obj.Status.Phase = corev1.NamespaceTerminating
	}
	if _, graceful := obj.(*corev1.Pod); begins && !graceful && !held(obj) {
		w.last = obj
		return nil
	}
	markDeleted(obj, grace, r.Now())
	w.After = obj
	settle(w)
	return nil
}

func checkPreconditions(w *Write) error {
	p := w.DeleteOptions.Preconditions
	switch {
	case p == nil:
	case p.UID != nil && *p.UID != w.Old.GetUID():
		return conflict(w, fmt.Errorf("the UID in the precondition (%s) does not match the UID in record (%s). The object might have been deleted and then recreated", *p.UID, w.Old.GetUID()))
	case p.ResourceVersion != nil && *p.ResourceVersion != w.Old.GetResourceVersion():
		return conflict(w, fmt.Errorf("the ResourceVersion in the precondition (%s) does not match the ResourceVersion in record (%s). The object might have been modified", *p.ResourceVersion, w.Old.GetResourceVersion()))
	}
	return nil
}

// setCascade leaves the finalizer that tells the garbage collector what to do with
// dependents. The request decides, else a finalizer already there, else the kind.
func setCascade(obj kinds.Object, k *kinds.Kind, opts metav1.DeleteOptions) {
	if k.Resource == kinds.Events.Resource() {
		return
	}
	cascades := func(f string) bool {
		return f == metav1.FinalizerOrphanDependents || f == metav1.FinalizerDeleteDependents
	}
	finalizers, policy := obj.GetFinalizers(), metav1.DeletePropagationBackground
	switch {
	case opts.PropagationPolicy != nil:
		policy = *opts.PropagationPolicy
	case opts.OrphanDependents != nil:
		if *opts.OrphanDependents {
			policy = metav1.DeletePropagationOrphan
		}
	case slices.ContainsFunc(finalizers, cascades):
		return
	case k.OrphanByDefault:
		policy = metav1.DeletePropagationOrphan
	}

	var want string
	switch policy {
	case metav1.DeletePropagationOrphan:
		want = metav1.FinalizerOrphanDependents
	case metav1.DeletePropagationForeground:
		want = metav1.FinalizerDeleteDependents
	}
	finalizers = slices.DeleteFunc(slices.Clone(finalizers), func(f string) bool { return cascades(f) && f != want })
	if want != "" && !slices.Contains(finalizers, want) {
		finalizers = append(finalizers, want)
	}
	if len(finalizers) == 0 {
		finalizers = nil
	}
	obj.SetFinalizers(finalizers)
}

func podGrace(pod *corev1.Pod, opts metav1.DeleteOptions) int64 {
	grace := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0)
	switch {
	case pod.DeletionTimestamp != nil && opts.GracePeriodSeconds == nil:
		return ptr.Deref(pod.DeletionGracePeriodSeconds, 0)
	case pod.Spec.NodeName == "", pod.Status.Phase == corev1.PodSucceeded, pod.Status.Phase == corev1.PodFailed:
		return 0 // nothing runs that could use the time
	case opts.GracePeriodSeconds != nil:
		grace = *opts.GracePeriodSeconds
	}
	if grace < 0 {
		return 1
	}
	return grace
}

// markDeleted starts the grace period, or shortens the one that is running.
func markDeleted(obj kinds.Object, grace int64, now metav1.Time) {
	seconds := func(n int64) time.Duration { return time.Duration(min(n, maxGraceSeconds)) * time.Second }
	began := now.Time
	if due := obj.GetDeletionTimestamp(); due != nil {
		running := ptr.Deref(obj.GetDeletionGracePeriodSeconds(), 0)
		if grace >= running {
			return
		}
		began = due.Add(-seconds(running))
	} else if generation := obj.GetGeneration(); generation > 0 {
		obj.SetGeneration(generation + 1)
	}
	obj.SetDeletionTimestamp(&metav1.Time{Time: began.Add(seconds(grace))})
	if _, namespace := obj.(*corev1.Namespace); !namespace {
		obj.SetDeletionGracePeriodSeconds(&grace)
	}
}

// held reports whether something keeps an object from being removed.
func held(obj kinds.Object) bool {
	if ns, ok := obj.(*corev1.Namespace); ok && len(ns.Spec.Finalizers) > 0 {
		return true
	}
	return len(obj.GetFinalizers()) > 0 || ptr.Deref(obj.GetDeletionGracePeriodSeconds(), 0) > 0
}
