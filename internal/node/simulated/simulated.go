// Package simulated is a runtime with no processes. Its pods go through the
// same lifecycle as real ones, and a rule says how each container behaves.
// Their addresses are unique, and nothing answers on them.
package simulated

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// Behaviour is what one run of a container does. The zero value runs, ready,
// until it is stopped, and then exits with 0.
type Behaviour struct {
	// PullError, unless it is empty, is why the image cannot be pulled.
	PullError string
	// Unready keeps the container from becoming ready.
	Unready bool
	// ReadyAfter is how long it takes to become ready, and StopAfter to end once it is told to.
	ReadyAfter, StopAfter time.Duration
	// Program may be nil. It is a pointer so that Behaviours can be compared.
	Program *Program
	// Exit ends the run with ExitCode once it has lasted for After. A crash is
	// an exit with a code other than 0.
	Exit     bool
	ExitCode int32
	After    time.Duration
}

// A Program is a function that runs as a container, and ends it by returning. Its context ends when the run does.
type Program func(context.Context, *corev1.Pod) error

// Rule decides how a container behaves. It is asked before each run, perhaps
// more than once and from many goroutines, and must not change its arguments.
type Rule func(pod *corev1.Pod, container *corev1.Container) Behaviour

// Default finishes at once, with 0, the containers that are meant to finish:
// init containers, and those of pods that do not always restart. The rest run on.
func Default(pod *corev1.Pod, container *corev1.Container) Behaviour {
	named := func(c corev1.Container) bool { return c.Name == container.Name }
	if policy := container.RestartPolicy; policy != nil {
		return Behaviour{Exit: *policy != corev1.ContainerRestartPolicyAlways}
	}
	return Behaviour{Exit: slices.ContainsFunc(pod.Spec.InitContainers, named) ||
		pod.Spec.RestartPolicy != corev1.RestartPolicyAlways && slices.ContainsFunc(pod.Spec.Containers, named)}
}

// Runtime serves any number of nodes made by Nodes.
type Runtime struct {
	clock *clock.Clock
	rule  Rule
	// changed is the agent's, from Recover.
	changed func(types.UID)
	calls   calls

	mu     sync.Mutex
	pods   map[types.UID]*pod
	ranges map[string]*addressRange // by node
}

type pod struct {
	up      bool
	address netip.Addr // valid while it holds one from the range
	from    *addressRange
	runs    []*runtime.Run // replaced, never changed
	// fates holds how the runs are to end, by container, unless that is at once and with 0.
	fates map[string]fate
	// ended, if somebody follows a log, is closed when a run ends.
	ended chan struct{}
}

type fate struct {
	code      int32
	stopAfter time.Duration
	cancel    context.CancelFunc // of its Program
}

// New returns a runtime for nodes. A nil rule means Default.
func New(c *clock.Clock, nodes []*corev1.Node, rule Rule) *Runtime {
	r := &Runtime{clock: c, rule: rule, pods: map[types.UID]*pod{}, ranges: map[string]*addressRange{}}
	if rule == nil {
		r.rule = Default
	}
	for _, n := range nodes {
		r.AddNode(n)
	}
	return r
}

// Capabilities implements runtime.Runtime.
func (*Runtime) Capabilities() runtime.Capabilities { return runtime.Capabilities{Instant: true} }

// Recover takes the pods to be as their status says, so a restart changes nothing.
func (r *Runtime) Recover(pods []*corev1.Pod, changed func(types.UID)) ([]types.UID, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.changed = changed
	for _, spec := range pods {
		p := &pod{from: r.ranges[spec.Spec.NodeName]}
		p.up = slices.ContainsFunc(spec.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
		})
		if p.up && !spec.Spec.HostNetwork {
			p.address, _ = netip.ParseAddr(spec.Status.PodIP)
			p.from.mark(p.address, true)
		}
		containers := slices.Concat(spec.Spec.InitContainers, spec.Spec.Containers)
		for _, e := range spec.Spec.EphemeralContainers {
			containers = append(containers, corev1.Container(e.EphemeralContainerCommon))
		}
		for i, c := range containers {
			if run := runtime.ReportedRun(objects.ContainerStatus(spec, c.Name)); run.Running() {
				p.begin(run, r.rule(spec, &containers[i]))
			} else if run != nil {
				p.put(run)
			}
		}
		r.pods[spec.UID] = p
	}
	return nil, nil
}

// Inspect ends the runs whose time has come, and returns the pod's state.
func (r *Runtime) Inspect(uid types.UID) (s runtime.Sandbox) {
	_ = r.with(uid, func(p *pod) {
		for _, run := range p.runs {
			if run.Running() && !run.EndsAt.IsZero() && !run.EndsAt.After(r.clock.Now()) {
				p.end(run, p.fates[run.Container].code, run.EndsAt)
			}
		}
		s = runtime.Sandbox{Up: p.up, Runs: p.runs}
		if p.address.IsValid() {
			s.IP = p.address.String()
		}
	})
	return s
}

func (r *Runtime) with(uid types.UID, do func(*pod)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.pods[uid]
	if p == nil {
		return errors.New("the pod has no sandbox")
	}
	do(p)
	return nil
}

// StartSandbox gives the pod an address.
func (r *Runtime) StartSandbox(_ context.Context, spec *corev1.Pod) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.pods[spec.UID]
	if p == nil {
		p = &pod{from: r.ranges[spec.Spec.NodeName]}
		r.pods[spec.UID] = p
	}
	if !p.up && !spec.Spec.HostNetwork {
		p.address, err = p.from.take()
	}
	p.up = err == nil
	return err
}

