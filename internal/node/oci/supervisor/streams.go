//go:build linux

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// farEnds holds what a starting container gets its streams from.
type farEnds struct {
	stdio   []uintptr
	console *os.File
}

func (e *farEnds) open(path string, flags int) error {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	e.stdio = append(e.stdio, uintptr(fd))
	return nil
}

func (e *farEnds) close() {
	for _, fd := range e.stdio {
		_ = unix.Close(int(fd))
	}
	if e.console != nil {
		_ = e.console.Close()
	}
}

// receiveTerminal returns the master that the runtime sent before it exited.
func (e *farEnds) receiveTerminal() (*os.File, error) {
	_ = e.console.SetDeadline(time.Now().Add(writeTimeout))
	conn, err := accept(e.console)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	control := make([]byte, unix.CmsgSpace(4))
	var n int
	err = whenReadable(conn, func(fd int) (err error) {
		_, n, _, _, err = unix.Recvmsg(fd, make([]byte, 4096), control, unix.MSG_CMSG_CLOEXEC)
		return err
	})
	if err != nil {
		return nil, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			_ = unix.SetNonblock(fds[0], true)
			return os.NewFile(uintptr(fds[0]), "terminal"), nil
		}
	}
	return nil, errors.New("the runtime sent no terminal")
}

func (c *container) openStreams(l Launch) (*farEnds, error) {
	ends := &farEnds{}
	if l.TTY {
		var err error
		ends.console, err = listen(c.dir, ConsoleSocket)
		for range 3 {
			err = errors.Join(err, ends.open(os.DevNull, unix.O_RDWR))
		}
		return ends, err
	}
	if l.Stdin {
		var pipe [2]int
		if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
			return ends, err
		}
		_ = unix.SetNonblock(pipe[1], true)
		ends.stdio, c.stdin = append(ends.stdio, uintptr(pipe[0])), os.NewFile(uintptr(pipe[1]), "stdin")
	} else if err := ends.open(os.DevNull, unix.O_RDONLY); err != nil {
		return ends, err
	}
	var err error
	if c.stdout, err = ends.namedPipe(c.dir, Stdout); err == nil {
		c.stderr, err = ends.namedPipe(c.dir, Stderr)
	}
	return ends, err
}

// namedPipe makes an output stream. The container's end is open for reading
// too, so that it gets no SIGPIPE should the supervisor die.
func (e *farEnds) namedPipe(dir, name string) (*os.File, error) {
	pipe := path.Join(dir, name)
	if err := unix.Mkfifo(pipe, 0o600); err != nil {
		return nil, fmt.Errorf("create %s: %w", pipe, err)
	}
	// A process that has changed its user may reopen /dev/stdout.
	if err := errors.Join(os.Chmod(pipe, 0o622), e.open(pipe, unix.O_RDWR)); err != nil {
		return nil, err
	}
	return openReader(dir, name)
}

func openReader(dir, name string) (*os.File, error) {
	return os.OpenFile(path.Join(dir, name), os.O_RDONLY|unix.O_NONBLOCK, 0)
}

func (c *container) closeStreams() {
	for _, f := range []*os.File{c.stdin, c.stdout, c.stderr} {
		_ = f.Close()
	}
}

func (c *container) copyOutput() {
	c.log = newLogWriter(c.dir)
	for stream, f := range map[string]*os.File{Stdout: c.stdout, Stderr: c.stderr} {
		if f != nil {
			c.copying.Go(func() { c.copyStream(stream, f) })
		}
	}
}

// buffers lets a quiet container hold no buffer.
var buffers = sync.Pool{New: func() any { return new([maxRecord]byte) }}

func (c *container) copyStream(stream string, f *os.File) {
	raw, err := f.SyscallConn()
	if err != nil {
		return
	}
	var unfinished []byte
	open := true
	// pump moves one buffer, and reports false if it has to wait for more.
	pump := func(fd uintptr) bool {
		buf := buffers.Get().(*[maxRecord]byte)
		defer buffers.Put(buf)
		n, err := unix.Read(int(fd), buf[:])
		if n > 0 {
			unfinished = c.log.write(stream, unfinished, buf[:n])
			c.broadcast(stream, buf[:n])
		} else if errors.Is(err, unix.EAGAIN) {
			return false
		} else if !errors.Is(err, unix.EINTR) {
			open = false
		}
		return true
	}
	for open && raw.Read(pump) == nil {
	}
	// The container has ended. A pipe holds a megabyte at most.
	_ = raw.Control(func(fd uintptr) {
		for left := 1 << 20; open && left > 0 && pump(fd); left -= maxRecord {
		}
	})
	c.log.flush(stream, unfinished)
}

func (c *container) broadcast(stream string, data []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for p := range c.clients {
		if stream == Stdout {
			p.reply(reply{Stdout: bytes.Clone(data)})
		} else {
			p.reply(reply{Stderr: bytes.Clone(data)})
		}
	}
}

// attach joins p to the container's streams until either of them ends.
func (c *container) attach(p *peer) {
	c.mu.Lock()
	running := c.state.Running()
	c.clients[p] = true
	p.reply(reply{})
	c.mu.Unlock()
	for running {
		var in input
		if p.in.Decode(&in) != nil {
			break
		}
		switch {
		case c.stdin == nil:
		case in.Width > 0:
			Resize(c.stdin, in.Width, in.Height)
		case in.Close && c.stdin == c.stdout:
			_, _ = c.stdin.Write([]byte{4}) // end of file, on a terminal
		case in.Close:
			_ = c.stdin.Close()
		default:
			_, _ = c.stdin.Write(in.Data)
		}
	}
	c.mu.Lock()
	delete(c.clients, p)
	c.mu.Unlock()
}

// Resize sets the size of a terminal, given its master.
func Resize(terminal *os.File, width, height uint16) {
	if raw, err := terminal.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: width, Row: height})
		})
	}
}
