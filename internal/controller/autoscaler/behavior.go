package autoscaler

import (
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"

	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds/autoscaling"
)

const (
	defaultTolerance  = 0.1
	defaultDownWindow = 5 * time.Minute
	// settling is how long after a change of pods the averages may still lack the load of those that have gone.
	settling = 15 * time.Second
)

func (d *decision) rules() (up, down *autoscalingv2.HPAScalingRules) {
	b := d.hpa.Spec.Behavior
	if b == nil {
		b = &autoscalingv2.HorizontalPodAutoscalerBehavior{}
		autoscaling.DefaultBehavior(b)
	}
	return b.ScaleUp, b.ScaleDown
}

func (d *decision) windows() (up, down time.Duration) {
	upRules, downRules := d.rules()
	up, down = workload.Seconds(*upRules.StabilizationWindowSeconds), defaultDownWindow
	if seconds := downRules.StabilizationWindowSeconds; seconds != nil {
		down = workload.Seconds(*seconds)
	}
	return up, down
}

// tolerates reports whether a metric's ratio to its target is close enough to 1.
func (d *decision) tolerates(ratio float64) bool {
	rules, down := d.rules()
	if ratio < 1 {
		rules = down
	}
	tolerance := defaultTolerance
	if rules.Tolerance != nil {
		tolerance = amount(rules.Tolerance)
	}
	return max(ratio-1, 1-ratio) <= tolerance+rounding
}

// stabilize notes a recommendation, and returns the size nearest to the present one that a whole window has agreed on.
func (d *decision) stabilize(recommended int32) int32 {
	up, down := d.windows()
	least, most := recommended, recommended
	for _, e := range d.memo.recommendations {
		if e.replicas < least && d.before(e.at.Add(up)) {
			least = e.replicas
		}
		if e.replicas > most && d.before(e.at.Add(down)) {
			most = e.replicas
		}
	}
	d.recommend(recommended)
	d.memo.advised = d.Now
	stable := min(max(d.target.replicas, least), most)
	switch {
	case stable > recommended:
		d.set(autoscalingv2.AbleToScale, true, "ScaleDownStabilized",
			"recent recommendations were higher than current one, applying the highest recent recommendation")
	case stable < recommended:
		d.set(autoscalingv2.AbleToScale, true, "ScaleUpStabilized",
			"recent recommendations were lower than current one, applying the lowest recent recommendation")
	default:
		d.set(autoscalingv2.AbleToScale, true, "ReadyForNewScale", "recommended size matches current size")
	}
	return stable
}

// limit holds a size to the policies, and to the autoscaler's range.
func (d *decision) limit(desired int32) int32 {
	up, down := d.rules()
	current, least, most := int64(d.target.replicas), *d.hpa.Spec.MinReplicas, d.hpa.Spec.MaxReplicas
	ceiling, floor := current+d.allowance(up, 1), current-d.allowance(down, -1)
	limited := func(to int32, reason, how string) int32 {
		d.set(autoscalingv2.ScalingLimited, true, reason, "the desired replica count is "+how)
		return to
	}
	switch {
	case int64(desired) > ceiling && ceiling < int64(most):
		return limited(int32(ceiling), "ScaleUpLimit", "increasing faster than the maximum scale rate")
	case desired > most:
		return limited(most, "TooManyReplicas", "more than the maximum replica count")
	case int64(desired) < floor && floor > int64(least):
		return limited(int32(floor), "ScaleDownLimit", "decreasing faster than the maximum scale rate")
	case desired < least:
		return limited(least, "TooFewReplicas", "less than the minimum replica count")
	}
	d.set(autoscalingv2.ScalingLimited, false, "DesiredWithinRange", "the desired count is within the acceptable range")
	return desired
}

// allowance returns how many replicas the policies let the target gain now, or with a direction of -1 lose.
// From 80, with 4 pods or 10% a minute, it may lose 8. A minute later 10% of 72 is rounded up, and it may lose 8 more.
func (d *decision) allowance(rules *autoscalingv2.HPAScalingRules, direction int64) (chosen int64) {
	if *rules.SelectPolicy == autoscalingv2.DisabledPolicySelect {
		return 0
	}
	for i, policy := range rules.Policies {
		period := workload.Seconds(policy.PeriodSeconds)
		var changed int64
		for _, e := range d.memo.changes {
			if d.before(e.at.Add(period)) {
				changed += int64(e.replicas)
			}
		}
		allowed := int64(policy.Value)
		if policy.Type == autoscalingv2.PercentScalingPolicy {
			allowed = (max(int64(d.target.replicas)-changed, 0)*allowed + 99) / 100
		}
		allowed = max(allowed-direction*changed, 0)
		if d.before(d.memo.forgotten.Add(period)) { // An earlier leader may have used it all.
			allowed = 0
		}
		switch {
		case i == 0:
			chosen = allowed
		case *rules.SelectPolicy == autoscalingv2.MinChangePolicySelect:
			chosen = min(chosen, allowed)
		default:
			chosen = max(chosen, allowed)
		}
	}
	return chosen
}
