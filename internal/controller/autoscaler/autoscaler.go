// Package autoscaler carries out HorizontalPodAutoscalers.
//
// A plan asks the nodes to measure its target's pods, and their signals wake the next. Custom and
// external metrics are polled by a task. A plan turns each metric into
// a number of replicas, takes the largest, and holds that to the autoscaler's
// behavior. The history that this needs is a memo, which begins as if the present size had just
// been recommended. So a new leader waits a whole stabilization window before it scales down.
package autoscaler

import (
	"cmp"
	"fmt"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

const account = "system:serviceaccount:kube-system:horizontal-pod-autoscaler"

// New returns the controller, which reads custom and external metrics through get.
func New(get Getter) controller.Controller {
	return controller.Controller{
		Name:      "horizontal-pod-autoscaler",
		User:      account,
		Component: "horizontal-pod-autoscaler",
		Effort:    4,
		Watches: []controller.Watch{
			controller.On(kinds.HorizontalPodAutoscalers, autoscalerChanged),
			controller.On(kinds.Pods, podChanged),
			{Wake: targetChanged},
			{Resource: kinds.APIServices.Resource(), Wake: func(w controller.Waker, _ *store.Change) {
				w.AddAll(kinds.HorizontalPodAutoscalers.Resource(), "")
			}},
		},
		Plan: func(s controller.State, key store.Key) []controller.Action { return plan(s, key, get) },
	}
}

// decision is an autoscaler and its target, as a plan finds them and means to leave them.
type decision struct {
	controller.State
	hpa    *autoscalingv2.HorizontalPodAutoscaler
	memo   *memo
	target target
	pods   []*corev1.Pod // the target's active ones

	status autoscalingv2.HorizontalPodAutoscalerStatus
	// reason is why status.DesiredReplicas differs from the target's.
	reason   string
	warnings []controller.Event
	// patient says that all that is wrong is a lack of measurements, and for too short a time to say so.
	patient bool
	// waitingSince is that of the last plan's memo.
	waitingSince time.Time
	measure      controller.Measure
	queries      []query
	wake         time.Time
}

// plan returns the next step for a HorizontalPodAutoscaler.
func plan(s controller.State, key store.Key, get Getter) []controller.Action {
	hpa := kinds.HorizontalPodAutoscalers.Get(s, key.Namespace, key.Name)
	if hpa == nil {
		return []controller.Action{controller.Remember{}, controller.Measure{}, controller.Forget(pollTask)}
	}
	d := &decision{State: s, hpa: hpa, status: *hpa.Status.DeepCopy()}
	var err error
	d.target, err = findTarget(s, hpa)
	d.recall()
	d.recallPoll()
	if err != nil {
		d.set(autoscalingv2.AbleToScale, false, "FailedGetScale",
			"the HPA controller was unable to get the target's current scale: "+err.Error())
		d.warn("FailedGetScale", err.Error())
	} else {
		d.decide()
	}
	polling := d.nextPoll(get)
	return append(polling, d.actions()...)
}

// decide fills in the status.
func (d *decision) decide() {
	spec, current := &d.hpa.Spec, d.target.replicas
	d.status.CurrentReplicas, d.status.DesiredReplicas, d.status.CurrentMetrics = current, current, nil
	d.set(autoscalingv2.AbleToScale, true, "SucceededGetScale", "the HPA controller was able to get the target's current scale")
	switch {
	case current == 0 && !holds(&d.hpa.Status, autoscalingv2.ScaledToZero):
		d.set(autoscalingv2.ScalingActive, false, "ScalingDisabled", "scaling is disabled since the replica count of the target is zero")
	case current > spec.MaxReplicas:
		d.status.DesiredReplicas, d.reason = spec.MaxReplicas, "Current number of replicas above Spec.MaxReplicas"
	case current < *spec.MinReplicas:
		d.status.DesiredReplicas, d.reason = *spec.MinReplicas, "Current number of replicas below Spec.MinReplicas"
	default:
		d.followMetrics()
	}
	if current > 0 && holds(&d.status, autoscalingv2.ScaledToZero) { // Somebody else has scaled it up.
		d.setScaledToZero(false)
	}
}

// followMetrics sizes the target by the metric that asks for most.
func (d *decision) followMetrics() {
	selected := d.selectPods()
	if !selected {
		return
	}
	current := d.target.replicas
	var best *proposal
	var failures []*proposal
	var silent error
	for i := range d.hpa.Spec.Metrics {
		p := d.propose(&d.hpa.Spec.Metrics[i])
		d.status.CurrentMetrics = append(d.status.CurrentMetrics, p.status)
		silent = cmp.Or(silent, p.silent)
		if p.err != nil {
			failures = append(failures, p)
		} else if best == nil || p.replicas > best.replicas {
			best = p
		}
	}
	d.warnOf(failures)
	if best == nil || len(failures) > 0 && best.replicas < current {
		first := failures[0]
		d.set(autoscalingv2.ScalingActive, false, first.failure, "the HPA was unable to compute the replica count: "+first.err.Error())
		d.warn("FailedComputeMetricsReplicas", fmt.Sprintf(
			"invalid metrics (%d invalid out of %d), first error is: failed to get %s value: %v",
			len(failures), len(d.hpa.Spec.Metrics), first.source, first.err))
		return
	}
	d.set(autoscalingv2.ScalingActive, true, "ValidMetricFound",
		"the HPA was able to successfully calculate a replica count from "+best.name)

	recommended := best.replicas
	if silent != nil {
		recommended = max(recommended, current)
	}
	desired := d.stabilize(recommended)
	shrinking := desired < current || silent != nil && best.replicas < current
	if why := d.whyKeepPods(silent); why != "" && shrinking && current > *d.hpa.Spec.MinReplicas {
		desired = current
		d.set(autoscalingv2.AbleToScale, true, "ScaleDownStabilized", "not scaling down while "+why)
	}
	d.status.DesiredReplicas = d.limit(desired)
	d.reason = "All metrics below target"
	if d.status.DesiredReplicas > current {
		d.reason = best.name + " above target"
	}
}

// whyKeepPods says what makes this a bad moment to scale down, or returns "".
func (d *decision) whyKeepPods(silent error) string {
	switch {
	case silent != nil:
		return silent.Error()
	case d.target.rollingOut():
		return "a rollout is under way"
	case d.before(d.memo.podsChanged.Add(settling)):
		return "the measurements cover pods that have just come or gone"
	}
	return ""
}

// actions returns what carries the decision out.
func (d *decision) actions() []controller.Action {
	var writes []controller.Action
	if d.target.object != nil && d.status.DesiredReplicas != d.target.replicas {
		writes = d.rescale()
	} else {
		writes = d.report()
	}
	actions := append([]controller.Action{controller.Remember{Memo: d.memo}, d.measure}, d.events()...)
	if !d.wake.IsZero() {
		actions = append(actions, controller.WakeAt(d.wake))
	}
	return append(actions, writes...)
}

// rescale writes the target and the status together, so that the time of the
// change, and whether a zero is the autoscaler's own, are never lost.
func (d *decision) rescale() []controller.Action {
	desired := d.status.DesiredReplicas
	var report []controller.Action
	scaled, err := d.target.withReplicas(desired)
	for _, refusal := range d.Refusals {
		if refusal.Subresource == "scale" {
			err = refusal.Err
		}
	}
	succeeded := &decision{State: d.State, hpa: d.hpa, status: *d.status.DeepCopy()}
	if err != nil {
		d.status.DesiredReplicas = d.hpa.Status.DesiredReplicas
		d.set(autoscalingv2.AbleToScale, false, "FailedUpdateScale",
			"the HPA controller was unable to update the target scale: "+err.Error())
		report = d.report()
	}
	if scaled == nil {
		return report
	}
	d.memo.asked = desired
	succeeded.status.CurrentReplicas, succeeded.status.LastScaleTime = desired, new(workload.Stamp(d.Now))
	succeeded.set(autoscalingv2.AbleToScale, true, "SucceededRescale",
		fmt.Sprintf("the HPA controller was able to update the target scale to %d", desired))
	succeeded.setScaledToZero(desired == 0)
	scale := controller.Write{Verb: controller.Updates, Subresource: "scale", Object: scaled}.
		Then(controller.Normal(d.hpa, "SuccessfulRescale", "New size: %d; reason: %s", desired, d.reason)).
		Else(controller.Warning(d.hpa, "FailedRescale", "New size: %d; reason: %s; error: ", desired, d.reason))
	// If the scale is no longer refused, the report is stale, and is dropped.
	return append([]controller.Action{controller.Atomic{scale, succeeded.writeStatus()}}, report...)
}

// before reports whether a time is still to come, and if so has the autoscaler planned again by then.
func (d *decision) before(at time.Time) bool {
	if !d.Now.Before(at) {
		return false
	}
	if d.wake.IsZero() || at.Before(d.wake) {
		d.wake = at
	}
	return true
}
