package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Report is the outcome of a restore into a running cluster.
type Report struct {
	// Volumes are those whose data were restored, where they now are.
	Volumes []archive.Volume `json:"volumes"`
	// Created and Updated count objects.
	Created int `json:"created"`
	Updated int `json:"updated"`
	// Problems say what could not be restored.
	Problems []string `json:"problems"`
}

// Restore brings back what Part.Write has written. A claim that has no volume on any node
// is given one on the node with a name, or if that is empty where its volume was, or else on the first.
//
// The nodes make the new directories beside the old ones, and nothing changes until the
// stream has ended as it should. After any failure it can be run again.
func (c Cluster) Restore(ctx context.Context, stream io.Reader, node string) (Report, error) {
	in, err := NewReader(stream)
	if err != nil {
		return Report{}, err
	}
	r := &partRestore{Cluster: c, node: node, objects: map[store.Key]kinds.Object{}, uploads: map[string]*upload{}}
	_, err = in.readObjects(func(record store.Record) (err error) {
		r.objects[record.Key], err = c.Registry.Catalog.Decode(record)
		return err
	})
	if err != nil {
		return Report{}, err
	}
	if err := r.planClaims(in.Volumes); err != nil {
		return Report{}, err
	}
	defer func() {
		for _, u := range r.uploads {
			u.abandon()
		}
	}()
	if err := r.stage(ctx, in); err != nil {
		return Report{}, err
	}

	// Workloads that exist go back to their old versions before they get their old data.
	// Those that are missing are made last, and so never start without it.
	r.writeObjects(ctx, func(key store.Key) bool { return !runsPods(r.objects[key]) })
	r.writeClaims(ctx, in.Wholes)
	r.writeObjects(ctx, func(key store.Key) bool { return c.Registry.Store.Durable().Get(key) != nil })
	if err := r.commit(ctx); err != nil {
		return Report{}, err
	}
	r.writeObjects(ctx, func(store.Key) bool { return true })
	r.writeOwners(ctx)
	return r.Report, ctx.Err()
}

// partRestore is one call of Restore.
type partRestore struct {
	Cluster
	Report
	node string
	// objects holds those of the backup that have not been dealt with yet, and written those that were created or changed.
	objects map[store.Key]kinds.Object
	written []kinds.Object
	claims  []*claimRestore
	uploads map[string]*upload // by node
}

func (r *partRestore) problem(what string, why error) {
	r.Problems = append(r.Problems, fmt.Sprintf("%s: %v", what, why))
}

// stage sends each volume to its node.
func (r *partRestore) stage(ctx context.Context, in *Reader) error {
	router := router{routes: map[string]*archive.Writer{}}
	for _, c := range r.claims {
		if c.target.Name == "" {
			continue
		}
		u := r.uploads[c.target.Node]
		if u == nil {
			u = startUpload(ctx, r.Nodes, c.target.Node)
			r.uploads[c.target.Node] = u
		}
		if err := u.Write(c.target); err != nil {
			return err
		}
		router.routes[c.target.Name] = u.Writer
	}
	if err := in.readFiles(router.take); err != nil {
		return err
	}
	for _, u := range r.uploads {
		if err := u.Flush(); err != nil {
			return err
		}
	}
	return nil
}

// commit ends the nodes' archives, at which they replace the directories.
func (r *partRestore) commit(ctx context.Context) error {
	for _, node := range slices.Sorted(maps.Keys(r.uploads)) {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err := r.uploads[node].finish(); err != nil {
			return fmt.Errorf("%w; run the same command again to finish", err)
		}
	}
	return nil
}

// upload is an archive on its way to a node. A write to it fails with the node's error.
type upload struct {
	*archive.Writer
	pipe  *io.PipeWriter
	ended chan struct{}
	err   error
}

func startUpload(ctx context.Context, nodes Nodes, node string) *upload {
	r, w := io.Pipe()
	u := &upload{Writer: archive.NewWriter(w), pipe: w, ended: make(chan struct{})}
	go func() {
		defer close(u.ended)
		if err := nodes.Restore(ctx, node, r); err != nil {
			u.err = fmt.Errorf("node %s: %w", node, err)
		}
		r.CloseWithError(u.err)
	}()
	return u
}

func (u *upload) finish() error {
	err := u.Close()
	u.pipe.CloseWithError(err)
	<-u.ended
	return cmp.Or(u.err, err)
}

func (u *upload) abandon() {
	u.pipe.CloseWithError(errors.New("the restore was given up"))
	<-u.ended
}
