//go:build linux

package snapshot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
)

// stagingSuffix ends the hidden name of the directory in which a tree is made.
const stagingSuffix = ".restoring"

// Staging makes the trees of an archive beside the directories that they are to
// become, and changes none of those until Commit. Close must follow.
type Staging struct {
	// Place returns the absolute path for a tree, or "" to pass it over. It is asked once for each.
	Place func(archive.Tree) string
	// Reserve is how many bytes must stay free on each disk.
	Reserve int64

	trees   map[archive.Tree]*staged // nil for those that are passed over
	order   []*staged
	builder *builder
	// parents are the directories that it had to make.
	parents []string
	disks   []*os.File
}

type staged struct {
	// home is the private directory in which the tree is made.
	target, home string
	whole        bool
}

// Take is given every record, in order.
func (s *Staging) Take(record archive.Record) error {
	switch record.(type) {
	case archive.Entry, archive.Data, archive.Hole:
		if s.builder == nil {
			return nil
		}
		return s.builder.take(record)
	}
	if err := s.endPass(); err != nil {
		return err
	}
	switch r := record.(type) {
	case archive.Tree:
		return s.beginPass(r)
	case archive.Whole:
		if t := s.trees[r.Tree]; t != nil {
			t.whole = true
			_, err := os.Lstat(filepath.Join(t.home, treeName))
			return err
		}
	}
	return nil
}

func (s *Staging) beginPass(tree archive.Tree) (err error) {
	t, seen := s.trees[tree]
	if !seen {
		if target := s.Place(tree); target != "" {
			if t, err = s.prepare(target); err != nil {
				return err
			}
		}
		if s.trees == nil {
			s.trees = map[archive.Tree]*staged{}
		}
		s.trees[tree] = t
	}
	if t == nil {
		return nil
	}
	t.whole = false
	b, err := newBuilder(Disk{t.home, s.Reserve})
	if err == nil {
		s.builder = b
	}
	return err
}

func (s *Staging) endPass() error {
	b := s.builder
	if b == nil {
		return nil
	}
	s.builder = nil
	return b.close()
}

func (s *Staging) prepare(target string) (*staged, error) {
	if resolved, err := filepath.EvalSymlinks(target); err == nil {
		target = resolved
	}
	parent := filepath.Dir(target)
	var own, outer unix.Stat_t
	if unix.Stat(target, &own) == nil && unix.Stat(parent, &outer) == nil && (own.Dev != outer.Dev || own.Ino == outer.Ino) {
		return nil, fmt.Errorf("%s is a mount point, and cannot be replaced in one step", target)
	}
	if err := s.makeParent(parent); err != nil {
		return nil, err
	}
	parent, err := filepath.EvalSymlinks(parent)
	if err != nil {
		return nil, err
	}
	t := &staged{target: target, home: filepath.Join(parent, "."+filepath.Base(target)+stagingSuffix)}
	if err := volumes.RemoveAll(t.home); err != nil {
		return nil, err
	}
	s.order = append(s.order, t)
	if err := os.Mkdir(t.home, 0o700); err != nil {
		return nil, err
	}
	return t, s.watch(parent)
}

func (s *Staging) makeParent(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := s.makeParent(filepath.Dir(dir)); err != nil {
		return err
	}
	s.parents = append(s.parents, dir)
	return os.Mkdir(dir, 0o700)
}

// watch opens a parent before anything is written there, since a sync reports only the failures that follow that.
func (s *Staging) watch(parent string) error {
	if slices.ContainsFunc(s.disks, func(f *os.File) bool { return f.Name() == parent }) {
		return nil
	}
	dir, err := os.Open(parent)
	if err == nil {
		s.disks = append(s.disks, dir)
	}
	return err
}

// Has reports whether a tree has been made, and is whole.
func (s *Staging) Has(tree archive.Tree) bool { return s.trees[tree] != nil && s.trees[tree].whole }

// Sync has what is staged outlast a power cut. It leaves Commit little to wait for.
func (s *Staging) Sync() error {
	err := s.endPass()
	for _, dir := range s.disks {
		err = errors.Join(err, unix.Syncfs(int(dir.Fd())))
	}
	return err
}

// Commit puts each whole tree in its place, in one step. It follows Sync, and only a complete archive.
func (s *Staging) Commit() (err error) {
	for _, t := range s.order {
		if !t.whole {
			continue
		}
		tree := filepath.Join(t.home, treeName)
		err := unix.Renameat2(unix.AT_FDCWD, tree, unix.AT_FDCWD, t.target, unix.RENAME_EXCHANGE)
		if errors.Is(err, unix.ENOENT) {
			err = unix.Rename(tree, t.target)
		}
		if err != nil {
			return fmt.Errorf("replace %s: %w", t.target, err)
		}
	}
	for _, dir := range s.disks {
		err = errors.Join(err, dir.Sync())
	}
	return err
}

// Close removes what was not committed, and what a commit replaced.
func (s *Staging) Close() (err error) {
	_ = s.endPass() // nothing of it is kept
	for _, t := range s.order {
		err = errors.Join(err, volumes.RemoveAll(t.home))
	}
	for _, dir := range s.disks {
		_ = dir.Close()
	}
	for _, dir := range slices.Backward(s.parents) {
		_ = unix.Rmdir(dir) // it stays if a commit has put something there
	}
	return err
}

// Sweep removes what a Staging that was killed has left in a directory.
func Sweep(dir string) (err error) {
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil // then nothing was left
	}
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if name := e.Name(); name[0] == '.' && filepath.Ext(name) == stagingSuffix {
			err = errors.Join(err, volumes.RemoveAll(filepath.Join(dir, name)))
		}
	}
	return err
}
