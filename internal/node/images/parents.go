//go:build linux

package images

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

// A layer may list tmp/x without tmp. Unpacking makes up that implied parent,
// with mode 0755 and for root, and overlayfs would show it in place of the real
// tmp of a layer below. The layer cannot be corrected, since images with other
// layers below share it. So each image has one more directory on top, which
// holds nothing but such parents, as they were last listed.

const (
	impliedAttribute = "trusted.wherry.implied"
	opaqueAttribute  = "trusted.overlay.opaque"
)

// LowerDirs returns the directories that overlayfs joins into an image's file
// system, lowest first. The caller must hold the image.
func (s *Store) LowerDirs(image Image) ([]string, error) {
	var dirs []string
	for _, layer := range image.Layers {
		dirs = append(dirs, s.LayerDir(layer))
	}
	if len(dirs) < 2 {
		return dirs, nil
	}
	parents := filepath.Join(s.dir, "parents", image.ID)
	entries, err := os.ReadDir(parents)
	if errors.Is(err, fs.ErrNotExist) {
		if err = s.makeParents(parents, dirs); err == nil {
			entries, err = os.ReadDir(parents)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("restore the parent directories of image %.12s: %w", image.ID, err)
	}
	if len(entries) > 0 {
		dirs = append(dirs, parents)
	}
	return dirs, nil
}

func (s *Store) makeParents(target string, layers []string) error {
	w, err := s.begin("")
	if err != nil {
		return err
	}
	defer w.end()
	root := &directory{}
	for _, layer := range layers {
		if err := root.overlay(layer); err != nil {
			return err
		}
	}
	dir := filepath.Join(w.dir, "parents")
	if err := errors.Join(os.Mkdir(dir, 0o755), os.MkdirAll(filepath.Dir(target), 0o700)); err != nil {
		return err
	}
	if root.prune() {
		if err := errors.Join(root.writeChildren(dir), filesystem.SyncAll(dir)); err != nil {
			return err
		}
	}
	if err := os.Rename(dir, target); !errors.Is(err, fs.ErrExist) { // another container may have been first
		return err
	}
	return nil
}

// directory is a directory of an image, as the layers so far make it.
type directory struct {
	// source is the copy that has the right mode and owner, and top the one that overlayfs shows.
	source, top string
	children    map[string]*directory
}

// overlay puts a layer's copy of d on top.
func (d *directory) overlay(path string) error {
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	if d.children == nil {
		d.children = map[string]*directory{}
	}
	for _, e := range entries {
		inner := filepath.Join(path, e.Name())
		if !e.IsDir() || len(inner) >= unix.PathMax { // a file or a whiteout hides the directories below it
			delete(d.children, e.Name())
			continue
		}
		child := d.children[e.Name()]
		if child == nil {
			child = &directory{source: inner}
			d.children[e.Name()] = child
		} else if !implied(inner) {
			child.source = inner
		}
		child.top = inner
		if attribute(inner, opaqueAttribute) == "y" {
			clear(child.children)
		}
		if err := child.overlay(inner); err != nil {
			return err
		}
	}
	return nil
}

// prune keeps only the directories that overlayfs would show wrongly, and their
// ancestors. It reports whether d is one of those.
func (d *directory) prune() bool {
	for name, child := range d.children {
		if !child.prune() {
			delete(d.children, name)
		}
	}
	if len(d.children) > 0 || d.source == d.top {
		return len(d.children) > 0
	}
	var want, shown unix.Stat_t
	err := errors.Join(unix.Lstat(d.source, &want), unix.Lstat(d.top, &shown))
	return err != nil || want.Mode != shown.Mode || want.Uid != shown.Uid || want.Gid != shown.Gid || len(attributeNames(d.source)) > 0
}

func (d *directory) writeChildren(dir string) error {
	for name, child := range d.children {
		path := filepath.Join(dir, name)
		var want unix.Stat_t
		if err := errors.Join(unix.Lstat(child.source, &want), os.Mkdir(path, 0o700)); err != nil {
			return err
		}
		if err := child.writeChildren(path); err != nil { // first, or they would inherit a default ACL
			return err
		}
		err := os.Chown(path, int(want.Uid), int(want.Gid))
		for _, name := range attributeNames(child.source) {
			err = errors.Join(err, unix.Lsetxattr(path, name, []byte(attribute(child.source, name)), 0))
		}
		err = errors.Join(err, unix.Chmod(path, want.Mode&0o7777), unix.UtimesNano(path, []unix.Timespec{want.Atim, want.Mtim}))
		if err != nil {
			return err
		}
	}
	return nil
}

// implied reports whether unpacking made a directory up. One that the layer
// lists has the modification time that the layer gives it. Any other was last
// modified between its creation and its last change.
func implied(dir string) bool {
	if attribute(dir, impliedAttribute) != "" {
		return true
	}
	var s unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s) != nil {
		return false
	}
	if s.Mask&unix.STATX_BTIME == 0 {
		s.Btime = s.Ctime
	}
	at := func(t unix.StatxTimestamp) time.Time { return time.Unix(t.Sec, int64(t.Nsec)) }
	return s.Mode&0o7777 == 0o755 && s.Uid == 0 && !at(s.Mtime).Before(at(s.Btime)) && !at(s.Mtime).After(at(s.Ctime))
}

// markImplied labels the implied directories of a new layer, since a copy of the
// store does not keep the times that tell them apart. Older layers have no labels.
func markImplied(layer string) {
	_ = filepath.WalkDir(layer, func(path string, e fs.DirEntry, err error) error {
		if err == nil && e.IsDir() && implied(path) {
			_ = unix.Lsetxattr(path, impliedAttribute, []byte("y"), 0)
		}
		return nil
	})
}

// attribute returns an extended attribute of a directory, or "".
func attribute(dir, name string) string {
	value, _ := filesystem.Attribute(dir, name)
	return value
}

// attributeNames lists the extended attributes of a directory that are the image's, and not overlayfs's or the store's.
func attributeNames(dir string) []string {
	names, _ := filesystem.AttributeNames(dir)
	return slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, "trusted.") })
}
