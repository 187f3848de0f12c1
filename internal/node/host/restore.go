//go:build linux

package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/node/images"
	"github.com/wherry-k8s/wherry/internal/node/oci"
	"github.com/wherry-k8s/wherry/internal/node/snapshot"
)

// Restoration puts the volumes and images of a backup in the data directory of
// a node that is not running. It changes nothing there until Commit, and Close must follow.
type Restoration struct {
	// Confirm is asked before the directories of volumes are replaced.
	Confirm func([]archive.Volume) error

	dir       datadir.Dir
	nodes     []string
	staging   snapshot.Staging
	replacing bool
	images    []images.Image
	// layers has the node whose copy of each is being made.
	layers map[string]string
	locks  []*os.File
}

// Begin is told the data directory's real path, the nodes whose images come here, and the volumes that do.
func (r *Restoration) Begin(dir datadir.Dir, nodes []string, volumes []archive.Volume) error {
	if os.Geteuid() != 0 {
		return errors.New("volumes and images belong to root: run with sudo")
	}
	for _, path := range []string{string(dir), dir.Mirror()} {
		if f, err := os.Open(path); err == nil {
			r.locks = append(r.locks, f)
			if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
				return dir.Locked()
			}
		}
	}
	paths := map[string]string{}
	var existing []archive.Volume
	for _, v := range volumes {
		paths[v.Name] = v.Path
		if _, err := os.Lstat(v.Path); err == nil {
			existing = append(existing, v)
		}
	}
	r.replacing = len(existing) > 0
	if r.replacing {
		if err := r.Confirm(existing); err != nil {
			return err
		}
	}
	r.dir, r.nodes, r.layers = dir, nodes, map[string]string{}
	r.staging.Place = func(tree archive.Tree) string {
		if tree.Volume != "" {
			return paths[tree.Volume]
		}
		return r.placeLayer(tree)
	}
	return SweepRestores(dir)
}

// placeLayer passes over a layer that is here already, or that another node has given.
func (r *Restoration) placeLayer(tree archive.Tree) string {
	path := filepath.Join(r.dir.Layers(), tree.Layer)
	given := r.staging.Has(archive.Tree{Layer: tree.Layer, Node: r.layers[tree.Layer]})
	if _, err := os.Lstat(path); err == nil || given || !slices.Contains(r.nodes, tree.Node) {
		return ""
	}
	r.layers[tree.Layer] = tree.Node
	return path
}

// Take is given each record after the objects.
func (r *Restoration) Take(record archive.Record) error {
	if exported, ok := record.(archive.Image); ok && slices.Contains(r.nodes, exported.Node) {
		image, err := images.Parse(exported)
		if err != nil {
			return err
		}
		for _, layer := range image.Layers {
			if node, staged := r.layers[layer]; staged && r.staging.Has(archive.Tree{Layer: layer, Node: node}) {
				continue
			} else if _, err := os.Lstat(filepath.Join(r.dir.Layers(), layer)); err != nil {
				return fmt.Errorf("the image %.100q lacks a layer", image.Names)
			}
		}
		r.images = append(r.images, image)
	}
	return r.staging.Take(record)
}

// Commit follows a backup that has been read to its end.
func (r *Restoration) Commit() error {
	if err := r.staging.Sync(); err != nil {
		return err
	}
	store, err := images.Open(r.dir.Images())
	if err != nil {
		return err
	}
	if r.replacing { // containers outlive their server, and would go on with the old directories
		if err := oci.StopAll(r.dir.Node()); err != nil {
			return err
		}
	}
	if err := r.staging.Commit(); err != nil {
		return err
	}
	return store.Import(r.images)
}

// Close removes whatever was not committed.
func (r *Restoration) Close() error {
	err := r.staging.Close()
	for _, f := range r.locks {
		_ = f.Close()
	}
	return err
}

// SweepRestores removes the files that a restore was making when it was killed.
func SweepRestores(dir datadir.Dir) error {
	dir, err := resolve(string(dir))
	if err != nil {
		return err
	}
	return errors.Join(snapshot.Sweep(dir.Volumes()), snapshot.Sweep(dir.Layers()))
}
