package nodeapi

import (
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
)

// ActivityPath is served in a tunnel, and gives an Activity. The parameter WithPorts asks for its ports.
const ActivityPath, WithPorts = "/metrics/activity", "ports"

// Activity is what a real node has done since the leader last asked. The cluster's history is made of it.
type Activity struct {
	Node    string            `json:"node"`
	Machine Use               `json:"machine"`
	Pods    map[types.UID]Use `json:"pods,omitempty"`
	Served  traffic.Served    `json:"served,omitzero"`
	// Ports are the TCP ports on which the machine listens to the network.
	Ports []uint16 `json:"ports,omitempty"`
}

// Use is what a machine or a pod takes. CPU is in cores, on average, and the rest in bytes, now.
type Use struct {
	CPU    float64 `json:"cpu,omitempty"`
	Memory int64   `json:"memory,omitempty"`
	// Disk is a machine's, on the data directory's file system. Claims are a pod's, by the name of the volume.
	Disk   int64            `json:"disk,omitempty"`
	Claims map[string]int64 `json:"claims,omitempty"`
}
