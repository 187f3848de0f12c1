// Package runtime is what an agent asks of whatever runs its pods, real or simulated.
package runtime

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Runtime holds the sandboxes and containers of an agent's pods. It decides
// nothing: what starts, stops and starts again is up to the agent.
type Runtime interface {
	// Capabilities says what else it can do. The answer never changes.
	Capabilities() Capabilities

	// Recover comes first. It takes over whatever an earlier process left, given
	// the pods that should be here, and returns those that it has traces of.
	// From then on the runtime calls changed when something happens to a pod
	// that the agent did not ask for.
	Recover(pods []*corev1.Pod, changed func(types.UID)) ([]types.UID, error)
	// Inspect returns a pod's state, which is empty for an unknown pod.
	Inspect(pod types.UID) Sandbox

	// StartSandbox makes what a pod's containers share. It can be repeated.
	StartSandbox(ctx context.Context, pod *corev1.Pod) error
	// StopSandbox frees a pod's address and volumes, and keeps its runs and logs.
	StopSandbox(pod types.UID) error
	// Remove kills what is left of a pod and forgets it.
	Remove(pod types.UID) error

	// FindImage returns the image if it is here, and the pod may use it without
	// a pull. If not, the runtime calls changed when that may be different.
	FindImage(ImageRequest) (Image, bool)
	// PullImage fetches an image. It wraps ErrInvalidImageName for a name that
	// no attempt could fetch.
	PullImage(context.Context, ImageRequest) (Image, error)

	// StartContainer begins a run in place of the container's last one. A
	// process that cannot be executed is no error, but a run that has ended.
	StartContainer(ctx context.Context, pod *corev1.Pod, c ContainerConfig) error
	// StopContainer sends a container its stop signal, or kills it. It does not wait.
	StopContainer(pod types.UID, container string, kill bool) error
	// ResizeContainer changes the resources of a running container.
	ResizeContainer(pod *corev1.Pod, container *corev1.Container) error

	// Logs passes a run's output to out, oldest first.
	Logs(ctx context.Context, pod types.UID, q LogQuery, out LogSink) error
}

// Sandbox is a pod's state in the runtime.
type Sandbox struct {
	// Up is false before StartSandbox, after StopSandbox and after a reboot.
	Up bool
	// IP is empty for a pod on the node's network.
	IP string
	// Runs holds the latest run of each container that has had one.
	Runs []*Run
	// Asleep is true from a Sleeper's Sleep to its Wake, and again once the sandbox is up after a reboot.
	// Wanted adds that connections are waiting.
	Asleep, Wanted bool
}

// Find returns a container's latest run, or nil.
func (s Sandbox) Find(container string) *Run {
	for _, r := range s.Runs {
		if r.Container == container {
			return r
		}
	}
	return nil
}

// Run is one execution of a container. It is immutable once shared.
type Run struct {
	Container string
	// Attempt counts the runs before this one.
	Attempt int32
	// Wakes counts the times that it has been continued after a sleep. It keeps its log then, and gets a new ID.
	Wakes int64 `json:",omitempty"`
	// Image is the name that the pod's spec gave, and ImageID what it stood for.
	Image, ImageID string
	ImageKey       string `json:",omitempty"`
	// Volumes has the images that it mounts, by the names of their volumes.
	Volumes   map[string]Image `json:",omitempty"`
	Resources *corev1.ResourceRequirements
	// Previous is how the run before this one ended.
	Previous *corev1.ContainerStateTerminated

	// The runtime sets the rest.

	ID        string
	User      *corev1.ContainerUser
	StartedAt time.Time
	// Exit is nil while the container runs.
	Exit *corev1.ContainerStateTerminated
	// Asleep means that its end is for its pod's sleep, and is no exit of its own.
	Asleep bool `json:",omitempty"`
	// Earlier means that the run was in a sandbox that is no longer up.
	Earlier bool
	// Unready and ReadyAt stand in for the probes of a runtime that has no Prober.
	Unready bool      `json:"-"`
	ReadyAt time.Time `json:"-"`
	// At EndsAt, unless it is zero, the agent inspects the pod again.
	EndsAt time.Time `json:"-"`
}

