package remote

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"syscall"

	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/bolt"
)

// mirror is the node's copy of what it may read. Its objects have the server's
// resourceVersions. The agent acts only on what is durable, so after a crash there
// is no copy at all, or one with the pod of every container.
type mirror struct {
	*store.Store
	catalog *kinds.Catalog
}

// wholeKey is in a mirror once a feed has filled it. One without is no ground
// for stopping a pod.
func wholeKey() store.Key { return kinds.ClusterSecrets.Key("", "whole") }

func openMirror(ctx context.Context, dir datadir.Dir, log *slog.Logger) (*mirror, error) {
	m, path := &mirror{catalog: kinds.NewCatalog(builtin.All())}, dir.Mirror()
	open := func() error {
		backend := &disk{dir: dir, codec: m.catalog, log: log, state: func() *store.Snapshot { return m.Durable() }}
		var err error
		if backend.file, err = bolt.Open(path); errors.Is(err, syscall.ENOSPC) && dir.DropMirror() == nil {
			backend.giveUp(err)
		} else if err != nil {
			return err
		}
		if m.Store, err = store.Open(ctx, store.Config{Codec: m.catalog, Backend: backend, Log: log}); err != nil {
			return errors.Join(err, backend.Close())
		}
		return nil
	}
	err := open()
	if errors.Is(err, bolt.ErrLocked) {
		return nil, dir.Locked()
	} else if err != nil && os.Remove(path) == nil {
		log.Warn("the node's copy of the cluster cannot be read, and is fetched anew", "path", path)
		err = open()
	}
	return m, err
}

func (m *mirror) whole() bool { return m.Durable().Get(wholeKey()) != nil }

// An update brings the mirror into line with one feed.
type update struct {
	*mirror
	// stale holds what was here before the feed and has not come again.
	stale   map[store.Key]bool
	commits []func(context.Context) error // not yet known to have succeeded
}

func (m *mirror) begin() *update {
	u := &update{mirror: m, stale: map[store.Key]bool{}}
	for key := range m.Pending().All() {
		u.stale[key] = true
	}
	delete(u.stale, wholeKey())
	return u
}

// apply lets changes share commits, and waits for them at any other message.
func (u *update) apply(ctx context.Context, m *nodeapi.Message) error {
	if len(m.Changes) > 0 {
		return u.write(m.Changes)
	}
	if m.Complete {
		var gone []nodeapi.Change
		for key := range u.stale {
			gone = append(gone, nodeapi.Change{Key: key.String()})
		}
		for batch := range slices.Chunk(gone, store.MaxTxObjects) {
			if err := u.write(batch); err != nil {
				return err
			}
		}
		if err := u.flush(ctx); err != nil {
			return err
		}
		if err := u.write([]nodeapi.Change{{Key: wholeKey().String(), Value: []byte{}}}); err != nil {
			return err
		}
	}
	return u.flush(ctx)
}

func (u *update) flush(ctx context.Context) error {
	for _, wait := range u.commits {
		if err := wait(ctx); err != nil {
			return err
		}
	}
	u.commits = nil
	return nil
}

func (u *update) write(changes []nodeapi.Change) error {
	known := slices.Concat(nodeapi.Shared(), nodeapi.Private(), []string{kinds.PolicyShares.Resource()})
	state, err := u.Update(func(tx *store.Tx) error {
		for _, c := range changes {
			key, _ := store.ParseKey(c.Key)
			if c.Value != nil && key != wholeKey() && !slices.Contains(known, key.Resource) {
				continue // a later version of the server sends more
			}
			delete(u.stale, key)
			old := tx.Get(key)
			if c.Value == nil {
				if old != nil {
					tx.Delete(key, kinds.Shallow(old))
				}
				continue
			}
			obj, err := u.catalog.Decode(store.Record{Key: key, Value: c.Value})
			if err != nil {
				return fmt.Errorf("decoding %s: %w", key, err)
			}
			if old == nil || !kinds.Equal(obj, old) {
				tx.Import(key, obj)
			}
		}
		return nil
	})
	u.commits = append(u.commits, state.Waiter())
	return err
}
