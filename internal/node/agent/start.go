package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// healthyRun is how long a container must last for its crashes to be forgotten.
const healthyRun = 10 * time.Minute

// blockingInit returns the index of the init container that the rest are waiting for, or -1.
func (r *round) blockingInit() int {
	blockingInit := -1
	for i, c := range r.containers {
		if c.role == ephemeral {
			break
		}
		if c.current() && (c.role != initial || !r.sandbox.Asleep) { // After a sleep, the sidecars before it start again.
			blockingInit = -1 // it would not have started, had those before it not passed
		}
		passed := c.role == regular || c.current() && (c.role == sidecar && c.started || c.role == initial && r.succeeded(c))
		if !passed && blockingInit < 0 {
			blockingInit = i
		}
	}
	return blockingInit
}

func (r *round) succeeded(c *container) bool { return r.done(c) && c.run.Exit.ExitCode == 0 }

// startContainers starts the first container that should run and can.
func (r *round) startContainers() {
	stopping := r.stopForRestartAll()
	if stopping {
		return
	}
	blockingInit := r.blockingInit()
	for i, c := range r.containers {
		switch {
		case r.cancelStart != nil:
			return
		case c.run.Running():
		case c.role == initial:
			if i == blockingInit {
				r.start(c)
			}
		case c.role == ephemeral || blockingInit < 0 || i <= blockingInit:
			if !r.done(c) {
				r.start(c)
			}
		}
	}
}

// stopForRestartAll kills every container if a restart rule asks that all start
// again, and reports whether some have yet to stop.
func (r *round) stopForRestartAll() (stopping bool) {
	trigger := slices.ContainsFunc(r.containers, func(c *container) bool {
		return c.current() && !c.run.Running() && c.rule() == corev1.ContainerRestartRuleActionRestartAllContainers
	})
	if trigger && r.cancelStart != nil {
		r.cancelStart()
		return true
	}
	for _, c := range r.containers {
		if trigger && c.run != nil && c.role != ephemeral {
			c.mustRestart, c.superseded = true, true
		}
		if c.superseded && c.run.Running() {
			r.signal(c, true)
			stopping = true
		}
	}
	return stopping
}

// start takes a container one step nearer to running.
func (r *round) start(c *container) {
	waiting := r.backOffAfterCrash(c)
	if waiting || c.trouble != nil && !r.due(c.trouble.creation.until) {
		return
	}
	r.findImage(c)
	if c.image == nil {
		return
	}
	volumes, complete := r.findVolumeImages(c)
	if !complete {
		return
	}
	config, err := r.containerConfig(c)
	config.Run.Volumes = volumes
	if err != nil {
		r.startFailed(c, "CreateContainerConfigError", err)
		return
	}
	c.launching, c.image = true, nil
	a, t, postStart := r.Agent, r.target(c), r.hooks(c).PostStart
	r.spawnStart(func(ctx context.Context) func(*round) {
		err := a.runtime.StartContainer(ctx, t.Pod, config)
		run := a.runtime.Inspect(t.Pod.UID).Find(t.Container.Name)
		var hookErr error
		if err == nil && run.Running() && postStart != nil {
			hookErr = a.runHook(ctx, t, postStart)
		}
		return func(r *round) { r.launched(c, run, err, hookErr) }
	})
}

func (r *round) launched(c *container, run *runtime.Run, err, hookErr error) {
	c.launching = false
	if errors.Is(err, context.Canceled) {
		return
	} else if err != nil {
		reason := "CreateContainerError"
		if errors.As(err, new(runtime.ConfigError)) {
			reason = "CreateContainerConfigError"
		}
		r.startFailed(c, reason, err)
		c.trouble.creation.fail(r.now, firstBackOff)
		return
	}
	c.run, c.runState = run, runState{}
	if c.trouble != nil {
		*c.trouble = trouble{crash: c.trouble.crash}
	}
	r.event(c, corev1.EventTypeNormal, "Created", "Created container: "+c.spec.Name)
	if run.Exit != nil && run.Exit.Reason == "StartError" {
		r.event(c, corev1.EventTypeWarning, "Failed", "Error: "+run.Exit.Message)
		return
	}
	r.event(c, corev1.EventTypeNormal, "Started", "Started container "+c.spec.Name)
	if hookErr != nil && !errors.Is(hookErr, context.Canceled) {
		r.event(c, corev1.EventTypeWarning, "FailedPostStartHook", "PostStartHook failed")
		r.beginStop(c, r.gracePeriod(nil), "FailedPostStartHook")
	}
}

func (r *round) startFailed(c *container, reason string, err error) {
	if t := c.trouble; t == nil || t.waiting == nil || t.waiting.Message != err.Error() {
		r.event(c, corev1.EventTypeWarning, "Failed", "Error: "+err.Error())
		if errors.Is(err, runtime.ErrVolumeMissing) {
			r.event(nil, corev1.EventTypeWarning, "FailedMount", err.Error())
		}
	}
	c.wait(reason, err.Error())
}

// backOffAfterCrash counts a container's exit, once, and reports whether it must
// still wait to run again. The first restart is immediate.
func (r *round) backOffAfterCrash(c *container) (waiting bool) {
	if c.run == nil || c.run.Earlier || c.run.Asleep || c.run.Image != c.spec.Image {
		return false
	}
	exit, crash := c.run.Exit, &c.troubled().crash
	first := !c.counted
	c.counted = true
	if first {
		if crash.until.IsZero() || exit.FinishedAt.Sub(exit.StartedAt.Time) > healthyRun {
			*crash = backOff{until: r.now}
		} else {
			crash.fail(r.now, firstBackOff)
		}
	}
	if r.due(crash.until) {
		return false
	}
	if first {
		pod := fmt.Sprintf("%s_%s(%s)", r.pod.Name, r.pod.Namespace, r.uid)
		c.wait("CrashLoopBackOff", fmt.Sprintf("back-off %v restarting failed container=%s pod=%s", crash.delay, c.spec.Name, pod))
		r.event(c, corev1.EventTypeWarning, "BackOff", fmt.Sprintf("Back-off restarting failed container %s in pod %s", c.spec.Name, pod))
	}
	return true
}
