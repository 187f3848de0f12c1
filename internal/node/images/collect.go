//go:build linux

package images

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// When more than the first part of the disk is in use, images are collected
// until no more than the second is.
const collectAbove, collectTo = 0.85, 0.80

// Collect makes room if the disk is nearly full, by removing pulled images that
// no pod uses, oldest first. If that is not enough, the layers of failed pulls go too.
func (s *Store) Collect() {
	if s.diskUse() <= collectAbove {
		return
	}
	s.collecting.Lock()
	defer s.collecting.Unlock()
	for {
		swept := s.sweep(keepUnfinished)
		if !swept || s.diskUse() <= collectTo {
			return
		}
		if err := s.edit(s.dropOldest); err != nil { // there is none, or no room even for the index
			s.sweep(0)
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
