//go:build linux

package process

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/wherry-k8s/wherry/internal/edge/table"
)

const (
	// listenRetry separates attempts on a port that something else holds.
	listenRetry = 2 * time.Second
	// restartDelay separates the starts of edges that fail at once.
	restartDelay = 250 * time.Millisecond
	// maxCrashReport is how much of what a failed edge printed goes into the log.
	maxCrashReport = 4 << 10
)

// reconcile brings the sockets and the edges in line with the table. It returns when to try again, or zero.
func (k *Keeper) reconcile(ctx context.Context, update *table.Update) (retry time.Duration) {
	k.buryEnded()
	entrances := k.compiler.Entrances()
	needed := len(entrances) > 0 || k.hasPods
	socketsChanged := k.setSockets(entrances)
	if len(k.blocked) > 0 {
		retry = listenRetry
	}
	if needed && k.current() == nil {
		if time.Since(k.started) >= restartDelay {
			k.cfg.Report(k.start())
		}
		retry = restartDelay
	} else if !needed {
		k.cfg.Report(nil)
	}
	for _, p := range k.peers {
		k.inform(ctx, p, update, socketsChanged)
	}

	// An old edge goes on accepting until a new one does.
	current := k.current()
	for _, p := range k.peers {
		if !p.greeting.Retiring && (!needed || current != nil && p != current) {
			p.greeting.Retiring = true
			k.order(ctx, p, request{Retire: true})
		}
	}
	return retry
}

// current returns the edge that is to take new connections, or nil.
func (k *Keeper) current() *peer {
	for _, p := range k.peers {
		if p.greeting.Executable == k.executable && !p.greeting.Retiring && !p.ended() {
			return p
		}
	}
	return nil
}

func (k *Keeper) buryEnded() {
	for _, p := range slices.Clone(k.peers) {
		if !p.ended() {
			continue
		}
		p.kill()
		k.peers = slices.DeleteFunc(k.peers, func(other *peer) bool { return other == p })
		k.sockets.closeBroken()
		if p.greeting.Retiring {
			k.started = time.Time{}
		} else {
			k.cfg.Log.Error("the edge has ended, and starts again", "output", k.crashReport())
		}
	}
}

// crashReport returns what edges have printed since the last report.
func (k *Keeper) crashReport() string {
	path := filepath.Join(k.cfg.Dir, crashLog)
	text, _ := os.ReadFile(path) // There may be none.
	_ = os.Truncate(path, 0)
	return string(text[:min(len(text), maxCrashReport)])
}

// setSockets opens the ports that are wanted and closes the others, and reports whether that changed any.
func (k *Keeper) setSockets(entrances map[table.Entrance]bool) (changed bool) {
	wanted := map[role]netip.AddrPort{roleDNSUDP: k.dnsUDP, roleDNSTCP: k.dnsTCP}
	for e := range entrances {
		wanted[roleOf(e)] = netip.AddrPortFrom(netip.Addr{}, e.Port)
	}
	for r := range k.sockets {
		if _, kept := wanted[r]; !kept {
			k.sockets.close(r)
			changed = true
		}
	}
	wasBlocked := k.blocked
	k.blocked = map[role]bool{}
	for r, address := range wanted {
		if k.sockets.has(r) {
			continue
		}
		err := k.sockets.open(r, address)
		if err == nil {
			changed = true
			continue
		}
		k.blocked[r] = true
		if !wasBlocked[r] {
			k.cfg.Log.Error("the edge cannot listen, and will as soon as the port is free", "error", err)
		}
	}
	return changed
}

func (k *Keeper) start() error {
	k.started = time.Now()
	p, err := startEdge(k.cfg.Dir)
	if err != nil {
		return err
	}
	if k.cfg.Started != nil {
		k.cfg.Started(p.process.Pid)
	}
	if err := k.admit(p); err != nil {
		return fmt.Errorf("%w: %s", err, k.crashReport())
	}
	return nil
}

// inform sends an edge what it lacks.
func (k *Keeper) inform(ctx context.Context, p *peer, update *table.Update, socketsChanged bool) {
	var req request
	var sockets []int
	if !p.informed {
		req.Settings = &settings{Pods: k.cfg.Pods, TrustedProxies: k.cfg.TrustedProxies, Debug: k.cfg.Log.Enabled(ctx, slog.LevelDebug)}
		update = k.compiler.Whole()
	}
	if p.greeting.Executable != k.executable {
		// Another version might pass over a route's protection that it does not know, so it only learns where the pods are.
		update = &table.Update{Backends: maps.Clone(update.Backends)}
		maps.DeleteFunc(update.Backends, func(_ string, b *table.Backend) bool { return b == nil })
	} else if !p.greeting.Retiring && (socketsChanged || !p.informed) {
		req.Sockets, sockets = k.sockets.list()
	}
	if !p.informed || !update.Empty() || len(sockets) > 0 {
		req.Update, p.informed = update, true
		k.order(ctx, p, req, sockets...)
	}
}

// order has an edge carry out a request, and ends one that hangs.
func (k *Keeper) order(ctx context.Context, p *peer, req request, sockets ...int) {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if _, err := p.ask(limited, req, sockets...); err != nil && ctx.Err() == nil && !req.Retire {
		_ = p.process.Kill() // It may have ended already.
		<-p.gone
	}
}
