//go:build linux

package oci

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	goruntime "runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

const (
	cgroupMount = "/sys/fs/cgroup"
	// The kernel's bounds. Version 1 has shares, version 2 weights, and both count time in microseconds.
	minShares, maxShares, maxWeight = 2, 1 << 18, 10_000
	minQuota, cpuPeriod             = 1000, 100_000
)

// cgroups is one node's tree of control groups: ROOT/podUID/NAME.N. In version
// 1 of the kernel's interface there is a copy of it for each controller.
type cgroups struct {
	root    string
	unified bool
	// swap says whether the kernel can keep a container from swapping, and weights
	// whether it can share out the processors. Unlike a limit, neither is a promise.
	swap, weights bool
}

func findCgroups(dir string) cgroups {
	var mount unix.Statfs_t
	c := cgroups{root: fmt.Sprintf("wherry-%.6x", sha256.Sum256([]byte(dir)))}
	c.unified = unix.Statfs(cgroupMount, &mount) == nil && mount.Type == unix.CGROUP2_SUPER_MAGIC
	c.swap = c.unified || unix.Access(cgroupMount+"/memory/memory.memsw.limit_in_bytes", unix.F_OK) == nil
	controllers, _ := os.ReadFile(cgroupMount + "/cgroup.controllers")
	c.weights = slices.Contains(strings.Fields(string(controllers)), "cpu") || unix.Access(cgroupMount+"/cpu/cpu.shares", unix.F_OK) == nil
	return c
}

func podCgroup(uid types.UID) string { return "pod" + string(uid) }

// file returns the path of one of a group's files, whose name begins with its controller's.
func (c cgroups) file(group, name string) string {
	controller, _, _ := strings.Cut(name, ".")
	if c.unified {
		controller = ""
	}
	return filepath.Join(cgroupMount, controller, c.root, group, name)
}

// choose returns what is called v1 in version 1, and v2 in version 2.
func (c cgroups) choose(v1, v2 string) string {
	if c.unified {
		return v2
	}
	return v1
}

func (c cgroups) limitFile() string { return c.choose("memory.limit_in_bytes", "memory.max") }

// number reads a file that holds one number, or the line that begins with key.
func number(path, key string) (int64, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); key == "" && len(fields) == 1 {
			return strconv.ParseInt(fields[0], 10, 64)
		} else if len(fields) > 1 && fields[0] == key {
			return strconv.ParseInt(fields[1], 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no %s", path, key)
}

func (c cgroups) ranOutOfMemory(group string) bool {
	kills, _ := number(c.file(group, c.choose("memory.oom_control", "memory.events")), "oom_kill")
	return kills > 0
}

func (c cgroups) usage(group string) (runtime.Usage, error) {
	cpu, cpuErr := number(c.file(group, c.choose("cpuacct.usage", "cpu.stat")), c.choose("", "usage_usec"))
	if c.unified {
		cpu *= int64(time.Microsecond)
	}
	memory, err := number(c.file(group, c.choose("memory.usage_in_bytes", "memory.current")), "")
	idle, _ := number(c.file(group, "memory.stat"), c.choose("total_inactive_file", "inactive_file"))
	return runtime.Usage{CPU: time.Duration(cpu), Memory: max(memory-idle, 0)}, errors.Join(cpuErr, err)
}

// resources translates requests and limits.
func (c cgroups) resources(r corev1.ResourceRequirements) *specs.LinuxResources {
	out := &specs.LinuxResources{CPU: &specs.LinuxCPU{}}
	if c.weights {
		out.CPU.Shares = new(uint64(min(max(r.Requests.Cpu().MilliValue()*1024/1000, minShares), maxShares)))
	}
	if limit := r.Limits.Cpu().MilliValue(); limit > 0 {
		out.CPU.Quota, out.CPU.Period = new(max(limit*cpuPeriod/1000, minQuota)), new(uint64(cpuPeriod))
	}
	if limit := r.Limits.Memory().Value(); limit > 0 {
		out.Memory = &specs.LinuxMemory{Limit: &limit}
		if c.swap {
			out.Memory.Swap = &limit // memory and swap together
		}
		if c.unified {
			out.Unified = map[string]string{"memory.oom.group": "1"}
		}
	}
	return out
}

// containerResources gives a container its pod's limits where it has none. The
// pod's group enforces those anyway, but a program that sizes its heap or its
// threads, as Java and Go do, sees only the container's group.
func (c cgroups) containerResources(pod *corev1.Pod, container *corev1.Container) *specs.LinuxResources {
	limits := corev1.ResourceList{}
	if pod.Spec.Resources != nil {
		maps.Copy(limits, pod.Spec.Resources.Limits)
	}
	for name, limit := range container.Resources.Limits {
		if !limit.IsZero() {
			limits[name] = limit
		}
	}
	return c.resources(corev1.ResourceRequirements{Requests: container.Resources.Requests, Limits: limits})
}

// limitPod weighs a pod against the others by its requests, and applies the
// limits that it has as a whole.
func (c cgroups) limitPod(pod *corev1.Pod) error {
	whole := corev1.ResourceRequirements{Requests: resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})}
	if pod.Spec.Resources != nil {
		whole.Limits = pod.Spec.Resources.Limits
	}
	r, group := c.resources(whole), podCgroup(pod.UID)
	weigh := func(group string, shares uint64) error {
		weight := min(max(shares*100/1024, 1), maxWeight) // the two versions' defaults are 1024 and 100
		return c.set(group, c.choose("cpu.shares", "cpu.weight"), c.choose(fmt.Sprint(shares), fmt.Sprint(weight)))
	}
	var err error
	if c.weights { // against the machine's other work, the pods together have all its processors' worth
		err = errors.Join(weigh(group, *r.CPU.Shares), weigh("", min(uint64(goruntime.NumCPU())*1024, maxShares)))
	}
	if r.CPU.Quota != nil {
		err = errors.Join(err, c.set(group, c.choose("cpu.cfs_quota_us", "cpu.max"), fmt.Sprint(*r.CPU.Quota)))
	}
	if r.Memory != nil {
		err = errors.Join(err, c.set(group, c.limitFile(), fmt.Sprint(*r.Memory.Limit)))
	}
	return err
}

