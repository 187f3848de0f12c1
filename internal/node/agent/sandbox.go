package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// setup is the state of a pod's sandbox and volumes.
type setup struct {
	failure backOff
	missing string                    // what was last reported as such
	tokens  map[string]token          // by volume and path
	images  map[string]*runtime.Image // by volume
	// refresh is when the volumes must be looked at again, if ever.
	refresh time.Time
}

func (r *round) setUp() *setup {
	if r.setup == nil {
		r.setup = &setup{}
	}
	return r.setup
}

// startSandbox mounts the pod's volumes and makes its sandbox, once their sources exist.
func (r *round) startSandbox() {
	if r.cancelStart != nil || r.setup != nil && !r.due(r.setup.failure.until) {
		return
	}
	volumes, err := r.volumes()
	if err != nil {
		if !errors.Is(err, errBinding) || r.due(r.startedAt.Add(firstBackOff)) {
			r.reportMissing(err)
		}
		if s := r.setUp(); !s.refresh.IsZero() {
			r.due(s.refresh)
		}
		return
	}
	a, pod := r.Agent, r.pod
	r.spawnStart(func(ctx context.Context) func(*round) {
		if a.can.Mounter != nil {
			if err := a.can.Mounter.MountVolumes(pod, volumes); err != nil {
				return func(r *round) { r.setupFailed("FailedMount", err.Error()) }
			}
		}
		if err := a.runtime.StartSandbox(ctx, pod); err != nil {
			return func(r *round) { r.setupFailed("FailedCreatePodSandBox", "Failed to create pod sandbox: "+err.Error()) }
		}
		return func(*round) {}
	})
}

func (r *round) setupFailed(reason, message string) {
	if r.ending == nil {
		r.event(nil, corev1.EventTypeWarning, reason, message)
	}
	failure := &r.setUp().failure
	failure.delay = min(failure.delay, firstBackOff) // what blocks it, such as a port, may go at any time
	failure.fail(r.now, retryDelay/2)
}

// refreshVolumes rewrites the files whose sources have changed. A volume whose
// source is missing keeps what it has.
func (r *round) refreshVolumes() {
	if r.can.Mounter == nil {
		return
	}
	s := r.setUp()
	if changed := r.sourcesChanged.Swap(false); !changed && (s.refresh.IsZero() || !r.due(s.refresh)) {
		return
	}
	volumes, missing := r.volumes()
	volumes = slices.DeleteFunc(volumes, func(v runtime.Volume) bool { return v.Files == nil })
	err := r.can.Mounter.MountVolumes(r.pod, volumes)
	if err != nil {
		r.refreshAt(r.now.Add(firstBackOff))
	}
	r.reportMissing(errors.Join(missing, err))
	if !s.refresh.IsZero() {
		r.due(s.refresh)
	}
}

// reportMissing records why volumes cannot be had, once for each reason.
func (r *round) reportMissing(err error) {
	s := r.setUp()
	if err == nil {
		s.missing = ""
	} else if err.Error() != s.missing && r.ending == nil {
		s.missing = err.Error()
		r.event(nil, corev1.EventTypeWarning, "FailedMount", s.missing)
	}
}

func (r *round) refreshAt(at time.Time) {
	if s := r.setUp(); s.refresh.IsZero() || at.Before(s.refresh) {
		s.refresh = at
	}
}
