// Package logapi is how a client reaches the logs that nodes keep of runs that the
// Kubernetes API has forgotten. Clients, servers and nodes of different versions
// meet: add fields, and change none.
package logapi

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// RunsPath gives the Runs of the namespace in the parameter "namespace", to a user who may list its pods.
const RunsPath = "/wherry/logs"

// These parameters of pods/log name one Run, whose pod need not exist. Other clusters ignore them.
const (
	NodeParam    = "wherry-node"
	UIDParam     = "wherry-uid"
	AttemptParam = "wherry-attempt"
)

// Pod is what is remembered of a pod.
type Pod struct {
	Name string    `json:"name"`
	UID  types.UID `json:"uid"`
	// OwnerKind and OwnerName are those of its controller, if it had one.
	OwnerKind string `json:"ownerKind,omitempty"`
	OwnerName string `json:"ownerName,omitempty"`
}

// PodOf returns what is remembered of a pod.
func PodOf(pod metav1.Object) Pod {
	p := Pod{Name: pod.GetName(), UID: pod.GetUID()}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		p.OwnerKind, p.OwnerName = owner.Kind, owner.Name
	}
	return p
}

// Run is one execution of a container, whose log a node has.
type Run struct {
	Node      string `json:"node,omitempty"`
	Pod       Pod    `json:"pod"`
	Container string `json:"container"`
	Attempt   int32  `json:"attempt"`
	// No line is from before Start, or from after End. End is zero while it runs.
	Start time.Time `json:"start"`
	End   time.Time `json:"end,omitzero"`
	// ExitCode and Reason say how it ended.
	ExitCode int32  `json:"exitCode,omitempty"`
	Reason   string `json:"reason,omitempty"`
}
