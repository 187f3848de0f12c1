//go:build linux

// Package keptlogs holds the logs of runs that a node would otherwise have removed:
// those of pods that are gone, and the older ones of a container that restarts.
//
// Each run has a directory, with its log files as the supervisor wrote them and a
// Record. The index in memory is read back from those at each start.
package keptlogs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxAge is how long a log is kept after its run has ended.
const maxAge = 7 * 24 * time.Hour

const recordFile = "kept.json"

// Namespace names one namespace, and no later one of its name.
type Namespace struct {
	Name string    `json:"name"`
	UID  types.UID `json:"uid"`
}

// Record says whose a log is.
type Record struct {
	Namespace Namespace  `json:"namespace"`
	Run       logapi.Run `json:"run"`
}

// Config configures a Store.
type Config struct {
	// Dir is made when it is first needed.
	Dir string
	// Budget is the most bytes that the logs may take.
	Budget int64
	// Spare returns how many more bytes the disk can give them, which is negative if it wants some back.
	Spare func() int64
	// Cluster has the namespaces.
	Cluster *store.Store
	Clock   *clock.Clock
}

// Store is safe for concurrent use.
type Store struct {
	cfg   Config
	nudge chan struct{}

	mu      sync.Mutex
	entries map[string]*entry // by directory; nil until it is loaded
}

type entry struct {
	Record
	dir string
	// size is what it is charged: its logs, and overhead.
	size int64
}

// New returns a store, which keeps to its limits only while Run runs.
func New(cfg Config) *Store { return &Store{cfg: cfg, nudge: make(chan struct{}, 1)} }

// lock reads the index at its first call, which is not on the way to the node's start.
func (s *Store) lock() (unlock func()) {
	s.mu.Lock()
	if s.entries == nil {
		s.entries = map[string]*entry{}
		found, _ := os.ReadDir(s.cfg.Dir)
		for _, f := range found {
			e := &entry{dir: filepath.Join(s.cfg.Dir, f.Name())}
			data, _ := os.ReadFile(filepath.Join(e.dir, recordFile))
			if json.Unmarshal(data, &e.Record) != nil {
				_ = os.RemoveAll(e.dir) // A power cut has torn it, and nobody can tell whose it is.
				continue
			}
			e.measure()
			s.entries[e.dir] = e
		}
	}
	return s.mu.Unlock
}

func (e *entry) measure() { e.size = overhead + supervisor.LogSize(e.dir) }

func (s *Store) dirOf(pod types.UID, container string, attempt int32) string {
	return filepath.Join(s.cfg.Dir, fmt.Sprintf("%s.%s.%d", pod, container, attempt))
}

// Keep moves a run's directory into the store. It is on the same file system, and has nothing mounted inside.
func (s *Store) Keep(dir string, r Record) error {
	defer s.Nudge()
	defer s.lock()()
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	e := &entry{Record: r, dir: s.dirOf(r.Run.Pod.UID, r.Run.Container, r.Run.Attempt)}
	if err := errors.Join(os.WriteFile(filepath.Join(dir, recordFile), data, 0o600), os.MkdirAll(s.cfg.Dir, 0o700)); err != nil {
		return err
	}
	if err := os.Rename(dir, e.dir); err != nil {
		return err
	}
	e.measure()
	s.entries[e.dir] = e
	return nil
}

// Runs returns the runs of a namespace, in no order.
func (s *Store) Runs(namespace Namespace) (runs []logapi.Run) {
	defer s.lock()()
	for _, e := range s.entries {
		if e.Namespace == namespace {
			runs = append(runs, e.Run)
		}
	}
	return runs
}

// Find returns a run's directory and record, or an empty directory if it has no such run.
func (s *Store) Find(pod types.UID, container string, attempt int32) (dir string, r Record) {
	defer s.lock()()
	if e := s.entries[s.dirOf(pod, container, attempt)]; e != nil && e.Run.Pod.UID == pod && e.Run.Container == container {
		return e.dir, e.Record
	}
	return "", r
}

// Nudge has Run trim the store. It does not wait.
func (s *Store) Nudge() {
	select {
	case s.nudge <- struct{}{}:
	default:
	}
}

// Run trims the store whenever it grows, a log gets too old or a namespace changes, until ctx ends.
func (s *Store) Run(ctx context.Context) {
	expiry := s.cfg.Clock.NewAlarm(s.Nudge)
	defer expiry.Stop()
	watch := func() *store.Watcher {
		return s.cfg.Cluster.Watch(s.cfg.Cluster.Durable().Revision(), kinds.Namespaces.Resource())
	}
	namespaces := watch()
	defer func() { namespaces.Close() }()
	for {
		if next := s.Trim(); !next.IsZero() {
			expiry.Set(next)
		}
		select {
		case <-ctx.Done():
			return
		case <-s.nudge:
		case <-namespaces.Ready():
			if _, _, err := namespaces.Poll(); errors.Is(err, store.ErrClosed) {
				return
			} else if err != nil {
				namespaces.Close()
				namespaces = watch()
			}
		}
	}
}
