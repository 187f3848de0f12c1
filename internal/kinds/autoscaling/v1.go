package autoscaling

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	kjson "sigs.k8s.io/json"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/names"
)

type remainder struct {
	Metrics        []autoscalingv2.MetricSpec                       `json:"metrics,omitempty"`
	Behavior       *autoscalingv2.HorizontalPodAutoscalerBehavior   `json:"behavior,omitempty"`
	CurrentMetrics []autoscalingv2.MetricStatus                     `json:"currentMetrics,omitempty"`
	Conditions     []autoscalingv2.HorizontalPodAutoscalerCondition `json:"conditions,omitempty"`
}

func version1(stored *kinds.Kind) *kinds.Kind {
	type scaler = *autoscalingv1.HorizontalPodAutoscaler
	info := stored.Info
	info.GroupVersion = autoscalingv1.SchemeGroupVersion
	return kinds.Declare(kinds.Declaration[scaler, *autoscalingv1.HorizontalPodAutoscalerList]{
		Info:     info,
		Default:  func(h scaler) { fill.Nil(&h.Spec.MinReplicas, 1) },
		Warnings: func(h scaler) []string { return warnings(toV2(h)) },
		Status:   &kinds.Status[scaler]{},
		Row:      func(h scaler, now time.Time) []any { return row(toV2(h), now) },
		View: &kinds.View[scaler]{
			Of:         stored,
			ToStored:   func(h scaler) (kinds.Object, error) { return toV2(h), nil },
			FromStored: func(obj kinds.Object) (scaler, error) { return toV1(obj.(*autoscalingv2.HorizontalPodAutoscaler)) },
		},
	})
}

func isCPUTarget(m autoscalingv2.MetricSpec) bool {
	return m.Resource != nil && m.Resource.Name == corev1.ResourceCPU && m.Resource.Target.AverageUtilization != nil
}

func toV1(h *autoscalingv2.HorizontalPodAutoscaler) (*autoscalingv1.HorizontalPodAutoscaler, error) {
	spec, status := &h.Spec, &h.Status
	out := &autoscalingv1.HorizontalPodAutoscaler{
		ObjectMeta: h.ObjectMeta,
		Spec: autoscalingv1.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv1.CrossVersionObjectReference(spec.ScaleTargetRef),
			MinReplicas:    spec.MinReplicas,
			MaxReplicas:    spec.MaxReplicas,
		},
		Status: autoscalingv1.HorizontalPodAutoscalerStatus{
			ObservedGeneration: status.ObservedGeneration, LastScaleTime: status.LastScaleTime,
			CurrentReplicas: status.CurrentReplicas, DesiredReplicas: status.DesiredReplicas,
		},
	}
	rest := remainder{Metrics: spec.Metrics, Behavior: spec.Behavior, CurrentMetrics: status.CurrentMetrics, Conditions: status.Conditions}
	if i := slices.IndexFunc(spec.Metrics, isCPUTarget); i >= 0 {
		out.Spec.TargetCPUUtilizationPercentage = spec.Metrics[i].Resource.Target.AverageUtilization
		if len(spec.Metrics) == 1 {
			rest.Metrics = nil
		}
	}
	for _, m := range status.CurrentMetrics {
		if m.Resource != nil && m.Resource.Name == corev1.ResourceCPU {
			out.Status.CurrentCPUUtilizationPercentage = m.Resource.Current.AverageUtilization
		}
	}
	text, err := json.Marshal(rest)
	if string(text) != "{}" {
		out.Annotations = labels.Merge(h.Annotations, labels.Set{names.AutoscalingV2: string(text)})
	}
	return out, err
}

// maxRemainderValues bounds the annotation, which the API's limits on a request take for mere text.
const maxRemainderValues = 50_000

func toV2(h *autoscalingv1.HorizontalPodAutoscaler) *autoscalingv2.HorizontalPodAutoscaler {
	var rest remainder
	text := []byte(h.Annotations[names.AutoscalingV2])
	if w := weight.JSON(text); w.Depth > weight.MaxDepth || w.Values > maxRemainderValues ||
		weight.CheckQuantities(text, &rest) != nil || kjson.UnmarshalCaseSensitivePreserveInts(text, &rest) != nil {
		rest = remainder{} // absent, or not as it was served
	}
	spec, status := &h.Spec, &h.Status
	switch i, percent := slices.IndexFunc(rest.Metrics, isCPUTarget), spec.TargetCPUUtilizationPercentage; {
	case percent != nil && i >= 0:
		rest.Metrics[i] = cpuMetric(*percent)
	case percent != nil:
		rest.Metrics = append(rest.Metrics, cpuMetric(*percent))
	case i >= 0:
		rest.Metrics = slices.Delete(rest.Metrics, i, i+1)
	}
	if percent := status.CurrentCPUUtilizationPercentage; percent != nil && len(rest.CurrentMetrics) == 0 {
		rest.CurrentMetrics = []autoscalingv2.MetricStatus{{
			Type: autoscalingv2.ResourceMetricSourceType,
			Resource: &autoscalingv2.ResourceMetricStatus{
				Name: corev1.ResourceCPU, Current: autoscalingv2.MetricValueStatus{AverageUtilization: percent},
			},
		}}
	}
	out := &autoscalingv2.HorizontalPodAutoscaler{
		ObjectMeta: h.ObjectMeta,
		Spec: autoscalingv2.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv2.CrossVersionObjectReference(spec.ScaleTargetRef),
			MinReplicas:    spec.MinReplicas,
			MaxReplicas:    spec.MaxReplicas,
			Metrics:        rest.Metrics, Behavior: rest.Behavior,
		},
		Status: autoscalingv2.HorizontalPodAutoscalerStatus{
			ObservedGeneration: status.ObservedGeneration, LastScaleTime: status.LastScaleTime,
			CurrentReplicas: status.CurrentReplicas, DesiredReplicas: status.DesiredReplicas,
			CurrentMetrics: rest.CurrentMetrics, Conditions: rest.Conditions,
		},
	}
	out.Annotations = maps.Clone(h.Annotations)
	delete(out.Annotations, names.AutoscalingV2)
	return out
}
