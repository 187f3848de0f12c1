package controller

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	maxSignalsPerNode = 64
	maxSignalName     = 63

	// MaxSignalGap is the longest that a leader can go without a plan that listens to signals, and still
	// believe that it was listening. A controller that judges silence wakes more often than this.
	MaxSignalGap = 20 * time.Second
)

// Reading is the latest value of a signal, and when the leader heard it. Nodes' clocks do not matter.
type Reading struct {
	nodeapi.Signal
	At time.Time
}

// Signals is what the leader has heard from nodes. It is empty after each start
// and each change of leader, so a plan must be safe without it.
type Signals struct {
	mu     sync.RWMutex
	latest map[string]map[string]Reading // by node, and then by name
	local  map[string]bool
	// The leader has been listening from since to listened.
	since, listened time.Time
	began           time.Time
}

// Latest returns a node's last signal of a name.
func (s *Signals) Latest(node, name string) (_ Reading, heard bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	reading, heard := s.latest[node][name]
	return reading, heard
}

// Traffic returns each node's last report of its traffic, in the order of the nodes' names.
func (s *Signals) Traffic() (readings []Reading) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var nodes []string
	for node, signals := range s.latest {
		if signals[nodeapi.Traffic].Traffic != nil {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	for _, node := range nodes {
		readings = append(readings, s.latest[node][nodeapi.Traffic])
	}
	return readings
}

// Began returns when this leader started, with no signals.
func (s *Signals) Began() time.Time { return s.began }

// Local reports whether a node lives in the leader's process, and so is up whenever that is.
func (s *Signals) Local(node string) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.local[node]
}

// Since returns when the leader began to listen, after its start or its last pause.
// Silence before that says nothing about a node.
func (s *Signals) Since() time.Time {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.since
}

func (s *Signals) listen(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.listened) > MaxSignalGap {
		s.since = now
	}
	s.listened = now
}

func (s *Signals) record(node string, signal nodeapi.Signal, now time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	readings := s.latest[node]
	_, known := readings[signal.Name]
	// A node that has used up its names must still be able to say that it is alive.
	if !known && signal.Name != nodeapi.Heartbeat && (len(readings) >= maxSignalsPerNode || len(signal.Name) > maxSignalName) {
		return fmt.Errorf("a node may have %d signals, with names of up to %d bytes", maxSignalsPerNode, maxSignalName)
	}
	if t := signal.Traffic; t != nil && (signal.Name != nodeapi.Traffic || max(len(t.Trials), len(t.Failing)) > traffic.MaxReported) {
		return fmt.Errorf("a node may report %d trials and as many pods, in the signal %q", traffic.MaxReported, nodeapi.Traffic)
	}
	if !fits(signal, nodeapi.Usage, len(signal.Usage)) || !fits(signal, nodeapi.Requests, len(signal.Requests)) {
		return fmt.Errorf("a node may report %d measurements in each of the signals %q and %q",
			nodeapi.MaxMeasured, nodeapi.Usage, nodeapi.Requests)
	}
	if readings == nil {
		readings = map[string]Reading{}
		s.latest[node] = readings
	}
	readings[signal.Name] = Reading{signal, now}
	return nil
}

func fits(signal nodeapi.Signal, name string, measurements int) bool {
	return measurements == 0 || signal.Name == name && measurements <= nodeapi.MaxMeasured
}

// forgetDeleted drops the signals of the Nodes that changes remove.
func (s *Signals) forgetDeleted(changes []*store.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		if c.New == nil && c.Key.Resource == kinds.Nodes.Resource() {
			delete(s.latest, c.Key.Name)
		}
	}
}

// MarkLocal says whether a node lives in this process. One that no longer does must send heartbeats.
func (r *Runner) MarkLocal(node string, local bool) {
	r.signals.mu.Lock()
	defer r.signals.mu.Unlock()
	r.signals.local[node] = local
}

// Signal records what a node reports, and passes it to the controllers that listen.
// It drops the signals of a node that has no Node.
func (r *Runner) Signal(node string, signals ...nodeapi.Signal) error {
	w := r.waker()
	if kinds.Nodes.Get(w, "", node) == nil {
		return nil
	}
	for _, signal := range signals {
		if err := r.signals.record(node, signal, r.registry.Clock.Now()); err != nil {
			return err
		}
		r.standing.answered(node, signal.Name, r.queue.Add)
		for _, w.loop = range r.listeners {
			r.recovering(job{w.loop, kinds.Nodes.Key("", node)}, func() { w.loop.OnSignal(w, node, signal) })
		}
	}
	return nil
}

// Heartbeat counts a change to an object, such as a Lease's renewal, as a node's heartbeat.
func (w Waker) Heartbeat(node string) {
	_ = w.runner.Signal(node, nodeapi.Signal{Name: nodeapi.Heartbeat}) // there is always room for one
}
