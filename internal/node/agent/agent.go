// Package agent runs the pods that are bound to some nodes, as a kubelet does.
//
// The agent reads durable state from a store, acts through a runtime.Runtime, and
// writes through a nodeapi.Link. It has no goroutine for a pod or a node at rest:
// a change, an exit or a timer marks a pod dirty, and a round then compares
// what the pod asks for with what the runtime has. Whatever may block, such as
// a pull or a probe, is a task whose outcome feeds a later round.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/base/queue"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/streams"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// workers bounds the rounds in progress. Most of a round is a wait for the
	// disk, which those that wait together share.
	workers = 128
	// retryDelay is the wait after the cluster or the runtime refused something.
	retryDelay = time.Second
)

// Config configures an agent.
type Config struct {
	// Environment's store is what the agent reads: the server's own, or a joined node's mirror.
	runtime.Environment
	Link  nodeapi.Link
	Nodes runtime.Factory
}

// Agent serves one or more nodes. It is a nodeapi.Agent.
type Agent struct {
	store *store.Store
	link  nodeapi.Link
	clock *clock.Clock
	log   *slog.Logger

	opened  runtime.Nodes
	runtime runtime.Runtime
	can     runtime.Capabilities
	nodes   map[string]*corev1.Node // as they were opened
	streams http.Handler
	// A test may add simulated nodes, and take them down. Both are by name.
	added, down sync.Map

	dirtyPods    *queue.Queue[*podState]
	dirtyVolumes *queue.Queue[string]
	dirtyNodes   *queue.Queue[string]
	tasks        sync.WaitGroup
	busyTasks    atomic.Int64
	samples      samples
	lastActivity lastActivity
	guard        *guard                       // nil unless the runtime has a Limiter
	shutdown     atomic.Pointer[shutdownStep] // nil until the machine shuts down

	// calls is held for reading by each call from a server, so that the runtime is closed after the last.
	calls   sync.RWMutex
	stopped bool

	// following is held from reading changes to marking what they make dirty.
	following sync.Mutex
	watcher   *store.Watcher

	mu         sync.Mutex
	pods       map[types.UID]*podState
	dependents map[store.Key]map[*podState]struct{}
	conditions map[string][]corev1.NodeCondition // those that have been set since, by node
}

// Run opens the nodes, takes over the pods that the runtime still has, attaches
// to the link, and serves until ctx ends. It leaves the containers running.
func Run(ctx context.Context, cfg Config) (err error) {
	a := &Agent{
		store: cfg.Store, link: cfg.Link, clock: cfg.Clock, log: cfg.Log,
		nodes:        map[string]*corev1.Node{},
		dirtyPods:    queue.New[*podState](cfg.Clock),
		dirtyVolumes: queue.New[string](cfg.Clock),
		dirtyNodes:   queue.New[string](cfg.Clock),
		pods:         map[types.UID]*podState{},
		dependents:   map[store.Key]map[*podState]struct{}{},
		conditions:   map[string][]corev1.NodeCondition{},
	}
	if err := a.open(ctx, cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.close()) }()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	if a.opened.Run != nil {
		a.tasks.Go(func() { a.opened.Run(ctx) })
	}
	if err := a.takeOverPods(); err != nil {
		return err
	}
	a.tasks.Go(func() { a.follow(ctx) })
	if err := a.link.Attach(ctx, a); err != nil {
		return fmt.Errorf("register the node: %w", err)
	}
	a.tasks.Go(func() { a.dirtyNodes.Run(ctx, 1, func(name string) { a.reportNode(ctx, name) }) })
	a.tasks.Go(func() { a.dirtyVolumes.Run(ctx, 1, func(name string) { a.reclaim(ctx, name) }) })
	if a.guard != nil {
		a.tasks.Go(func() { a.guard.run(ctx) })
	}
	a.startMeasuring(ctx)
	a.dirtyPods.Run(ctx, workers, func(p *podState) { a.sync(ctx, p) })
	return nil
}

func (a *Agent) open(ctx context.Context, cfg Config) (err error) {
	env := cfg.Environment
	env.Peers, env.Signal, env.SetCondition = a.link.Drain, a.link.Signal, a.setCondition
	env.Images = a.link
	env.StopPods = func() { a.stopPods(ctx) }
	if a.opened, err = cfg.Nodes(ctx, env); err != nil {
		return err
	}
	a.runtime, a.can = a.opened.Runtime, a.opened.Runtime.Capabilities()
	for _, n := range a.opened.Objects {
		a.nodes[n.Name] = n
	}
	if a.can.Limiter != nil {
		a.guard = newGuard(a)
	}
	a.streams = streams.Handler(a.store, &streams.Node{Runtime: a.runtime, Clock: a.clock, Serves: a.Serves, KeepAwake: a.keepAwake})
	return nil
}

func (a *Agent) takeOverPods() error {
	state := a.store.Durable()
	pods := a.boundPods(state)
	leftovers, err := a.runtime.Recover(pods, a.wake)
	if err != nil {
		return err
	}
	a.list(state, pods)
	for _, uid := range leftovers {
		a.dirtyPods.Add(a.track(uid, nil))
	}
	return nil
}

func (a *Agent) close() error {
	a.tasks.Wait()
	a.calls.Lock()
	defer a.calls.Unlock()
	a.stopped = true
	if a.opened.Close == nil {
		return nil
	}
	return a.opened.Close()
}

// Idle reports whether the agent has handled everything up to the store's
// durable revision, and has nothing in flight or due.
func (a *Agent) Idle() bool {
	a.following.Lock()
	defer a.following.Unlock()
	if a.guard != nil && !a.guard.checks.Idle() {
		return false
	}
	// The tasks are counted on both sides of the rounds, since a round may start a task, and a task that ends asks for a round.
	return a.busyTasks.Load() == 0 && a.dirtyPods.Idle() && a.busyTasks.Load() == 0 &&
		a.dirtyVolumes.Idle() && a.dirtyNodes.Idle() && !a.watcher.Behind()
}

// overtaken reports whether a write failed because its object had changed, in
// which case the watch is about to say so.
func overtaken(err error) bool { return apierrors.IsConflict(err) || apierrors.IsNotFound(err) }