// StopSandbox frees the pod's address.
func (r *Runtime) StopSandbox(uid types.UID) error {
	_ = r.with(uid, (*pod).stop)
	return nil
}

// Remove forgets the pod.
func (r *Runtime) Remove(uid types.UID) error {
	_ = r.with(uid, func(p *pod) {
		p.stop()
		delete(r.pods, uid)
	})
	return nil
}

// FindImage has every image that the rule does not fail.
func (r *Runtime) FindImage(request runtime.ImageRequest) (runtime.Image, bool) {
	image, err := r.PullImage(context.Background(), request)
	return image, err == nil
}

// PullImage fails as the rule says.
func (r *Runtime) PullImage(_ context.Context, request runtime.ImageRequest) (runtime.Image, error) {
	if why := r.rule(request.Pod, request.Container).PullError; why != "" {
		return runtime.Image{}, errors.New(why)
	}
	return runtime.Image{ID: fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(request.Container.Image)))}, nil
}

// StartContainer begins a run that behaves as the rule says.
func (r *Runtime) StartContainer(_ context.Context, spec *corev1.Pod, c runtime.ContainerConfig) error {
	run, behaviour := c.Run, r.rule(spec, c.Spec)
	run.ID = fmt.Sprintf("simulated://%x", sha256.Sum224(fmt.Append(nil, spec.UID, run.Container, "/", run.Attempt)))
	run.StartedAt = r.clock.Now()
	return r.with(spec.UID, func(p *pod) {
		p.begin(&run, behaviour)
		if behaviour.Program != nil {
			p.setFate(run.Container, fate{cancel: r.call(spec, c.Spec, run.ID, *behaviour.Program)})
		}
	})
}

// StopContainer ends a run at once, unless it is slow to stop.
func (r *Runtime) StopContainer(uid types.UID, container string, kill bool) error {
	return r.with(uid, func(p *pod) {
		run, slow, now := p.find(container), p.fates[container].stopAfter, r.clock.Now()
		switch {
		case !run.Running():
		case kill:
			p.end(run, killed, now)
		case slow <= 0:
			p.end(run, 0, now)
		case run.EndsAt.IsZero() || run.EndsAt.After(now.Add(slow)):
			stopping := *run
			stopping.EndsAt = now.Add(slow)
			p.put(&stopping)
			delete(p.fates, container)
		}
	})
}

// ResizeContainer records a container's new resources.
func (r *Runtime) ResizeContainer(spec *corev1.Pod, container *corev1.Container) error {
	return r.with(spec.UID, func(p *pod) {
		run := *p.find(container.Name)
		run.Resources = new(container.Resources)
		p.put(&run)
	})
}

// Logs gives each run a line which says that it is simulated, and then the error of a Program that has failed.
func (r *Runtime) Logs(ctx context.Context, uid types.UID, q runtime.LogQuery, out runtime.LogSink) error {
	if run := r.Inspect(uid).Find(q.Container); run != nil && q.Tail != 0 {
		line := fmt.Appendf(nil, "Container %s is simulated: no process runs the image %s.", run.Container, run.Image)
		if err := out.Line(run.StartedAt, line, false); err != nil {
			return err
		}
		if exit := cmp.Or(run.Exit, run.Previous); exit != nil && exit.Message != "" {
			if err := out.Line(exit.FinishedAt.Time, []byte(exit.Message), false); err != nil {
				return err
			}
		}
	}
	for q.Follow {
		var ended chan struct{}
		_ = r.with(uid, func(p *pod) {
			if run := p.find(q.Container); run.Running() && run.Attempt == q.Attempt {
				if p.ended == nil {
					p.ended = make(chan struct{})
				}
				ended = p.ended
			}
		})
		if ended == nil {
			break
		}
		out.Flush()
		select {
		case <-ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (p *pod) find(container string) *runtime.Run {
	return runtime.Sandbox{Runs: p.runs}.Find(container)
}

func (p *pod) put(run *runtime.Run) {
	others := slices.DeleteFunc(slices.Clone(p.runs), func(r *runtime.Run) bool { return r.Container == run.Container })
	p.runs = append(others, run)
}

func (p *pod) begin(run *runtime.Run, b Behaviour) {
	run.Unready = b.Unready
	if b.ReadyAfter > 0 {
		run.ReadyAt = run.StartedAt.Add(b.ReadyAfter)
	}
	if b.Exit {
		run.EndsAt = run.StartedAt.Add(b.After)
	}
	if b.ExitCode != 0 || b.StopAfter != 0 {
		p.setFate(run.Container, fate{code: b.ExitCode, stopAfter: b.StopAfter})
	}
	p.put(run)
}

func (p *pod) setFate(container string, f fate) {
	if p.fates == nil {
		p.fates = map[string]fate{}
	}
	p.fates[container] = f
}

// end returns the run's exit, which the caller may add to until it gives up the lock.
func (p *pod) end(run *runtime.Run, code int32, at time.Time) *corev1.ContainerStateTerminated {
	ended := *run
	ended.Exit = runtime.Exit(run, code, at)
	p.put(&ended)
	if cancel := p.fates[run.Container].cancel; cancel != nil {
		cancel()
	}
	delete(p.fates, run.Container)
	p.notifyEnd()
	return ended.Exit
}

func (p *pod) notifyEnd() {
	if p.ended != nil {
		close(p.ended)
		p.ended = nil
	}
}

func (p *pod) stop() {
	for _, f := range p.fates {
		if f.cancel != nil {
			f.cancel()
		}
	}
	p.from.mark(p.address, false)
	p.up, p.address = false, netip.Addr{}
}
