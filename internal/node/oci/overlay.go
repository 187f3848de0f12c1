//go:build linux

package oci

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/node/filesystem"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
)

// mountRoot mounts the container's root file system from layers, lowest first.
func (c *container) mountRoot(layers []string) error {
	if len(layers) == 0 {
		layers = []string{c.file("rootfs")}
	}
	if err := errors.Join(os.Mkdir(c.file("work"), 0o700), os.Mkdir(c.file("upper"), 0o755), os.Chmod(c.file("upper"), 0o755)); err != nil {
		return err
	}
	return mountOverlay(c.file("rootfs"), layers, c.file("upper"), c.file("work"))
}

// imageVolume mounts an image for a run, once for all the run's mounts of the volume.
func (b *bundle) imageVolume(name string, wanted runtime.Image) (volumes.Source, error) {
	dir := b.container.file(filepath.Join("images", name))
	source := volumes.Source{Path: filepath.Join(dir, "files"), ReadOnly: true}
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return source, err
	}
	image, err := b.cfg.Images.Get(wanted.Key)
	if err != nil {
		return source, err
	}
	layers, err := b.cfg.Images.LowerDirs(image)
	if err != nil {
		return source, err
	}
	// A read-only overlay needs two layers, which an image may not have, and its root has the mode of the top one.
	top := filepath.Join(dir, "top")
	if err := errors.Join(os.MkdirAll(source.Path, 0o700), os.Mkdir(top, 0o755), os.Chmod(top, 0o755)); err != nil {
		return source, err
	}
	return source, mountOverlay(source.Path, slices.Concat([]string{source.Path}, layers, []string{top}), "", "")
}

// mountOverlay mounts layers, lowest first, which without upper and work is read-only. It names
// directories by descriptor, since the options must fit in a page and cannot hold every character.
func mountOverlay(target string, layers []string, upper, work string) error {
	layers = slices.Clone(layers)
	slices.Reverse(layers)
	dirs := distinct(layers)
	lower := len(dirs)
	if upper != "" {
		dirs = append(dirs, upper, work)
	}
	var names []string
	for _, dir := range dirs {
		f, err := os.Open(dir)
		if err != nil {
			return err
		}
		defer func() { _ = f.Close() }()
		names = append(names, filesystem.PathOf(f.Fd()))
	}
	options := "index=off,lowerdir=" + strings.Join(names[:lower], ":")
	if upper != "" { // Nothing there outlives the run, so there is no need to sync it.
		options += fmt.Sprintf(",upperdir=%s,workdir=%s,volatile", names[lower], names[lower+1])
	}
	if err := unix.Mount("overlay", target, "overlay", 0, options); err != nil {
		return fmt.Errorf("mount the image "+
			"(the data directory must be on a file system that overlayfs can write to, such as ext4 or XFS): %w", err)
	}
	return nil
}
