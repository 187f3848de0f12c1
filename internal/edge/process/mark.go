//go:build linux

package process

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Mark is the packet mark of the proxy's connections, by which NetworkPolicies tell them from the rest of the node's.
const Mark = 0x2000

func mark(socket syscall.RawConn) (err error) {
	controlErr := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, Mark) })
	return errors.Join(controlErr, err)
}
