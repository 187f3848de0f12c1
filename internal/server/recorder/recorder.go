// Package recorder keeps the cluster's history on the leader. It asks the nodes what they have done
// each minute, and whenever somebody reads the history, so a node has no timer for it.
package recorder

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// freshFor is how long a sample serves readers, however many there are.
	freshFor           = time.Second
	checkpointInterval = 15 * time.Minute
)

// Config configures a Recorder.
type Config struct {
	Store *store.Store
	// Activity asks the nodes.
	Activity func(ctx context.Context, withPorts bool) []*nodeapi.Activity
	// Dir has the checkpoint. It is empty for a cluster in memory.
	Dir datadir.Dir
	Log *slog.Logger
}

// Recorder holds the history.
type Recorder struct {
	cfg Config

	mu      sync.Mutex
	loaded  bool
	history history.History
	// read is when the last sample was taken for a reader, which brought the ports.
	read  time.Time
	ports []uint16
}

// New returns a recorder that has not read its checkpoint yet.
func New(cfg Config) *Recorder { return &Recorder{cfg: cfg} }

// Run takes samples until ctx ends, and then writes a last checkpoint.
func (r *Recorder) Run(ctx context.Context) {
	for saved := time.Now(); ctx.Err() == nil; {
		r.mu.Lock()
		r.sampleLocked(ctx, false)
		r.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(time.Now().Truncate(history.Interval).Add(history.Interval))):
		}
		if ctx.Err() != nil || time.Since(saved) >= checkpointInterval {
			r.save()
			saved = time.Now()
		}
	}
}

func (r *Recorder) sampleLocked(ctx context.Context, forReader bool) {
	if !r.loaded && r.cfg.Dir != "" {
		r.loaded = true
		r.loadLocked()
	}
	activities := r.cfg.Activity(ctx, forReader)
	r.history.Add(time.Now(), samplesOf(r.cfg.Store.Durable(), activities))
	if forReader {
		r.read, r.ports = time.Now(), nil
		for _, a := range activities {
			r.ports = append(r.ports, a.Ports...)
		}
	}
	r.forgetLocked()
}

// forgetLocked has a namespace's history go with it, so that nobody inherits it with the name.
func (r *Recorder) forgetLocked() {
	state := r.cfg.Store.Durable()
	r.history.Forget(func(namespace, owner string) bool { return ownerOf(state, namespace) != owner })
}

func ownerOf(state store.Reader, namespace string) string {
	if ns := kinds.Namespaces.Get(state, "", namespace); ns != nil {
		return string(ns.UID)
	}
	return ""
}

func (r *Recorder) loadLocked() {
	f, err := os.Open(r.cfg.Dir.History())
	if err == nil {
		err = errors.Join(r.history.Load(f), f.Close())
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		r.cfg.Log.Warn("part of the history cannot be read, and begins afresh", "file", r.cfg.Dir.History(), "error", err)
	}
}

func (r *Recorder) save() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cfg.Dir == "" || r.history.Empty() {
		return
	}
	if err := atomicfile.Fill(r.cfg.Dir.History(), r.history.Save); err != nil {
		r.cfg.Log.Warn("cannot save the history", "error", err)
	}
}
