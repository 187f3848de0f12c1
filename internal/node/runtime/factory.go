package runtime

import (
	"context"
	"io"
	"log/slog"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Factory makes the nodes of an agent. It is how a program plugs in the
// container runtime, which the server must not link.
type Factory func(context.Context, Environment) (Nodes, error)

// Environment is what a server, or the link to one, offers its nodes.
type Environment struct {
	Store *store.Store
	// A node that has joined is given both. A server's own nodes choose what they are not given.
	Name     string
	PodRange netip.Prefix
	// Address, if set, is the node's InternalIP.
	Address      netip.Addr
	ServiceRange netip.Prefix
	// TrustedProxies may tell the edge whose requests they pass on.
	TrustedProxies []netip.Prefix
	// API is where the server listens.
	API   netip.AddrPort
	Clock *clock.Clock
	Log   *slog.Logger

	// The agent sets the rest.

	// Peers returns once every other Ready node has released a pod, or ctx ends.
	Peers func(context.Context, *corev1.Pod)
	// SetCondition replaces one of a node's conditions. It does not wait for the write.
	SetCondition func(node string, c corev1.NodeCondition)
	// Signal gives a node's measurements to the controllers. A node that is idle sends none.
	Signal func(ctx context.Context, node string, signals ...nodeapi.Signal) error
	// Images is the way to the images that have been pushed to the cluster.
	Images nodeapi.ImageSource
	// StopPods is for a machine that is shutting down. It returns once no container runs, and none will start.
	StopPods func()
}

// Nodes are the nodes that one agent serves.
type Nodes struct {
	Runtime Runtime
	Objects []*corev1.Node

	// The rest may be nil.

	// Release returns once these nodes send a pod no more traffic, or ctx ends.
	Release func(context.Context, *corev1.Pod)
	// SyncEdge returns once their edge serves what the store now holds, or ctx ends.
	SyncEdge func(context.Context)
	// SetAPI replaces Environment.API.
	SetAPI func(netip.AddrPort)
	// TrustProxies replaces Environment.TrustedProxies.
	TrustProxies func([]netip.Prefix)
	// Traffic returns the counts of the requests that the edge has served.
	Traffic func(context.Context) []traffic.Counts
	// Requests returns the work that the edge has given some subjects since the last call. With none, it stops counting.
	Requests func(context.Context, []traffic.Subject) traffic.Period
	// Served returns the requests that the edge has passed on since the last call.
	Served func(context.Context) traffic.Served
	// OpenPorts returns the TCP ports on which the machine listens to the network.
	OpenPorts func() []uint16
	// Images is nodeapi.Agent.Images.
	Images func(context.Context, nodeapi.ImageCall, io.Reader) (io.ReadCloser, error)
	// Run runs beside the agent until its context ends. Close follows both.
	Run   func(context.Context)
	Close func() error
}
