//go:build linux

package network

import (
	"encoding/binary"
	"fmt"
	"os"

	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// sockets lists the TCP sockets of one network namespace.
type sockets struct{ conn *mdnetlink.Conn }

// openSockets looks into the namespace pinned at the path, or with an empty
// path into the machine's own.
func openSockets(namespace string) (sockets, error) {
	var cfg mdnetlink.Config
	if namespace != "" {
		f, err := os.Open(namespace)
		if err != nil {
			return sockets{}, err
		}
		defer func() { _ = f.Close() }()
		cfg.NetNS = int(f.Fd())
	}
	conn, err := mdnetlink.Dial(unix.NETLINK_SOCK_DIAG, &cfg)
	return sockets{conn}, err
}

const (
	listening = 1 << unix.BPF_TCP_LISTEN
	// unfinished are the states in which a client may still be owed bytes.
	unfinished = 1<<unix.BPF_TCP_SYN_RECV | 1<<unix.BPF_TCP_ESTABLISHED | 1<<unix.BPF_TCP_CLOSE_WAIT |
		1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_LAST_ACK | 1<<unix.BPF_TCP_CLOSING
)

// ports returns the local ports of the sockets in the given states, but for
// connections that stay inside the namespace.
func (s sockets) ports(states uint32) (map[uint16]bool, error) {
	const requestSize, replySize = 56, 72 // struct inet_diag_req_v2 and inet_diag_msg
	ports := map[uint16]bool{}
	// A server that listens on both families has IPv6 sockets for IPv4 clients.
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		request := make([]byte, requestSize)
		request[0], request[1] = family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(request[4:], states)
		replies, err := s.conn.Execute(mdnetlink.Message{
			Header: mdnetlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: mdnetlink.Request | mdnetlink.Dump},
			Data:   request,
		})
		if err != nil {
			return nil, fmt.Errorf("list sockets: %w", err)
		}
		for _, r := range replies {
			if len(r.Data) < replySize {
				continue
			}
			port, remote := binary.BigEndian.Uint16(r.Data[4:]), r.Data[24:40]
			if family == unix.AF_INET {
				remote = remote[:4]
			}
			if !toAddr(remote).IsLoopback() {
				ports[port] = true
			}
		}
	}
	return ports, nil
}
