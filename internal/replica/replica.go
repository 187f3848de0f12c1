// Package replica runs one of several servers that share a cluster in etcd.
//
// Each listens for as long as it runs. The one that leads has a server.Core,
// which it starts afresh for each term, and the others forward requests to it.
package replica

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/controlplane"
	"github.com/wherry-k8s/wherry/internal/server"
	"github.com/wherry-k8s/wherry/internal/store/etcd"
)

// Config configures a Replica.
type Config struct {
	// Config's Nodes run on whichever server leads, so they must be simulated.
	server.Config
	Etcd etcd.Config
	// Advertise is where the others reach this server. The zero value has it found out.
	Advertise netip.Addr
}

// Replica is a running server.
type Replica struct {
	*server.Front
	Authority *pki.Authority

	cfg    Config
	self   etcd.Server
	client *etcd.Client

	role   atomic.Pointer[role]
	roleMu sync.Mutex // held to replace role
	// failed receives why a term could not begin, which ends a start.
	failed chan error

	stop    context.CancelFunc
	running sync.WaitGroup
}

// Start returns a server that knows its leader, or is it. It runs until Close; ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Replica, error) {
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	front, err := server.Listen(cfg.Config)
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.WithoutCancel(ctx))
	r := &Replica{Front: front, cfg: cfg, failed: make(chan error, 1), stop: stop}
	r.role.Store(&role{replaced: make(chan struct{})})
	if err := r.start(ctx, life); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Replica) start(ctx, life context.Context) (err error) {
	if r.client, err = etcd.Dial(ctx, r.cfg.Etcd); err != nil {
		return err
	}
	if r.self, err = describe(r.cfg, r.Address()); err != nil {
		return err
	}
	if err := r.check(ctx); err != nil {
		return err
	}
	member, err := r.client.NewMember(ctx, r.self)
	if err != nil {
		return err
	}
	member.Observe = r.observe
	member.Lead = func(term *etcd.Term) error { return r.lead(life, term) }
	r.running.Go(func() { member.Run(life) })

	if err := r.awaitCluster(ctx); err != nil {
		return err
	}
	if err := remember(r.cfg.DataDir, r.Authority); err != nil {
		return err
	}
	r.Serve(context.Background(), r.Authority, r)
	return r.IssueAdmin()
}

// awaitCluster returns once this server or another is serving, with the keys that the first leader made.
func (r *Replica) awaitCluster(ctx context.Context) (err error) {
	for {
		now := r.role.Load()
		if now.term != nil || r.follows(now) {
			if r.Authority, err = r.storedAuthority(ctx); r.Authority != nil || err != nil {
				return err
			}
		}
		select {
		case <-now.replaced:
		case <-time.After(100 * time.Millisecond): // the first leader's commits change no role
		case err := <-r.failed:
			return err
		case <-ctx.Done():
			return errors.Join(ctx.Err(), now.Err)
		}
	}
}

// storedAuthority returns nil if etcd has no cluster yet.
func (r *Replica) storedAuthority(ctx context.Context) (*pki.Authority, error) {
	record, err := r.client.Record(ctx, controlplane.KeysKey())
	if record == nil {
		return nil, err
	}
	return controlplane.AuthorityIn(record)
}

// Close stops the server, and hands the lead to another at once.
func (r *Replica) Close() error {
	r.stop()
	r.running.Wait()
	r.observe(etcd.View{})
	err := r.Front.Close()
	if r.client != nil {
		err = errors.Join(err, r.client.Close())
	}
	return err
}
