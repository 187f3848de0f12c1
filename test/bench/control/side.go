//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/wherry-k8s/wherry/test/upstream"
)

// side is a running control plane.
type side struct {
	config *rest.Config
	pids   []int
	stop   func()
}

// starter starts a side that keeps its data in dir.
type starter func(ctx context.Context, dir string) (side, error)

func startUpstream(ctx context.Context, dir string) (side, error) {
	c, err := upstream.Start(ctx, upstream.Options{Dir: dir, Controllers: true, Tuned: true})
	if err != nil {
		return side{}, err
	}
	return side{c.Config, c.PIDs(), c.Close}, nil
}

func startWherry(ctx context.Context, dir string) (side, error) {
	return up(ctx, dir, "--runtime", "none")
}

func startSimulated(nodes int) starter {
	return func(ctx context.Context, dir string) (side, error) {
		return up(ctx, dir, "--runtime", "simulated", "--nodes", strconv.Itoa(nodes))
	}
}

func up(ctx context.Context, dir string, flags ...string) (side, error) {
	cmd := exec.CommandContext(ctx, *binary, append([]string{"up", "--data-dir", dir, "--listen", "127.0.0.1:0"}, flags...)...)
	logs, err := cmd.StderrPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		return side{}, err
	}
	s := side{pids: []int{cmd.Process.Pid}, stop: func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_, _ = io.Copy(os.Stderr, logs)
		_ = cmd.Wait()
	}}
	line, _ := bufio.NewReader(logs).ReadString('\n')
	if s.config, err = clientcmd.BuildConfigFromFlags("", filepath.Join(dir, "kubeconfig")); err != nil {
		s.stop()
		return side{}, fmt.Errorf("it did not start: %s", line)
	}
	return s, nil
}

// cpu returns the processor time that the side has used, from each process's own clock.
func (s side) cpu() (total time.Duration) {
	for _, pid := range s.pids {
		var used unix.Timespec
		if unix.ClockGettime(int32(^pid<<3|2), &used) == nil { // as clock_getcpuclockid makes the ID
			total += time.Duration(used.Nano())
		}
	}
	return total
}

// sum adds up a field of a file in /proc, over the side's processes.
func (s side) sum(file, field string) (total float64) {
	for _, pid := range s.pids {
		data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
		if _, rest, ok := strings.Cut(string(data), "\n"+field+":"); ok {
			n, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			total += n
		}
	}
	return total
}

// resetPeak makes the peak of memory start again from what is in use.
func (s side) resetPeak() (err error) {
	for _, pid := range s.pids {
		err = errors.Join(err, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0))
	}
	return err
}
