//go:build linux

package volumes

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	archive "github.com/moby/go-archive"
	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

// Seed fills an empty provisioned volume with a directory of an image, and gives it that directory's
// owner and mode, as Docker does. No two calls may overlap, and nothing may be running in the image.
//
// The copy is made beside the volume, out of every pod's reach, and moved in once it is whole.
// A move that was cut short is finished by the next call.
func Seed(volume, from string) error {
	partial, whole := volume+".seeding", volume+".seed"
	if _, err := os.Lstat(whole); errors.Is(err, fs.ErrNotExist) {
		info, err := os.Lstat(from)
		if err != nil || !info.IsDir() {
			return nil
		}
		if empty, err := isEmpty(volume); !empty {
			return err
		}
		if err := RemoveAll(partial); err != nil {
			return err
		}
		if err := archive.NewDefaultArchiver().CopyWithTar(from, partial); err != nil {
			return errors.Join(err, RemoveAll(partial))
		}
		if err := errors.Join(copyOwner(info, partial), filesystem.SyncAll(partial)); err != nil {
			return err
		}
		if err := os.Rename(partial, whole); err != nil {
			return err
		}
	}
	return moveInto(volume, whole)
}

func isEmpty(path string) (bool, error) {
	dir, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer func() { _ = dir.Close() }()
	if _, err = dir.Readdirnames(1); errors.Is(err, io.EOF) {
		return true, nil
	}
	return false, err
}

func copyOwner(of fs.FileInfo, to string) error {
	owner := of.Sys().(*syscall.Stat_t)
	return errors.Join(os.Chown(to, int(owner.Uid), int(owner.Gid)), os.Chmod(to, of.Mode()))
}

// moveInto leaves alone whatever another pod has put into the volume meanwhile.
func moveInto(volume, from string) error {
	info, err := os.Lstat(from)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	for _, e := range entries {
		source, target := filepath.Join(from, e.Name()), filepath.Join(volume, e.Name())
		err := unix.Renameat2(unix.AT_FDCWD, source, unix.AT_FDCWD, target, unix.RENAME_NOREPLACE)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if err := copyOwner(info, volume); err != nil {
		return err
	}
	return RemoveAll(from)
}
