package history

import "time"

// The routes of a server that keeps a history. Each gives a Report.
const (
	// WorkloadsPath has the workloads and PersistentVolumeClaims of the parameter "namespace", or of all.
	// The parameters "kind" and "name" choose one of them.
	WorkloadsPath = "/wherry/history/workloads"
	NodesPath     = "/wherry/history/nodes"
	// SpanParameter is how far back to go, such as "24h". It is an hour by default, and at most MaxSpan.
	SpanParameter = "span"
)

// Report is the history of some subjects.
type Report struct {
	Frame
	Series []Series `json:"series"`
	// Ports, in a report of nodes, are those on which their machines now listen to the network.
	Ports []Port `json:"ports,omitempty"`
}

// Frame is the time that a report covers, in Unix seconds by the server's clock.
type Frame struct {
	From int64 `json:"from"`
	To   int64 `json:"to"`
	// Step is the length of a point. Those shorter than Interval have gaps while nobody reads the history.
	Step int64 `json:"step"`
}

// Interval is the longest time between two samples.
const Interval = time.Minute

// A Subject is a workload, a PersistentVolumeClaim or a node. It is known by its name, so one that is made again goes on.
type Subject struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// Series is one subject's part of a report.
type Series struct {
	Subject
	// Now has the rates of the last minute or two, and the sizes of the last sample. It is nil if that left the subject out.
	Now      *Point    `json:"now,omitempty"`
	Points   []Point   `json:"points,omitempty"`
	Rollouts []Rollout `json:"rollouts,omitempty"`
}

// A Point sums up the step that begins At, in Unix seconds.
type Point struct {
	At int64 `json:"at"`
	// Requests and Failures are averages for a second, and CPU in cores.
	Requests float32 `json:"requests,omitempty"`
	Failures float32 `json:"failures,omitempty"`
	CPU      float32 `json:"cpu,omitempty"`
	// Median and P95 are the seconds within which half of the answers, and 95 in 100, began.
	Median float32 `json:"median,omitempty"`
	P95    float32 `json:"p95,omitempty"`
	// Memory and Disk are the most bytes that a sample had.
	Memory float32 `json:"memory,omitempty"`
	Disk   float32 `json:"disk,omitempty"`
}

// A Rollout is the beginning of a workload's revision.
type Rollout struct {
	At       int64 `json:"at"`
	Revision int64 `json:"revision"`
}

// A Port is one that a machine listens on. Holder says what for, if the server knows.
type Port struct {
	Protocol string `json:"protocol"`
	Number   int32  `json:"number"`
	Holder   string `json:"holder,omitempty"`
}
