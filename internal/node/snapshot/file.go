//go:build linux

package snapshot

import (
	"errors"
	"io"
	"iter"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

// batchOfNames is how many of a directory's names are sorted at once. A larger directory is read several times.
var batchOfNames = 200_000

// file is a file of any type. Its descriptor only points at it, so a device or a pipe is not opened.
type file struct {
	fd   int
	name string
	stat unix.Stat_t
}

func openFile(parent int, name string) (f *file, err error) {
	f = &file{name: name}
	if f.fd, err = unix.Openat(parent, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err != nil {
		return nil, err
	}
	if err := unix.Fstat(f.fd, &f.stat); err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (f *file) close() { _ = unix.Close(f.fd) }

// open is for a regular file or a directory.
func (f *file) open() (*os.File, error) {
	fd, err := unix.Open(filesystem.PathOf(f.fd), unix.O_RDONLY|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), f.name), nil
}

// stampsEveryChange reports whether the file system sets a file's times at the first store to a clean mapped page.
func (f *file) stampsEveryChange() bool {
	var system unix.Statfs_t
	return unix.Fstatfs(f.fd, &system) == nil &&
		slices.Contains([]uint32{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC}, uint32(system.Type))
}

func (f *file) entry(action archive.Action, depth int) (e archive.Entry, err error) {
	s := &f.stat
	e = archive.Entry{Action: action, Depth: depth, Mode: s.Mode, User: s.Uid, Group: s.Gid, Modified: time.Unix(s.Mtim.Unix())}
	if depth > 0 {
		e.Name = f.name
	}
	switch s.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		e.Size = s.Size
	case unix.S_IFCHR, unix.S_IFBLK:
		e.Device = s.Rdev
	case unix.S_IFLNK:
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(f.fd, "", target)
		if err != nil {
			return e, err
		}
		e.Target = string(target[:n])
	}
	e.Attributes, err = attributes(filesystem.PathOf(f.fd))
	return e, err
}

func attributes(path string) (all []archive.Attribute, err error) {
	names, err := attributeNames(path)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		value, err := filesystem.Attribute(path, name)
		if errors.Is(err, unix.ENODATA) { // it has just been removed
			continue
		} else if err != nil {
			return nil, err
		}
		all = append(all, archive.Attribute{Name: name, Value: value})
	}
	return all, nil
}

// attributeNames leaves out SELinux's label, which each machine gives for itself.
func attributeNames(path string) ([]string, error) {
	names, err := filesystem.AttributeNames(path)
	return slices.DeleteFunc(names, func(name string) bool { return name == "security.selinux" }), err
}

// names yields those in a directory, in order.
func (f *file) names() iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for after, more := "", true; more; {
			batch, cut, err := f.namesAfter(after)
			if err != nil {
				yield("", err)
				return
			}
			for _, after = range batch {
				if !yield(after, nil) {
					return
				}
			}
			more = cut
		}
	}
}

// namesAfter returns the first names that sort after one, and whether there are more.
func (f *file) namesAfter(after string) (batch []string, cut bool, err error) {
	dir, err := f.open()
	if err != nil {
		return nil, false, err
	}
	defer dir.Close()
	limit := "" // once the batch is cut, its last name
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(1024)
		batch = append(batch, slices.DeleteFunc(names, func(name string) bool { return name <= after || cut && name > limit })...)
		if len(batch) > 2*batchOfNames {
			slices.Sort(batch)
			batch, limit, cut = batch[:batchOfNames], batch[batchOfNames-1], true
		}
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, unix.ENOENT) { // the second is for a directory that has been removed
		return nil, false, err
	}
	slices.Sort(batch)
	return slices.Compact(batch), cut, nil // a file that is renamed meanwhile may be listed twice
}
