package runtime

import (
	"context"
	"net"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Capabilities is what a runtime can do besides starting and stopping containers.
// A nil field means that it cannot, and says what the agent does then.
type Capabilities struct {
	// Instant says that no call blocks. The agent then makes them within a round,
	// and records no events for steps that went well, since they took no time.
	Instant bool
	// Processes says that containers run their commands, and so need their variables
	// and arguments. Otherwise the agent checks only that their sources exist.
	Processes bool

	// Without a Prober, probes and hooks are not run: a probe passes after its initial delay, unless the Run says otherwise.
	Prober Prober
	// Without an Executor, exec, attach and port-forward are refused.
	Executor Executor
	// Without a Drainer, a deleted pod is stopped at once.
	Drainer Drainer
	// Without a Meter, the node and its pods have no metrics.
	Meter Meter
	// Without Stats, the node has none of a kubelet's metrics. It leaves the sizes of files to the agent.
	Stats func() *nodeapi.Stats
	// Without a Mounter, a volume of any type will do, once its sources exist.
	Mounter Mounter
	// Without a Limiter, the node admits every pod and evicts none.
	Limiter Limiter
	// Without a Halter, a container that a shutdown stops ends as any other does.
	Halter Halter
	// Without a Sleeper, pods stay awake.
	Sleeper Sleeper
	// Without an Archiver, the node has no part in a backup.
	Archiver Archiver
	// Without a LogKeeper, a pod's logs go with it.
	LogKeeper LogKeeper
}

// A Target is the container that a probe or a hook is aimed at.
type Target struct {
	Pod       *corev1.Pod
	Container *corev1.Container
	Address   string
	// MaySleep asks for connections that neither count as use of the pod nor wait for it.
	MaySleep bool
}

// Prober carries out probes and hooks. The agent times them, and ends ctx when one has taken too long.
type Prober interface {
	// Probe tries a probe once. A command has had its variables expanded.
	Probe(ctx context.Context, t Target, h *corev1.ProbeHandler) error
	// Hook runs a lifecycle hook that is not a sleep.
	Hook(ctx context.Context, t Target, h *corev1.LifecycleHandler) error
}

// Executor reaches into running pods.
type Executor interface {
	// Exec runs a command in a running container, and kills it if ctx ends.
	Exec(ctx context.Context, pod types.UID, container string, command []string, s Streams) (exitCode int, err error)
	// Attach joins the streams of a running container until it or ctx ends.
	Attach(ctx context.Context, pod types.UID, container string, s Streams) error
	// Dial connects to a TCP port on a pod's loopback interface.
	Dial(ctx context.Context, pod types.UID, port int32) (net.Conn, error)
}

// Drainer takes a pod's traffic away before it is stopped.
type Drainer interface {
	// Drain returns once a pod gets no more traffic, or has had time enough.
	Drain(ctx context.Context, pod *corev1.Pod)
}

// Halter does a runtime's part when the machine shuts down.
type Halter interface {
	// Interrupt has a pod's running containers count as failed when they end, whatever their exit codes.
	Interrupt(pod types.UID)
	// Halt kills whatever still runs, and unmounts the sandboxes.
	Halt()
}

// Meter reads what has been used.
type Meter interface {
	// Usage is that of a running container, and NodeUsage that of the whole machine.
	Usage(pod types.UID, container string) (Usage, error)
	NodeUsage() (Usage, error)
}

// Mounter gives pods their files.
type Mounter interface {
	// MountVolumes prepares volumes, or brings their files up to date.
	MountVolumes(pod *corev1.Pod, volumes []Volume) error
	// RemoveDirectory erases a provisioned volume, given its path.
	RemoveDirectory(path string) error
}

// LogKeeper keeps logs past their runs and pods, for Runtime.Logs to read. A namespace's
// name means the one that has it now.
type LogKeeper interface {
	// LoggedRuns returns the runs in a namespace whose logs it has, those of present pods too.
	LoggedRuns(namespace string) []logapi.Run
	// HasLog reports whether one of those has a run's pod name, pod UID, container and attempt.
	HasLog(namespace string, run logapi.Run) bool
}

// Archiver saves and restores a node's files.
type Archiver interface {
	// SaveVolumes writes those of the volumes that exist, as of one instant. It pauses their pods briefly.
	SaveVolumes(ctx context.Context, out *archive.Writer, volumes []archive.Volume) error
	// SaveImages writes the images that no registry need have.
	SaveImages(ctx context.Context, out *archive.Writer) error
	// RestoreVolumes replaces the volumes that an archive lists, once it has read all of it. Their pods start over.
	RestoreVolumes(ctx context.Context, in *archive.Reader) error
	// LastPause returns a channel that the end of a pod's latest pause closes, or nil if it has had none.
	LastPause(pod types.UID) <-chan struct{}
}
