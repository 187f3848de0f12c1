//go:build linux

package oci

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// The limits on a termination message, from a file and from the log.
const (
	maxMessage         = 4096
	maxLogMessage      = 2048
	maxLogMessageLines = 80
)

// recoverContainers reads a pod's runs. Those not known to have ended are left for adopt.
func (r *Runtime) recoverContainers(p *pod) {
	for _, dir := range p.runDirs() {
		c := newContainer(p, dir)
		close(c.begun)
		if readJSON(c.file("run.json"), &c.record) != nil {
			r.warn(c, r.discard(c))
			continue
		}
		run := c.record.Run
		if run.Running() {
			r.running[c.dir] = c
		} else {
			close(c.ended)
			if _, err := os.Lstat(c.file("config.json")); err == nil {
				r.warn(c, r.clear(c))
			}
		}
		if latest := p.containers[run.Container]; latest == nil || latest.record.Run.Attempt < run.Attempt {
			p.containers[run.Container] = c
		}
	}
}

func (r *Runtime) warn(c *container, err error) {
	if err != nil {
		r.cfg.Log.Warn("cannot clean up after a container", "directory", c.dir, "error", err)
	}
}

// connect makes sure that there is a supervisor, and that its news is heard.
func (r *Runtime) connect() error {
	r.connecting.Lock()
	defer r.connecting.Unlock()
	if r.watching || r.ctx.Err() != nil {
		return r.ctx.Err()
	}
	watch, err := r.supervisor.Watch(r.cgroups.shelter)
	if err != nil {
		return err
	}
	r.watching = true
	r.tasks.Go(func() {
		r.listen(watch)
		r.connecting.Lock()
		r.watching = false
		r.connecting.Unlock()
		for r.ctx.Err() == nil && r.adopt() != nil {
			select {
			case <-r.ctx.Done():
			case <-time.After(time.Second):
			}
		}
	})
	return nil
}

func (r *Runtime) listen(watch *supervisor.Watch) {
	defer watch.Close()
	defer context.AfterFunc(r.ctx, watch.Close)()
	for {
		dir, state, err := watch.Next()
		if err != nil {
			if r.ctx.Err() == nil {
				r.cfg.Log.Warn("the supervisor has gone; a new one takes over its containers, but cannot learn their exit codes")
			}
			return
		}
		r.mu.Lock()
		c := r.running[dir]
		r.mu.Unlock()
		if c != nil {
			r.tasks.Go(func() {
				<-c.begun
				r.mu.Lock()
				ours := !c.continues || c.pid == state.PID // and not late news of the run that slept
				r.mu.Unlock()
				if ours {
					r.observe(c, state)
				}
			})
		}
	}
}

// adopt has the supervisor follow every running container, and learns which have ended.
func (r *Runtime) adopt() error {
	if err := r.connect(); err != nil {
		return err
	}
	for _, c := range r.allRunning() {
		<-c.begun
		state, err := r.supervisor.Adopt(c.dir)
		if errors.Is(err, supervisor.ErrNeverStarted) {
			r.forgetRun(c)
		} else if err != nil {
			return err
		} else {
			r.observe(c, state)
		}
	}
	return nil
}

// forgetRun drops a run that the server died before starting, in favour of the one before.
func (r *Runtime) forgetRun(c *container) {
	r.warn(c, r.discard(c))
	r.mu.Lock()
	defer r.mu.Unlock()
	run := c.record.Run
	if c.pod.containers[run.Container] != c {
		return
	}
	delete(c.pod.containers, run.Container)
	before := newContainer(c.pod, c.pod.runDir(run.Container, run.Attempt-1))
	if readJSON(before.file("run.json"), &before.record) == nil && !before.record.Run.Running() {
		close(before.ended)
		c.pod.containers[run.Container] = before
	}
}

// observe takes in what the supervisor says of a container.
func (r *Runtime) observe(c *container, state supervisor.State) {
	r.mu.Lock()
	c.pid, c.record.Run.StartedAt = state.PID, state.StartedAt
	record := c.record
	r.mu.Unlock()
	if state.Running() {
		return
	}
	c.settling.Do(func() {
		exit := r.describeExit(c, record, state)
		// The cgroup says whether memory ran out, so that is recorded before it goes.
		record.Run.Exit = exit
		r.warn(c, errors.Join(writeJSON(c.file("run.json"), record), r.clear(c), r.endPauseAfter(c)))
		r.mu.Lock()
		c.record.Run.Exit = exit
		if r.running[c.dir] == c {
			delete(r.running, c.dir)
		}
		r.mu.Unlock()
		close(c.ended)
		r.changed(c.pod.uid)
	})
}

func (r *Runtime) describeExit(c *container, record runRecord, state supervisor.State) *corev1.ContainerStateTerminated {
	exit := runtime.Exit(&record.Run, int32(state.ExitCode), state.FinishedAt)
	switch {
	case state.Lost:
		return runtime.UnknownExit(&record.Run, state.FinishedAt)
	case state.StartError != "":
		exit.Reason, exit.Message = "StartError", state.StartError
		return exit
	case state.ExitCode != 0 && r.cgroups.ranOutOfMemory(c.cgroup()):
		exit.Reason = "OOMKilled"
	case record.Sandbox == restoredSandbox:
		exit.Reason = objects.VolumeRestored
	case record.Interrupted:
		describeInterruption(exit)
	}
	message := readEnd(c.file(messageFile), maxMessage)
	if len(message) == 0 && record.LogsAsMessage && state.ExitCode != 0 {
		var tail textSink
		_ = copyLog(r.ctx, c.dir, maxLogMessageLines, nil, &tail)
		message = tail[max(len(tail)-maxLogMessage, 0):]
	}
	exit.Message = strings.ToValidUTF8(string(message), "\uFFFD")
	return exit
}

func readEnd(path string, limit int64) []byte {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer func() { _ = f.Close() }()
	_, _ = f.Seek(-limit, io.SeekEnd) // fails, and stays at the start, if the file is shorter
	data, _ := io.ReadAll(io.LimitReader(f, limit))
	return data
}

// textSink is a runtime.LogSink that collects the text.
type textSink []byte

func (t *textSink) Line(_ time.Time, text []byte, partial bool) error {
	*t = append(*t, text...)
	if !partial {
		*t = append(*t, '\n')
	}
	return nil
}

func (*textSink) Flush() {}
