package nodeapi

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// StatsPath is served in a tunnel. It gives the node's Stats, or null if it measures nothing.
const StatsPath = "/metrics/stats"

// Stats is what a real node and its pods have used. A server makes the kubelet's metrics of it. Sizes are in bytes.
type Stats struct {
	Time    time.Time `json:"time"`
	Boot    time.Time `json:"boot"`
	Machine Counters  `json:"machine"`
	// Network is the link that has the node's address.
	Network *Interface `json:"network,omitempty"`
	// Disk holds the data directory, and VolumeDisk the provisioned volumes.
	Disk       FileSystem             `json:"disk"`
	VolumeDisk FileSystem             `json:"volumeDisk"`
	Pods       map[types.UID]PodStats `json:"pods,omitempty"`
}

// PodStats is of a pod whose sandbox is up.
type PodStats struct {
	// Counters include containers that have ended.
	Counters
	// Network is nil for a pod on the node's network.
	Network *Interface `json:"network,omitempty"`
	// Containers holds those that are running, by name.
	Containers map[string]ContainerStats `json:"containers,omitempty"`
	// Volumes holds the sizes of emptyDirs and provisioned volumes at the latest check of the disk, by their names in the pod.
	Volumes map[string]int64 `json:"volumes,omitempty"`
}

// ContainerStats is of one run of a container.
type ContainerStats struct {
	Counters
	ID        string    `json:"id"`
	Image     string    `json:"image"`
	Started   time.Time `json:"started"`
	CPUShares int64     `json:"cpuShares,omitempty"`
	// Disk is its writable layer and logs at the latest check of the disk.
	Disk int64 `json:"disk,omitempty"`
}

// Counters are the kernel's for a control group, or the whole machine.
type Counters struct {
	Cgroup    string        `json:"cgroup"`
	CPU       time.Duration `json:"cpu"`
	UserCPU   time.Duration `json:"userCPU"`
	SystemCPU time.Duration `json:"systemCPU"`
	// Quota is nil without a limit on CPU.
	Quota *Quota `json:"quota,omitempty"`

	// Memory includes all of Cache, and WorkingSet only its active part. MemoryLimit is zero if there is none.
	Memory      int64 `json:"memory"`
	WorkingSet  int64 `json:"workingSet"`
	RSS         int64 `json:"rss"`
	Cache       int64 `json:"cache"`
	Swap        int64 `json:"swap,omitempty"`
	MemoryLimit int64 `json:"memoryLimit,omitempty"`
	PageFaults  int64 `json:"pageFaults"`
	MajorFaults int64 `json:"majorFaults"`
	OOMKills    int64 `json:"oomKills,omitempty"`

	Threads int64 `json:"threads"`
	// IO is by the name of a block device, as in /dev/sda.
	IO map[string]IO `json:"io,omitempty"`
}

// Quota is the CPU time that a group may have in each period, and how often it has wanted more.
type Quota struct {
	Limit            time.Duration `json:"limit"`
	Period           time.Duration `json:"period"`
	Periods          int64         `json:"periods"`
	ThrottledPeriods int64         `json:"throttledPeriods"`
	Throttled        time.Duration `json:"throttled"`
}

// IO counts the transfers of one block device.
type IO struct {
	Reads        int64 `json:"reads"`
	Writes       int64 `json:"writes"`
	ReadBytes    int64 `json:"readBytes"`
	WrittenBytes int64 `json:"writtenBytes"`
}

// Interface counts the traffic of a network link.
type Interface struct {
	Name        string `json:"name"`
	Received    Flow   `json:"received"`
	Transmitted Flow   `json:"transmitted"`
}

// Flow is one direction of an Interface.
type Flow struct {
	Bytes   uint64 `json:"bytes"`
	Packets uint64 `json:"packets"`
	Errors  uint64 `json:"errors,omitempty"`
	Dropped uint64 `json:"dropped,omitempty"`
}

// FileSystem is the room on one.
type FileSystem struct {
	Device     string `json:"device"`
	Capacity   int64  `json:"capacity"`
	Available  int64  `json:"available"`
	Used       int64  `json:"used"`
	Inodes     int64  `json:"inodes"`
	FreeInodes int64  `json:"freeInodes"`
}
