//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Sockets are files here, since importing net would have a hundred other
// packages initialised before this one.

// openSocket makes a stream socket, and binds or connects it to dir/name. That
// goes through a descriptor, as a socket's path must fit in 108 bytes.
func openSocket(dir, name string, attach func(fd int, address unix.Sockaddr) error) (*os.File, error) {
	d, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = d.Close() }()
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := attach(fd, &unix.SockaddrUnix{Name: fmt.Sprintf("/proc/self/fd/%d/%s", d.Fd(), name)}); err != nil {
		return nil, errors.Join(fmt.Errorf("%s/%s: %w", dir, name, err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

func listen(dir, name string) (*os.File, error) {
	_ = os.Remove(dir + "/" + name)
	return openSocket(dir, name, func(fd int, address unix.Sockaddr) error {
		return errors.Join(unix.Bind(fd, address), unix.Listen(fd, unix.SOMAXCONN))
	})
}

// whenReadable repeats a system call on f until it would not block.
func whenReadable(f *os.File, call func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		err = call(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(waitErr, err)
}

func accept(listener *os.File) (conn *os.File, err error) {
	err = whenReadable(listener, func(fd int) error {
		accepted, _, err := unix.Accept4(fd, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if err == nil {
			conn = os.NewFile(uintptr(accepted), "connection")
		}
		return err
	})
	return conn, err
}
