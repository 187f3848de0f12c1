package agent

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"
)

// shutdownTime is what all pods together get to stop in. It keeps well within
// the 90 seconds after which systemd would kill the server.
const shutdownTime = time.Minute

// shutdownStep is the stopping of the pods up to one priority.
type shutdownStep struct {
	priority int32
	deadline time.Time

	mu      sync.Mutex
	waiting map[*podState]bool // the pods that may still have something to stop
	finish  context.CancelFunc // called when there is none
}

// stopPods stops every container because the machine is shutting down. Pods of a lower priority go first.
// Each priority gets an equal share of the time that is left, so a slow one cannot use up that of the next.
// The pods do not end: they keep their volumes, and come back after the boot by their restart policies.
func (a *Agent) stopPods(ctx context.Context) {
	var priorities []int32
	for _, pod := range a.boundPods(a.store.Durable()) {
		priorities = append(priorities, priority(pod))
	}
	slices.Sort(priorities)
	priorities = slices.Compact(priorities)

	end := a.clock.Now().Add(shutdownTime)
	for i, highest := range priorities {
		now := a.clock.Now()
		share := end.Sub(now) / time.Duration(len(priorities)-i)
		a.takeStep(ctx, &shutdownStep{priority: highest, deadline: now.Add(share)}, share)
	}
	// The last step covers pods that have come since, and leaves time for those that are being killed.
	a.takeStep(ctx, &shutdownStep{priority: math.MaxInt32, deadline: a.clock.Now()}, 5*minGrace)
	if a.can.Halter != nil {
		a.can.Halter.Halt()
	}
}

// takeStep returns once the step's pods have stopped, or after timeout.
func (a *Agent) takeStep(ctx context.Context, step *shutdownStep, timeout time.Duration) {
	ctx, step.finish = a.withTimeout(ctx, timeout)
	defer step.finish()

	a.mu.Lock()
	step.waiting = map[*podState]bool{}
	for _, p := range a.pods {
		step.waiting[p] = true
	}
	a.shutdown.Store(step)
	for _, p := range a.pods {
		a.dirtyPods.Add(p)
	}
	empty := len(a.pods) == 0
	a.mu.Unlock()
	if !empty {
		<-ctx.Done()
	}
}

func (s *shutdownStep) settle(p *podState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.waiting, p)
	if len(s.waiting) == 0 {
		s.finish()
	}
}

// followShutdown makes the pod stop if the machine is shutting down and the pod's turn has come.
func (r *round) followShutdown() {
	step := r.shutdown.Load()
	if step == nil {
		return
	}
	if r.pod != nil && priority(r.pod) > step.priority {
		step.settle(r.podState)
		return
	}
	if r.ending == nil {
		r.ending = &ending{shutdown: true, deadline: r.now.Add(r.gracePeriod(nil))}
	}
	if step.deadline.Before(r.ending.deadline) {
		r.ending.deadline = step.deadline
	}
	if r.ending.shutdown && r.can.Halter != nil {
		r.can.Halter.Interrupt(r.uid)
	}
	if r.cancelStart == nil && !slices.ContainsFunc(r.containers, func(c *container) bool { return c.run.Running() }) {
		step.settle(r.podState)
	}
}
