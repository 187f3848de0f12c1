package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Nodes is the way to a cluster's nodes, which package hub provides.
type Nodes interface {
	Backup(ctx context.Context, node string, req nodeapi.BackupRequest, read func(io.Reader) error) error
	Restore(ctx context.Context, node string, archive io.Reader) error
}

// Cluster is one that is running.
type Cluster struct {
	Registry *registry.Registry
	Nodes    Nodes
	// OwnNode is that of the server's machine, if it has one.
	OwnNode string
}

// Backup writes a full backup. If it fails, the stream says why, and no reader accepts it.
// With keepGoing it notes what a node cannot give, and goes on.
func (c Cluster) Backup(ctx context.Context, w io.Writer, keepGoing bool) error {
	b := &fullBackup{Cluster: c, state: c.Registry.Store.Durable(), out: archive.NewWriter(w), keepGoing: keepGoing}
	return b.out.End(b.write(ctx))
}

type fullBackup struct {
	Cluster
	state     *store.Snapshot
	out       *archive.Writer
	keepGoing bool
}

func (b *fullBackup) write(ctx context.Context) error {
	volumes := directories(b.state)
	var nodes []string
	for _, n := range machines(b.state) {
		nodes = append(nodes, n.Name)
	}
	for _, v := range volumes {
		if !slices.Contains(nodes, v.Node) {
			nodes = append(nodes, v.Node) // it has been deleted, and its volume has not
		}
	}
	// Every node is tried first, so that a backup that must fail does so at once.
	absent := map[string]error{}
	for _, node := range nodes {
		_, absent[node] = b.relay(ctx, node, nodeapi.BackupRequest{})
		if absent[node] != nil && !b.keepGoing {
			return b.lack(ctx, "node "+node, absent[node])
		}
	}

	if err := b.writeObjects(volumes); err != nil {
		return err
	}
	for _, node := range nodes {
		if err := b.writeNode(ctx, node, volumes, absent[node]); err != nil {
			return err
		}
	}
	return b.noteForeignVolumes(volumes)
}

func (b *fullBackup) writeObjects(volumes []archive.Volume) error {
	err := b.out.Write(archive.Header{
		Time: b.Registry.Now().UTC(), Wherry: version.Wherry(), StoreFormat: store.Format, Revision: b.state.Revision(), Node: b.OwnNode,
	})
	if err != nil {
		return err
	}
	for _, v := range volumes {
		if err := b.out.Write(v); err != nil {
			return err
		}
	}
	for key, obj := range b.state.All() {
		value, err := b.Registry.Catalog.Encode(key, obj)
		if err != nil {
			return err
		}
		if err := b.out.Write(archive.Object{Key: key.String(), Value: value}); err != nil {
			return err
		}
	}
	return b.out.Flush()
}

func (b *fullBackup) writeNode(ctx context.Context, node string, volumes []archive.Volume, absence error) error {
	failure := absence
	if absence == nil {
		_, failure = b.relay(ctx, node, nodeapi.BackupRequest{Images: true})
	}
	if failure != nil {
		if err := b.lack(ctx, "the images of node "+node, failure); err != nil {
			return err
		}
	}
	for _, group := range together(b.state, node, volumes) {
		var wholes map[string]archive.Whole
		failure = absence
		if absence == nil {
			wholes, failure = b.relay(ctx, node, nodeapi.BackupRequest{Volumes: group})
		}
		for _, v := range group {
			if err := b.conclude(ctx, v, wholes, failure); err != nil {
				return err
			}
		}
	}
	return nil
}

// conclude says whether the backup has a volume, given what its node has sent.
func (b *fullBackup) conclude(ctx context.Context, v archive.Volume, wholes map[string]archive.Whole, failure error) error {
	whole, sent := wholes[v.Name]
	what, now := fmt.Sprintf("%s on node %s", v, v.Node), kinds.PersistentVolumes.Get(b.Registry.Store.Durable(), "", v.Name)
	switch {
	case now == nil || discarded(now): // what was sent may be a directory that is half erased
		return b.out.Write(archive.Gap{What: what, Why: "it was deleted during the backup", Expected: true})
	case failure != nil:
		return b.lack(ctx, what, failure)
	case sent:
		return b.out.Write(whole)
	case unused(kinds.PersistentVolumes.Get(b.state, "", v.Name)):
		return nil
	}
	return b.lack(ctx, what, fmt.Errorf("its directory %s is missing", v.Path))
}

func (b *fullBackup) lack(ctx context.Context, what string, why error) error {
	switch {
	case ctx.Err() != nil:
		return errors.New("the backup was interrupted")
	case b.keepGoing:
		return b.out.Write(archive.Gap{What: what, Why: why.Error()})
	}
	return fmt.Errorf("%s: %w; --keep-going backs up the rest", what, why)
}

// relay passes on a node's answer to a request, and believes the node only about what it
// was asked for. It keeps back the records that say that a volume is whole, and returns those.
func (b *fullBackup) relay(ctx context.Context, node string, req nodeapi.BackupRequest) (map[string]archive.Whole, error) {
	wholes := map[string]archive.Whole{}
	asked := func(t archive.Tree) bool {
		return req.Images && t.Layer != "" || slices.ContainsFunc(req.Volumes, func(v archive.Volume) bool { return v.Name == t.Volume })
	}
	own := func(t archive.Tree) archive.Tree {
		if t.Layer == "" {
			return archive.Tree{Volume: t.Volume}
		}
		return archive.Tree{Layer: t.Layer, Node: node}
	}
	pass := func(record archive.Record) error {
		switch r := record.(type) {
		case archive.Entry, archive.Data, archive.Hole: // the reader has seen to it that a Tree came first
			return b.out.Write(r)
		case archive.Tree:
			if asked(r) {
				return b.out.Write(own(r))
			}
		case archive.Whole:
			r.Tree = own(r.Tree)
			switch {
			case asked(r.Tree) && req.Images:
				return b.out.Write(r)
			case asked(r.Tree):
				wholes[r.Volume] = r
				return nil
			}
		case archive.Image:
			if req.Images {
				r.Node = node
				return b.out.Write(r)
			}
		}
		return errors.New("it has sent what it was not asked for")
	}
	return wholes, b.Nodes.Backup(ctx, node, req, func(r io.Reader) error {
		in, err := archive.NewReader(r)
		if err == nil {
			err = in.Each(pass)
		}
		if errors.Is(err, archive.ErrDamaged) {
			return fmt.Errorf("the node's answer broke off (%v)", err) //nolint:errorlint // the backup itself is not damaged
		}
		return err
	})
}

// noteForeignVolumes names the claims whose data are not directories that a node keeps for them.
func (b *fullBackup) noteForeignVolumes(volumes []archive.Volume) error {
	if len(machines(b.state)) == 0 {
		return nil
	}
	for pv := range kinds.PersistentVolumes.List(b.state, "") {
		claim := claimOf(b.state, pv)
		if claim == nil || slices.ContainsFunc(volumes, func(v archive.Volume) bool { return v.Name == pv.Name }) {
			continue
		}
		what := archive.Volume{Namespace: claim.Namespace, Claim: claim.Name}
		if err := b.out.Write(archive.Gap{What: what.String(), Why: whyForeign(pv), Expected: true}); err != nil {
			return err
		}
	}
	return nil
}

func whyForeign(pv *corev1.PersistentVolume) string {
	if pv.Spec.HostPath != nil {
		return "its volume is the hostPath " + pv.Spec.HostPath.Path
	}
	return "its volume is not a local directory on any node"
}
