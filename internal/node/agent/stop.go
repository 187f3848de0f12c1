package agent

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
)

// minGrace is the least time between a container's stop signal and its killing.
const minGrace = 2 * time.Second

// ending is the state of a pod that will start nothing more.
type ending struct {
	// reason and message are set when the agent itself fails the pod.
	reason, message string
	deadline        time.Time

	// shutdown means that the pod stops only until the machine is back, and so keeps all that it has.
	shutdown bool

	cancelDrain context.CancelFunc
	drained     bool
	// releasing is set while a task frees the sandbox or removes the pod.
	releasing bool
	retry     time.Time
	// released means that nothing runs and the sandbox is gone; removed, that
	// the logs are gone too.
	released, removed bool
}

// stop is the state of a run that has been told to end.
type stop struct {
	deadline   time.Time
	cancelHook context.CancelFunc // of preStop, while that runs
	// signalled is when it got its stop signal.
	signalled time.Time
}

// reasonToEnd returns nil for a pod that is to go on.
func (r *round) reasonToEnd() *ending {
	e := &ending{}
	if !r.gone && !objects.PodFinished(r.pod) && !r.complete() && (r.pod.DeletionTimestamp == nil || r.owesConnections()) {
		limit := r.pod.Spec.ActiveDeadlineSeconds
		if limit == nil || !r.due(r.startedAt.Add(seconds(*limit))) {
			return nil
		}
		e.reason, e.message = "DeadlineExceeded", "Pod was active on the node longer than the specified deadline"
		r.event(nil, corev1.EventTypeNormal, e.reason, e.message)
	}
	e.deadline = r.now.Add(r.gracePeriod(nil))
	if r.sleep != nil && !r.sleep.leaveBy.IsZero() {
		e.deadline = r.sleep.leaveBy
		r.sleep.cancelDrain()
	}
	return e
}

// complete reports whether the pod's containers have done all that they will.
func (r *round) complete() bool {
	complete := true
	for _, c := range r.containers {
		switch {
		case c.role == initial && r.done(c) && !r.succeeded(c):
			return true
		case c.role == regular && !r.done(c):
			complete = false
		}
	}
	return complete
}

// gracePeriod is the time that a container gets to stop, after failing probe if that is not nil.
func (r *round) gracePeriod(probe *corev1.Probe) time.Duration {
	switch {
	case r.gone:
		return 0
	case r.pod.DeletionGracePeriodSeconds != nil:
		return seconds(*r.pod.DeletionGracePeriodSeconds)
	case probe != nil && probe.TerminationGracePeriodSeconds != nil:
		return seconds(*probe.TerminationGracePeriodSeconds)
	case r.pod.Spec.TerminationGracePeriodSeconds != nil:
		return seconds(*r.pod.Spec.TerminationGracePeriodSeconds)
	}
	return corev1.DefaultTerminationGracePeriodSeconds * time.Second
}

// end takes a pod through its last steps, in order: it stops getting traffic,
// its containers stop, its sandbox is freed, and once it is deleted and has
// its final status, its files go.
func (r *round) end() {
	e := r.ending
	if sooner := r.now.Add(r.gracePeriod(nil)); sooner.Before(e.deadline) {
		e.deadline = sooner // it was deleted again, with less grace
	}
	if r.cancelStart != nil {
		r.cancelStart()
		return
	}
	if slices.ContainsFunc(r.containers, func(c *container) bool { return c.run.Running() }) {
		if r.eviction.Load() != nil {
			r.killContainers()
			return
		}
		r.refreshVolumes()
		for _, c := range r.containers {
			if c.run.Running() {
				r.probe(c)
				c.ready = c.ready && !e.shutdown // Nothing else takes it out of its Services.
			}
		}
		if r.needsDrain() {
			r.drain()
		} else {
			r.stopContainers(e.deadline)
		}
		return
	}
	switch {
	case e.cancelDrain != nil && !e.drained:
		e.cancelDrain()
	case e.shutdown || e.releasing || e.removed || !r.due(e.retry):
	case r.gone || r.pod.DeletionTimestamp != nil && objects.PodFinished(r.pod):
		r.release(true)
	case !e.released:
		r.release(false)
	}
}

