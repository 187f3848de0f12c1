//go:build linux

package snapshot

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

// checkEvery is how many bytes may be written between two looks at the free room.
const checkEvery = 1 << 20

// ErrNoUnnamedFiles is from a file system such as NFS or FAT, before anything has been written.
var ErrNoUnnamedFiles = errors.New("the file system has no files without names")

// Disk is a directory to write in.
type Disk struct {
	Dir string
	// Reserve is how many bytes must stay free on its file system.
	Reserve int64
}

// room counts what is written to a disk, and refuses what would eat into its reserve.
type room struct {
	Disk
	allowed int64
}

func (r *room) take(bytes int64) error {
	r.allowed -= bytes
	if r.allowed >= 0 {
		return nil
	}
	free, err := filesystem.FreeBytes(r.Dir)
	if err != nil {
		return err
	}
	if free < r.Reserve+bytes+checkEvery {
		return fmt.Errorf("the disk of %s is too full to go on: it has %d MiB free", r.Dir, free>>20)
	}
	r.allowed = checkEvery
	return nil
}

// scratchFile has no name, and only grows.
type scratchFile struct {
	file *os.File
	room room
	size int64
}

func (d Disk) create() (*scratchFile, error) {
	file, err := createUnnamed(d.Dir)
	return &scratchFile{file: file, room: room{Disk: d}}, err
}

// Save replaces a file in the directory with what fill writes. The file has no name until it is
// complete, so a process that is killed leaves nothing.
func (d Disk) Save(name string, fill func(io.Writer) error) error {
	f, err := d.create()
	if errors.Is(err, unix.EOPNOTSUPP) {
		return ErrNoUnnamedFiles
	} else if err != nil {
		return err
	}
	defer f.Close()
	if err := fill(f); err != nil {
		return err
	}
	if err := f.file.Sync(); err != nil {
		return err
	}
	temporary, path := filepath.Join(d.Dir, "."+name+"."+rand.Text()), filepath.Join(d.Dir, name)
	if err := unix.Linkat(unix.AT_FDCWD, filesystem.PathOf(f.file.Fd()), unix.AT_FDCWD, temporary, unix.AT_SYMLINK_FOLLOW); err != nil {
		return &os.PathError{Op: "link", Path: temporary, Err: err}
	}
	defer os.Remove(temporary)
	defer atomicfile.SyncName(path)
	return os.Rename(temporary, path)
}

func createUnnamed(dir string) (*os.File, error) {
	return os.OpenFile(dir, unix.O_TMPFILE|os.O_RDWR, 0o600)
}

func (f *scratchFile) Write(data []byte) (int, error) {
	if err := f.room.take(int64(len(data))); err != nil {
		return 0, err
	}
	n, err := f.file.Write(data)
	f.size += int64(n)
	return n, err
}

func (f *scratchFile) ReadAt(data []byte, offset int64) (int, error) {
	return f.file.ReadAt(data, offset)
}
func (f *scratchFile) Close() error { return f.file.Close() }
