// Package policy compiles NetworkPolicies into each node's Share: plain data, with no selector left in it.
//
// A joined node does not see the other nodes' pods, so its server compiles the Share, and feeds it as
// records. The server's own node compiles it from the store. No Share is ever stored on a server.
package policy

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Share is all that one node needs to enforce the cluster's policies. It is nil if there are none.
// It is sent and kept as JSON: add fields, and change none.
type Share struct {
	// Pods has every pod of the node. One that is missing has been deleted, and is cut off.
	Pods map[types.UID]Isolation `json:"pods,omitempty"`
	// Rules has one direction of each policy that selects one of those pods.
	Rules map[string][]Rule `json:"rules,omitempty"`
	// Groups has the pods that those rules name.
	Groups map[string][]Pod `json:"groups,omitempty"`
	// NamedPorts has what each port name in those rules stands for, on the pods that have it.
	NamedPorts map[string][]PodPort `json:"namedPorts,omitempty"`
}

// Isolation names, in Share.Rules, what may reach a pod and what it may reach. A direction with no name is open.
type Isolation struct {
	Ingress []string `json:"ingress,omitempty"`
	Egress  []string `json:"egress,omitempty"`
}

// A Rule allows a connection if both its peer and its port match. The zero Rule allows none.
type Rule struct {
	AnyPeer bool     `json:"anyPeer,omitempty"`
	Groups  []string `json:"groups,omitempty"`
	// Blocks are in order, and neither overlap nor touch.
	Blocks []Block `json:"blocks,omitempty"`

	AnyPort    bool     `json:"anyPort,omitempty"`
	Ports      []Ports  `json:"ports,omitempty"`
	NamedPorts []string `json:"namedPorts,omitempty"`

	// DNS has the protocols by which the node's name server may be asked, whatever the other fields say.
	DNS []corev1.Protocol `json:"dns,omitempty"`
}

// A Pod of the node itself has only a UID, since the node knows its address sooner than the server does.
// Any other has only an address.
type Pod struct {
	UID     types.UID  `json:"uid,omitempty"`
	Address netip.Addr `json:"address,omitzero"`
}

// PodPort is one port of one pod.
type PodPort struct {
	Pod
	Protocol corev1.Protocol `json:"protocol"`
	Port     uint16          `json:"port"`
}

// Ports is a range of ports, with both of its ends.
type Ports struct {
	Protocol corev1.Protocol `json:"protocol"`
	First    uint16          `json:"first"`
	Last     uint16          `json:"last"`
}

// Block is a range of IPv4 addresses, with both of its ends.
type Block struct {
	First netip.Addr `json:"first"`
	Last  netip.Addr `json:"last"`
}

// Contains reports whether addr is in the block.
func (b Block) Contains(addr netip.Addr) bool { return !addr.Less(b.First) && !b.Last.Less(addr) }
