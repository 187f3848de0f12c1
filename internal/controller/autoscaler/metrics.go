package autoscaler

import (
	"errors"
	"fmt"
	"math"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/kinds/autoscaling"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// rounding keeps the error of a division from adding a pod.
const rounding = 1e-9

// A proposal is what one metric asks for.
type proposal struct {
	// name and source are the metric in messages, and failure is the reason for err.
	name, source, failure string

	replicas int32
	status   autoscalingv2.MetricStatus
	err      error
	// silent names a node that should have reported, and has not. The load may then be higher than it seems.
	silent error
}

func (d *decision) propose(m *autoscalingv2.MetricSpec) *proposal {
	p := &proposal{failure: fmt.Sprintf("FailedGet%sMetric", m.Type), err: autoscaling.CheckSource(m)}
	status := autoscalingv2.MetricStatus{Type: m.Type}
	switch {
	case m.Resource != nil:
		r := m.Resource
		p.source = fmt.Sprintf("%s resource metric", r.Name)
		p.name = fmt.Sprintf("%s resource", r.Name)
		status.Resource = &autoscalingv2.ResourceMetricStatus{Name: r.Name, Current: d.byResource(p, r.Name, "", r.Target)}
	case m.ContainerResource != nil:
		r := m.ContainerResource
		p.source = fmt.Sprintf("%s container metric", r.Container)
		p.name = fmt.Sprintf("%s container resource", r.Name)
		status.ContainerResource = &autoscalingv2.ContainerResourceMetricStatus{
			Name: r.Name, Container: r.Container, Current: d.byResource(p, r.Name, r.Container, r.Target),
		}
	case m.Pods != nil:
		p.source, p.name = "pods metric", "pods metric "+m.Pods.Metric.Name
		status.Pods = &autoscalingv2.PodsMetricStatus{Metric: m.Pods.Metric, Current: d.byPods(p, m.Pods)}
		p.explain("unable to get metric %s", m.Pods.Metric.Name)
	case m.Object != nil:
		o, of := m.Object, m.Object.DescribedObject
		p.source, p.name = "object metric", of.Kind+" metric "+o.Metric.Name
		status.Object = &autoscalingv2.ObjectMetricStatus{Metric: o.Metric, DescribedObject: of, Current: d.byObject(p, o)}
		p.explain("unable to get metric %s: %s on %s %s", o.Metric.Name, of.Kind, d.hpa.Namespace, of.Name)
	default:
		e := m.External
		p.source, p.name = e.Metric.Name+" external metric", "external metric "+e.Metric.Name
		var value float64
		value, p.err = d.externalValue(e.Metric)
		current := d.byTotal(p, value, d.memo.polled.readyPods, e.Target)
		status.External = &autoscalingv2.ExternalMetricStatus{Metric: e.Metric, Current: current}
		p.explain("unable to get external metric %s/%s", d.hpa.Namespace, e.Metric.Name)
	}
	if p.err == nil {
		p.status = status
	}
	return p
}

// explain puts words before the error, if there is one.
func (p *proposal) explain(format string, args ...any) {
	if p.err != nil {
		p.err = fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), p.err)
	}
}

func (d *decision) byResource(
	p *proposal, name corev1.ResourceName, container string, target autoscalingv2.MetricTarget,
) (current autoscalingv2.MetricValueStatus) {
	what, relative := "usage", target.AverageUtilization != nil
	if relative {
		what, p.name = "utilization", p.name+" utilization (percentage of request)"
	}
	defer p.explain("failed to get %s %s", name, what)
	if p.err != nil {
		return current
	}
	var pods census
	if pods, p.silent, p.err = d.usage(name, container, relative); p.err != nil {
		return current
	}
	current.AverageValue = quantity(pods.sum / float64(pods.measured.count))
	if !relative {
		p.replicas = d.byAverage(pods, amount(target.AverageValue))
		return current
	}
	percent := func(use float64, of float64) float64 { return math.Floor(100*use/of + rounding) }
	goal := float64(*target.AverageUtilization)
	current.AverageUtilization = new(whole(percent(pods.sum, pods.measured.requests)))
	// A pod with no measurement may be using all that it asked for, or its target if that is more.
	p.replicas = d.byRatio(pods, max(goal/100, 1)*pods.missing.requests, func(use float64, among group) float64 {
		return percent(use, among.requests) / goal
	})
	return current
}

