//go:build linux

// Package process runs the edge, a node's proxy and DNS server, as a process that
// outlives the agent. It is the agent's own executable under another name.
//
// The agent opens the listening sockets and shares them with the edge, and an edge
// shares them with the next agent. So they stay open while either is alive, and
// whoever connects during a restart waits in the kernel's queue.
//
// An agent that finds an edge of another executable starts its own on the same sockets,
// and then retires the old one, which accepts no more and finishes what it has.
// Different versions therefore meet: messages may gain fields, but never change their meaning.
package process

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// The files of a node's directory.
const (
	// socketPattern is for the socket on which an edge awaits agents, with its PID for the star.
	socketPattern = "edge-*.sock"
	crashLog      = "edge.log"
	accessLog     = "access.log"
)

// patience is how long either side waits for the other before it gives it up.
const patience = 30 * time.Second

// A role is what a listening socket is for.
type role string

const (
	roleHTTP   role = "http"
	roleHTTPS  role = "https"
	roleDNSUDP role = "dns-udp"
	roleDNSTCP role = "dns-tcp"

	maxSockets = 250 // the kernel passes few more in one message
)

// roleOf returns the role of an entrance's socket. Those of other ports than 80 and 443 are like "https:8443".
func roleOf(e table.Entrance) role {
	r := roleHTTP
	if e.TLS {
		r = roleHTTPS
	}
	if usual, _ := r.entrance(); usual != e {
		r += role(fmt.Sprint(":", e.Port))
	}
	return r
}

// entrance reverses roleOf. It reports false for the roles of DNS.
func (r role) entrance() (e table.Entrance, ok bool) {
	scheme, port, _ := strings.Cut(string(r), ":")
	e = table.Entrance{Port: table.HTTPPort}
	if role(scheme) == roleHTTPS {
		e = table.Entrance{Port: table.HTTPSPort, TLS: true}
	}
	if number, err := strconv.ParseUint(port, 10, 16); err == nil {
		e.Port = uint16(number)
	}
	return e, role(scheme) == roleHTTP || e.TLS
}

// A request goes from an agent to an edge, which carries out its fields in order, and then replies with its ID.
type request struct {
	ID       uint64
	Settings *settings     `json:",omitempty"`
	Update   *table.Update `json:",omitempty"`
	// Sockets names all that the edge is to listen on. They come with the message.
	Sockets []role `json:",omitempty"`
	Retire  bool   `json:",omitempty"`
	Count   bool   `json:",omitempty"`
	// TakeServed asks for the requests that have ended since it was last sent.
	TakeServed bool `json:",omitempty"`
	// Measure asks for the Period of Subjects. With none, the edge stops measuring.
	Measure  bool              `json:",omitempty"`
	Subjects []traffic.Subject `json:",omitempty"`
	// Drain holds up the reply until no request is with the pod at that address. Later requests do not wait for it.
	Drain netip.Addr `json:",omitzero"`
}

type settings struct {
	// Pods is the range of the addresses that may use DNS.
	Pods           netip.Prefix
	TrustedProxies []netip.Prefix
	Debug          bool
}

// A reply with no ID is the greeting, a report, or a line of the edge's log.
type reply struct {
	ID       uint64           `json:",omitempty"`
	Greeting *greeting        `json:",omitempty"`
	Counts   []traffic.Counts `json:",omitempty"`
	Period   traffic.Period   `json:",omitzero"`
	Served   traffic.Served   `json:",omitzero"`
	Report   *traffic.Report  `json:",omitempty"`
	Log      json.RawMessage  `json:",omitempty"`
}

// A greeting opens each connection.
type greeting struct {
	Executable fileID
	Retiring   bool
	// Sockets come with the message, and then OtherPorts. An agent that knows no ports but
	// 80 and 443 must not take those, since its edge would serve every host on them.
	Sockets    []role
	OtherPorts []role `json:",omitempty"`
}

// A fileID tells a file or a socket from every other that is open.
type fileID struct{ Device, Inode uint64 }

func idOf(fd int) fileID {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)                 // It fails only for a descriptor that is closed.
	return fileID{uint64(stat.Dev), stat.Ino} //nolint:unconvert // The type differs between architectures.
}

const executable = "/proc/self/exe"

func executableID() (fileID, error) {
	fd, err := unix.Open(executable, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return fileID{}, &os.PathError{Op: "open", Path: executable, Err: err}
	}
	return idOf(fd), unix.Close(fd)
}

// A link carries JSON values, and sockets with them, between an agent and an edge.
type link struct {
	conn    *net.UnixConn
	sending sync.Mutex

	// One goroutine receives.
	in      *json.Decoder
	arrived []int
}

func newLink(conn *net.UnixConn) *link {
	l := &link{conn: conn}
	l.in = json.NewDecoder(l)
	return l
}

func (l *link) send(message any, sockets ...int) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	var rights []byte
	if len(sockets) > 0 {
		rights = unix.UnixRights(sockets...)
	}
	l.sending.Lock()
	defer l.sending.Unlock()
	_ = l.conn.SetWriteDeadline(time.Now().Add(patience)) // It fails only if the write will.
	n, _, err := l.conn.WriteMsgUnix(data, rights, nil)
	if err == nil && n < len(data) {
		_, err = l.conn.Write(data[n:])
	}
	return err
}

func (l *link) Read(p []byte) (int, error) {
	control := make([]byte, unix.CmsgSpace(4*maxSockets))
	n, controlSize, _, _, err := l.conn.ReadMsgUnix(p, control)
	if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlSize])
	for i := range messages {
		fds, rightsErr := unix.ParseUnixRights(&messages[i])
		l.arrived, err = append(l.arrived, fds...), errors.Join(err, rightsErr)
	}
	if n == 0 {
		return 0, io.EOF
	}
	return n, err
}

// take returns the sockets that came with the message last received. The caller closes them.
func (l *link) take(roles []role) (map[role]int, error) {
	if len(roles) > len(l.arrived) {
		return nil, fmt.Errorf("%d sockets were sent, and %d arrived", len(roles), len(l.arrived))
	}
	sockets := map[role]int{}
	for i, r := range roles {
		sockets[r] = l.arrived[i]
	}
	l.arrived = l.arrived[len(roles):]
	return sockets, nil
}

func (l *link) close() { _ = l.conn.Close() }

// withShortPath names a file of dir briefly enough to be a socket's address.
func withShortPath(dir, name string, use func(*net.UnixAddr) error) error {
	opened, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer opened.Close()
	return use(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", opened.Fd(), name)})
}