// Running reports whether there is a run and it has not ended.
func (r *Run) Running() bool { return r != nil && r.Exit == nil }

// ImageRequest names the image of one of a pod's containers. For an image volume,
// Container has the volume's image and pull policy, and the name of a container that mounts it.
type ImageRequest struct {
	Pod       *corev1.Pod
	Container *corev1.Container
	// Secrets are those of the pod's pull secrets that exist.
	Secrets []*corev1.Secret
	// Pushed, unless it is empty, is the ID of an image that has been pushed to the cluster
	// under the container's name for it. No registry is asked then, whatever the pull policy.
	Pushed string
}

// Image is an image that the runtime keeps for as long as the pod that asked for it.
type Image struct {
	// Key is the runtime's own name for it, and ID the name that users see.
	Key, ID string
	Size    int64
}

// ContainerConfig is a container with everything that it refers to looked up.
type ContainerConfig struct {
	// Spec has its variables expanded, in Command, Args and each SubPath.
	Spec *corev1.Container
	// Env holds NAME=value pairs, which override the image's.
	Env   []string
	Image Image
	// Target is the container whose processes an ephemeral container sees.
	Target string
	// Run is the part of the new run that the agent decides.
	Run Run
}

// ErrVolumeMissing marks a volume whose directory or file has gone.
var ErrVolumeMissing = errors.New("is missing")

// ConfigError is a refusal to start a container as the pod describes it.
type ConfigError struct{ Err error }

func (e ConfigError) Error() string { return e.Err.Error() }
func (e ConfigError) Unwrap() error { return e.Err }

// Volume is a pod's volume with everything that it refers to looked up.
// One of EmptyDir, HostPath and Files is set.
type Volume struct {
	Name     string
	EmptyDir *corev1.EmptyDirVolumeSource
	HostPath *corev1.HostPathVolumeSource
	// Files, by relative path, are kept in memory and replaced together.
	Files map[string]File

	ReadOnly bool
	// Local says that HostPath is a local persistent volume, which a pod's
	// fsGroup applies to. Provisioned adds that it is one of the node's own
	// directories, and Unused that it has never held data, so the node may create it.
	Local, Provisioned, Unused bool
}

// File is a file in a Volume.
type File struct {
	Data []byte
	Mode int32
	// Token marks a credential that only the pod's own user or group may read.
	Token bool
}

// Streams are the standard streams of a command. Any of them may be nil.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	TTY            bool
	Resize         <-chan TerminalSize
}

// TerminalSize is measured in characters.
type TerminalSize struct{ Width, Height uint16 }

// LogQuery selects from a container's output.
type LogQuery struct {
	Container string
	Attempt   int32
	// Tail is how many lines to start from the end. Negative means all.
	Tail int64
	// Follow waits for more until the run ends.
	Follow bool
}

// LogSink receives a container's output.
type LogSink interface {
	// Line takes a line without its newline, or with partial a piece of one.
	Line(at time.Time, text []byte, partial bool) error
	// Flush is called before waiting for more.
	Flush()
}

// Usage is what a container or a machine has used at some moment.
type Usage struct {
	// CPU is the total since it started.
	CPU time.Duration
	// Memory is its working set, in bytes.
	Memory int64
}

// ErrInvalidImageName marks an image name that cannot be parsed.
var ErrInvalidImageName = errors.New("invalid reference format")

// CheckText refuses what would not reach a process unchanged. The kernel ends a
// string at a NUL, and an OCI runtime reads JSON, which holds only UTF-8.
// The error leaves the text out, since it may be a secret.
func CheckText(what, text string) error {
	switch {
	case strings.ContainsRune(text, 0):
		return fmt.Errorf("%s contains a NUL byte", what)
	case !utf8.ValidString(text):
		return fmt.Errorf("%s is not valid UTF-8", what)
	}
	return nil
}
