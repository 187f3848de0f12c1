// Package workload holds what the planners that manage pods have in common: the
// states of a pod, ownership by selector, and revisions of a template.
package workload

import (
	"iter"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// MaxPods is the most pods that one workload may ask for: as many as Kubernetes
// supports in a whole cluster. Past it, a slip of the finger would exhaust memory.
const MaxPods = 150_000

// Active reports whether a pod counts as a replica: it is neither finished nor being deleted.
func Active(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil && !objects.PodFinished(pod) }

// Terminating reports whether a pod is being deleted and may still be running.
func Terminating(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil && !objects.PodFinished(pod)
}

// SetCondition returns the write that gives a pod a condition.
func SetCondition(pod *corev1.Pod, c corev1.PodCondition, now time.Time) controller.Write {
	return controller.UpdateStatus(pod, func(pod *corev1.Pod) {
		c.LastTransitionTime, c.ObservedGeneration = Stamp(now), pod.Generation
		pod.Status.Conditions = slices.Clone(pod.Status.Conditions)
		old := objects.PodCondition(pod, c.Type)
		if old == nil {
			pod.Status.Conditions = append(pod.Status.Conditions, c)
			return
		}
		if old.Status == c.Status {
			c.LastTransitionTime = old.LastTransitionTime
		}
		*old = c
	})
}

// ClockWentBack reports whether something is said to have happened so far in the
// future that waiting for the clock to catch up would be a hang.
func ClockWentBack(happened, now time.Time) bool { return happened.Sub(now) > time.Hour }

// Availability decides which pods are available, and notes when the next will be.
type Availability struct {
	Now             time.Time
	MinReadySeconds int32

	next time.Time
}

// Available reports whether an active pod has been ready for long enough.
func (a *Availability) Available(pod *corev1.Pod) bool {
	if !Active(pod) || !objects.PodReady(pod) {
		return false
	}
	if a.MinReadySeconds == 0 {
		return true
	}
	since := objects.PodCondition(pod, corev1.PodReady).LastTransitionTime
	if since.IsZero() {
		return false
	}
	if ClockWentBack(since.Time, a.Now) {
		return true
	}
	at := since.Add(Seconds(a.MinReadySeconds))
	if at.After(a.Now) && (a.next.IsZero() || at.Before(a.next)) {
		a.next = at
	}
	return !at.After(a.Now)
}

// Wake asks for a plan when the next of the pods that were asked about becomes available.
func (a *Availability) Wake() []controller.Action {
	if a.next.IsZero() {
		return nil
	}
	return []controller.Action{controller.WakeAt(a.next)}
}

// NewPod returns a pod made from a template, with a generated name and owner as its controller.
func NewPod(s controller.State, owner kinds.Object, template *corev1.PodTemplateSpec) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace:       owner.GetNamespace(),
			GenerateName:    owner.GetName() + "-",
			Labels:          maps.Clone(template.Labels),
			Annotations:     maps.Clone(template.Annotations),
			Finalizers:      slices.Clone(template.Finalizers),
			OwnerReferences: []metav1.OwnerReference{Reference(s, owner)},
		},
	}
	template.Spec.DeepCopyInto(&pod.Spec)
	return pod
}

// CreatePod creates a pod whose name is generated, and says so on its owner.
func CreatePod(owner kinds.Object, pod *corev1.Pod) controller.Write {
	return controller.Create(pod).Then(controller.Normal(owner, "SuccessfulCreate", "Created pod: "))
}

// DeletePod deletes a pod, and says so on its owner.
func DeletePod(owner kinds.Object, pod *corev1.Pod) controller.Write {
	return controller.DeletePod(pod).Then(controller.Normal(owner, "SuccessfulDelete", "Deleted pod: %s", pod.Name))
}

// Matching yields the pods of a namespace that a selector matches, in order of name.
// It looks only at those with the rarest label that the selector insists on.
func Matching(s controller.State, namespace string, selector labels.Selector) iter.Seq[*corev1.Pod] {
	candidates, fewest := kinds.Pods.List(s, namespace), s.Len()
	requirements, satisfiable := selector.Requirements()
	for _, r := range requirements {
		values := r.ValuesUnsorted()
		if op := r.Operator(); len(values) == 1 && (op == selection.Equals || op == selection.In) {
			label := kinds.Labelled(namespace, r.Key(), values[0])
			if n := s.Rank(store.IndexValue{Index: label.Index, Value: label.Value + "\x00"}) - s.Rank(label); n < fewest {
				candidates, fewest = kinds.Pods.Find(s, label), n
			}
		}
	}
	return func(yield func(*corev1.Pod) bool) {
		if satisfiable {
			candidates(func(pod *corev1.Pod) bool { return !selector.Matches(labels.Set(pod.Labels)) || yield(pod) })
		}
	}
}

// Stamp returns a time as it is stored: in whole seconds.
func Stamp(t time.Time) metav1.Time { return metav1.NewTime(t).Rfc3339Copy() }

// Seconds converts a count from a spec, holding a huge one to a century.
func Seconds[N int32 | int64](n N) time.Duration {
	return time.Duration(min(int64(n), 100*365*24*3600)) * time.Second
}

// SameRefusal reports whether two refusals differ at most in the first name that
// they quote, which for a generated name is new at each attempt.
func SameRefusal(a, b string) bool {
	x, y := strings.SplitN(a, `"`, 3), strings.SplitN(b, `"`, 3)
	return x[0] == y[0] && x[len(x)-1] == y[len(y)-1]
}

// Progress ranks how far an active pod has come. Those with the least are deleted first.
func Progress(pod *corev1.Pod, a *Availability) int64 {
	switch {
	case a.Available(pod):
		return 5
	case objects.PodReady(pod):
		return 4
	case pod.Spec.NodeName == "":
		return 0
	case pod.Status.Phase == corev1.PodRunning:
		return 3
	case pod.Status.Phase == corev1.PodUnknown:
		return 2
	}
	return 1
}

// Share resolves a number, or a percentage of total. Nil is 0.
func Share[N int | int32 | int64](value *intstr.IntOrString, total N, roundUp bool) N {
	n, _ := intstr.GetScaledValueFromIntOrPercent(value, int(total), roundUp) // validation has read it
	return N(min(max(n, 0), math.MaxInt32))
}

// Disrupt deletes a pod, having first told its owner that the pod is not at fault.
func Disrupt(pod *corev1.Pod, reason, message string, now time.Time) (mark, deletion controller.Write) {
	condition := corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: reason, Message: message}
	return SetCondition(pod, condition, now), controller.DeletePod(pod)
}
