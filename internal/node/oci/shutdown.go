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

// Halt implements runtime.Halter. What still runs by then is the first process of each
// shared PID namespace, which ignores SIGTERM and so would hold up the machine.
func (r *Runtime) Halt() {
	for _, c := range r.allRunning() {
		r.warn(c, r.supervisor.Signal(c.dir, unix.SIGKILL))
	}
	// systemd would run umount for each of a sandbox's five mounts, and read the whole table after each.
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.pods {
		// Private, or unmounting a volume in there could reach its source. The pod may have no sandbox.
		if unix.Mount("", p.sandboxFile(""), "", unix.MS_PRIVATE|unix.MS_REC, "") == nil {
			_ = unix.Unmount(p.sandboxFile(""), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		}
	}
}
