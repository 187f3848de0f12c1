//go:build linux

package process

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/heap"
	"github.com/wherry-k8s/wherry/internal/base/memory"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/dns"
	"github.com/wherry-k8s/wherry/internal/edge/proxy"
)

const (
	processName = "wherry-edge"
	// firstAgent is the descriptor of the connection to the agent that started the edge.
	firstAgent = 3
	// retirementGrace is how long open requests and streams may go on in an edge that has been replaced.
	retirementGrace = 10 * time.Minute
)

// The edge takes over here, so that it spends no memory on the packages that would be initialised later.
func init() {
	if len(os.Args) == 2 && os.Args[0] == processName {
		if err := serve(os.Args[1]); err != nil {
			fmt.Fprintln(os.Stderr, processName+":", err)
			os.Exit(1)
		}
		os.Exit(0)
	}
}

// edge is the state of the process.
type edge struct {
	executable fileID
	proxy      *proxy.Server
	zone       dns.Zone
	log        *slog.Logger
	logLevel   slog.LevelVar
	logLines   logLines
	end        context.CancelCauseFunc

	mu        sync.Mutex
	settings  settings
	listeners map[role]*listener
	serving   sync.WaitGroup
	retiring  bool
}

type listener struct {
	socket int // kept for the next agent
	stop   context.CancelFunc
}

var errRetired = errors.New("retired")

func serve(dir string) error {
	_ = os.WriteFile("/proc/self/comm", []byte(processName), 0) // It is only for ps.
	ctx, end := context.WithCancelCause(context.Background())
	defer end(nil)
	go heap.Tune(ctx, memory.Limit()/4, nil) // twice the budget of its connections

	e := &edge{end: end, listeners: map[role]*listener{}, logLines: make(logLines, 64)}
	e.log = slog.New(slog.NewJSONHandler(e.logLines, &slog.HandlerOptions{Level: &e.logLevel}))
	e.proxy = proxy.New(proxy.Config{AccessLog: filepath.Join(dir, accessLog), Control: mark, Log: e.log})
	var err error
	if e.executable, err = executableID(); err != nil {
		return err
	}
	name := strings.Replace(socketPattern, "*", strconv.Itoa(os.Getpid()), 1)
	defer os.Remove(filepath.Join(dir, name))
	var agents *net.UnixListener
	err = withShortPath(dir, name, func(address *net.UnixAddr) (err error) {
		_ = os.Remove(address.Name) // An edge before a reboot may have had this PID.
		unix.Umask(0o077)
		agents, err = net.ListenUnix("unix", address)
		return err
	})
	if err != nil {
		return err
	}
	first, err := fileConn(os.NewFile(firstAgent, "agent"))
	if err != nil {
		return err
	}
	go e.attend(ctx, newLink(first))
	go func() {
		for {
			conn, err := agents.AcceptUnix()
			if err != nil {
				end(err)
				return
			}
			go e.attend(ctx, newLink(conn))
		}
	}()
	<-ctx.Done()
	if err := context.Cause(ctx); !errors.Is(err, errRetired) {
		return err
	}
	return nil
}

// fileConn closes file, and returns the connection that it held.
func fileConn(file *os.File) (*net.UnixConn, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

// attend serves one agent until it goes.
func (e *edge) attend(ctx context.Context, agent *link) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer agent.close()
	err := e.greet(agent)
	go e.logLines.forward(ctx, agent)
	go e.proxy.SendReports(ctx, func(report traffic.Report) { e.report(agent, report) })
	for err == nil {
		var req request
		if err = agent.in.Decode(&req); err == nil {
			err = e.obey(ctx, agent, &req)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.listeners) == 0 { // The agent died before it gave the edge any work.
		e.retireLocked()
	}
}

// report says nothing once another edge speaks for the node.
func (e *edge) report(agent *link, report traffic.Report) {
	e.mu.Lock()
	retiring := e.retiring
	e.mu.Unlock()
	if !retiring {
		_ = agent.send(reply{Report: &report}) // Reading notices a link that has failed.
	}
}

func (e *edge) greet(agent *link) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	g := &greeting{Executable: e.executable, Retiring: e.retiring}
	var sockets, others []int
	for r, l := range e.listeners {
		if strings.Contains(string(r), ":") {
			g.OtherPorts, others = append(g.OtherPorts, r), append(others, l.socket)
		} else {
			g.Sockets, sockets = append(g.Sockets, r), append(sockets, l.socket)
		}
	}
	return agent.send(reply{Greeting: g}, append(sockets, others...)...)
}

