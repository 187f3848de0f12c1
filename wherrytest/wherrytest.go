// Package wherrytest gives a test a Kubernetes cluster of its own: the API, the
// controllers, the scheduler and simulated nodes, in memory and in the test's
// process. It needs no root, download or other program.
//
// A test can break the cluster's nodes and containers, and have its API treat a controller
// as production would. If the test fails, the cluster says what it knows of the reason.
package wherrytest

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/base/kubeconfig"
	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// Cluster is a running cluster. Its methods fail the test if they cannot do their job.
type Cluster struct {
	t        testing.TB
	inner    *testcluster.Cluster
	patience time.Duration
}

// New starts a cluster with every controller and one node, and stops it when the test ends.
//
// If the test has failed by then, the cluster logs what is not ready and why, its warnings, the requests
// that it refused, and any object that was written in a hot loop. With WHERRY_KEEP=10m
// it then stays up for that long, or until Ctrl-C, and prints a kubeconfig for kubectl.
func New(t testing.TB, opts ...Option) *Cluster {
	t.Helper()
	o := options{nodes: 1, patience: 30 * time.Second}
	for _, opt := range opts {
		opt(&o)
	}
	c := &Cluster{t: t, patience: o.patience}
	keep, err := testcluster.KeepFor()
	c.must(err)
	c.inner, err = testcluster.Start(context.Background(), testcluster.Config{
		Nodes: o.nodes, Controllers: o.controllers, Rule: c.rule(o.rules), Webhooks: o.webhooks,
		Log: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError})),
	})
	c.must(err)
	t.Cleanup(func() {
		if t.Failed() {
			c.explain(keep)
		}
		if err := c.inner.Close(); err != nil && !t.Skipped() {
			t.Errorf("wherrytest: %v", err)
		}
	})
	c.must(c.inner.Load(context.Background(), o.manifests, func(note string) { t.Log("wherrytest: " + note) }))
	c.Settle()
	return c
}

func (c *Cluster) must(err error) {
	if err != nil {
		c.t.Helper()
		c.t.Fatalf("wherrytest: %v", err)
	}
}

func (c *Cluster) explain(keep time.Duration) {
	if text := c.inner.Explain(); text != "" {
		fmt.Fprintf(c.t.Output(), "wherrytest: the cluster at the end of the test\n%s", text)
	}
	if keep == 0 {
		return
	}
	path := c.Kubeconfig()
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	// The test's own output is held back until it ends.
	fmt.Fprintf(os.Stderr, "%s has failed. Its cluster stays up for %s, or until Ctrl-C:\n  export KUBECONFIG=%s\n", c.t.Name(), keep, path)
	select {
	case <-interrupted.Done():
	case <-time.After(keep):
	}
}

// RESTConfig returns a new client configuration for the administrator, with no rate limit.
func (c *Cluster) RESTConfig() *rest.Config { return c.inner.RESTConfig() }

// Kubeconfig writes a kubeconfig for other programs, and returns its path.
func (c *Cluster) Kubeconfig() string {
	c.t.Helper()
	path := filepath.Join(c.t.TempDir(), "kubeconfig")
	c.must(kubeconfig.Write(path, c.RESTConfig()))
	return path
}
