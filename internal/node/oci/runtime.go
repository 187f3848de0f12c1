//go:build linux

// Package oci runs pods as containers, under runc or crun.
//
// A pod has no process of its own: its namespaces are pinned by bind mounts,
// and its containers are children of the node's one supervisor. All that the
// package knows can be read back from its directory:
//
//	pods/UID/sandbox/             a tmpfs, and so gone after a reboot: the
//	                              namespaces, projected volumes and sandbox.json
//	pods/UID/volumes/NAME/        an emptyDir
//	pods/UID/containers/NAME.N/   run N of a container: bundle, log and run.json
//	pods/UID/asleep.json          the ports of a pod that sleeps
//	pods/UID/pod.json             whose its logs are
//	logs/kept/                    the logs of runs that are gone
//	logs/pods/, logs/containers/  links to the other logs, for log shippers
//	reserve                       room on the disk, which is given up when that is full
package oci

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	goruntime "runtime"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/node/images"
	"github.com/wherry-k8s/wherry/internal/node/keptlogs"
	"github.com/wherry-k8s/wherry/internal/node/network"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/node/probe"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Config configures a Runtime.
type Config struct {
	// Dir is the node's directory. It is absolute, and holds no symbolic link.
	Dir string
	// VolumeDir holds the provisioned volumes.
	VolumeDir string
	// Program is the path of the OCI runtime; see FindProgram.
	Program string
	Images  *images.Store
	Network *network.Network
	// PruneImages has the cluster remove the pushed images that nothing needs.
	PruneImages func(context.Context) error
	// Memory is the machine's, and Disk the size of Dir's file system, in bytes.
	Memory, Disk int64
	// Cluster has the namespaces, which kept logs go with.
	Cluster *store.Store
	Clock   *clock.Clock
	// ShipLogs lays the logs out in /var/log from the start, and not only once a pod mounts that.
	ShipLogs bool
	// Reserve has its Memory and Disk set.
	Reserve runtime.Reserve
	Log     *slog.Logger
}

// FindProgram returns the path of runc, or else of crun.
func FindProgram() (string, error) {
	for _, name := range []string{"runc", "crun"} {
		if path, err := exec.LookPath(name); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", errors.New("there is no runc or crun on PATH: install runc, or use --runtime simulated")
}

// Runtime is a runtime.Runtime.
type Runtime struct {
	cfg        Config
	cgroups    cgroups
	supervisor supervisor.Client
	changed    func(types.UID)

	ctx   context.Context // ends at Close
	close context.CancelFunc
	tasks sync.WaitGroup

	// starting has a token for each container being started. More at once than
	// keep the processors busy would only take memory, and delay the first.
	starting chan struct{}
	// archiving has a token while a backup or a restore is at work on volumes.
	archiving chan struct{}

	defaultProfile defaultProfile
	limits         limits
	kept           *keptlogs.Store
	shipping       shipping

	seeding sync.Mutex // held while a volume is filled from an image

	connecting sync.Mutex
	watching   bool // guarded by connecting

	mu   sync.Mutex
	pods map[types.UID]*pod
	// running holds the containers that have not been seen to end, by directory.
	running map[string]*container
	// wanting holds the pods that have asked for an image that was not here.
	wanting map[types.UID]bool
}

// pod is guarded by Runtime.mu. The agent makes one changing call at a time for a pod.
type pod struct {
	uid     types.UID
	dir     string
	sandbox sandboxRecord
	origin  *origin // nil if it is unknown
	// stopped means that the sandbox was taken down on purpose, and no other will follow.
	stopped bool
	// containers holds the latest run of each, by name.
	containers map[string]*container
	gate       *network.Gate // nil unless the pod may sleep
	asleep     bool
	// resumed is closed at the end of the latest pause. It is nil if there has been none.
	resumed chan struct{}
}

// sandboxRecord is sandbox.json.
type sandboxRecord struct {
	// ID is empty unless the sandbox is up.
	ID      string
	IP      netip.Addr
	Volumes map[string]volumes.Source
	// Limited is false for a sandbox from a version that did not enforce limits on disk.
	Limited bool `json:",omitempty"`
}

// New returns a runtime, which does nothing until Recover.
func New(cfg Config) (*Runtime, error) {
	if err := os.MkdirAll(filepath.Join(cfg.Dir, "pods"), 0o700); err != nil {
		return nil, err
	}
	r := &Runtime{
		cfg: cfg, cgroups: findCgroups(cfg.Dir), supervisor: supervisor.Client{Dir: cfg.Dir},
		starting: make(chan struct{}, 2*goruntime.NumCPU()+2), archiving: make(chan struct{}, 1),
		pods: map[types.UID]*pod{}, running: map[string]*container{}, wanting: map[types.UID]bool{},
	}
	r.kept, r.shipping = r.newKeptLogs(), shipping{dir: filepath.Join(cfg.Dir, "logs"), runs: map[string]shippedRun{}}
	r.ctx, r.close = context.WithCancel(context.Background())
	return r, nil
}

// Close lets go of the containers, which keep running.
func (r *Runtime) Close() {
	r.close()
	r.tasks.Wait()
	// Each waits for the kernel, so they do so together.
	var closing sync.WaitGroup
	r.mu.Lock()
	for _, p := range r.pods {
		if p.gate != nil {
			closing.Go(p.gate.Close)
		}
	}
	r.mu.Unlock()
	closing.Wait()
}

// Reset kills every container of the node in dir, and its supervisor, and
// removes their cgroups. The node must not be running.
func Reset(dir string) error {
	pods := findCgroups(dir)
	pods.thawAll()
	return errors.Join(pods.remove(""), pods.beside().remove(""))
}

// Capabilities implements runtime.Runtime.
func (r *Runtime) Capabilities() runtime.Capabilities {
	return runtime.Capabilities{
		Processes: true, Prober: probe.Prober{Executor: r, Unnoticed: r.cfg.Network.Prober()},
		Executor: r, Drainer: r, Meter: r, Stats: r.Stats, Mounter: r, Limiter: r, Halter: r, Sleeper: r, Archiver: r, LogKeeper: r,
	}
}

// Recover implements runtime.Runtime.
func (r *Runtime) Recover(pods []*corev1.Pod, changed func(types.UID)) ([]types.UID, error) {
	r.changed = changed
	r.limitPods()
	r.cgroups.thawAll()
	r.sweepRestores()
	entries, err := os.ReadDir(filepath.Join(r.cfg.Dir, "pods"))
	if err != nil {
		return nil, err
	}
	traces := r.cfg.Network.Attached()
	for _, owner := range r.cfg.Images.Owners() {
		traces = append(traces, types.UID(owner))
	}
	var shutting sync.WaitGroup
	defer shutting.Wait()
	for _, e := range entries {
		p := r.pod(types.UID(e.Name()))
		traces = append(traces, p.uid)
		if readJSON(p.sandboxFile("sandbox.json"), &p.sandbox) != nil {
			// After a reboot there is nothing to undo. After a crash there may be.
			p.sandbox = sandboxRecord{}
			if err := r.dismantle(p); err != nil {
				r.cfg.Log.Warn("cannot clear what is left of a sandbox", "pod", p.uid, "error", err)
			}
		}
		_ = readJSON(p.originFile(), &p.origin) // An earlier version wrote none.
		r.recoverContainers(p)
		shutting.Go(func() {
			if err := r.resumeSleep(p, r.sandboxOf(p)); err != nil {
				r.cfg.Log.Warn("cannot hold the connections of a sleeping pod", "pod", p.uid, "error", err)
				r.dropGate(p)
			}
		})
	}
	r.recoverLogs(pods)
	if err := r.watchImages(); err != nil {
		return nil, err
	}
	if len(r.running) > 0 {
		err = r.adopt()
	}
	return traces, err
}

// pod returns the state of a pod, which need not exist yet.
func (r *Runtime) pod(uid types.UID) *pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pods[uid] == nil {
		r.pods[uid] = &pod{uid: uid, dir: filepath.Join(r.cfg.Dir, "pods", string(uid)), containers: map[string]*container{}}
	}
	return r.pods[uid]
}

