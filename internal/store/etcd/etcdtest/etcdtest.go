// Package etcdtest runs real etcd members for tests, from the bin/etcd that `make tools` builds.
package etcdtest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

// Member is one etcd process.
type Member struct {
	// Address is its host's. Empty means a loopback address of its own.
	Address string
	// Launch, if set, goes around the making of its process.
	Launch func(start func() error) error
	// Scheme is that of its clients' URL. Empty means http.
	Scheme string

	URL     string
	Process *os.Process // nil when it is not running

	t    testing.TB
	args []string
	log  *os.File
}

// One starts a cluster of one member on loopback.
func One(t testing.TB, flags ...string) *Member {
	m := &Member{}
	Start(t, []*Member{m}, flags...)
	return m
}

// Start starts members as one cluster, which ends with the test, and returns
// their URLs. It does not wait for them: clients retry.
func Start(t testing.TB, members []*Member, flags ...string) (urls []string) {
	t.Helper()
	var peers []string
	for i, m := range members {
		if m.Address == "" {
			m.Address = fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(256), 1+rand.IntN(250))
		}
		if m.Scheme == "" {
			m.Scheme = "http"
		}
		m.URL = m.Scheme + "://" + m.Address + ":23790"
		urls, peers = append(urls, m.URL), append(peers, fmt.Sprintf("m%d=http://%s:23800", i, m.Address))
	}
	for i, m := range members {
		dir := t.TempDir()
		name, peer, _ := strings.Cut(peers[i], "=")
		m.t, m.args = t, append([]string{
			"--name", name, "--data-dir", filepath.Join(dir, "data"), "--log-level=warn", "--unsafe-no-fsync",
			"--listen-client-urls", m.URL, "--advertise-client-urls", m.URL,
			"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", strings.Join(peers, ","),
		}, flags...)
		var err error
		if m.log, err = os.Create(filepath.Join(dir, "log")); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(m.close)
		m.Start()
	}
	return urls
}

// Start runs the member again, on its data.
func (m *Member) Start() {
	m.t.Helper()
	_, here, _, _ := runtime.Caller(0)
	cmd := exec.Command(filepath.Join(here, "../../../../../bin/etcd"), m.args...)
	cmd.Stdout, cmd.Stderr = m.log, m.log
	start := cmd.Start
	if m.Launch != nil {
		start = func() error { return m.Launch(cmd.Start) }
	}
	if err := start(); err != nil {
		m.t.Fatalf("%v (run make tools)", err)
	}
	m.Process = cmd.Process
}

// Kill ends the member at once.
func (m *Member) Kill() {
	if m.Process != nil {
		_ = m.Process.Kill() // it may have ended
		_, _ = m.Process.Wait()
		m.Process = nil
	}
}

func (m *Member) close() {
	m.Kill()
	if log, _ := os.ReadFile(m.log.Name()); m.t.Failed() {
		m.t.Logf("the end of the log of etcd at %s:\n%s", m.URL, log[max(0, len(log)-1000):])
	}
	_ = m.log.Close()
}
