package traffic

import "time"

// MaxTargets bounds a Served.
const MaxTargets = 1024

// Served is the requests that an edge has passed on since it was last asked for them.
type Served struct {
	Length  time.Duration `json:"length,omitempty"`
	Targets []Answers     `json:"targets,omitempty"`
}

// A Target is where a request went. Its Pod is empty if the Service had none.
type Target struct {
	Namespace string `json:"namespace"`
	Service   string `json:"service"`
	Pod       string `json:"pod,omitempty"`
}

// Answers sums up a target's requests. Its failures are those whose visitor got a status of 500 or more.
type Answers struct {
	Target
	Failures  uint64    `json:"failures,omitempty"`
	Latencies Histogram `json:"latencies"`
}
