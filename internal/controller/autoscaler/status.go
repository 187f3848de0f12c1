package autoscaler

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
)

const (
	// A status that has no urgent news is written statusInterval after the last. If all that has
	// changed is figures, by less than drift of their targets, it waits for restInterval.
	statusInterval, restInterval = 15 * time.Second, 5 * time.Minute
	drift                        = 0.05
	// patience is how long measurements may be missing, as after a start or a rollout, before that is news.
	patience = 20 * time.Second
)

type (
	conditionType = autoscalingv2.HorizontalPodAutoscalerConditionType
	condition     = autoscalingv2.HorizontalPodAutoscalerCondition
	status        = autoscalingv2.HorizontalPodAutoscalerStatus
)

// find returns a condition, which is empty if there is none.
func find(s *status, t conditionType) condition {
	if i := slices.IndexFunc(s.Conditions, func(c condition) bool { return c.Type == t }); i >= 0 {
		return s.Conditions[i]
	}
	return condition{}
}

func holds(s *status, t conditionType) bool { return find(s, t).Status == corev1.ConditionTrue }

func (d *decision) set(t conditionType, is bool, reason, message string) {
	c := condition{Type: t, Status: corev1.ConditionFalse, Reason: reason, Message: message, LastTransitionTime: workload.Stamp(d.Now)}
	if is {
		c.Status = corev1.ConditionTrue
	}
	if stored := find(&d.hpa.Status, t); stored.Status == c.Status {
		c.LastTransitionTime = stored.LastTransitionTime
	}
	if i := slices.IndexFunc(d.status.Conditions, func(c condition) bool { return c.Type == t }); i >= 0 {
		d.status.Conditions[i] = c
	} else {
		d.status.Conditions = append(d.status.Conditions, c)
	}
}

func (d *decision) setScaledToZero(is bool) {
	if is {
		d.set(autoscalingv2.ScaledToZero, true, "ScaledToZero", "the HPA controller scaled the workload to zero")
	} else {
		d.set(autoscalingv2.ScaledToZero, false, "NotScaledToZero", "the HPA controller did not scale the workload to zero")
	}
}

func (d *decision) warn(reason, message string) {
	d.warnings = append(d.warnings, controller.Warning(d.hpa, reason, "%s", message))
}

// warnOf records the metrics that have failed.
func (d *decision) warnOf(failures []*proposal) {
	waiting := len(failures) > 0
	for _, p := range failures {
		d.warn(p.failure, p.err.Error())
		_, passing := errors.AsType[lacking](p.err)
		waiting = waiting && passing
	}
	if waiting {
		d.memo.waitingSince = cmp.Or(d.waitingSince, d.Now)
		d.patient = d.before(d.memo.waitingSince.Add(patience))
	}
}

// events returns the warnings that are new.
func (d *decision) events() (events []controller.Action) {
	if d.patient {
		return nil
	}
	var warned []string
	for _, w := range d.warnings {
		if !slices.Contains(d.memo.warned, w.Reason+w.Message) {
			events = append(events, w)
		}
		warned = append(warned, w.Reason+w.Message)
	}
	d.memo.warned = warned
	return events
}

// report writes the status, if that is due.
func (d *decision) report() []controller.Action {
	stored := &d.hpa.Status
	if d.patient && holds(stored, autoscalingv2.ScalingActive) && len(stored.CurrentMetrics) == len(d.hpa.Spec.Metrics) {
		d.status.Conditions, d.status.CurrentMetrics = stored.Conditions, stored.CurrentMetrics
	}
	if equality.Semantic.DeepEqual(&d.status, stored) || d.before(d.memo.reported.Add(d.delay())) {
		return nil
	}
	return []controller.Action{d.writeStatus()}
}

// delay returns how long after the last status the new one may wait.
func (d *decision) delay() time.Duration {
	stored, next := &d.hpa.Status, &d.status
	if stored.CurrentReplicas != next.CurrentReplicas ||
		holds(stored, autoscalingv2.ScaledToZero) != holds(next, autoscalingv2.ScaledToZero) {
		return 0
	}
	for _, t := range []conditionType{autoscalingv2.AbleToScale, autoscalingv2.ScalingActive} {
		was, is := find(stored, t), find(next, t)
		if was.Status != is.Status || is.Status == corev1.ConditionFalse && was.Reason != is.Reason {
			return 0
		}
	}
	if !equality.Semantic.DeepEqual(stored.Conditions, next.Conditions) || len(stored.CurrentMetrics) != len(next.CurrentMetrics) {
		return statusInterval
	}
	for i := range next.CurrentMetrics {
		m := &d.hpa.Spec.Metrics[i]
		if math.Abs(shownRatio(m, &stored.CurrentMetrics[i])-shownRatio(m, &next.CurrentMetrics[i])) >= drift {
			return statusInterval
		}
	}
	return restInterval
}

// shownRatio returns a status's figure over its target, or -1 if it has none.
func shownRatio(m *autoscalingv2.MetricSpec, s *autoscalingv2.MetricStatus) float64 {
	var target autoscalingv2.MetricTarget
	var current autoscalingv2.MetricValueStatus
	switch {
	case m.Resource != nil && s.Resource != nil:
		target, current = m.Resource.Target, s.Resource.Current
	case m.ContainerResource != nil && s.ContainerResource != nil:
		target, current = m.ContainerResource.Target, s.ContainerResource.Current
	case m.Pods != nil && s.Pods != nil:
		target, current = m.Pods.Target, s.Pods.Current
	case m.Object != nil && s.Object != nil:
		target, current = m.Object.Target, s.Object.Current
	case m.External != nil && s.External != nil:
		target, current = m.External.Target, s.External.Current
	}
	switch {
	case target.AverageUtilization != nil && current.AverageUtilization != nil:
		return float64(*current.AverageUtilization) / float64(*target.AverageUtilization)
	case target.AverageValue != nil && current.AverageValue != nil:
		return amount(current.AverageValue) / amount(target.AverageValue)
	case target.Value != nil && current.Value != nil:
		return amount(current.Value) / amount(target.Value)
	}
	return -1
}

func (d *decision) writeStatus() controller.Write {
	return controller.UpdateStatus(d.hpa, func(hpa *autoscalingv2.HorizontalPodAutoscaler) { hpa.Status = d.status })
}
