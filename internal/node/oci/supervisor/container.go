//go:build linux

package supervisor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The exit codes that Kubernetes reports when a container has none of its own.
const (
	exitNeverStarted = 128
	exitLost         = 137
)

// container is a container that the supervisor follows.
type container struct {
	dir string

	begun chan struct{} // closed once the next group of fields is set
	err   error
	wait  func() (code int, lost bool) // nil if there is no process
	// With a terminal, stdin and stdout are both its master, and stderr is nil.
	stdin, stdout, stderr *os.File
	log                   *logWriter
	copying               sync.WaitGroup

	mu      sync.Mutex
	state   State
	clients map[*peer]bool
}

func (c *container) current() State {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

func (c *container) start(children *reaper, l Launch) error {
	c.state.StartedAt = time.Now()
	if err := c.launch(children, l); err != nil {
		c.closeStreams()
		c.state.FinishedAt, c.state.ExitCode, c.state.StartError = time.Now(), exitNeverStarted, err.Error()
	} else {
		c.copyOutput()
	}
	c.save(c.state)
	return nil
}

// save only logs a failure: with the disk full, the server still hears of the
// state through its connection.
func (c *container) save(s State) {
	if err := writeState(c.dir, s); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}

func (c *container) launch(children *reaper, l Launch) error {
	defer children.launch()()
	ends, err := c.openStreams(l)
	defer ends.close()
	if err != nil {
		return err
	}
	status, err := children.command(l.Command, c.dir, ends.stdio)
	if err != nil {
		return err
	}
	if !status.Exited() || status.ExitStatus() != 0 {
		return RuntimeError(path.Join(c.dir, RuntimeLog), fmt.Errorf("%s ended with code %d", l.Command[0], exitCode(status)))
	}
	if c.state.PID, err = ReadPID(path.Join(c.dir, PIDFile)); err != nil {
		return err
	}
	c.state.Birth = birth(c.state.PID)
	if l.TTY {
		if c.stdout, err = ends.receiveTerminal(); err != nil {
			_ = unix.Kill(c.state.PID, unix.SIGKILL)
			return err
		}
		c.stdin = c.stdout
	}
	ended := children.claim(c.state.PID)
	c.wait = func() (int, bool) { return exitCode(<-ended), false }
	return nil
}

// adopt takes over a container that another supervisor started. Its output
// waited in the named pipes, but its exit code will go to another parent.
func (c *container) adopt() error {
	var err error
	if c.state, err = readState(c.dir); err != nil { // or a power cut tore the record, and ended the container
		return ErrNeverStarted
	} else if !c.state.Running() {
		return nil
	}
	fd, err := unix.PidfdOpen(c.state.PID, 0)
	if err == nil && (c.state.Birth == "" || birth(c.state.PID) != c.state.Birth) {
		err = errors.Join(unix.ESRCH, unix.Close(fd))
	}
	if err != nil {
		c.state.FinishedAt, c.state.ExitCode, c.state.Lost = time.Now(), exitLost, true
		c.save(c.state)
		return nil
	}
	_ = unix.SetNonblock(fd, true)
	process := os.NewFile(uintptr(fd), "process")
	c.wait = func() (int, bool) {
		_ = whenReadable(process, func(fd int) error {
			if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); n <= 0 {
				return unix.EAGAIN
			}
			return nil
		})
		_ = process.Close()
		return exitLost, true
	}
	c.stdout, _ = openReader(c.dir, Stdout) // a container with a terminal has neither
	c.stderr, _ = openReader(c.dir, Stderr)
	c.copyOutput()
	return nil
}

// finish waits for the container to end and for its output to reach the log.
func (c *container) finish() State {
	code, lost := c.wait()
	now := time.Now()
	for _, f := range []*os.File{c.stdout, c.stderr} {
		if f != nil {
			_ = f.SetReadDeadline(now) // what it left behind may keep the pipes open
		}
	}
	c.copying.Wait()
	c.log.close()
	c.closeStreams()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.state.FinishedAt, c.state.ExitCode, c.state.Lost = now, code, lost
	c.save(c.state)
	for p := range c.clients {
		_ = p.Close()
	}
	return c.state
}

func (c *container) signal(sig unix.Signal) {
	if s := c.current(); s.Running() && birth(s.PID) == s.Birth {
		_ = unix.Kill(s.PID, sig)
	}
}

func exitCode(s unix.WaitStatus) int {
	if s.Signaled() {
		return 128 + int(s.Signal())
	}
	return s.ExitStatus()
}

// birth returns the boot and the clock tick at which a process started, or ""
// if there is no such process.
func birth(pid int) string {
	const startTime = 19 // counted from the field after the command's name
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= startTime {
		return ""
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(boot)) + "/" + string(fields[startTime])
}

// ReadPID reads the file in which an OCI runtime left a process ID.
func ReadPID(path string) (int, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(data)))
	if err == nil && pid <= 0 {
		err = fmt.Errorf("%s holds no process ID", path)
	}
	return pid, err
}

// RuntimeError returns the last error in an OCI runtime's JSON log, or else
// fallback.
func RuntimeError(logPath string, fallback error) error {
	data, _ := os.ReadFile(logPath)
	for line := range bytes.Lines(data) {
		var entry struct{ Level, Msg string }
		if json.Unmarshal(line, &entry) == nil && entry.Level == "error" {
			fallback = errors.New(entry.Msg)
		}
	}
	return fallback
}
