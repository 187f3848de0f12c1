//go:build linux

package oci

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// dirWatch reports changes in a directory, or in a cgroup.
type dirWatch struct {
	events *os.File
	stop   func() bool
}

// watchDir watches for the inotify events in mask, until ctx ends.
func watchDir(ctx context.Context, dir string, mask uint32) (*dirWatch, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("watch %s (is fs.inotify.max_user_instances too low?): %w", dir, err)
	}
	events := os.NewFile(uintptr(fd), dir)
	if _, err := unix.InotifyAddWatch(fd, dir, mask); err != nil {
		return nil, errors.Join(fmt.Errorf("watch %s: %w", dir, err), events.Close())
	}
	return &dirWatch{events, context.AfterFunc(ctx, func() { _ = events.Close() })}, nil
}

// next waits for a change, and reports false once there will be no more.
func (w *dirWatch) next() bool { return w.read() != nil }

// read waits for events, and returns them as the kernel encodes them, or nil once there will be no more.
func (w *dirWatch) read() []byte {
	events := make([]byte, 4096)
	n, err := w.events.Read(events)
	if err != nil {
		return nil
	}
	return events[:n]
}

// add watches one more directory, and returns the number by which remove ends that.
func (w *dirWatch) add(dir string, mask uint32) (number int, err error) {
	closed := w.control(func(fd int) { number, err = unix.InotifyAddWatch(fd, dir, mask) })
	return number, errors.Join(closed, err)
}

func (w *dirWatch) remove(number int) {
	_ = w.control(func(fd int) { _, _ = unix.InotifyRmWatch(fd, uint32(number)) }) // it has ended if its directory is gone
}

func (w *dirWatch) control(use func(fd int)) error {
	conn, err := w.events.SyscallConn()
	if err != nil {
		return err
	}
	return conn.Control(func(fd uintptr) { use(int(fd)) })
}

func (w *dirWatch) close() {
	w.stop()
	_ = w.events.Close()
}
