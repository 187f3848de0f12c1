package runtime

import (
	"context"

	"k8s.io/apimachinery/pkg/types"
)

// Reserve is what a machine keeps from its pods. A zero field means a default that suits the machine.
type Reserve struct {
	// Memory is for the system and Wherry, and Disk stays free on the data directory's file system. Both are in bytes.
	Memory, Disk int64
	// PodTasks is the most processes and threads that one pod may have.
	PodTasks int64
}

// Limiter holds the pods within what the node can spare, and measures them. Whom to evict is up to the agent.
type Limiter interface {
	// Memory and Tasks are cheap. Memory also moves the pods' limit, to follow what the rest of the machine takes.
	Memory() Level
	Tasks() Level
	// WatchMemory calls alert whenever the pods may be near their limit, until ctx ends.
	WatchMemory(ctx context.Context, alert func())
	// PodLoad is cheap too.
	PodLoad(pod types.UID) Load

	// Disk is cheap. written changes whenever the room on a disk that pods write to does.
	Disk() (level Level, written int64)
	// PodDisk reads every directory of a pod, and so is slow.
	PodDisk(ctx context.Context, pod types.UID) DiskUse
	// FreeDisk removes kept logs and unused images and then, if the disk is still short, the logs of pods that have ended.
	FreeDisk()
	// SpendReserve gives up room that was set aside, if the disk is full. Disk takes it back when it can.
	SpendReserve()
}

// Level is how much of a resource is left. Under the threshold the node is short of it.
type Level struct{ Available, Threshold int64 }

// Spare is negative if the node is short.
func (l Level) Spare() int64 { return l.Available - l.Threshold }

// Load is what a pod has of memory and processes.
type Load struct {
	// Memory is what the kernel cannot take back, in bytes. It leaves out the cache of files.
	Memory           int64
	Tasks, TaskLimit int64
	// RefusedForks counts the times that the pod has met TaskLimit.
	RefusedForks int64
}

// DiskUse is what a pod has on disk, in bytes.
type DiskUse struct {
	// Containers holds each one's writable layer, logs and termination message. The other two are by the name of the volume.
	Containers, EmptyDirs, Claims map[string]int64
	// Total is the part of them all that is on the data directory's file system.
	Total int64
	// Exempt marks a sandbox from a version that did not enforce limits on disk. An upgrade evicts nothing.
	Exempt bool
}
