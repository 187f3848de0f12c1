package nodeapi

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/names"
)

// Manager owns the fields that agents write.
const Manager = "kubelet"

// ErrCutOff is what a Link returns, at once, while it has no server.
var ErrCutOff = errors.New("the node is cut off from the servers")

// Agent is all that a server can ask of the nodes at the other end of a link.
type Agent interface {
	// Nodes returns the nodes as they now are, and Serves reports whether one has a name.
	Nodes() []*corev1.Node
	Serves(node string) bool
	// Handler serves their pods' logs and streams, at the paths that those have in the API.
	http.Handler
	// Dial connects to a node, or to a pod at the address that its runtime gave it, which wakes one that sleeps.
	Dial(context.Context, Destination) (net.Conn, error)
	// PodMetrics and NodeMetrics measure those of the objects that are the agent's.
	PodMetrics(context.Context, []*corev1.Pod) []metricsv1beta1.PodMetrics
	NodeMetrics(context.Context, []*corev1.Node) []metricsv1beta1.NodeMetrics
	// LoggedRuns returns the runs in a namespace whose logs a real node has.
	LoggedRuns(namespace string) []logapi.Run
	// Stats returns nil unless the agent has a real node.
	Stats() *Stats
	// Images answers a call about the images of a real node. Only an upload has a body.
	Images(ctx context.Context, call ImageCall, body io.Reader) (io.ReadCloser, error)
	// Traffic returns the counts of the requests that the edge has served, if there is one.
	Traffic(context.Context) []traffic.Counts
	// Activity returns what a real node has done since the last call, and otherwise nil.
	Activity(ctx context.Context, withPorts bool) *Activity
	// Release returns once the nodes send a pod no more traffic, or ctx ends.
	Release(context.Context, *corev1.Pod)
	// SyncEdge returns once the nodes' edge serves what their store now holds, or ctx ends.
	SyncEdge(context.Context)
	// SetAPI says which server the nodes' pods are to be led to.
	SetAPI(netip.AddrPort)
	// TrustProxies says which addresses may tell the edge whose requests they pass on.
	TrustProxies([]netip.Prefix)
	// Backup writes an archive, which says so if it fails.
	Backup(context.Context, io.Writer, BackupRequest) error
	// Restore replaces the volumes that an archive lists, if the archive is complete.
	Restore(context.Context, io.Reader) error
	// Idle reports whether the agent has nothing left to do but wait.
	Idle() bool
}

// Link is all that an agent can do to the cluster. A call that writes an object returns
// once that is durable, except for RecordEvent, which alone may change its argument.
// Errors are API errors, or ErrCutOff.
type Link interface {
	// Attach comes once, when the agent has taken over its pods. The link registers the
	// agent's nodes, now or when it has a server, and may call the agent until ctx ends.
	Attach(ctx context.Context, agent Agent) error
	// UpdateNode stores what has changed in the description of a registered node.
	UpdateNode(ctx context.Context, node *corev1.Node) error
	// Signal gives a node's measurements to the leader's controllers.
	Signal(ctx context.Context, node string, signals ...Signal) error
	// Demand returns what they want a node to measure, and a channel that is closed once that may have changed.
	Demand(node string) (Demand, <-chan struct{})
	// Drain returns once every other Ready node has released a pod, or ctx ends.
	Drain(ctx context.Context, pod *corev1.Pod)

	ImageSource

	// SetPodStatus writes a pod's status, unless the pod has changed since it was read.
	SetPodStatus(ctx context.Context, pod *corev1.Pod, status *corev1.PodStatus) error
	// DeletePod ends the grace period of a pod that has stopped.
	DeletePod(ctx context.Context, pod *corev1.Pod) error
	// ReleaseVolume removes DirectoryFinalizer from a volume.
	ReleaseVolume(ctx context.Context, volume *corev1.PersistentVolume) error
	// RecordEvent takes an event without a name, a count or times. It merges
	// repeats, and drops what comes too often.
	RecordEvent(ctx context.Context, event *corev1.Event)
	// Token returns a token of a pod's service account that is bound to the pod.
	// An empty audience means the API server.
	Token(ctx context.Context, pod *corev1.Pod, audience string, lifetime time.Duration) (token string, expires time.Time, err error)
}

// FinalDeletion returns the options for Link.DeletePod.
func FinalDeletion(pod *corev1.Pod) metav1.DeleteOptions {
	return metav1.DeleteOptions{GracePeriodSeconds: new(int64), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
}

// Released returns a copy of a volume as Link.ReleaseVolume leaves it.
func Released(volume *corev1.PersistentVolume) *corev1.PersistentVolume {
	next := volume.DeepCopy()
	next.Finalizers = slices.DeleteFunc(next.Finalizers, func(f string) bool { return f == names.DirectoryFinalizer })
	return next
}

// TokenRequest returns the request for Link.Token.
func TokenRequest(pod *corev1.Pod, audience string, lifetime time.Duration) *authenticationv1.TokenRequest {
	req := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: new(int64(lifetime.Seconds())),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}}
	if audience != "" {
		req.Spec.Audiences = []string{audience}
	}
	return req
}
