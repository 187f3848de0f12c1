//go:build linux

package oci

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/network"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// sleepRecord is asleep.json. It is there from before the gate is shut until after it is open.
type sleepRecord struct {
	// Ports are those that the pod listened on.
	Ports []uint16
}

func (p *pod) sleepFile() string { return filepath.Join(p.dir, "asleep.json") }

// gateOf returns the gate of a pod whose sandbox has an address, and makes it if need be.
func (r *Runtime) gateOf(p *pod) *network.Gate {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p.gate == nil {
		p.gate = r.newGate(p, p.sandbox)
	}
	return p.gate
}

func (r *Runtime) newGate(p *pod, sandbox sandboxRecord) *network.Gate {
	return r.cfg.Network.Gate(sandbox.IP, p.sandboxFile("net"), func() { r.changed(p.uid) })
}

// existingGate returns nil for a pod that has never needed one.
func (r *Runtime) existingGate(uid types.UID) *network.Gate {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.pods[uid]; p != nil {
		return p.gate
	}
	return nil
}

// InUse implements runtime.Sleeper.
func (r *Runtime) InUse(uid types.UID) (bool, error) { return r.gateOf(r.pod(uid)).InUse() }

// Sleep implements runtime.Sleeper.
func (r *Runtime) Sleep(uid types.UID) (asleep bool, err error) {
	p := r.pod(uid)
	gate := r.gateOf(p)
	if used, err := gate.InUse(); used {
		return false, err
	}
	ports, err := gate.Listening()
	if err != nil {
		return false, err
	} else if len(ports) == 0 {
		return false, runtime.ErrNotListening
	}
	if err := writeJSON(p.sleepFile(), sleepRecord{ports}); err != nil {
		return false, err
	}
	r.setAsleep(p, true)
	if err := gate.Shut(ports); err != nil {
		return false, errors.Join(err, r.Wake(uid))
	}
	if used, err := gate.InUse(); used {
		return false, errors.Join(err, r.Wake(uid))
	}
	return true, r.markRuns(p)
}

func (r *Runtime) setAsleep(p *pod, asleep bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.asleep = asleep
}

func (r *Runtime) markRuns(p *pod) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, c := range p.containers {
		if c.record.Run.Running() && name != pauseContainer {
			c.record.Run.Asleep = true
			err = errors.Join(err, writeJSON(c.file("run.json"), c.record))
		}
	}
	return err
}

// endPauseAfter ends process 1 of a shared PID namespace with the last container that is stopped
// for sleep. It comes before the agent hears of that, so no container is starting in the namespace.
func (r *Runtime) endPauseAfter(c *container) error {
	r.mu.Lock()
	c.exited = true
	pause := c.pod.containers[pauseContainer]
	last := pause != nil && c.pod.asleep && c.record.Run.Asleep
	for _, other := range c.pod.containers {
		last = last && (other == pause || other.exited || !other.record.Run.Running())
	}
	r.mu.Unlock()
	if !last {
		return nil
	}
	return r.kill(pause)
}

// Admit implements runtime.Sleeper.
func (r *Runtime) Admit(ctx context.Context, uid types.UID) error {
	if gate := r.existingGate(uid); gate != nil {
		return gate.Admit(ctx)
	}
	return nil
}

// Wake implements runtime.Sleeper.
func (r *Runtime) Wake(uid types.UID) error {
	p := r.pod(uid)
	if gate := r.existingGate(uid); gate != nil {
		if err := gate.Open(); err != nil {
			return err
		}
	}
	if err := os.Remove(p.sleepFile()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	r.setAsleep(p, false)
	return nil
}

// resumeSleep shuts the gate of a pod that an earlier process, or an earlier boot, left asleep.
func (r *Runtime) resumeSleep(p *pod, sandbox sandboxRecord) error {
	var record sleepRecord
	if !sandbox.IP.IsValid() || readJSON(p.sleepFile(), &record) != nil {
		return nil // A record that a power cut has torn leaves the pod to start as any other.
	}
	r.dropGate(p)
	gate := r.newGate(p, sandbox)
	r.mu.Lock()
	p.gate, p.asleep = gate, true
	r.mu.Unlock()
	return gate.Shut(record.Ports)
}

// dropGate refuses the connections that wait for a sandbox that is going.
func (r *Runtime) dropGate(p *pod) {
	r.mu.Lock()
	gate := p.gate
	p.gate, p.asleep = nil, false
	r.mu.Unlock()
	if gate != nil && gate.Open() != nil {
		gate.Close()
	}
}
