//go:build linux

package images

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// sweep deletes the layers that no image has, and abandoned work. While an
// image is coming in it does nothing, and leaves that to the sweep after it.
func (s *Store) sweep() (swept bool) {
	unlock, err := s.lock("layers.lock", unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		return false
	}
	defer unlock()
	images, err := s.List()
	if err != nil {
		return false
	}
	incoming := filepath.Join(s.dir, "incoming")
	layers, _ := os.ReadDir(filepath.Join(s.dir, "layers"))
	for _, l := range layers {
		if !slices.ContainsFunc(images, func(i Image) bool { return slices.Contains(i.Layers, l.Name()) }) {
			_ = os.Rename(s.LayerDir(l.Name()), filepath.Join(incoming, l.Name())) // so that no half of one is left in place
		}
	}
	abandoned, _ := os.ReadDir(incoming)
	for _, e := range abandoned {
		_ = os.RemoveAll(filepath.Join(incoming, e.Name()))
	}
	return true
}

// When more than the first part of the disk is in use, images are collected
// until no more than the second is.
const collectAbove, collectTo = 0.85, 0.80

// Collect makes room if the disk is nearly full, by removing pulled images that
// no pod uses, oldest first.
func (s *Store) Collect() {
	if s.diskUse() <= collectAbove {
		return
	}
	for s.sweep() && s.diskUse() > collectTo {
		if s.edit(s.dropOldest) != nil { // there is none, or no room even for the index
			return
		}
	}
}

func (s *Store) dropOldest(images []Image) ([]Image, error) {
	i := slices.IndexFunc(images, func(i Image) bool { return !i.Loaded && !s.held(i.ID) })
	if i < 0 {
		return nil, errors.New("every image is loaded or in use")
	}
	return slices.Delete(images, i, i+1), nil
}

func (s *Store) diskUse() float64 {
	var disk unix.Statfs_t
	if unix.Statfs(s.dir, &disk) != nil || disk.Blocks == 0 {
		return 0
	}
	return 1 - float64(disk.Bavail)/float64(disk.Blocks-disk.Bfree+disk.Bavail)
}
