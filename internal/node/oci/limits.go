//go:build linux

package oci

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

const (
	mebibyte = 1 << 20
	// taskCost is more than a small process takes, so that a pod meets its limit on tasks before it uses up the memory.
	taskCost = mebibyte / 2
	// alertInterval is the least time between alerts, which the kernel raises whenever it reclaims the pods' cache.
	alertInterval = 20 * time.Millisecond
)

// limits is what binds the pods together. The kernel enforces it while the server is away too.
//
// The agent evicts once the pods hold more than ceiling. The kernel's own limit is a margin above
// that, so that their code can stay in memory, and the agent has time to choose before the kernel does.
type limits struct {
	allocatable, margin int64
	// keepFree is what the machine must have available, whoever has taken the rest.
	keepFree        int64
	tasks, podTasks int64

	// ceiling is allocatable, or more for as long as pods need it that were there before the limit was.
	// It and the last limit written belong to the caller of Memory.
	ceiling, written int64
}

func newLimits(machine int64, reserve runtime.Reserve, maxTasks int64) limits {
	l := limits{allocatable: machine - reserve.Memory, keepFree: 32*mebibyte + machine/64, tasks: maxTasks - min(maxTasks/4, 8192)}
	l.margin = max(min(l.allocatable/12, reserve.Memory/2, 256*mebibyte), 4*mebibyte)
	l.podTasks = cmp.Or(reserve.PodTasks, min(l.tasks/2, l.allocatable/taskCost))
	return l
}

// follow returns the level of memory and the kernel's limit, given what the pods hold and the machine has available.
func (l *limits) follow(held, available int64) (level runtime.Level, limit int64) {
	l.ceiling = max(l.allocatable, min(l.ceiling, held+2*l.margin))
	level = runtime.Level{Available: l.ceiling + l.margin - held, Threshold: l.margin}
	if machine := (runtime.Level{Available: available, Threshold: l.keepFree}); machine.Spare() < level.Spare() {
		level = machine
	}
	// A limit under what is held would have the kernel kill at once, and perhaps the wrong pod.
	return level, min(l.ceiling+l.margin*3/2, held+max(available-l.keepFree/2, l.margin/2))
}

// limitPods sets the limits of the pods' cgroup. Without its controllers pods still run, unbound.
func (r *Runtime) limitPods() {
	r.cgroups.shelterFormer()
	pids, _ := number("/proc/sys/kernel/pid_max", "")
	threads, _ := number("/proc/sys/kernel/threads-max", "")
	r.limits = newLimits(r.cfg.Memory, r.cfg.Reserve, min(pids, threads))
	r.limits.ceiling = r.cgroups.held("") + 2*r.limits.margin
	// Only a first limit makes room for what is there. After that, a restart must not pardon a pod that is over.
	if former, err := number(r.cgroups.file("", r.cgroups.limitFile()), ""); err == nil && former <= r.cfg.Memory*2 {
		r.limits.ceiling = min(r.limits.ceiling, former-r.limits.margin*3/2)
	}
	r.Memory()
	running, _ := number(r.cgroups.file("", "pids.current"), "")
	r.limits.tasks = max(r.limits.tasks, running+running/8)
	if err := r.cgroups.set("", "pids.max", fmt.Sprint(r.limits.tasks)); err != nil {
		r.cfg.Log.Warn("cannot limit the pods' processes", "error", err)
	}
}

func (r *Runtime) limitTasks(pod types.UID) {
	_ = r.cgroups.set(podCgroup(pod), "pids.max", fmt.Sprint(r.limits.podTasks)) // limitPods has reported a missing controller
}

// held returns the memory of a group that the kernel cannot take back.
func (c cgroups) held(group string) int64 {
	used, _ := number(c.file(group, c.choose("memory.usage_in_bytes", "memory.current")), "")
	stat := numbers(c.file(group, "memory.stat"))
	if c.unified {
		return max(used-stat["active_file"]-stat["inactive_file"]-stat["slab_reclaimable"], 0)
	}
	// Version 1 does not say how much of the kernel's memory is a cache of directories, which may be most of it.
	kernel, _ := number(c.file(group, "memory.kmem.usage_in_bytes"), "")
	return max(used-stat["total_active_file"]-stat["total_inactive_file"]-kernel, 0)
}

// Memory implements runtime.Limiter.
func (r *Runtime) Memory() runtime.Level {
	l, c := &r.limits, r.cgroups
	kibibytes, err := number("/proc/meminfo", "MemAvailable:")
	if err != nil {
		kibibytes = r.cfg.Memory >> 10
	}
	level, limit := l.follow(c.held(""), kibibytes<<10)
	if limit>>20 != l.written>>20 && c.set("", c.limitFile(), fmt.Sprint(limit)) == nil {
		l.written = limit
		if c.unified { // Past this the kernel slows the pod that is growing, and raises an event.
			_ = c.set("", "memory.high", fmt.Sprint(limit-min(l.margin/2, l.keepFree/4)))
		}
	}
	return level
}

// Tasks implements runtime.Limiter.
func (r *Runtime) Tasks() runtime.Level {
	running, _ := number(r.cgroups.file("", "pids.current"), "")
	return runtime.Level{Available: r.limits.tasks - running, Threshold: r.limits.tasks / 20}
}

// PodLoad implements runtime.Limiter.
func (r *Runtime) PodLoad(uid types.UID) runtime.Load {
	c, group := r.cgroups, podCgroup(uid)
	load := runtime.Load{Memory: c.held(group)}
	load.Tasks, _ = number(c.file(group, "pids.current"), "")
	load.TaskLimit, _ = number(c.file(group, "pids.max"), "")
	// Kernels differ on whether a refusal counts in the group with the limit, or in the one that forked.
	files, _ := filepath.Glob(c.file(group+"/*", "pids.events"))
	for _, file := range append(files, c.file(group, "pids.events")) {
		refused, _ := number(file, "max")
		load.RefusedForks += refused
	}
	return load
}

// WatchMemory implements runtime.Limiter.
func (r *Runtime) WatchMemory(ctx context.Context, alert func()) {
	watch, err := r.openMemoryWatch(ctx)
	if err != nil {
		r.cfg.Log.Debug("the pods' memory is only polled", "error", err)
		return
	}
	defer watch.close()
	for watch.next() {
		alert()
		time.Sleep(alertInterval)
	}
}

func (r *Runtime) openMemoryWatch(ctx context.Context) (*dirWatch, error) {
	c := r.cgroups
	if c.unified {
		return watchDir(ctx, c.file("", "memory.events"), unix.IN_MODIFY)
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	events := os.NewFile(uintptr(fd), "memory events")
	control := filepath.Join(filepath.Dir(c.file("", "memory.stat")), "cgroup.event_control")
	for name, when := range map[string]string{"memory.usage_in_bytes": fmt.Sprint(r.limits.allocatable), "memory.pressure_level": "low"} {
		watched, err := os.Open(c.file("", name))
		if err == nil {
			err = errors.Join(os.WriteFile(control, fmt.Appendf(nil, "%d %d %s", fd, watched.Fd(), when), 0), watched.Close())
		}
		if err != nil {
			return nil, errors.Join(err, events.Close())
		}
	}
	return &dirWatch{events, context.AfterFunc(ctx, func() { _ = events.Close() })}, nil
}
