//go:build linux

package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// MountMemory mounts a tmpfs on dir, which it creates, unless one is there.
func MountMemory(dir, options string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	var inner, outer unix.Stat_t
	if err := errors.Join(unix.Stat(dir, &inner), unix.Stat(filepath.Dir(dir), &outer)); err != nil || inner.Dev != outer.Dev {
		return err
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", dir, err)
	}
	return nil
}

// Bind mounts a file or a directory at target, which it creates.
func Bind(source, target string) error {
	if err := MakeMountPoint(source, target); err != nil {
		return err
	}
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

// MakeMountPoint creates a directory or an empty file, whichever source can be mounted on.
func MakeMountPoint(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		return os.MkdirAll(target, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	f, err := os.OpenFile(target, os.O_RDONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	return f.Close()
}

// RemoveAll removes paths and all below them. It first unmounts whatever is
// mounted there, so it never deletes a file that lives elsewhere. The paths
// must be absolute and hold no symbolic link.
func RemoveAll(paths ...string) error {
	paths = slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		_, err := os.Lstat(path)
		return errors.Is(err, fs.ErrNotExist)
	})
	for len(paths) > 0 {
		table, err := os.ReadFile("/proc/self/mountinfo")
		if err != nil {
			return err
		}
		points := mountsUnder(string(table), paths)
		if len(points) == 0 {
			break
		}
		for _, point := range points { // or an unmount inside a bind mount would reach its source too
			_ = unix.Mount("", point, "", unix.MS_PRIVATE, "")
		}
		progress := false
		for _, point := range slices.Backward(points) {
			if err = unix.Unmount(point, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err == nil {
				progress = true
			}
		}
		if !progress {
			return fmt.Errorf("unmount %s: %w", points[0], err)
		}
	}
	var err error
	for _, path := range paths {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

// mountsUnder returns the mount points at or below any of dirs, given /proc/self/mountinfo.
func mountsUnder(table string, dirs []string) (points []string) {
	for line := range strings.Lines(table) {
		fields := strings.SplitN(line, " ", 6)
		if len(fields) < 6 {
			continue
		}
		point := fields[4]
		if strings.Contains(point, `\`) {
			point = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace(point)
		}
		if slices.ContainsFunc(dirs, func(dir string) bool {
			rest, ok := strings.CutPrefix(point, dir)
			return ok && (rest == "" || rest[0] == '/')
		}) {
			points = append(points, point)
		}
	}
	return points
}
