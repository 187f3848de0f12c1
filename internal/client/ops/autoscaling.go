package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

type autoscaler = autoscalingv2.HorizontalPodAutoscaler

func autoscalerKind() kind {
	k := builtin("autoscaling", "HorizontalPodAutoscaler")
	k.Version = "v2"
	return k
}

func targetKind(hpa *autoscaler) schema.GroupVersionKind {
	return schema.FromAPIVersionAndKind(hpa.Spec.ScaleTargetRef.APIVersion, hpa.Spec.ScaleTargetRef.Kind)
}

// autoscalerOf returns the autoscaler that sizes an object, or nil if there is none that the user may see.
func (c *Client) autoscalerOf(ctx context.Context, r ref) *autoscaler {
	list, err := c.quietly(autoscalerKind(), r.namespace).List(ctx, metav1.ListOptions{})
	if err != nil || r.namespace == "" {
		return nil
	}
	for i := range list.Items {
		hpa := as[autoscaler](&list.Items[i])
		if target := targetKind(hpa); r.kind.is(target.Group, target.Kind) && hpa.Spec.ScaleTargetRef.Name == r.name {
			return hpa
		}
	}
	return nil
}

func rangeOf(hpa *autoscaler) string {
	return fmt.Sprintf("between %d and %d", ptr.Deref(hpa.Spec.MinReplicas, 1), hpa.Spec.MaxReplicas)
}

// keepAutoscaled gives an item the replicas that its autoscaler has chosen, so that a deploy does
// not take pods away under load. A zero, in the file or in the cluster, turns an autoscaler off.
func (c *Client) keepAutoscaled(ctx context.Context, it *item) error {
	if it.live == nil || !it.kind.scalable {
		return nil
	}
	live, _, _ := unstructured.NestedInt64(it.live.Object, "spec", "replicas")
	given, stated, _ := unstructured.NestedFieldNoCopy(it.Unstructured.Object, "spec", "replicas")
	// To apply without a field that was applied before resets it.
	dropped := !stated && slices.ContainsFunc(it.live.GetManagedFields(), func(entry metav1.ManagedFieldsEntry) bool {
		return entry.Manager == manager && entry.FieldsV1 != nil && strings.Contains(string(entry.FieldsV1.Raw), `"f:replicas"`)
	})
	differs := stated && !slices.Contains([]string{"0", fmt.Sprint(live)}, fmt.Sprint(given))
	if live == 0 || !dropped && !differs {
		return nil
	}
	hpa := c.autoscalerOf(ctx, it.ref)
	if hpa == nil {
		return nil
	}
	if differs {
		c.warning("%s keeps its %s, since hpa/%s decides their number: remove spec.replicas from the file",
			it.ref, terminal.Count(live, "replica"), hpa.Name)
	}
	return unstructured.SetNestedField(it.Unstructured.Object, live, "spec", "replicas")
}

// warnOfAutoscaler says what becomes of replicas that were set by hand.
func (c *Client) warnOfAutoscaler(ctx context.Context, r ref, replicas int32) {
	switch hpa := c.autoscalerOf(ctx, r); {
	case hpa == nil:
	case replicas == 0:
		c.warning("hpa/%s does nothing while %s has no replicas", hpa.Name, r)
	default:
		c.warning("hpa/%s keeps %s %s, and may undo this: change its minReplicas or maxReplicas", hpa.Name, r, rangeOf(hpa))
	}
}

// autoscalingNote returns what to add to a workload's summary, or "".
func (c *Client) autoscalingNote(ctx context.Context, r ref) string {
	if !r.kind.scalable {
		return ""
	}
	hpa := c.autoscalerOf(ctx, r)
	if hpa == nil {
		return ""
	}
	if o := autoscalerObstacle(hpa); o != nil {
		return fmt.Sprintf("; hpa/%s does not scale it: %s", hpa.Name, o.Cause)
	}
	return fmt.Sprintf("; hpa/%s %s", hpa.Name, autoscalerSummary(hpa))
}

func autoscalerCondition(hpa *autoscaler, t autoscalingv2.HorizontalPodAutoscalerConditionType) (
	found autoscalingv2.HorizontalPodAutoscalerCondition,
) {
	for _, c := range hpa.Status.Conditions {
		if c.Type == t {
			found = c
		}
	}
	return found
}

func autoscalerSummary(hpa *autoscaler) string {
	text := fmt.Sprintf("asks for %s, %s", terminal.Count(hpa.Status.DesiredReplicas, "replica"), rangeOf(hpa))
	if autoscalerCondition(hpa, autoscalingv2.ScalingLimited).Reason == "TooManyReplicas" {
		text += ", and the load needs more than maxReplicas"
	}
	return text
}

// autoscalerObstacle returns what keeps an autoscaler from choosing a size or setting it, or nil.
func autoscalerObstacle(hpa *autoscaler) *Obstacle {
	able, active := autoscalerCondition(hpa, autoscalingv2.AbleToScale), autoscalerCondition(hpa, autoscalingv2.ScalingActive)
	switch {
	case able.Reason == "FailedUpdateScale":
		return controllerRefused(able.Message)
	case able.Status == corev1.ConditionFalse && says(able.Message, "no scale subresource|not in a namespace"):
		return &Obstacle{Reason: "NoTarget", Cause: able.Message, Remedy: "choose a target that has replicas, such as a Deployment"}
	case able.Status == corev1.ConditionFalse:
		return &Obstacle{Reason: "NoTarget", Cause: able.Message, Remedy: "create the target, or correct scaleTargetRef"}
	case able.Status == "":
		return &Obstacle{Reason: "NoController", Cause: "it has no status", Remedy: "if this lasts, check that its controller runs"}
	case active.Status != corev1.ConditionFalse:
		return nil
	case active.Reason == "ScalingDisabled":
		return &Obstacle{Reason: "Paused", Cause: active.Message, Remedy: "scale the target to 1 or more"}
	case strings.HasSuffix(active.Reason, "Selector"):
		return &Obstacle{Reason: "Selector", Cause: active.Message, Remedy: "give each target a selector of its own, and one autoscaler"}
	}
	cause := strings.TrimPrefix(active.Message, "the HPA was unable to compute the replica count: ")
	return &Obstacle{Reason: "NoMetrics", Cause: cause, Remedy: metricAdvice.on(cause)}
}

// whyAutoscaler answers for an autoscaler, and then for the pods that it has asked for.
func (c *Client) whyAutoscaler(ctx context.Context, r ref) (string, *Obstacle, error) {
	obj, err := c.get(ctx, ref{autoscalerKind(), r.namespace, r.name})
	if err != nil {
		return "", nil, err
	}
	hpa := as[autoscaler](obj)
	own, summary := autoscalerObstacle(hpa), "it "+autoscalerSummary(hpa)
	described := &object{}
	described.SetGroupVersionKind(targetKind(hpa))
	k, err := c.kindOf(described)
	if err != nil || !k.keepsPods() || own != nil && own.Reason == "NoTarget" {
		return summary, own, nil
	}
	target := ref{k, r.namespace, hpa.Spec.ScaleTargetRef.Name}
	s, err := c.stateOf(ctx, target)
	if err != nil {
		return "", nil, err
	}
	summary += fmt.Sprintf("; %s has %s", target, s.summary())
	// Pods that cannot run have no metrics either, so their obstacle is the root.
	if !s.done() && (own == nil || own.Reason == "NoMetrics") {
		if o := c.explain(ctx, s); own == nil || o.Reason != starting {
			return summary, o, nil
		}
	}
	return summary, own, nil
}
