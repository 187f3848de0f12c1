//go:build linux

package process

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/compile"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Config configures a Keeper.
type Config struct {
	// Dir is the node's directory, which exists.
	Dir string
	// Store is only read, and only its durable state.
	Store *store.Store
	Node  string
	// Nameserver is the address on which DNS listens, at free ports. Pods holds the addresses that may ask it.
	Nameserver     netip.Addr
	Pods           netip.Prefix
	TrustedProxies []netip.Prefix

	// Started is given the PID of each new edge, before that has any work. It may be nil.
	Started func(pid int)
	// Signal is given the edge's reports, less any that a later one has overtaken. It may be nil.
	Signal func(context.Context, *traffic.Report)
	// Report is told why there is no edge although one is needed, and otherwise nil.
	Report func(error)
	Log    *slog.Logger
}

// Keeper is the agent's side. It keeps an edge running, with the table up to date,
// for as long as the node has a pod or the cluster has an Ingress or a Gateway.
type Keeper struct {
	cfg            Config
	executable     fileID
	dnsUDP, dnsTCP netip.AddrPort

	calls     chan func()   // for the loop to run
	wake      chan struct{} // an edge has ended
	stopped   chan struct{} // closed when the loop has
	listening sync.WaitGroup
	report    atomic.Pointer[traffic.Report] // the latest, until it is passed on
	reported  chan struct{}

	// The rest belongs to the loop.
	watcher  *store.Watcher
	compiler *compile.Compiler
	hasPods  bool
	sockets  sockets
	blocked  map[role]bool // wanted, and held by another program
	peers    []*peer
	started  time.Time // of the last attempt to start an edge
}

// Open takes over the edges that an earlier agent left, and has DNS's sockets ready.
func Open(cfg Config) (_ *Keeper, err error) {
	k := &Keeper{
		cfg: cfg, calls: make(chan func()), wake: make(chan struct{}, 1), stopped: make(chan struct{}),
		reported: make(chan struct{}, 1), sockets: sockets{}, blocked: map[role]bool{},
	}
	defer func() {
		if err != nil {
			k.Close()
			err = fmt.Errorf("prepare the edge: %w", err)
		}
	}()
	if k.executable, err = executableID(); err != nil {
		return nil, err
	}
	found, err := findEdges(cfg.Dir)
	for _, p := range found {
		if err := k.admit(p); err != nil {
			cfg.Log.Warn("an edge that does not answer was ended", "error", err)
		}
	}
	if err != nil {
		return nil, err
	}
	for _, r := range []role{roleDNSUDP, roleDNSTCP} {
		if k.sockets.address(r).Addr() == cfg.Nameserver {
			continue
		}
		k.sockets.close(r)
		if err := k.sockets.open(r, netip.AddrPortFrom(cfg.Nameserver, 0)); err != nil {
			return nil, err
		}
	}
	k.dnsUDP, k.dnsTCP = k.sockets.address(roleDNSUDP), k.sockets.address(roleDNSTCP)
	return k, nil
}

// admit makes an edge one of the peers, or ends it.
func (k *Keeper) admit(p *peer) error {
	found, err := p.awaitGreeting()
	if err != nil {
		p.kill()
		return err
	}
	k.sockets.adopt(found)
	k.peers = append(k.peers, p)
	k.listening.Go(func() {
		p.listen(k.cfg.Log, func(report *traffic.Report) {
			k.report.Store(report)
			notify(k.reported)
		})
		notify(k.wake)
	})
	return nil
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// passReportsOn keeps a slow server from holding up the edge's other replies.
func (k *Keeper) passReportsOn(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.reported:
		}
		if report := k.report.Swap(nil); report != nil && k.cfg.Signal != nil {
			k.cfg.Signal(ctx, report)
		}
	}
}

// DNS returns where questions are taken. They wait there while no edge runs.
func (k *Keeper) DNS() (udp, tcp netip.AddrPort) { return k.dnsUDP, k.dnsTCP }