func (e *edge) obey(ctx context.Context, agent *link, req *request) error {
	sockets, err := agent.take(req.Sockets)
	if err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if req.Settings != nil {
		e.settings = *req.Settings
		e.proxy.TrustProxies(e.settings.TrustedProxies)
		e.logLevel.Set(slog.LevelInfo)
		if e.settings.Debug {
			e.logLevel.Set(slog.LevelDebug)
		}
	}
	if req.Update != nil {
		e.zone.Apply(req.Update)
		e.proxy.Apply(req.Update)
	}
	if len(sockets) > 0 {
		e.listenLocked(sockets)
	}
	if req.Retire {
		e.retireLocked()
	}
	answer := reply{ID: req.ID}
	if req.Count {
		answer.Counts = e.proxy.Counts()
	}
	if req.TakeServed {
		answer.Served = e.proxy.TakeServed()
	}
	if req.Measure {
		answer.Period = e.proxy.Measure(req.Subjects)
	}
	if !req.Drain.IsValid() {
		return agent.send(answer)
	}
	go func() {
		e.proxy.Drain(ctx, req.Drain)
		_ = agent.send(answer) // An agent that has gone is waiting for nothing.
	}()
	return nil
}

// listenLocked serves those sockets and no others, and takes the descriptors over.
func (e *edge) listenLocked(sockets map[role]int) {
	for r, l := range e.listeners {
		if socket, kept := sockets[r]; !kept || idOf(socket) != idOf(l.socket) {
			l.stop()
			_ = unix.Close(l.socket)
			delete(e.listeners, r)
		}
	}
	for r, socket := range sockets {
		if e.listeners[r] != nil || e.retiring {
			_ = unix.Close(socket)
			continue
		}
		run, err := e.serverLocked(r, socket)
		if err != nil {
			e.end(err)
			return
		}
		ctx, stop := context.WithCancel(context.Background())
		e.listeners[r] = &listener{socket, stop}
		e.serving.Go(func() {
			// The agent then opens the socket anew, and starts another edge.
			if err := run(ctx); ctx.Err() == nil {
				e.end(fmt.Errorf("the %s socket has failed: %w", r, err))
			}
		})
	}
}

// serverLocked returns a function that serves a copy of the socket.
func (e *edge) serverLocked(r role, socket int) (func(context.Context) error, error) {
	fd, err := unix.FcntlInt(uintptr(socket), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), string(r))
	defer file.Close()
	names := dns.Config{Zone: &e.zone, Clients: e.settings.Pods, ResolvConf: "/etc/resolv.conf", Log: e.log}
	if r == roleDNSUDP {
		conn, err := net.FilePacketConn(file)
		return func(ctx context.Context) error { return dns.New(names).ServeUDP(ctx, conn) }, err
	}
	l, err := net.FileListener(file)
	if r == roleDNSTCP {
		return func(ctx context.Context) error { return dns.New(names).ServeTCP(ctx, l) }, err
	}
	entrance, _ := r.entrance()
	return func(ctx context.Context) error { return e.proxy.Serve(ctx, l, entrance) }, err
}

// retireLocked has the process end once its clients have gone, or their time is up.
func (e *edge) retireLocked() {
	if e.retiring {
		return
	}
	e.retiring = true
	e.listenLocked(nil)
	time.AfterFunc(retirementGrace, func() { e.end(errRetired) })
	go func() {
		e.serving.Wait()
		for e.proxy.Connections() > 0 {
			time.Sleep(100 * time.Millisecond)
		}
		e.end(errRetired)
	}()
}

// logLines holds the edge's log until an agent takes it. What does not fit is dropped, so no request waits for the agent.
type logLines chan []byte

func (l logLines) Write(line []byte) (int, error) {
	select {
	case l <- append([]byte(nil), line...):
	default:
	}
	return len(line), nil
}

func (l logLines) forward(ctx context.Context, agent *link) {
	for {
		select {
		case <-ctx.Done():
			return
		case line := <-l:
			_ = agent.send(reply{Log: line}) // Reading notices a link that has failed.
		}
	}
}
