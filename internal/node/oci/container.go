//go:build linux

package oci

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
)

// container is one run of a container.
type container struct {
	pod *pod
	dir string
	// continues means that dir holds the log of a run that slept.
	continues bool
	// These are guarded by Runtime.mu. exited is set a moment before record has its exit.
	record runRecord
	pid    int
	exited bool

	begun    chan struct{} // closed once its start has succeeded or failed
	settling sync.Once
	ended    chan struct{} // closed once record has its exit
}

// runRecord is run.json.
type runRecord struct {
	Run     runtime.Run
	Sandbox string
	// StopSignal asks the container to end.
	StopSignal unix.Signal
	StdinOnce  bool
	// LogsAsMessage takes the termination message of a failure from the log, if it wrote none.
	LogsAsMessage bool
	// Interrupted means that the machine's shutdown is stopping it. Its exit is what is kept of that.
	Interrupted bool `json:"-"`
}

func (p *pod) runDir(name string, attempt int32) string {
	return filepath.Join(p.dir, "containers", name+"."+strconv.Itoa(int(attempt)))
}

func (p *pod) runDirs() (dirs []string) {
	entries, _ := os.ReadDir(filepath.Join(p.dir, "containers"))
	for _, e := range entries {
		dirs = append(dirs, filepath.Join(p.dir, "containers", e.Name()))
	}
	return dirs
}

func newContainer(p *pod, dir string) *container {
	return &container{pod: p, dir: dir, begun: make(chan struct{}), ended: make(chan struct{})}
}

func (c *container) file(name string) string { return filepath.Join(c.dir, name) }
func (c *container) cgroup() string          { return filepath.Join(podCgroup(c.pod.uid), filepath.Base(c.dir)) }

// id is the container's name to the OCI runtime.
func (c *container) id() string {
	name := c.cgroup()
	if wakes := c.record.Run.Wakes; wakes > 0 {
		name += fmt.Sprint("+", wakes)
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
}

// command returns the command line that has the OCI runtime do something to c.
func (r *Runtime) command(c *container, args ...string) []string {
	return slices.Concat([]string{r.cfg.Program, "--root", c.pod.sandboxFile("runtime")}, args, []string{c.id()})
}

func (r *Runtime) call(c *container, stdin []byte, args ...string) error {
	cmd := exec.Command(r.cfg.Program, r.command(c, args...)[1:]...)
	cmd.Stdin = bytes.NewReader(stdin)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w: %s", filepath.Base(r.cfg.Program), args[0], err, bytes.TrimSpace(out))
	}
	return nil
}

var errNotRunning = errors.New("container is not running")

// find returns a running container.
func (r *Runtime) find(uid types.UID, name string) (*container, runRecord, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.pods[uid]; p != nil {
		if c := p.containers[name]; c != nil && c.record.Run.Running() {
			return c, c.record, nil
		}
	}
	return nil, runRecord{}, errNotRunning
}

// StartContainer implements runtime.Runtime. Once its turn has come it takes moments, and ignores ctx.
func (r *Runtime) StartContainer(ctx context.Context, spec *corev1.Pod, config runtime.ContainerConfig) error {
	select {
	case r.starting <- struct{}{}:
		defer func() { <-r.starting }()
	case <-ctx.Done():
		return ctx.Err()
	}
	image, err := r.cfg.Images.Get(config.Image.Key)
	if err != nil {
		return err
	}
	p := r.pod(spec.UID)
	b := &bundle{
		Runtime: r, container: newContainer(p, p.runDir(config.Run.Container, config.Run.Attempt)),
		podSpec: spec, sandbox: r.sandboxOf(p), config: config, image: image,
	}
	b.container.continues = config.Run.Wakes > 0
	if err := r.launch(b.container, b.build); err != nil {
		return err
	}
	r.ship(b.container)
	old := p.runDir(config.Run.Container, config.Run.Attempt-2) // the one before has the previous log
	r.keepLog(p, old)
	return volumes.RemoveAll(old)
}