// knownPod returns nil for a pod that the runtime does not have.
func (r *Runtime) knownPod(uid types.UID) *pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pods[uid]
}

func (r *Runtime) allPods() []*pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.pods))
}

func (r *Runtime) allRunning() []*container {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.running))
}

func (r *Runtime) sandboxOf(p *pod) sandboxRecord {
	r.mu.Lock()
	defer r.mu.Unlock()
	return p.sandbox
}

// Inspect implements runtime.Runtime.
func (r *Runtime) Inspect(uid types.UID) (s runtime.Sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.pods[uid]
	if p == nil {
		return s
	}
	s.Up = p.sandbox.ID != ""
	s.Asleep = s.Up && p.asleep
	s.Wanted = s.Asleep && p.gate.Wanted()
	if p.sandbox.IP.IsValid() {
		s.IP = p.sandbox.IP.String()
	}
	for name, c := range p.containers {
		if run := c.record.Run; name != pauseContainer {
			run.Earlier = c.record.Sandbox != p.sandbox.ID && !p.stopped
			s.Runs = append(s.Runs, &run)
		}
	}
	slices.SortFunc(s.Runs, func(a, b *runtime.Run) int { return strings.Compare(a.Container, b.Container) })
	return s
}

// Remove implements runtime.Runtime.
func (r *Runtime) Remove(uid types.UID) error {
	p := r.pod(uid)
	if err := r.StopSandbox(uid); err != nil {
		return err
	}
	for _, dir := range p.runDirs() {
		r.keepLog(p, dir)
	}
	if err := errors.Join(volumes.RemoveAll(p.dir), r.cfg.Images.Release(string(uid))); err != nil {
		return err
	}
	r.mu.Lock()
	delete(r.pods, uid)
	delete(r.wanting, uid)
	r.mu.Unlock()
	r.cfg.Images.Collect()
	return nil
}

// RemoveDirectory implements runtime.Mounter.
func (r *Runtime) RemoveDirectory(path string) error {
	return volumes.RemoveProvisioned(r.cfg.VolumeDir, path)
}

func readJSON(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

// writeJSON replaces a file whole. It is not synced, which would slow every start:
// a record that a power cut tears is of a container that the cut has ended.
func writeJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err == nil {
		err = atomicfile.WriteUnsynced(path, data)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}