// needsDrain reports whether the pod is deleted or its machine is shutting down, and it may still be getting traffic.
func (r *round) needsDrain() bool {
	leaving := r.gone || r.pod.DeletionTimestamp != nil || r.ending.shutdown
	return leaving && r.can.Drainer != nil && !r.ending.drained
}

// drain starts the drain, and cuts it short at the pod's deadline.
func (r *round) drain() {
	e := r.ending
	if e.cancelDrain == nil {
		drainer, pod := r.can.Drainer, r.pod
		e.cancelDrain = r.spawn(func(ctx context.Context) func(*round) {
			drainer.Drain(ctx, pod)
			return func(*round) { e.drained = true }
		})
	}
	if r.due(e.deadline) {
		e.cancelDrain()
	}
}

// stopContainers stops them together, except that each sidecar outlasts the
// containers that come after it.
func (r *round) stopContainers(deadline time.Time) {
	needed := false
	for _, c := range slices.Backward(r.containers) {
		if !c.run.Running() {
			continue
		}
		if c.stop == nil {
			r.beginStop(c, deadline.Sub(r.now), "Stopping container "+c.spec.Name)
		} else if deadline.Before(c.stop.deadline) {
			c.stop.deadline = deadline
		}
		r.continueStop(c, needed && c.role == sidecar)
		needed = needed || c.role != ephemeral
	}
}

func (r *round) beginStop(c *container, grace time.Duration, why string) {
	s := &stop{deadline: r.now.Add(grace)}
	c.stop = s
	r.event(c, corev1.EventTypeNormal, "Killing", why)
	preStop := r.hooks(c).PreStop
	if preStop == nil || grace <= 0 {
		return
	}
	a, t := r.Agent, r.target(c)
	s.cancelHook = r.spawn(func(ctx context.Context) func(*round) {
		failed := a.runHook(ctx, t, preStop) != nil && ctx.Err() == nil
		return func(r *round) {
			s.cancelHook = nil
			if failed {
				r.event(c, corev1.EventTypeWarning, "FailedPreStopHook", "PreStopHook failed")
			}
		}
	})
}

// continueStop signals a container once its hook is done and nothing holds it,
// and kills it when its time is up.
func (r *round) continueStop(c *container, hold bool) {
	s := c.stop
	late := r.due(s.deadline)
	if s.signalled.IsZero() {
		if !late && (hold || s.cancelHook != nil) {
			return
		}
		if s.cancelHook != nil {
			s.cancelHook()
		}
		sent := r.signal(c, false)
		if !sent {
			return
		}
		s.signalled = r.now
	}
	if late && r.due(s.signalled.Add(minGrace)) {
		r.signal(c, true)
	}
}

func (r *round) signal(c *container, kill bool) (sent bool) {
	if err := r.runtime.StopContainer(r.uid, c.spec.Name, kill); err != nil {
		r.retry("cannot stop a container", err)
		return false
	}
	// A process takes time to end, and the runtime says when it has, or else when it will.
	run := r.runtime.Inspect(r.uid).Find(c.spec.Name)
	r.again = r.again || !run.Running() || !run.EndsAt.IsZero()
	return true
}

func (r *round) release(remove bool) {
	e, uid, free := r.ending, r.uid, r.runtime.StopSandbox
	if remove {
		free = r.runtime.Remove
	}
	e.releasing = true
	r.spawn(func(context.Context) func(*round) {
		err := free(uid)
		return func(r *round) {
			e.releasing = false
			if err != nil {
				e.retry = r.now.Add(retryDelay)
				r.retry("cannot clean up after a pod", err)
			} else {
				e.released, e.removed = true, remove
			}
		}
	})
}