// hierarchies returns the directories in which the node's root group may be.
func (c cgroups) hierarchies() []string {
	if c.unified {
		return []string{cgroupMount}
	}
	var dirs []string
	entries, _ := os.ReadDir(cgroupMount)
	for _, e := range entries {
		if e.IsDir() {
			dirs = append(dirs, filepath.Join(cgroupMount, e.Name()))
		}
	}
	return dirs
}

// set writes one of a group's files, and makes the group if need be.
func (c cgroups) set(group, name, value string) error {
	path := c.file(group, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if controller, _, _ := strings.Cut(name, "."); c.unified {
		for _, parent := range []string{"", c.root} {
			_ = os.WriteFile(filepath.Join(cgroupMount, parent, "cgroup.subtree_control"), []byte("+"+controller), 0)
		}
	}
	return os.WriteFile(path, []byte(value), 0)
}

// beside returns the tree of the supervisor and the edge, which is apart so that the pods' limits do not bind them.
func (c cgroups) beside() cgroups {
	c.root += "-supervisor"
	return c
}

// Shelter moves a process of the node in dir out of the groups by which a service manager
// would stop it along with the server.
func Shelter(dir string, pid int) { findCgroups(dir).shelter(pid) }

func (c cgroups) shelter(pid int) {
	for _, dir := range c.hierarchies() {
		if base := filepath.Base(dir); c.unified || base == "systemd" || base == "unified" {
			dir = filepath.Join(dir, c.beside().root)
			if os.MkdirAll(dir, 0o755) == nil {
				_ = os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
				// In version 2 it has left the service's protection against the pods, so it gets its own.
				_ = os.WriteFile(filepath.Join(dir, "memory.min"), []byte("32M"), 0)
				_ = os.WriteFile(filepath.Join(dir, "cpu.weight"), []byte("200"), 0)
			}
		}
	}
}

// prepareMove shortens a coming move of a process between groups, such as runc's. The first move
// in a while waits for an RCU grace period, of 10 ms or more. Moving one of the sheltered
// processes to where it already is begins that wait while runc is still starting.
func (c cgroups) prepareMove() {
	for _, hierarchy := range []string{"", "systemd", "unified"} {
		dir := filepath.Join(cgroupMount, hierarchy, c.beside().root)
		if pids := members(dir); len(pids) > 0 {
			_ = os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pids[0])), 0)
			return
		}
	}
}

// shelterFormer moves a supervisor that an earlier version put among the pods.
func (c cgroups) shelterFormer() {
	for _, pid := range members(filepath.Join(cgroupMount, c.root, "supervisor")) {
		c.shelter(pid)
	}
}

// members returns the processes of the group in dir.
func members(dir string) (pids []int) {
	for _, row := range rows(filepath.Join(dir, "cgroup.procs")) {
		if pid, _ := strconv.Atoi(row[0]); pid > 1 { // 0 stands for a process in another PID namespace
			pids = append(pids, pid)
		}
	}
	return pids
}

// remove kills the processes in and below a group, and removes it.
func (c cgroups) remove(group string) error {
	const patience = 30 * time.Second
	began := time.Now()
	for delay := time.Millisecond; ; delay = min(2*delay, 200*time.Millisecond) { // the kernel announces no end of a group in version 1
		var err error
		for _, hierarchy := range c.hierarchies() {
			err = errors.Join(err, removeCgroup(filepath.Join(hierarchy, c.root, group)))
		}
		if err == nil || time.Since(began) > patience {
			return err
		}
		time.Sleep(delay)
	}
}

func removeCgroup(dir string) error {
	if err := unix.Rmdir(dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, pid := range members(dir) {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	entries, _ := os.ReadDir(dir)
	for _, e := range slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return !e.IsDir() }) {
		_ = removeCgroup(filepath.Join(dir, e.Name()))
	}
	if err := unix.Rmdir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove the cgroup %s: %w", dir, err)
	}
	return nil
}

// Usage implements runtime.Meter.
func (r *Runtime) Usage(uid types.UID, name string) (runtime.Usage, error) {
	c, _, err := r.find(uid, name)
	if err != nil {
		return runtime.Usage{}, err
	}
	return r.cgroups.usage(c.cgroup())
}

// NodeUsage implements runtime.Meter.
func (r *Runtime) NodeUsage() (runtime.Usage, error) {
	user, system, err := machineCPU()
	if err != nil {
		return runtime.Usage{}, err
	}
	available, err := number("/proc/meminfo", "MemAvailable:")
	return runtime.Usage{CPU: user + system, Memory: r.cfg.Memory - available<<10}, err
}
