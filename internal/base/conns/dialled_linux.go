package conns

import (
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// originalDestination asks the kernel where an IPv4 connection was going before it was translated.
func originalDestination(conn tcp) (address netip.Addr) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return address
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // A connection that is closed has no address.
			// The answer is a sockaddr_in, which this is the size of.
			if name, err := unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST); err == nil {
				address = netip.AddrFrom4([4]byte(name.Multiaddr[4:8]))
			}
		})
	}
	return address
}
