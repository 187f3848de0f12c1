//go:build linux

package process

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
)

var errGone = errors.New("the edge has ended")

// A peer is an agent's connection to one edge.
type peer struct {
	link    *link
	process *os.Process
	gone    chan struct{} // closed once the connection is

	// These belong to the keeper's loop.
	greeting greeting
	informed bool // it has the keeper's settings and table

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan reply
}

// findEdges returns a connection to each edge of a directory, with its process.
func findEdges(dir string) (peers []*peer, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if ours, _ := filepath.Match(socketPattern, entry.Name()); !ours {
			continue
		}
		p, dialErr := dial(dir, entry.Name())
		switch {
		case dialErr == nil:
			peers = append(peers, p)
		case errors.Is(dialErr, syscall.ECONNREFUSED):
			_ = os.Remove(filepath.Join(dir, entry.Name())) // Its edge was killed.
		case !errors.Is(dialErr, os.ErrNotExist):
			err = errors.Join(err, dialErr)
		}
	}
	return peers, err
}

func dial(dir, name string) (*peer, error) {
	var conn *net.UnixConn
	err := withShortPath(dir, name, func(address *net.UnixAddr) (err error) {
		conn, err = net.DialUnix("unix", nil, address)
		return err
	})
	if err != nil {
		return nil, err
	}
	var credentials *unix.Ucred
	raw, err := conn.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) { credentials, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	if err == nil && credentials.Pid <= 0 {
		err = errors.New("an edge of this data directory runs in another PID namespace")
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	process, _ := os.FindProcess(int(credentials.Pid)) // It cannot fail on Linux.
	return newPeer(conn, process), nil
}

// startEdge starts one that has yet to be given its sockets.
func startEdge(dir string) (*peer, error) {
	crashes, err := os.OpenFile(filepath.Join(dir, crashLog), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer crashes.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	far := os.NewFile(uintptr(pair[1]), "agent")
	defer far.Close()
	conn, err := fileConn(os.NewFile(uintptr(pair[0]), "edge"))
	if err != nil {
		return nil, err
	}
	process, err := os.StartProcess(executable, []string{processName, dir}, &os.ProcAttr{
		Dir: "/", Env: []string{}, Files: []*os.File{crashes, crashes, crashes, far}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return newPeer(conn, process), nil
}

func newPeer(conn *net.UnixConn, process *os.Process) *peer {
	return &peer{link: newLink(conn), process: process, gone: make(chan struct{}), waiting: map[uint64]chan reply{}}
}

// awaitGreeting returns the edge's sockets, which the caller closes.
func (p *peer) awaitGreeting() (map[role]int, error) {
	var first reply
	_ = p.link.conn.SetReadDeadline(time.Now().Add(patience)) // These fail only if the read will.
	err := p.link.in.Decode(&first)
	_ = p.link.conn.SetReadDeadline(time.Time{})
	if err != nil || first.Greeting == nil {
		return nil, fmt.Errorf("the edge did not answer: %w", err)
	}
	p.greeting = *first.Greeting
	return p.link.take(slices.Concat(p.greeting.Sockets, p.greeting.OtherPorts))
}

// listen hands out the edge's replies until the connection ends.
func (p *peer) listen(log *slog.Logger, report func(*traffic.Report)) {
	defer close(p.gone)
	for {
		var r reply
		if p.link.in.Decode(&r) != nil {
			return
		}
		if r.Report != nil {
			report(r.Report)
		}
		if r.Log != nil {
			relog(log, r.Log)
		}
		p.mu.Lock()
		if answer := p.waiting[r.ID]; answer != nil {
			answer <- r
		}
		p.mu.Unlock()
	}
}

// relog puts a line of the edge's log in the agent's.
func relog(log *slog.Logger, line json.RawMessage) {
	var head struct {
		Level slog.Level
		Msg   string
	}
	var fields map[string]any
	if json.Unmarshal(line, &head) != nil || json.Unmarshal(line, &fields) != nil {
		return
	}
	var attributes []any
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if key != slog.TimeKey && key != slog.LevelKey && key != slog.MessageKey {
			attributes = append(attributes, key, fields[key])
		}
	}
	log.Log(context.Background(), head.Level, head.Msg, attributes...)
}

// ask sends a request with its sockets, and waits for the reply.
func (p *peer) ask(ctx context.Context, req request, sockets ...int) (reply, error) {
	answer := make(chan reply, 1)
	p.mu.Lock()
	p.lastID++
	req.ID = p.lastID
	p.waiting[req.ID] = answer
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.waiting, req.ID)
	}()
	if err := p.link.send(req, sockets...); err != nil {
		return reply{}, err
	}
	select {
	case r := <-answer:
		return r, nil
	case <-p.gone:
		return reply{}, errGone
	case <-ctx.Done():
		return reply{}, ctx.Err()
	}
}

func (p *peer) ended() bool {
	select {
	case <-p.gone:
		return true
	default:
		return false
	}
}

// kill ends the edge, and returns once it has let go of its sockets.
func (p *peer) kill() {
	_ = p.process.Kill() // It may have ended already.
	_ = p.link.conn.SetReadDeadline(time.Now().Add(patience))
	for discard := make([]byte, 4096); ; {
		if _, err := p.link.conn.Read(discard); err != nil {
			break
		}
	}
	p.link.close()
	_, _ = p.process.Wait() // It is no child if an earlier agent started it.
}

// Reset ends every edge of a node's directory. The node must not be running.
func Reset(dir string) error {
	peers, err := findEdges(dir)
	for _, p := range peers {
		p.kill()
	}
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
