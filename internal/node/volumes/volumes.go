//go:build linux

// Package volumes makes pods' volumes on a Linux machine.
package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/node/filesystem"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// Source is where a volume is on the machine.
type Source struct {
	Path     string
	ReadOnly bool
	// Projected means that the node writes its files.
	Projected bool
	// Provisioned means that it is the directory of a claim.
	Provisioned bool `json:",omitempty"`
}

// Missing returns the error for a volume that is no longer at its path.
func (s Source) Missing() error {
	if !s.Provisioned {
		return fmt.Errorf("%s %w", s.Path, runtime.ErrVolumeMissing)
	}
	return fmt.Errorf("the volume's directory %s %w: restore it or mount its disk, or start with no data by running mkdir -p -m 777 %[1]q",
		s.Path, runtime.ErrVolumeMissing)
}

// Places says where the volumes of one pod go.
type Places struct {
	// Disk and Memory are directories of the pod's own.
	Disk, Memory string
	// Provisioned is the node's directory of provisioned volumes.
	Provisioned string
}

// SetUp prepares a volume. It can be repeated, which updates a volume's files.
func (p Places) SetUp(pod *corev1.Pod, v runtime.Volume) (src Source, err error) {
	security := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	src.ReadOnly = v.ReadOnly
	switch {
	case v.Files != nil:
		src.Path, src.Projected = filepath.Join(p.Memory, v.Name), true
		return src, writeFiles(src.Path, v.Files, owner{user: soleUser(pod), group: security.FSGroup})
	case v.EmptyDir != nil:
		src.Path = filepath.Join(p.Disk, v.Name)
		err = emptyDir(src.Path, v.EmptyDir)
	case v.Provisioned:
		src.Path, src.Provisioned = v.HostPath.Path, true
		err = p.provisioned(src, v.Unused)
	default:
		src.Path = v.HostPath.Path
		err = hostPath(src.Path, ptr.Deref(v.HostPath.Type, corev1.HostPathUnset))
	}
	if err == nil && security.FSGroup != nil && !v.ReadOnly && (v.EmptyDir != nil || v.Local) {
		always := ptr.Deref(security.FSGroupChangePolicy, corev1.FSGroupChangeAlways) == corev1.FSGroupChangeAlways
		err = giveToGroup(src.Path, int(*security.FSGroup), always)
	}
	return src, err
}

// provisioned makes the directory of a volume that has never been used. Any other
// must be there: a database that is given an empty one starts afresh.
func (p Places) provisioned(src Source, unused bool) error {
	if err := checkProvisioned(p.Provisioned, src.Path); err != nil {
		return err
	}
	if _, err := os.Stat(src.Path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if !unused {
		return src.Missing()
	}
	if err := makeShared(src.Path); err != nil {
		return err
	}
	// It must outlast a power cut, as the record of its use will.
	return errors.Join(filesystem.SyncDir(src.Path), filesystem.SyncDir(p.Provisioned), filesystem.SyncDir(filepath.Dir(p.Provisioned)))
}

// RemoveProvisioned erases a provisioned volume.
func RemoveProvisioned(root, path string) error {
	if err := checkProvisioned(root, path); err != nil {
		return err
	}
	return RemoveAll(path+".seeding", path+".seed", path)
}

// checkProvisioned keeps an edited PersistentVolume from naming any other directory.
func checkProvisioned(root, path string) error {
	if path != filepath.Clean(path) || filepath.Dir(path) != root {
		return fmt.Errorf("%q is not one of the volumes in %s", path, root)
	}
	return nil
}

// makeShared creates a directory that any user can write to, unless it exists.
func makeShared(dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return err
	}
	err := os.Mkdir(dir, 0o777)
	if err == nil {
		return os.Chmod(dir, 0o777)
	} else if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

func emptyDir(dir string, spec *corev1.EmptyDirVolumeSource) error {
	switch spec.Medium {
	case corev1.StorageMediumDefault:
		return makeShared(dir)
	case corev1.StorageMediumMemory:
		options := "mode=1777"
		if limit := spec.SizeLimit; limit != nil && limit.Sign() > 0 {
			options += fmt.Sprint(",size=", limit.Value())
		}
		return MountMemory(dir, options)
	}
	return fmt.Errorf("this node does not support the medium %q", spec.Medium)
}

func hostPath(path string, kind corev1.HostPathType) error {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		switch kind {
		case corev1.HostPathUnset, corev1.HostPathDirectoryOrCreate:
			return os.MkdirAll(path, 0o755)
		case corev1.HostPathFileOrCreate:
			return os.WriteFile(path, nil, 0o644)
		}
	}
	want, checked := map[corev1.HostPathType]struct {
		mode fs.FileMode
		name string
	}{
		corev1.HostPathDirectory: {fs.ModeDir, "directory"}, corev1.HostPathDirectoryOrCreate: {fs.ModeDir, "directory"},
		corev1.HostPathFile: {0, "file"}, corev1.HostPathFileOrCreate: {0, "file"},
		corev1.HostPathSocket:   {fs.ModeSocket, "socket file"},
		corev1.HostPathCharDev:  {fs.ModeDevice | fs.ModeCharDevice, "character device"},
		corev1.HostPathBlockDev: {fs.ModeDevice, "block device"},
	}[kind]
	if checked && (err != nil || info.Mode().Type() != want.mode) {
		return fmt.Errorf("hostPath type check failed: %s is not a %s", path, want.name)
	}
	return err
}

