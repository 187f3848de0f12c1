package simulated

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// killed is the exit code after SIGKILL.
const killed = 137

// AddNode makes room for the pods of another node.
func (r *Runtime) AddNode(n *corev1.Node) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ranges[n.Name] = &addressRange{base: netip.MustParsePrefix(n.Spec.PodCIDR).Addr().As4()}
}

// PowerOff loses all that runs on a node.
func (r *Runtime) PowerOff(node string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for uid, p := range r.pods {
		if p.from == r.ranges[node] && p.up {
			p.stop()
			p.notifyEnd()
			delete(r.pods, uid)
		}
	}
}

// whileRunning changes a container's run, and tells the agent.
func (r *Runtime) whileRunning(uid types.UID, container string, change func(*pod, *runtime.Run)) error {
	running := false
	_ = r.with(uid, func(p *pod) {
		if running = p.find(container).Running(); running {
			change(p, p.find(container))
		}
	})
	if !running {
		return fmt.Errorf("its container %s is not running", container)
	}
	r.changed(uid)
	return nil
}

// Crash ends a run with the code 1.
func (r *Runtime) Crash(uid types.UID, container string) error {
	return r.whileRunning(uid, container, func(p *pod, run *runtime.Run) { p.end(run, 1, r.clock.Now()) })
}

// KillForMemory ends a run as the kernel does at a limit.
func (r *Runtime) KillForMemory(uid types.UID, container string) error {
	return r.whileRunning(uid, container, func(p *pod, run *runtime.Run) { p.end(run, killed, r.clock.Now()).Reason = "OOMKilled" })
}

// SetReady decides whether a run is ready, for as long as it lasts.
func (r *Runtime) SetReady(uid types.UID, container string, ready bool) error {
	return r.whileRunning(uid, container, func(p *pod, run *runtime.Run) {
		changed := *run
		changed.Unready, changed.ReadyAt = !ready, time.Time{}
		p.put(&changed)
	})
}

// calls are the functions that run as containers.
type calls struct {
	running sync.WaitGroup
	// finishing counts those that are meant to finish.
	finishing atomic.Int64
}

// call runs a function as the run with some ID, and returns what cancels it.
func (r *Runtime) call(spec *corev1.Pod, c *corev1.Container, id string, program Program) func() {
	ctx, cancel := context.WithCancel(context.Background())
	var awaited int64
	if Default(spec, c).Exit {
		awaited = 1
	}
	r.calls.finishing.Add(awaited)
	r.calls.running.Go(func() {
		defer r.calls.finishing.Add(-awaited)
		failure := errors.New("the function did not return") // as after a test's Fatal
		defer func() {
			_ = r.whileRunning(spec.UID, c.Name, func(p *pod, run *runtime.Run) { // It may have been stopped.
				if run.ID == id && failure == nil {
					p.end(run, 0, r.clock.Now())
				} else if run.ID == id {
					p.end(run, 1, r.clock.Now()).Message = failure.Error()
				}
			})
		}()
		failure = program(ctx, spec.DeepCopy())
	})
	return cancel
}

// Idle reports whether no function is running as a container that is meant to finish.
func (r *Runtime) Idle() bool { return r.calls.finishing.Load() == 0 }

// Close ends the functions that run as containers, and waits for them. The agent must have stopped.
func (r *Runtime) Close() error {
	r.mu.Lock()
	for _, p := range r.pods {
		p.stop()
	}
	r.mu.Unlock()
	r.calls.running.Wait()
	return nil
}
