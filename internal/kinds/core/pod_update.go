package core

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/diff"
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
	for f, gate := range check.Each(spec.At("schedulingGates"), s.SchedulingGates) {
		if !slices.Contains(was.SchedulingGates, *gate) {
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
		spec.Forbidden(podIsFixed + "\n" + diff.Diff(was, rest))
	}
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
		if t := terms[i]; t.Size() > 0 && old.Size() == 0 || !hasPrefix(t.MatchExpressions, old.MatchExpressions) || !hasPrefix(t.MatchFields, old.MatchFields) {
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

// keepAllButSpec restores what a write to a part of a pod's spec may not change.
func keepAllButSpec(p, old *corev1.Pod) {
	managers, version := p.ManagedFields, p.ResourceVersion
	p.ObjectMeta, p.Status = old.ObjectMeta, old.Status
	p.ManagedFields, p.ResourceVersion = managers, version
}

func prepareEphemeralContainers(p, old *corev1.Pod) {
	containers := p.Spec.EphemeralContainers
	keepAllButSpec(p, old)
	p.Spec = old.Spec
	p.Spec.EphemeralContainers = containers
}

func validateEphemeralContainers(f check.Field, p, old *corev1.Pod) {
	validatePod(f, p)
	if _, ok := old.Annotations[corev1.MirrorPodAnnotationKey]; ok {
		f.Forbidden("static pods do not support ephemeral containers")
		return
	}
	f = f.At("spec.ephemeralContainers")
	for _, was := range old.Spec.EphemeralContainers {
		i := slices.IndexFunc(p.Spec.EphemeralContainers, func(c corev1.EphemeralContainer) bool { return c.Name == was.Name })
		if i < 0 {
			f.Forbiddenf("existing ephemeral containers %q may not be removed\n", was.Name)
		} else if c := p.Spec.EphemeralContainers[i]; !check.Equal(c, was) {
			f.Forbiddenf("existing ephemeral containers %q may not be changed\n%v", was.Name, diff.Diff(was, c))
		}
	}
}

func prepareResize(p, old *corev1.Pod) {
	keepAllButSpec(p, old)
	asked := p.Spec
	p.Spec = old.Spec
	p.Spec.Resources = asked.Resources
	p.Spec.Containers = resized(old.Spec.Containers, asked.Containers)
	p.Spec.InitContainers = resized(old.Spec.InitContainers, asked.InitContainers)
}

// resized returns old with the resources of asked. If they are not the same
// containers it returns asked, for validation to refuse.
func resized(old, asked []corev1.Container) []corev1.Container {
	if !sameNames(old, asked) {
		return asked
	}
	containers := slices.Clone(old)
	for i := range containers {
		containers[i].Resources, containers[i].ResizePolicy = asked[i].Resources, asked[i].ResizePolicy
	}
	return containers
}

func sameNames(a, b []corev1.Container) bool {
	return slices.EqualFunc(a, b, func(a, b corev1.Container) bool { return a.Name == b.Name })
}

const onlyCompute = "only cpu and memory resources are mutable"

func validateResize(f check.Field, p, old *corev1.Pod) {
	validatePod(f, p)
	spec := f.At("spec")
	if _, ok := old.Annotations[corev1.MirrorPodAnnotationKey]; ok {
		f.Forbidden("static pods cannot be resized")
		return
	}
	if class := podspec.QOSClass(&p.Spec); class != podspec.QOSClass(&old.Spec) {
		spec.Invalid(old.Status.QOSClass, "Pod QOS Class may not change as a result of resizing")
	}
	if slices.ContainsFunc(old.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil && c.Resources == nil }) {
		spec.Forbidden("Pod running on node without support for resize")
	}
	containers := func(f check.Field, list, was []corev1.Container) {
		if len(list) != len(was) {
			f.Forbidden("containers may not be added or removed on resize")
			return
		}
		for i := range list {
			f.Index(i).ForbidIf("name", list[i].Name != was[i].Name, "containers may not be renamed or reordered on resize")
			validateResourceChange(f.Index(i).At("resources"), spec, list[i].Resources, was[i].Resources)
			if !slices.Equal(list[i].ResizePolicy, was[i].ResizePolicy) {
				spec.Forbidden(onlyCompute)
			}
		}
	}
	containers(spec.At("containers"), p.Spec.Containers, old.Spec.Containers)
	containers(spec.At("initContainers"), p.Spec.InitContainers, old.Spec.InitContainers)
	none := corev1.ResourceRequirements{}
	validateResourceChange(spec.At("resources"), spec, ptr.Deref(p.Spec.Resources, none), ptr.Deref(old.Spec.Resources, none))
}

func validateResourceChange(f, spec check.Field, r, old corev1.ResourceRequirements) {
	others := !check.Equal(r.Claims, old.Claims)
	compare := func(name string, list, was corev1.ResourceList) {
		removed := false
		for resource := range was {
			_, kept := list[resource]
			removed = removed || !kept
		}
		if removed {
			f.At(name).Forbiddenf("resource %s cannot be removed", name)
		}
		others = others || !check.Equal(withoutCompute(list), withoutCompute(was))
	}
	compare("requests", r.Requests, old.Requests)
	compare("limits", r.Limits, old.Limits)
	if others {
		spec.Forbidden(onlyCompute)
	}
}

func withoutCompute(list corev1.ResourceList) corev1.ResourceList {
	list = list.DeepCopy()
	delete(list, corev1.ResourceCPU)
	delete(list, corev1.ResourceMemory)
	return list
}
