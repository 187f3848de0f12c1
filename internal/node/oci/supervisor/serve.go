//go:build linux

package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// writeTimeout bounds how long a client that does not read can hold up a
// container's output.
const writeTimeout = 10 * time.Second

type server struct {
	children *reaper

	mu         sync.Mutex
	containers map[string]*container // by directory; starting or running
	watchers   map[*peer]bool
}

// peer is one connection to the supervisor, at either end.
type peer struct {
	*os.File
	in *json.Decoder
	mu sync.Mutex // orders writes
}

func newPeer(c *os.File) *peer { return &peer{File: c, in: json.NewDecoder(c)} }

func (p *peer) reply(r reply) {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.SetWriteDeadline(time.Now().Add(writeTimeout))
	if json.NewEncoder(p).Encode(r) != nil {
		_ = p.Close()
	}
}

// serve answers on the listener that the process inherited as descriptor 3.
func serve() error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	_ = os.WriteFile("/proc/self/comm", []byte(processName), 0)
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-999"), 0) // needs a capability that may be missing
	const inherited = 3
	unix.CloseOnExec(inherited)
	if err := unix.SetNonblock(inherited, true); err != nil {
		return fmt.Errorf("take over the socket: %w", err)
	}
	listener := os.NewFile(inherited, socketName)
	s := &server{children: newReaper(), containers: map[string]*container{}, watchers: map[*peer]bool{}}
	go s.children.run()
	for {
		conn, err := accept(listener)
		if err != nil { // out of descriptors: the containers still need their parent
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go s.handle(newPeer(conn))
	}
}

func (s *server) handle(p *peer) {
	defer func() { _ = p.Close() }()
	var req request
	if p.in.Decode(&req) != nil {
		s.update(func() {})
		return
	}
	switch req.Op {
	case opWatch:
		s.update(func() { s.watchers[p] = true })
		p.reply(reply{})
		_, _ = p.Read(make([]byte, 1))
		s.update(func() { delete(s.watchers, p) })
	case opStart:
		p.reply(s.track(req.Dir, func(c *container) error { return c.start(s.children, req.Launch) }))
	case opAdopt:
		p.reply(s.track(req.Dir, (*container).adopt))
	case opSignal:
		if c := s.find(req.Dir); c != nil {
			c.signal(unix.Signal(req.Signal))
		}
		p.reply(reply{})
	case opAttach:
		if c := s.find(req.Dir); c != nil {
			c.attach(p)
		} else {
			p.reply(reply{Error: "container is not running"})
		}
	default:
		p.reply(reply{Error: fmt.Sprintf("the supervisor does not know the request %q", req.Op)})
	}
}

// update changes the server's maps, and exits if they are left empty.
func (s *server) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	if len(s.containers) == 0 && len(s.watchers) == 0 {
		os.Exit(0)
	}
}

// find returns the container in dir once it has started, or nil.
func (s *server) find(dir string) *container {
	s.mu.Lock()
	c := s.containers[dir]
	s.mu.Unlock()
	if c == nil {
		return nil
	}
	<-c.begun
	if c.wait == nil {
		return nil
	}
	return c
}

// track follows the container in dir to its end, and returns its state.
// It calls begin unless the container is followed already.
func (s *server) track(dir string, begin func(*container) error) reply {
	s.mu.Lock()
	c, known := s.containers[dir]
	if !known {
		c = &container{dir: dir, begun: make(chan struct{}), clients: map[*peer]bool{}}
		s.containers[dir] = c
	}
	s.mu.Unlock()
	if !known {
		c.err = begin(c)
		close(c.begun)
		if c.wait != nil {
			go s.follow(c)
		} else {
			s.update(func() { delete(s.containers, dir) })
		}
	}
	<-c.begun
	if c.err != nil {
		return reply{Error: c.err.Error()}
	}
	return reply{State: c.current()}
}

func (s *server) follow(c *container) {
	state := c.finish()
	s.update(func() {
		delete(s.containers, c.dir)
		for w := range s.watchers {
			w.reply(reply{Dir: c.dir, State: state})
		}
	})
}

// reaper collects every child of the process: the runtimes that it starts, and
// the containers that it inherits from them.
type reaper struct {
	spawned chan struct{}

	mu      sync.Mutex
	waiting map[int]chan unix.WaitStatus
	// A container can end before its PID has been read. While any launch is
	// open, unclaimed keeps the children that nobody was waiting for.
	launches  int
	unclaimed map[int]unix.WaitStatus
}

func newReaper() *reaper {
	return &reaper{
		spawned:   make(chan struct{}, 1),
		waiting:   map[int]chan unix.WaitStatus{},
		unclaimed: map[int]unix.WaitStatus{},
	}
}

func (r *reaper) run() {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if errors.Is(err, unix.ECHILD) {
			<-r.spawned
		}
		if err != nil {
			continue
		}
		r.mu.Lock()
		if ch, ok := r.waiting[pid]; ok {
			ch <- status
			delete(r.waiting, pid)
		} else if r.launches > 0 {
			r.unclaimed[pid] = status
		}
		r.mu.Unlock()
	}
}

// launch opens a launch, which the returned function closes.
func (r *reaper) launch() (done func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.launches++
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.launches--
		if r.launches == 0 {
			clear(r.unclaimed)
		}
	}
}

// claim returns the channel that gets pid's status. A launch must be open.
func (r *reaper) claim(pid int) <-chan unix.WaitStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	ch := make(chan unix.WaitStatus, 1)
	if status, ok := r.unclaimed[pid]; ok {
		ch <- status
		delete(r.unclaimed, pid)
	} else {
		r.waiting[pid] = ch
	}
	return ch
}

// command runs argv to its end. A launch must be open.
func (r *reaper) command(argv []string, dir string, stdio []uintptr) (unix.WaitStatus, error) {
	pid, err := syscall.ForkExec(argv[0], argv, &syscall.ProcAttr{Dir: dir, Files: stdio, Env: []string{"PATH=" + os.Getenv("PATH")}})
	if err != nil {
		return 0, fmt.Errorf("run %s: %w", argv[0], err)
	}
	select {
	case r.spawned <- struct{}{}:
	default:
	}
	return <-r.claim(pid), nil
}
