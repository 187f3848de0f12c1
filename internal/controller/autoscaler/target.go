package autoscaler

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv1 "k8s.io/api/autoscaling/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// autoscalerChanged wakes the whole namespace for a new target, which may be another's too.
func autoscalerChanged(w controller.Waker, old, hpa *autoscalingv2.HorizontalPodAutoscaler) {
	either := cmp.Or(hpa, old)
	w.Add(kinds.HorizontalPodAutoscalers.KeyOf(either))
	if old == nil || hpa == nil || old.Spec.ScaleTargetRef != hpa.Spec.ScaleTargetRef {
		w.AddAll(kinds.HorizontalPodAutoscalers.Resource(), either.Namespace)
	}
}

func podChanged(w controller.Waker, old, pod *corev1.Pod) {
	switch {
	case pod == nil:
		w.AddAll(kinds.HorizontalPodAutoscalers.Resource(), old.Namespace)
	case old == nil, old.Spec.NodeName != pod.Spec.NodeName, old.Status.Phase != pod.Status.Phase, old.Generation != pod.Generation,
		workload.Active(old) != workload.Active(pod), objects.PodReady(old) != objects.PodReady(pod),
		objects.PodAsleep(old) != objects.PodAsleep(pod), !maps.Equal(old.Labels, pod.Labels):
		w.AddAll(kinds.HorizontalPodAutoscalers.Resource(), pod.Namespace)
	}
}

func targetChanged(w controller.Waker, c *store.Change) {
	kind := w.Catalog.ByResource(c.Key.Resource)
	if c.Key.Namespace == "" || kind != nil && kind.Scale == nil && !kind.Custom() {
		return
	}
	for hpa := range kinds.HorizontalPodAutoscalers.List(w, c.Key.Namespace) {
		if hpa.Spec.ScaleTargetRef.Name == c.Key.Name {
			w.Add(kinds.HorizontalPodAutoscalers.KeyOf(hpa))
		}
	}
}

// target is what an autoscaler sizes. The zero value is one that was not found.
type target struct {
	kind     *kinds.Kind
	object   kinds.Object
	uid      types.UID
	replicas int32
	selector string
}

func findTarget(s controller.State, hpa *autoscalingv2.HorizontalPodAutoscaler) (target, error) {
	ref := hpa.Spec.ScaleTargetRef
	gvk := schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind)
	kind := s.Catalog.ByKind(gvk.GroupKind())
	switch {
	case kind == nil:
		return target{}, fmt.Errorf("no matches for kind %q in group %q", gvk.Kind, gvk.Group)
	case !kind.Namespaced: // Whoever may write an autoscaler has rights in its namespace alone.
		return target{}, fmt.Errorf("%s are not in a namespace", kind.GroupResource())
	}
	stored := s.Get(kind.Key(hpa.Namespace, ref.Name))
	if stored == nil {
		return target{}, apierrors.NewNotFound(kind.GroupResource(), ref.Name)
	}
	// A custom resource is read in the version that it is stored in, if that will do, so that no webhook has to convert it.
	kind = s.Catalog.Of(stored)
	if kind == nil || kind.Scale == nil {
		kind = s.Catalog.ByGVK(gvk)
	}
	if kind == nil || kind.Scale == nil {
		return target{}, fmt.Errorf("a %s has no scale subresource", ref.Kind)
	}
	object, err := kind.FromStored(stored)
	if err != nil {
		return target{}, err
	}
	replicas, _, selector, err := kind.Scale.Get(object)
	if err != nil {
		return target{}, err
	}
	return target{kind, object, object.GetUID(), replicas, selector}, nil
}

func (t target) withReplicas(n int32) (kinds.Object, error) {
	scale := &autoscalingv1.Scale{Spec: autoscalingv1.ScaleSpec{Replicas: n}}
	scale.Namespace, scale.Name = t.object.GetNamespace(), t.object.GetName()
	scaled, err := t.kind.WithScale(t.object, scale)
	if err != nil {
		return nil, err // WithScale can return an object along with its error.
	}
	return scaled, nil
}

// rollingOut reports whether a Deployment is in a canary, or is replacing pods and has neither stalled nor been paused.
func (t target) rollingOut() bool {
	d, ok := t.object.(*appsv1.Deployment)
	if !ok {
		return false
	}
	if trial := objects.TrialOf(d.Annotations); trial != nil && trial.Phase == objects.TrialJudging {
		return true
	}
	replacing := d.Status.UpdatedReplicas < d.Status.Replicas
	return replacing && slices.ContainsFunc(d.Status.Conditions, func(c appsv1.DeploymentCondition) bool {
		return c.Type == appsv1.DeploymentProgressing && c.Status == corev1.ConditionTrue
	})
}

// selectPods finds the target's pods, and reports whether they are this autoscaler's to judge.
func (d *decision) selectPods() bool {
	selector, err := labels.Parse(d.target.selector)
	switch {
	case d.target.selector == "":
		d.set(autoscalingv2.ScalingActive, false, "InvalidSelector", "the HPA target's scale is missing a selector")
		d.warn("SelectorRequired", "selector is required")
		return false
	case err != nil:
		d.refuseSelector("InvalidSelector", fmt.Errorf("couldn't convert selector into a corresponding internal selector object: %w", err))
		return false
	}
	for pod := range workload.Matching(d.State, d.hpa.Namespace, selector) {
		if workload.Active(pod) {
			d.pods = append(d.pods, pod)
		}
	}
	d.notePods()
	if all := d.claimants(); len(all) > 1 {
		d.refuseSelector("AmbiguousSelector", fmt.Errorf("pods by selector %v are controlled by multiple HPAs: %v", selector, all))
		return false
	}
	return true
}

func (d *decision) refuseSelector(reason string, err error) {
	d.set(autoscalingv2.ScalingActive, false, reason, err.Error())
	d.warn(reason, err.Error())
	d.warn("FailedComputeMetricsReplicas", err.Error())
}

// claimants returns the autoscalers whose targets select some of the pods. Reading every
// target at every signal would be slow, so it believes for a while that there is no other.
func (d *decision) claimants() (all []types.NamespacedName) {
	m, neighbours := d.memo, slices.Collect(kinds.HorizontalPodAutoscalers.List(d.State, d.hpa.Namespace))
	targets := make([]autoscalingv2.CrossVersionObjectReference, len(neighbours))
	for i, other := range neighbours {
		targets[i] = other.Spec.ScaleTargetRef
	}
	digest := digestOf(targets)
	if digest == m.neighbours && m.alone.After(m.podsChanged) && d.Now.Sub(m.alone) < statusInterval {
		return nil
	}
	for _, other := range neighbours {
		if other == d.hpa || d.sharesPodsWith(other) {
			all = append(all, types.NamespacedName{Namespace: other.Namespace, Name: other.Name})
		}
	}
	m.neighbours = 0
	if len(all) == 1 {
		m.neighbours, m.alone = digest, d.Now
	}
	return all
}

func (d *decision) sharesPodsWith(other *autoscalingv2.HorizontalPodAutoscaler) bool {
	t, findErr := findTarget(d.State, other)
	selector, parseErr := labels.Parse(t.selector)
	if errors.Join(findErr, parseErr) != nil || t.selector == "" {
		return false
	}
	selected := func(pod *corev1.Pod) bool { return selector.Matches(labels.Set(pod.Labels)) }
	return t.uid == d.target.uid || slices.ContainsFunc(d.pods, selected)
}
