//go:build linux

package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"
)

// Client talks to the supervisor whose socket is in Dir.
type Client struct{ Dir string }

func (c Client) dial() (*peer, error) {
	conn, err := openSocket(c.Dir, socketName, unix.Connect)
	if err != nil {
		return nil, err
	}
	return newPeer(conn), nil
}

// open sends a request and reads the first reply.
func (c Client) open(req request) (*peer, reply, error) {
	p, err := c.dial()
	if err != nil {
		return nil, reply{}, fmt.Errorf("reach the supervisor: %w", err)
	}
	r, err := p.ask(req)
	return p, r, err
}

// ask closes the connection if it fails.
func (p *peer) ask(req request) (r reply, err error) {
	if err = json.NewEncoder(p).Encode(req); err == nil {
		err = p.in.Decode(&r)
	}
	if err != nil {
		err = fmt.Errorf("the supervisor did not answer: %w", err)
	} else if r.Error == ErrNeverStarted.Error() {
		err = ErrNeverStarted
	} else if r.Error != "" {
		err = errors.New(r.Error)
	}
	if err != nil {
		_ = p.Close()
	}
	return r, err
}

func (c Client) call(req request) (State, error) {
	p, r, err := c.open(req)
	if err == nil {
		_ = p.Close()
	}
	return r.State, err
}

// Start starts the container whose bundle is dir. If the runtime refuses, the
// state says so and the error is nil.
func (c Client) Start(dir string, l Launch) (State, error) {
	return c.call(request{Op: opStart, Dir: dir, Launch: l})
}

// Adopt makes sure that the container in dir is followed, and returns its state.
func (c Client) Adopt(dir string) (State, error) {
	return c.call(request{Op: opAdopt, Dir: dir})
}

// Signal signals the first process of the container in dir, if it still runs.
func (c Client) Signal(dir string, sig unix.Signal) error {
	_, err := c.call(request{Op: opSignal, Dir: dir, Signal: int(sig)})
	return err
}

// Watch reports containers as they end. While one is open, the supervisor stays.
type Watch struct {
	peer    *peer
	process *os.Process // nil if another process started the supervisor
}

// Watch connects to the supervisor, and starts one if none answers. A new
// supervisor's PID is passed to started. Only one process may call Watch for a
// directory at a time.
func (c Client) Watch(started func(pid int)) (*Watch, error) {
	if p, _, err := c.open(request{Op: opWatch}); err == nil {
		return &Watch{peer: p}, nil
	}
	process, p, err := c.spawn()
	if err != nil {
		return nil, fmt.Errorf("start the supervisor: %w", err)
	}
	started(process.Pid)
	if _, err := p.ask(request{Op: opWatch}); err != nil {
		_ = process.Kill()
		_, _ = process.Wait()
		return nil, err
	}
	return &Watch{peer: p, process: process}, nil
}

// spawn connects before it starts the supervisor, which therefore always sees
// a client go and never lingers.
func (c Client) spawn() (*os.Process, *peer, error) {
	listener, err := listen(c.Dir, socketName)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = listener.Close() }()
	log, err := os.OpenFile(path.Join(c.Dir, "supervisor.log"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = log.Close() }()
	p, err := c.dial()
	if err != nil {
		return nil, nil, err
	}
	process, err := os.StartProcess("/proc/self/exe", []string{processName, c.Dir}, &os.ProcAttr{
		Dir:   "/",
		Env:   []string{"PATH=" + os.Getenv("PATH"), "GOMAXPROCS=2", "GOGC=25"},
		Files: []*os.File{log, log, log, listener},
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		_ = p.Close()
		return nil, nil, err
	}
	return process, p, nil
}

// Next waits for a container to end. It fails once the watch is closed or the
// supervisor has gone.
func (w *Watch) Next() (dir string, s State, err error) {
	for {
		var r reply
		if err = w.peer.in.Decode(&r); err != nil {
			if w.process != nil {
				_, _ = unix.Wait4(w.process.Pid, nil, unix.WNOHANG, nil)
				_ = w.process.Release()
			}
			return "", s, err
		}
		if r.Dir != "" {
			return r.Dir, r.State, nil
		}
	}
}

// Close ends the watch. The supervisor carries on if it has containers.
func (w *Watch) Close() { _ = w.peer.Close() }

// Attachment is a connection to a running container's streams.
type Attachment struct{ peer *peer }

// Attach joins the streams of the container in dir.
func (c Client) Attach(dir string) (*Attachment, error) {
	p, _, err := c.open(request{Op: opAttach, Dir: dir})
	if err != nil {
		return nil, err
	}
	return &Attachment{p}, nil
}

func (a *Attachment) send(in input) error {
	a.peer.mu.Lock()
	defer a.peer.mu.Unlock()
	return json.NewEncoder(a.peer).Encode(in)
}

// Write writes to the container's standard input.
func (a *Attachment) Write(data []byte) (int, error) { return len(data), a.send(input{Data: data}) }

// CloseStdin closes the container's standard input for good.
func (a *Attachment) CloseStdin() error { return a.send(input{Close: true}) }

// Resize sets the size of the container's terminal.
func (a *Attachment) Resize(width, height uint16) { _ = a.send(input{Width: width, Height: height}) }

// Next waits for output. It fails once the container has ended.
func (a *Attachment) Next() (stdout, stderr []byte, err error) {
	var r reply
	err = a.peer.in.Decode(&r)
	return r.Stdout, r.Stderr, err
}

// Close detaches, and leaves the container running.
func (a *Attachment) Close() { _ = a.peer.Close() }
