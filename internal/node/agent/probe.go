package agent

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// A container that is still coming up is probed early and often, beginning at
// this interval, so that it need not wait out a whole period to be found ready.
const (
	firstEagerProbe = 5 * time.Millisecond
	firstEagerExec  = 100 * time.Millisecond // a command costs far more than a connection
)

// probes are the probes of one run.
type probes struct{ startup, liveness, readiness prober }

func (p *probes) cancel() {
	for _, one := range []*prober{&p.startup, &p.liveness, &p.readiness} {
		if one.cancel != nil {
			one.cancel()
		}
	}
}

// prober is the state of one probe.
type prober struct {
	cancel context.CancelFunc // nil between tries
	// next is the time of the next try that counts. Until the first success and
	// for one period at most, there are tries in between whose failures do not.
	next        time.Time
	eager       time.Time // zero once those are over
	eagerDelay  time.Duration
	tried       bool
	passing     bool
	consecutive int32
}

// verdict reports whether the probe has passed, or failed, often enough to act on.
func (p *prober) verdict(spec *corev1.Probe) (passed, failed bool) {
	return p.passing && p.consecutive >= spec.SuccessThreshold, !p.passing && p.consecutive >= max(spec.FailureThreshold, 1)
}

// probe keeps a running container's started and ready up to date, and stops it if it is dead.
func (r *round) probe(c *container) {
	spec := c.spec
	if r.can.Prober == nil || spec.StartupProbe == nil && spec.LivenessProbe == nil && spec.ReadinessProbe == nil {
		c.started = c.started || c.stop == nil && r.pastDelay(c, spec.StartupProbe)
		c.ready = c.started && !c.run.Unready && r.pastDelay(c, spec.ReadinessProbe) && r.due(c.run.ReadyAt)
		return
	}
	if c.probes == nil {
		c.probes = &probes{}
	}
	stopping := c.stop != nil || r.ending != nil
	switch {
	case c.started || stopping:
	case spec.StartupProbe == nil:
		c.started = true
	default:
		c.started = r.probeOrStop(c, &c.probes.startup, spec.StartupProbe, "Startup")
	}
	if !c.started {
		return
	}
	if spec.LivenessProbe != nil && !stopping {
		r.probeOrStop(c, &c.probes.liveness, spec.LivenessProbe, "Liveness")
	}
	if spec.ReadinessProbe == nil {
		c.ready = true
		return
	}
	if passed, failed := c.probes.readiness.verdict(spec.ReadinessProbe); passed || failed {
		c.ready = passed
	}
	r.try(c, &c.probes.readiness, spec.ReadinessProbe, "Readiness")
}

// pastDelay reports whether a probe that is never run would have had its first try.
func (r *round) pastDelay(c *container, spec *corev1.Probe) bool {
	return spec == nil || spec.InitialDelaySeconds == 0 || r.due(c.run.StartedAt.Add(seconds(spec.InitialDelaySeconds)))
}

// probeOrStop runs a probe on which the container's life depends, and reports whether it has passed.
func (r *round) probeOrStop(c *container, p *prober, spec *corev1.Probe, title string) bool {
	passed, failed := p.verdict(spec)
	switch {
	case failed:
		why := fmt.Sprintf("Container %s failed %s probe", c.spec.Name, strings.ToLower(title))
		c.mustRestart = r.restartPolicy(c) != corev1.RestartPolicyNever
		if c.mustRestart {
			why += ", will be restarted"
		}
		r.beginStop(c, r.gracePeriod(spec), why)
		r.continueStop(c, false)
	case !passed || p == &c.probes.liveness:
		r.try(c, p, spec, title)
	}
	return passed
}

// try starts a probe if it is due.
func (r *round) try(c *container, p *prober, spec *corev1.Probe, title string) {
	period := seconds(max(spec.PeriodSeconds, 1))
	if !p.tried {
		p.tried, p.next = true, c.run.StartedAt.Add(seconds(spec.InitialDelaySeconds))
		if p.next.Before(r.now) {
			p.next = r.now
		}
		if p != &c.probes.liveness {
			p.eager, p.eagerDelay = p.next, firstEagerProbe
		}
		if spec.Exec != nil {
			p.eagerDelay = firstEagerExec
		}
		p.next = p.next.Add(period)
	}
	if p.cancel != nil {
		return
	}
	counts := r.due(p.next)
	if !counts && (p.eager.IsZero() || !r.due(p.eager)) {
		return
	}
	a, t, began := r.Agent, r.target(c), r.now
	p.cancel = r.spawn(func(ctx context.Context) func(*round) {
		err := a.runProbe(ctx, t, spec)
		abandoned := ctx.Err() != nil
		return func(r *round) {
			p.cancel = nil
			switch {
			case abandoned:
			case err != nil && !counts:
				p.eager = r.now.Add(p.eagerDelay)
				p.eagerDelay += p.eagerDelay / 2
			default:
				if p.passing != (err == nil) {
					p.passing, p.consecutive = err == nil, 0
				}
				p.consecutive = min(p.consecutive, 1<<30) + 1
				p.eager, p.next = time.Time{}, began.Add(period)
				if err != nil && r.ending == nil {
					r.event(c, corev1.EventTypeWarning, "Unhealthy", title+" probe failed: "+err.Error())
				}
			}
		}
	})
}