// Run keeps the edge until ctx ends, and leaves it running. Call it once.
func (k *Keeper) Run(ctx context.Context) {
	var passing sync.WaitGroup
	defer passing.Wait()
	passing.Go(func() { k.passReportsOn(ctx) })
	defer close(k.stopped)
	k.restartWatch()
	defer func() { k.watcher.Close() }()
	for call := func() {}; ; {
		update, err := k.poll()
		if err != nil {
			return
		}
		var retry <-chan time.Time
		if delay := k.reconcile(ctx, update); delay > 0 {
			retry = time.After(delay)
		}
		call()
		call = func() {}
		select {
		case <-ctx.Done():
			return
		case <-k.watcher.Ready():
		case <-k.wake:
		case <-retry:
		case call = <-k.calls:
		}
	}
}

func (k *Keeper) restartWatch() {
	state := k.cfg.Store.Durable()
	k.watcher = k.cfg.Store.Watch(state.Revision(), append(compile.Resources(), kinds.Pods.Resource())...)
	k.compiler = compile.New(state, k.cfg.Log)
	k.notePods(state)
	k.informAgain()
}

func (k *Keeper) informAgain() {
	for _, p := range k.peers {
		p.informed = false
	}
}

// poll returns what has changed in the table. It fails once the store is closed.
func (k *Keeper) poll() (*table.Update, error) {
	state, changes, err := k.watcher.Poll()
	if errors.Is(err, store.ErrExpired) {
		k.watcher.Close()
		k.restartWatch()
		return &table.Update{}, nil
	} else if err != nil {
		return nil, err
	}
	k.notePods(state)
	return k.compiler.Advance(state, changes), nil
}

func (k *Keeper) notePods(state *store.Snapshot) {
	k.hasPods = false
	for range kinds.Pods.Find(state, kinds.OnNode(k.cfg.Node)) {
		k.hasPods = true
		break
	}
}

// inLoop runs f once the edges have the durable state's table. It reports false if ctx or the loop ends first.
func (k *Keeper) inLoop(ctx context.Context, f func()) bool {
	done := make(chan struct{})
	select {
	case k.calls <- func() { f(); close(done) }:
	case <-k.stopped:
	case <-ctx.Done():
	}
	select {
	case <-done:
		return true
	case <-k.stopped:
	case <-ctx.Done():
	}
	return false
}

// Sync returns once the edges have the durable state's table, or ctx ends.
func (k *Keeper) Sync(ctx context.Context) { k.inLoop(ctx, func() {}) }

// Drain brings the routes up to date, waits until no request is with the pod at
// addr, and closes the connections to it. It returns early if ctx ends.
func (k *Keeper) Drain(ctx context.Context, addr netip.Addr) {
	var peers []*peer
	if !k.inLoop(ctx, func() { peers = slices.Clone(k.peers) }) {
		return
	}
	for _, p := range peers {
		_, _ = p.ask(ctx, request{Drain: addr}) // An edge that has gone has no request.
	}
}

// Counts returns those of the current edge, since it started.
func (k *Keeper) Counts(ctx context.Context) []traffic.Counts {
	return k.askCurrent(ctx, request{Count: true}).Counts
}

// TakeServed returns the requests that the current edge has passed on since the last call.
func (k *Keeper) TakeServed(ctx context.Context) traffic.Served {
	return k.askCurrent(ctx, request{TakeServed: true}).Served
}

// Measure returns the work that the current edge has given some subjects since the last call.
func (k *Keeper) Measure(ctx context.Context, subjects []traffic.Subject) traffic.Period {
	return k.askCurrent(ctx, request{Measure: true, Subjects: subjects}).Period
}

// askCurrent returns an empty reply if there is no edge, or it has gone.
func (k *Keeper) askCurrent(ctx context.Context, req request) reply {
	var p *peer
	if !k.inLoop(ctx, func() { p = k.current() }) || p == nil {
		return reply{}
	}
	r, _ := p.ask(ctx, req)
	return r
}

// TrustProxies replaces Config.TrustedProxies.
func (k *Keeper) TrustProxies(ranges []netip.Prefix) {
	k.inLoop(context.Background(), func() {
		if !slices.Equal(k.cfg.TrustedProxies, ranges) {
			k.cfg.TrustedProxies = ranges
			k.informAgain()
		}
	})
	k.inLoop(context.Background(), func() {}) // The loop informs the edges before this.
}

// Close lets go of the edges and the sockets, after Run has returned.
func (k *Keeper) Close() {
	for _, p := range k.peers {
		p.link.close()
		_ = p.process.Release()
	}
	k.listening.Wait()
	for r := range k.sockets {
		k.sockets.close(r)
	}
}
