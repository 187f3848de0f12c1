//go:build linux

package snapshot

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

const (
	// treeName is that of the root, inside the private directory that a builder works in.
	treeName = "tree"
	pageSize = 4096
)

// builder carries out one pass's records, which an archive.Reader has checked. A
// name is always one step from a descriptor, and no link is followed.
type builder struct {
	room room
	home *os.File
	// open has the directories that the archive is in, and then perhaps a file.
	open []made
}

// made is a file that is to get its owner, mode and times once its content is there.
type made struct {
	archive.Entry
	*file
	content *os.File // of a regular file
}

func newBuilder(disk Disk) (*builder, error) {
	home, err := os.Open(disk.Dir)
	return &builder{room: room{Disk: disk}, home: home}, err
}

func (b *builder) close() error {
	err := b.leave(0)
	for _, m := range b.open {
		m.release()
	}
	return errors.Join(err, b.home.Close())
}

func (b *builder) path(name string) string {
	var parts []string
	for _, m := range b.open {
		parts = append(parts, m.Name)
	}
	return path.Join(append(parts, name)...)
}

func (b *builder) take(record archive.Record) (err error) {
	name := ""
	switch r := record.(type) {
	case archive.Entry:
		if err := b.leave(r.Depth); err != nil {
			return err
		}
		name, err = r.Name, b.place(r)
	case archive.Data:
		err = b.write(r)
	case archive.Hole:
		err = b.open[len(b.open)-1].erase(r.Offset, r.Length)
	}
	if err != nil {
		return inFile(b.path(name), err)
	}
	return nil
}

// leave finishes what is open at a depth and below.
func (b *builder) leave(depth int) error {
	for len(b.open) > depth {
		m := b.open[len(b.open)-1]
		b.open = b.open[:len(b.open)-1]
		err := m.finish()
		m.release()
		if err != nil {
			return inFile(b.path(m.Name), err)
		}
	}
	return nil
}

func (b *builder) place(e archive.Entry) (err error) {
	parent, name := int(b.home.Fd()), treeName
	if e.Depth > 0 {
		parent, name = b.open[e.Depth-1].fd, e.Name
	}
	if err := b.room.take(pageSize); err != nil {
		return err
	}
	if e.Action != archive.Update {
		if err := os.RemoveAll(filesystem.PathOf(parent) + "/" + name); err != nil {
			return err
		}
	}
	switch {
	case e.Action == archive.Remove:
		return nil
	case e.Action == archive.Link:
		return b.link(e)
	case e.Action == archive.Update:
	case e.Is(archive.TypeDir):
		err = unix.Mkdirat(parent, name, 0o700)
	case e.Is(archive.TypeSymlink):
		err = unix.Symlinkat(e.Target, parent, name)
	default:
		err = unix.Mknodat(parent, name, e.Mode&archive.TypeMask|0o600, int(e.Device))
	}
	if err != nil {
		return err
	}
	m := made{Entry: e}
	if m.file, err = openFile(parent, name); err != nil {
		return err
	}
	if m.stat.Mode&unix.S_IFMT != e.Mode&archive.TypeMask {
		err = errors.New("the backup takes it for a file of another type")
	} else if e.Is(archive.TypeRegular) {
		if m.content, err = os.OpenFile(filesystem.PathOf(m.fd), os.O_WRONLY, 0); err == nil {
			err = m.content.Truncate(e.Size)
		}
	}
	if err != nil {
		m.release()
		return err
	}
	b.open = append(b.open, m)
	return nil
}

func (b *builder) link(e archive.Entry) error {
	root, err := os.OpenRoot(filesystem.PathOf(b.open[0].fd))
	if err != nil {
		return err
	}
	return errors.Join(root.Link(e.Target, b.path(e.Name)), root.Close())
}

// write leaves a hole for each run of pages that are all zero.
func (b *builder) write(d archive.Data) error {
	if err := b.room.take(int64(len(d.Bytes))); err != nil {
		return err
	}
	m := b.open[len(b.open)-1]
	zeroAt := func(at int) bool { return isZero(d.Bytes[at:min(at+pageSize, len(d.Bytes))]) }
	for from, to := 0, 0; from < len(d.Bytes); from = to {
		zero := zeroAt(from)
		for to < len(d.Bytes) && zeroAt(to) == zero {
			to = min(to+pageSize, len(d.Bytes))
		}
		var err error
		if zero {
			err = m.erase(d.Offset+int64(from), int64(to-from))
		} else {
			_, err = m.content.WriteAt(d.Bytes[from:to], d.Offset+int64(from))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m made) erase(offset, length int64) error {
	if m.Action == archive.Create {
		return nil
	}
	return unix.Fallocate(int(m.content.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
}

// finish sets the owner first, since that clears capabilities and the set-user-ID bit.
func (m made) finish() error {
	self := filesystem.PathOf(m.fd)
	if err := unix.Fchownat(m.fd, "", int(m.User), int(m.Group), unix.AT_EMPTY_PATH); err != nil {
		return fmt.Errorf("set the owner: %w", err)
	}
	present, err := attributeNames(self) // from an earlier pass, or a directory's default ACL
	for _, name := range present {
		if !slices.ContainsFunc(m.Attributes, func(a archive.Attribute) bool { return a.Name == name }) {
			err = errors.Join(err, unix.Removexattr(self, name))
		}
	}
	if err != nil {
		return fmt.Errorf("clear the extended attributes: %w", err)
	}
	for _, a := range m.Attributes {
		if err := unix.Setxattr(self, a.Name, []byte(a.Value), 0); err != nil {
			return fmt.Errorf("set the extended attribute %q: %w", a.Name, err)
		}
	}
	if !m.Is(archive.TypeSymlink) {
		if err := unix.Chmod(self, m.Mode&^archive.TypeMask); err != nil {
			return fmt.Errorf("set the mode: %w", err)
		}
	}
	modified, err := unix.TimeToTimespec(m.Modified)
	if err != nil {
		return err
	}
	return unix.UtimesNano(self, []unix.Timespec{modified, modified})
}

func (m made) release() {
	m.close()
	if m.content != nil {
		_ = m.content.Close() // the sync before a commit reports what could not be written
	}
}
