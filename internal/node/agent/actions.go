package agent

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

func (r *round) target(c *container) runtime.Target {
	return runtime.Target{Pod: r.pod, Container: c.spec, Address: r.address(), MaySleep: r.sleep != nil || r.sleepAfter(r.pod) > 0}
}

// withTimeout is context.WithTimeout on the cluster's clock.
func (a *Agent) withTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	alarm := a.clock.NewAlarm(func() { cancel(context.DeadlineExceeded) })
	alarm.Set(a.clock.Now().Add(d))
	return ctx, func() {
		alarm.Stop()
		cancel(nil)
	}
}

// runProbe tries a probe once.
func (a *Agent) runProbe(ctx context.Context, t runtime.Target, spec *corev1.Probe) error {
	return a.despitePauses(ctx, t.Pod.UID, func() error { return a.probeInTime(ctx, t, spec) })
}

func (a *Agent) probeInTime(ctx context.Context, t runtime.Target, spec *corev1.Probe) error {
	timeout := seconds(max(spec.TimeoutSeconds, 1))
	ctx, cancel := a.withTimeout(ctx, timeout)
	defer cancel()
	handler := spec.ProbeHandler
	if spec.Exec != nil {
		env := literalVariables(t.Container)
		handler.Exec = &corev1.ExecAction{Command: env.expandAll(spec.Exec.Command)}
		if err := env.err(); err != nil {
			return err
		}
	}
	err := a.can.Prober.Probe(ctx, t, &handler)
	switch {
	case err == nil || ctx.Err() == nil:
		return err
	case spec.Exec != nil:
		return fmt.Errorf("command timed out: %q timed out after %v", strings.Join(spec.Exec.Command, " "), timeout)
	}
	return fmt.Errorf("no answer within %v: %w", timeout, context.Cause(ctx))
}

// hooks returns the lifecycle hooks of c that are to be run.
func (r *round) hooks(c *container) corev1.Lifecycle {
	if r.can.Prober == nil || c.spec.Lifecycle == nil {
		return corev1.Lifecycle{}
	}
	return *c.spec.Lifecycle
}

func (a *Agent) runHook(ctx context.Context, t runtime.Target, h *corev1.LifecycleHandler) error {
	if h.Sleep == nil {
		err := a.despitePauses(ctx, t.Pod.UID, func() error { return a.can.Prober.Hook(ctx, t, h) })
		return cmp.Or(ctx.Err(), err)
	}
	sleep, cancel := a.withTimeout(ctx, seconds(h.Sleep.Seconds))
	defer cancel()
	<-sleep.Done()
	return ctx.Err()
}