// launch starts a container, given a function that fills its directory and its record.
func (r *Runtime) launch(c *container, build func() (*specs.Spec, supervisor.Launch, error)) (err error) {
	defer close(c.begun)
	defer func() {
		if err != nil {
			err = errors.Join(err, r.discard(c))
		}
	}()
	if _, err := os.Lstat(c.dir); err == nil {
		if err := r.discard(c); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(c.file("rootfs"), 0o700); err != nil {
		return err
	}
	var preparing sync.WaitGroup
	defer preparing.Wait()
	preparing.Go(r.cgroups.prepareMove)
	spec, how, err := build()
	if err != nil {
		return err
	}
	spec.Version, spec.Linux.CgroupsPath = "1.0.2", "/"+filepath.Join(r.cgroups.root, c.cgroup())
	c.record.Run.ID = "wherry://" + c.id()
	if err := errors.Join(writeJSON(c.file("config.json"), spec), writeJSON(c.file("run.json"), c.record), r.connect()); err != nil {
		return err
	}
	args := []string{
		"--log", c.file(supervisor.RuntimeLog), "--log-format", "json", "run", "--detach", "--pid-file", c.file(supervisor.PIDFile),
	}
	if how.TTY {
		args = append(args, "--console-socket", supervisor.ConsoleSocket)
	}
	how.Command = r.command(c, args...)

	r.mu.Lock()
	r.running[c.dir] = c
	r.mu.Unlock()
	state, err := r.supervisor.Start(c.dir, how)
	if err != nil {
		return err
	}
	r.observe(c, state)
	r.mu.Lock()
	defer r.mu.Unlock()
	c.pod.containers[c.record.Run.Container] = c
	return nil
}

// discard removes a run that never began, or is of no more interest.
func (r *Runtime) discard(c *container) error {
	r.mu.Lock()
	delete(r.running, c.dir)
	r.mu.Unlock()
	if c.continues {
		return r.emptyButForLog(c)
	}
	r.shipping.withdraw(c.dir)
	if err := r.clear(c); err != nil {
		return err
	}
	return volumes.RemoveAll(c.dir)
}

// clear frees all that a container has but its log and its records. Its config.json goes last.
func (r *Runtime) clear(c *container) error {
	err := r.cgroups.remove(c.cgroup())
	// With its processes and cgroup gone, the runtime's own delete would do no more than this.
	state := filepath.Join(c.pod.sandboxFile("runtime"), c.id())
	return errors.Join(err, volumes.RemoveAll(state,
		c.file("rootfs"), c.file("upper"), c.file("work"), c.file("subpaths"), c.file("images"), c.file("config.json")))
}

// emptyButForLog leaves a run's directory with its log and its record, to be kept or continued after a sleep.
func (r *Runtime) emptyButForLog(c *container) error {
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	var rest []string
	for _, e := range entries {
		// The record stays until the next replaces it, in case this start fails.
		if stem, isLog := strings.CutSuffix(e.Name(), ".log"); e.Name() != "run.json" && (!isLog || stem == "runtime") {
			rest = append(rest, c.file(e.Name()))
		}
	}
	return errors.Join(r.clear(c), volumes.RemoveAll(rest...))
}

// StopContainer implements runtime.Runtime.
func (r *Runtime) StopContainer(uid types.UID, name string, kill bool) error {
	c, record, err := r.find(uid, name)
	if err != nil {
		return nil // it has ended
	}
	if kill {
		record.StopSignal = unix.SIGKILL
	}
	return r.supervisor.Signal(c.dir, record.StopSignal)
}

// kill returns once a container has ended.
func (r *Runtime) kill(c *container) error {
	select {
	case <-c.ended:
		return nil
	default:
	}
	if err := r.supervisor.Signal(c.dir, unix.SIGKILL); err != nil {
		return err
	}
	select {
	case <-c.ended:
		return nil
	case <-r.ctx.Done():
		return r.ctx.Err()
	case <-time.After(30 * time.Second):
		return fmt.Errorf("container %s does not die", filepath.Base(c.dir))
	}
}

// ResizeContainer implements runtime.Runtime.
func (r *Runtime) ResizeContainer(pod *corev1.Pod, spec *corev1.Container) error {
	c, _, err := r.find(pod.UID, spec.Name)
	if err != nil {
		return err
	}
	limit := spec.Resources.Limits.Memory()
	if used, err := r.cgroups.usage(c.cgroup()); err == nil && !limit.IsZero() && limit.CmpInt64(used.Memory) < 0 {
		return fmt.Errorf("container %s uses more memory than its new limit", spec.Name)
	}
	resources, err := json.Marshal(r.cgroups.containerResources(pod, spec))
	if err != nil {
		return err
	}
	if err := errors.Join(r.cgroups.limitPod(pod), r.call(c, resources, "update", "--resources", "-")); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	c.record.Run.Resources = new(spec.Resources)
	return writeJSON(c.file("run.json"), c.record)
}
