package autoscaling

import (
	"errors"
	"fmt"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
)

// The metrics of the edge, which pods and Services have.
const (
	RequestsPerSecond = "requests-per-second"
	RequestsInFlight  = "requests-in-flight"
)

// FromEdge reports whether a metric of pods is one of those. They have no labels, so with a selector it is an adapter's.
func FromEdge(metric autoscalingv2.MetricIdentifier) bool {
	selects := metric.Selector != nil && len(metric.Selector.MatchLabels)+len(metric.Selector.MatchExpressions) > 0
	return !selects && (metric.Name == RequestsPerSecond || metric.Name == RequestsInFlight)
}

// ServiceFromEdge is FromEdge for the metric of an object.
func ServiceFromEdge(m *autoscalingv2.ObjectMetricSource) bool {
	of := m.DescribedObject
	return of.Kind == "Service" && (of.APIVersion == "v1" || of.APIVersion == "") && FromEdge(m.Metric)
}

// CheckSource says why nothing in any cluster measures a valid metric, or returns nil.
func CheckSource(m *autoscalingv2.MetricSpec) error {
	switch {
	case m.Resource != nil:
		return checkResource(m.Resource.Name)
	case m.ContainerResource != nil:
		return checkResource(m.ContainerResource.Name)
	}
	return nil
}

func checkResource(name corev1.ResourceName) error {
	if name != corev1.ResourceCPU && name != corev1.ResourceMemory {
		return errors.New("only cpu and memory are measured")
	}
	return nil
}

func warnings(h *autoscalingv2.HorizontalPodAutoscaler) (found []string) {
	for i := range h.Spec.Metrics {
		if err := CheckSource(&h.Spec.Metrics[i]); err != nil {
			found = append(found, fmt.Sprintf("spec.metrics[%d] cannot be measured, which prevents scaling down: %v", i, err))
		}
	}
	return found
}
