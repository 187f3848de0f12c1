//go:build linux

package oci

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Stats reads the kernel's counters for the machine and each pod. It walks no directory.
func (r *Runtime) Stats() *nodeapi.Stats {
	own, links := r.cfg.Network.Interfaces()
	stats := &nodeapi.Stats{
		Time: time.Now(), Network: own, Disk: fileSystem(r.cfg.Dir), VolumeDisk: fileSystem(r.cfg.VolumeDir),
		Pods: map[types.UID]nodeapi.PodStats{},
	}
	stats.Machine, stats.Boot = r.machineCounters()

	for _, p := range r.allPods() {
		sandbox := r.sandboxOf(p)
		if sandbox.ID == "" {
			continue
		}
		pod := nodeapi.PodStats{Network: links[sandbox.IP], Containers: map[string]nodeapi.ContainerStats{}}
		pod.Counters, _ = r.cgroups.counters(podCgroup(p.uid)) // In version 1 it has some only once a container has started.
		for _, run := range r.Inspect(p.uid).Runs {
			c, _, err := r.find(p.uid, run.Container)
			if err != nil {
				continue
			}
			container := nodeapi.ContainerStats{ID: run.ID, Image: run.Image, Started: run.StartedAt}
			if run.Resources != nil && r.cgroups.weights {
				container.CPUShares = int64(*r.cgroups.resources(*run.Resources).CPU.Shares)
			}
			if container.Counters, err = r.cgroups.counters(c.cgroup()); err == nil {
				pod.Containers[run.Container] = container
			}
		}
		stats.Pods[p.uid] = pod
	}
	return stats
}

// machineCounters reads /proc, since the root of the cgroups lacks many files in version 2.
func (r *Runtime) machineCounters() (_ nodeapi.Counters, boot time.Time) {
	usage, _ := r.NodeUsage() // zero, like the rest, if /proc cannot be read
	user, system, _ := machineCPU()
	memory, events := numbers("/proc/meminfo"), numbers("/proc/vmstat")
	var threads int64
	if load, err := os.ReadFile("/proc/loadavg"); err == nil {
		_, _ = fmt.Sscanf(string(load), "%f %f %f %d/%d", new(float64), new(float64), new(float64), new(int), &threads)
	}
	return nodeapi.Counters{
		Cgroup: "/", CPU: usage.CPU, UserCPU: user, SystemCPU: system,
		Memory: r.cfg.Memory - memory["MemFree:"]<<10, WorkingSet: usage.Memory, MemoryLimit: r.cfg.Memory,
		RSS: memory["AnonPages:"] << 10, Cache: memory["Cached:"] << 10, Swap: (memory["SwapTotal:"] - memory["SwapFree:"]) << 10,
		PageFaults: events["pgfault"], MajorFaults: events["pgmajfault"], OOMKills: events["oom_kill"], Threads: threads,
	}, time.Unix(numbers("/proc/stat")["btime"], 0)
}

// fileSystem describes the one that holds a directory, or would once that is made.
func fileSystem(dir string) nodeapi.FileSystem {
	var fs unix.Statfs_t
	var stat unix.Stat_t
	for (unix.Statfs(dir, &fs) != nil || unix.Stat(dir, &stat) != nil) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	return nodeapi.FileSystem{
		Device:   deviceName(fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))),
		Capacity: int64(fs.Blocks) * fs.Bsize, Available: int64(fs.Bavail) * fs.Bsize, Used: int64(fs.Blocks-fs.Bfree) * fs.Bsize,
		Inodes: int64(fs.Files), FreeInodes: int64(fs.Ffree),
	}
}

// deviceName returns the path of the block device MAJOR:MINOR, or else those numbers.
func deviceName(number string) string {
	target, err := os.Readlink("/sys/dev/block/" + number)
	if err != nil {
		return number
	}
	return "/dev/" + filepath.Base(target)
}
