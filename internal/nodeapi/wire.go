// Package nodeapi is what a server and a node say to each other. A Link is the
// node's way to its cluster, and an Agent the server's way back.
//
// In the server's own process they are plain calls. For a joined node they are the
// Kubernetes API and the routes below: JSON over HTTPS, in which the agent makes
// every connection, so a node opens no port for the servers.
//
// Servers and agents of different versions meet during an upgrade: add fields,
// and change none.
package nodeapi

import (
	"bufio"
	"net"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The server's routes.
const (
	// AuthorityPath gives anybody the cluster's certificate authority, in PEM.
	AuthorityPath = "/wherry/nodes/authority"
	// InvitationPath gives a known user an Invitation.
	InvitationPath = "/wherry/nodes/invitation"
	// JoinPath takes an Application and gives an Admission.
	JoinPath = "/wherry/nodes/join"

	// FeedPath gives a node Messages without end.
	FeedPath = "/wherry/nodes/feed"
	// RegisterPath takes the Node as its agent describes it.
	RegisterPath = "/wherry/nodes/register"
	// EventPath takes an Event to merge with its repeats.
	EventPath = "/wherry/nodes/event"
	// SignalsPath takes a list of Signals.
	SignalsPath = "/wherry/nodes/signals"
	// DrainPath takes a reference to a pod, and answers once the other nodes have released it.
	// For a pod that is starting, that is once their NetworkPolicies are up to date.
	DrainPath = "/wherry/nodes/drain"
	// AnswerPath answers the call in the parameter "id". For a Dial, the
	// request upgrades its connection to TunnelProtocol.
	AnswerPath = "/wherry/nodes/answer"
)

// TunnelProtocol is HTTP/1.1 with the roles reversed. Through it the agent serves
// its pods' logs and streams at their paths in the API, and lists of metrics.
const (
	TunnelProtocol  = "wherry-tunnel"
	PodMetricsPath  = "/metrics/pods"
	NodeMetricsPath = "/metrics/nodes"
	TrafficPath     = "/metrics/traffic"
)

const (
	// Pulse separates the empty Messages by which an agent knows that its server is there.
	Pulse = time.Second
	// Revoked is the reason of the Status that refuses a node whose Node has gone.
	Revoked metav1.StatusReason = "NodeRevoked"
)

// Invitation is what a join command is made of.
type Invitation struct {
	CA []byte `json:"ca"`
	// Server is where other machines reach the server. It is on loopback if they cannot.
	Server netip.AddrPort `json:"server"`
	// Hosts are the further names and addresses that the server was told it has.
	Hosts []string `json:"hosts,omitempty"`
}

// Application asks for a node's certificate. It needs a token, unless it comes
// from the node itself or from an administrator.
type Application struct {
	Name  string `json:"name"`
	Token string `json:"token,omitempty"`
	// Request is a certificate request in DER, of which only the key counts.
	Request []byte `json:"request"`
	// PodRange is the range that the node had before, and has again if it is free.
	PodRange netip.Prefix `json:"podRange,omitzero"`
	// Returning says that the data directory has had a node of this name, and is no mere namesake.
	Returning bool `json:"returning,omitempty"`
}

// Admission grants an Application.
type Admission struct {
	Certificate []byte       `json:"certificate"`
	PodRange    netip.Prefix `json:"podRange"`
}

// Message is one line of a feed. A feed begins with every object that the node
// may read, and goes on with their changes.
type Message struct {
	// ServiceRange and TrustedProxies are in the first message.
	ServiceRange   netip.Prefix   `json:"serviceRange,omitzero"`
	TrustedProxies []netip.Prefix `json:"trustedProxies,omitempty"`
	// Changes fit in one transaction.
	Changes []Change `json:"changes,omitempty"`
	// Complete says that whatever has not been sent by now is gone.
	Complete bool `json:"complete,omitempty"`
	// Call follows every change that came before it was made.
	Call *Call `json:"call,omitempty"`
	// Demand replaces the one before. A feed begins with none.
	Demand *Demand `json:"demand,omitempty"`
}

// Change is an object as the store encodes it, or with no value its removal.
// An agent passes over the resources that it has no use for.
type Change struct {
	Key   string `json:"key"`
	Value []byte `json:"value,omitempty"`
}

// Call asks a node to do one thing, and then to answer at AnswerPath.
type Call struct {
	ID string `json:"id"`
	// Dial asks for a tunnel.
	Dial bool `json:"dial,omitempty"`
	// Release asks the node to stop sending traffic to a pod.
	Release *corev1.Pod `json:"release,omitempty"`
	// SyncEdge asks the node to bring its edge up to date.
	SyncEdge bool `json:"syncEdge,omitempty"`
}

// Upgraded is a connection of which Reader may have read ahead.
type Upgraded struct {
	net.Conn
	Reader *bufio.Reader
}

func (c Upgraded) Read(p []byte) (int, error) {
	if c.Reader.Buffered() > 0 {
		return c.Reader.Read(p)
	}
	return c.Conn.Read(p)
}