// giveToGroup lets a group read and write all of a volume. Another pod may be
// changing the volume meanwhile, so no step follows a link out of it.
func giveToGroup(dir string, group int, always bool) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return fs.WalkDir(root.FS(), ".", func(name string, e fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = root.Lstat(name)
		}
		if err != nil {
			return ignoreMissing(err)
		}
		mode := info.Mode() | 0o660
		if e.IsDir() {
			mode |= fs.ModeSetgid | 0o110
		}
		if int(info.Sys().(*syscall.Stat_t).Gid) == group && mode == info.Mode() {
			if name == "." && !always {
				return fs.SkipAll
			}
			return nil
		}
		if err = root.Lchown(name, -1, group); err == nil && e.Type() != fs.ModeSymlink {
			err = root.Chmod(name, mode)
		}
		return ignoreMissing(err)
	})
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// BindSubPath mounts a path inside a volume at target, which it creates. A
// missing path becomes a directory. What is mounted is the very file that was
// checked to be inside, whatever the pod does to the volume meanwhile.
func BindSubPath(volume, subPath, target string) error {
	outside := fmt.Errorf("subPath %q leads outside its volume", subPath)
	if !filepath.IsLocal(subPath) {
		return outside
	}
	dir, err := os.Open(volume)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_MAGICLINKS}
	open := func() (fd int, err error) {
		for err = unix.EAGAIN; errors.Is(err, unix.EAGAIN); { // a mount or a rename anywhere interrupts a ".."
			fd, err = unix.Openat2(int(dir.Fd()), subPath, how)
		}
		return fd, err
	}
	fd, err := open()
	if errors.Is(err, unix.ENOENT) {
		if err = makeSubPath(volume, filepath.Clean(subPath)); err == nil {
			fd, err = open()
		} else if errors.Is(err, unix.EROFS) {
			return fmt.Errorf("subPath %q does not exist in its volume, which is read-only", subPath)
		}
	}
	if errors.Is(err, unix.EXDEV) {
		return outside
	} else if err != nil {
		return fmt.Errorf("subPath %q: %w", subPath, err)
	}
	defer func() { _ = unix.Close(fd) }()
	return Bind(filesystem.PathOf(fd), target)
}

// makeSubPath creates directories with the mode of the volume's own.
func makeSubPath(volume, subPath string) error {
	root, err := os.OpenRoot(volume)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	top, err := root.Stat(".")
	if err != nil {
		return err
	}
	for i := range len(subPath) + 1 {
		if i < len(subPath) && subPath[i] != '/' {
			continue
		}
		if err = root.Mkdir(subPath[:i], 0o700); err == nil {
			err = root.Chmod(subPath[:i], top.Mode())
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}