func (d *decision) byPods(p *proposal, m *autoscalingv2.PodsMetricSource) (current autoscalingv2.MetricValueStatus) {
	var pods census
	builtIn := autoscaling.FromEdge(m.Metric)
	if builtIn {
		pods, p.silent, p.err = d.podRequests(m.Metric.Name)
	} else {
		pods, p.err = d.podValues(m.Metric)
	}
	if p.err != nil {
		return current
	}
	current.AverageValue = quantity(pods.sum / float64(pods.measured.count))
	if builtIn { // The pods that a rollout has added will leave their requests to the others.
		pods.measured.count = min(pods.measured.count, max(int(d.target.replicas), 1))
	}
	p.replicas = d.byAverage(pods, amount(m.Target.AverageValue))
	return current
}

func (d *decision) byObject(p *proposal, m *autoscalingv2.ObjectMetricSource) autoscalingv2.MetricValueStatus {
	if !autoscaling.ServiceFromEdge(m) {
		var value float64
		value, p.err = d.objectValue(m)
		return d.byTotal(p, value, d.memo.polled.readyPods, m.Target)
	}
	subject := traffic.Service(d.hpa.Namespace, m.DescribedObject.Name)
	edges := d.edges(subject)
	value, routed := edges.sum(subject, m.Metric.Name)
	p.silent = edges.silent
	if !routed {
		p.err = edges.lack("it")
	}
	return d.byTotal(p, value, d.readyPods(), m.Target)
}

// byTotal sizes the target by a value that belongs to no one pod, and was measured while some were ready.
func (d *decision) byTotal(
	p *proposal, value, ready float64, target autoscalingv2.MetricTarget,
) (current autoscalingv2.MetricValueStatus) {
	if p.err != nil {
		return current
	}
	replicas := float64(d.target.replicas)
	var ratio, wanted float64
	if target.Value == nil || target.AverageValue != nil && target.Type == autoscalingv2.AverageValueMetricType {
		current.AverageValue = quantity(value / max(replicas, 1))
		wanted = value / amount(target.AverageValue)
		ratio = wanted / max(replicas, 1)
	} else {
		current.Value = quantity(value)
		ratio = value / amount(target.Value)
		wanted = ratio * max(min(ready, replicas), 1)
	}
	p.replicas = d.towards(ratio, wanted)
	if replicas == 0 {
		p.replicas = d.roundUp(wanted)
	}
	return current
}

func (d *decision) readyPods() (n float64) {
	for _, pod := range d.pods {
		if objects.PodReady(pod) {
			n++
		}
	}
	return n
}

func (d *decision) byAverage(pods census, goal float64) int32 {
	return d.byRatio(pods, goal*float64(pods.missing.count), func(use float64, among group) float64 {
		return use / float64(among.count) / goal
	})
}

// byRatio returns the replicas that would bring a metric of pods to its target. Pods that were not measured
// count against the change: for more replicas they use nothing, and for fewer the missing ones use ifMissing in all.
//
// Two pods at 120% of the target ask for 3. Beside two that are starting they average 60%, and ask for no change.
func (d *decision) byRatio(pods census, ifMissing float64, ratioOf func(use float64, among group) float64) int32 {
	use, among := pods.sum, pods.measured
	measured := ratioOf(use, among)
	switch {
	case measured > 1:
		among = among.plus(pods.missing).plus(pods.unready)
	case measured < 1:
		use, among = use+ifMissing, among.plus(pods.missing)
	}
	ratio := ratioOf(use, among)
	if ratio > 1 != (measured > 1) {
		return d.target.replicas
	}
	return d.towards(ratio, ratio*float64(among.count))
}

// towards returns the wanted replicas, unless the ratio is tolerable or points the other way, as it can
// when the pods are not as many as the replicas.
func (d *decision) towards(ratio, wanted float64) int32 {
	switch current := d.target.replicas; {
	case d.tolerates(ratio):
		return current
	case ratio > 1:
		return max(d.roundUp(wanted), current)
	default:
		return min(d.roundUp(wanted), current)
	}
}

// roundUp returns at most one more than the maximum, which bounds the history.
func (d *decision) roundUp(replicas float64) int32 {
	return whole(min(math.Ceil(replicas-rounding), float64(d.hpa.Spec.MaxReplicas)+1))
}

func whole(n float64) int32 {
	if math.IsNaN(n) {
		return math.MaxInt32
	}
	return int32(min(max(n, 0), math.MaxInt32))
}

func amount(q *resource.Quantity) float64 {
	if q.IsZero() { // The library would take 0e999 for zero times infinity.
		return 0
	}
	return q.AsApproximateFloat64()
}

// quantity rounds to thousandths, and a large value such as memory to whole units.
func quantity(value float64) *resource.Quantity {
	if value >= 1e6 {
		return resource.NewQuantity(int64(min(value, 1e18)), resource.DecimalSI)
	}
	return resource.NewMilliQuantity(int64(math.Round(value*1000)), resource.DecimalSI)
}

var errNoPods = errors.New("no pods returned by selector while calculating replica count")
