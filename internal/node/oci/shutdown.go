//go:build linux

package oci

import (
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Interrupt implements runtime.Halter.
func (r *Runtime) Interrupt(uid types.UID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.pods[uid]; p != nil {
		for _, c := range p.containers {
			c.record.Interrupted = true
		}
	}
}

// describeInterruption turns the exit of an interrupted container into a failure.
// A Job's process that leaves with 0 when it is told to stop has not done its work.
func describeInterruption(exit *corev1.ContainerStateTerminated) {
	if exit.ExitCode == 0 {
		exit.ExitCode = 128 + int32(unix.SIGTERM)
	}
	exit.Reason = "NodeShutdown"
}

// KillAll implements runtime.Halter. What is left by then is the first process of each
// shared PID namespace, which ignores SIGTERM and so would hold up the machine.
func (r *Runtime) KillAll() {
	for _, c := range r.allRunning() {
		r.warn(c, r.supervisor.Signal(c.dir, unix.SIGKILL))
	}
}
