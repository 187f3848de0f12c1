//go:build linux

package oci

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
	"github.com/wherry-k8s/wherry/internal/node/keptlogs"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
)

// Kept logs take at most one part in keptShare of the disk, and at most maxKept.
const (
	keptShare = 50
	maxKept   = 256 * mebibyte
)

// origin is pod.json. It says whose a pod's logs are, once the pod's object is gone.
type origin struct {
	Namespace keptlogs.Namespace
	Pod       logapi.Pod
}

func (p *pod) originFile() string { return filepath.Join(p.dir, "pod.json") }

func (r *Runtime) newKeptLogs() *keptlogs.Store {
	return keptlogs.New(keptlogs.Config{
		Dir: filepath.Join(r.cfg.Dir, "logs", "kept"), Budget: min(r.cfg.Disk/keptShare, maxKept),
		Spare: r.spareForLogs, Cluster: r.cfg.Cluster, Clock: r.cfg.Clock,
	})
}

// recoverLogs is the part of Recover that follows the reading of the pods' directories.
func (r *Runtime) recoverLogs(pods []*corev1.Pod) {
	shipper := false
	for _, spec := range pods {
		if p := r.pods[spec.UID]; p != nil {
			r.recordOrigin(p, spec)
		}
		shipper = shipper || slices.ContainsFunc(spec.Spec.Volumes, func(v corev1.Volume) bool { return isMachineLogs(v.HostPath) })
	}
	if shipper || r.cfg.ShipLogs || r.shipping.hasShipped() {
		r.beginShipping()
	}
	r.tasks.Go(func() { r.kept.Run(r.ctx) })
}

// spareForLogs runs out at twice the reserve, so that kept logs are gone before they could cost a push or a pod.
func (r *Runtime) spareForLogs() int64 {
	free, err := filesystem.FreeBytes(r.cfg.Dir)
	if err != nil {
		return 0
	}
	return free - 2*r.cfg.Reserve.Disk
}

// namespace returns the namespace that now has a name, and when it was made.
func (r *Runtime) namespace(name string) (keptlogs.Namespace, time.Time) {
	if n := kinds.Namespaces.Get(r.cfg.Cluster.Durable(), "", name); n != nil {
		return keptlogs.Namespace{Name: name, UID: n.UID}, n.CreationTimestamp.Time
	}
	return keptlogs.Namespace{}, time.Time{}
}

// recordOrigin writes pod.json, once. A pod that has none loses its logs when it is removed.
func (r *Runtime) recordOrigin(p *pod, spec *corev1.Pod) {
	namespace, made := r.namespace(spec.Namespace)
	// A joined node that catches up may hear of a new namespace before it hears that the old one's pods are gone.
	if r.originOf(p) != nil || namespace.UID == "" || made.After(spec.CreationTimestamp.Time) {
		return
	}
	o := &origin{Namespace: namespace, Pod: logapi.PodOf(spec)}
	if err := writeJSON(p.originFile(), o); err != nil {
		r.cfg.Log.Warn("cannot record whose a pod's logs are", "pod", p.uid, "error", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p.origin = o
}

func (r *Runtime) originOf(p *pod) *origin {
	r.mu.Lock()
	defer r.mu.Unlock()
	return p.origin
}

// readRun returns the run in one of a pod's directories, or nil.
func (p *pod) readRun(dir string) *container {
	c := newContainer(p, dir)
	if readJSON(c.file("run.json"), &c.record) != nil || c.record.Run.Container == pauseContainer {
		return nil
	}
	return c
}

func (c *container) describe(o *origin) logapi.Run {
	run := c.record.Run
	described := logapi.Run{Pod: o.Pod, Container: run.Container, Attempt: run.Attempt}
	if run.Wakes == 0 { // or its log begins before its latest start
		described.Start = run.StartedAt
	}
	if run.Exit != nil {
		described.End = run.Exit.FinishedAt.Add(time.Second) // The exit has whole seconds.
		if !run.Asleep {
			described.ExitCode, described.Reason = run.Exit.ExitCode, run.Exit.Reason
		}
	}
	return described
}

// keepLog saves the log of a run whose directory is about to be removed.
func (r *Runtime) keepLog(p *pod, dir string) {
	r.shipping.withdraw(dir)
	if c, o := p.readRun(dir), r.originOf(p); c != nil && o != nil {
		run := c.describe(o)
		run.End = cmp.Or(run.End, r.cfg.Clock.Now()) // A full disk may have kept its exit from the record.
		worthKeeping := len(supervisor.Segments(dir)) > 0 || run.ExitCode != 0
		if worthKeeping && r.emptyButForLog(c) == nil {
			r.warn(c, r.kept.Keep(dir, keptlogs.Record{Namespace: o.Namespace, Run: run}))
		}
	}
}

// LoggedRuns implements runtime.LogKeeper.
func (r *Runtime) LoggedRuns(name string) (runs []logapi.Run) {
	namespace, _ := r.namespace(name)
	for _, p := range r.allPods() {
		o := r.originOf(p)
		if o == nil || o.Namespace != namespace {
			continue
		}
		for _, dir := range p.runDirs() {
			if c := p.readRun(dir); c != nil {
				runs = append(runs, c.describe(o))
			}
		}
	}
	return append(runs, r.kept.Runs(namespace)...)
}

// HasLog implements runtime.LogKeeper.
func (r *Runtime) HasLog(name string, run logapi.Run) bool {
	namespace, _ := r.namespace(name)
	dir, o := r.openLog(run.Pod.UID, run.Container, run.Attempt)
	if dir == nil {
		return false
	}
	defer dir.Close()
	return o != nil && o.Namespace == namespace && o.Pod.Name == run.Pod.Name
}

// openLog returns the directory that has a run's log, or nil, and whose the log is, if that is known.
func (r *Runtime) openLog(uid types.UID, container string, attempt int32) (*os.File, *origin) {
	p := r.knownPod(uid)
	// The name comes from a client, so the path must be one that exists already.
	if p != nil && slices.Contains(p.runDirs(), p.runDir(container, attempt)) {
		if dir, err := os.Open(p.runDir(container, attempt)); err == nil {
			return dir, r.originOf(p)
		}
	}
	path, record := r.kept.Find(uid, container, attempt)
	dir, _ := os.Open(path)
	return dir, &origin{Namespace: record.Namespace, Pod: record.Run.Pod}
}
