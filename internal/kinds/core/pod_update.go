package core

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/diff"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
)

const podIsFixed = "pod updates may not change fields other than `spec.containers[*].image`,`spec.initContainers[*].image`," +
	"`spec.activeDeadlineSeconds`,`spec.tolerations` (only additions to existing tolerations)," +
	"`spec.terminationGracePeriodSeconds` (allow it to be set to 1 if it was previously negative)"

func validatePodUpdate(f check.Field, p, old *corev1.Pod) {
	validatePod(f, p)
	validateFixedAnnotations(f, p, old)
	spec, s, was := f.At("spec"), &p.Spec, &old.Spec
	if check.SameEncoding(s, was) {
		return
	}
	if !validateImages(spec.At("containers"), s.Containers, was.Containers) ||
		!validateImages(spec.At("initContainers"), s.InitContainers, was.InitContainers) ||
		!validateDeadlineUpdate(spec.At("activeDeadlineSeconds"), s.ActiveDeadlineSeconds, was.ActiveDeadlineSeconds) {
		return
	}
	validateTolerationsUpdate(spec.At("tolerations"), s.Tolerations, was.Tolerations)
	gates := sets.New(was.SchedulingGates...)
	for f, gate := range check.Each(spec.At("schedulingGates"), s.SchedulingGates) {
		if !gates.Has(*gate) {
			f.At("name").Forbiddenf("only deletion is allowed, but found new scheduling gate '%s'", gate.Name)
		}
	}

	// Undo every change that is allowed, and see whether any is left.
	rest := s.DeepCopy()
	for i := range rest.Containers {
		rest.Containers[i].Image = was.Containers[i].Image
	}
	for i := range rest.InitContainers {
		rest.InitContainers[i].Image = was.InitContainers[i].Image
	}
	rest.ActiveDeadlineSeconds, rest.Tolerations, rest.SchedulingGates = was.ActiveDeadlineSeconds, was.Tolerations, was.SchedulingGates
	if len(was.SchedulingGates) > 0 {
		undoNarrowing(spec, rest, was)
	}
	if !check.Equal(rest, was) {
		spec.Forbidden(podIsFixed + "\n" + difference(was, rest))
	}
}

// difference shows how two parts of an object differ, if they are small: finding out is quadratic.
func difference[T interface{ Size() int }](a, b T) string {
	if max(a.Size(), b.Size()) > 16<<10 {
		return "(too large to show the difference)"
	}
	return diff.Diff(a, b)
}

func validateFixedAnnotations(f check.Field, p, old *corev1.Pod) {
	f = f.At("metadata.annotations")
	for key, was := range old.Annotations {
		switch value, ok := p.Annotations[key]; {
		case ok && value == was:
		case strings.HasPrefix(key, podspec.AppArmorAnnotation):
			f.Key(key).Forbidden("may not remove or update AppArmor annotations")
		case key == corev1.MirrorPodAnnotationKey:
			f.Key(key).Forbidden("may not remove or update mirror pod annotation")
		}
	}
	for key := range p.Annotations {
		switch _, ok := old.Annotations[key]; {
		case ok:
		case strings.HasPrefix(key, podspec.AppArmorAnnotation):
			f.Key(key).Forbidden("may not add AppArmor annotations")
		case key == corev1.MirrorPodAnnotationKey:
			f.Key(key).Forbidden("may not add mirror pod annotation")
		}
	}
}

// validateImages returns whether the two lists can be compared at all.
func validateImages(f check.Field, containers, old []corev1.Container) bool {
	if len(containers) != len(old) {
		f.Forbidden("pod updates may not add or remove containers")
		return false
	}
	for f, c := range check.Each(f, containers) {
		f.At("image").Require(c.Image, podspec.Unpadded)
	}
	return true
}

func validateDeadlineUpdate(f check.Field, deadline, old *int64) bool {
	switch {
	case old == nil:
	case deadline == nil:
		f.Invalid(deadline, "must not update from a positive integer to nil value")
	case *deadline > *old:
		f.Invalid(*deadline, "must be less than or equal to previous value")
		return false
	}
	return true
}

func validateTolerationsUpdate(f check.Field, tolerations, old []corev1.Toleration) {
	kept := make(map[corev1.Toleration]bool, len(tolerations))
	for _, t := range tolerations {
		t.TolerationSeconds = nil
		kept[t] = true
	}
	for _, t := range old {
		t.TolerationSeconds = nil
		if !kept[t] {
			f.Forbidden("existing toleration can not be modified except its tolerationSeconds")
			return
		}
	}
}

// undoNarrowing restores the choice of nodes in s, which may only get narrower
// while a gate holds the pod back.
func undoNarrowing(spec check.Field, s, was *corev1.PodSpec) {
	for key, value := range was.NodeSelector {
		if now, ok := s.NodeSelector[key]; !ok || now != value {
			spec.At("nodeSelector").Invalid(s.NodeSelector, "only additions to spec.nodeSelector are allowed (no mutations or deletions)")
			break
		}
	}
	s.NodeSelector = was.NodeSelector

	affinity, oldAffinity := ptr.Deref(s.Affinity, corev1.Affinity{}), ptr.Deref(was.Affinity, corev1.Affinity{})
	terms, oldTerms := requiredTerms(affinity.NodeAffinity), requiredTerms(oldAffinity.NodeAffinity)
	f := spec.At("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms")
	if len(oldTerms) > 0 && len(terms) != len(oldTerms) {
		f.Invalid(terms, "no additions/deletions to non-empty NodeSelectorTerms list are allowed")
		oldTerms = nil
	}
	for i, old := range oldTerms {
		t := terms[i]
		if t.Size() > 0 && old.Size() == 0 ||
			!hasPrefix(t.MatchExpressions, old.MatchExpressions) || !hasPrefix(t.MatchFields, old.MatchFields) {
			f.Index(i).Invalid(t, "only additions are allowed (no mutations or deletions)")
		}
	}
	if affinity.NodeAffinity == nil && oldAffinity.NodeAffinity == nil {
		return
	}
	affinity.NodeAffinity = oldAffinity.NodeAffinity
	if check.Equal(affinity, oldAffinity) {
		s.Affinity = was.Affinity
	}
}

func requiredTerms(a *corev1.NodeAffinity) []corev1.NodeSelectorTerm {
	if a == nil || a.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return nil
	}
	return a.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
}

func hasPrefix[T any](list, prefix []T) bool {
	return len(list) >= len(prefix) && check.Equal(list[:len(prefix)], prefix)
}
