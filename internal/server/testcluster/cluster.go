// Package testcluster is a throw-away cluster that can be broken, waited for and asked what went
// wrong. Package wherrytest gives it to Go tests, and `wherry test` to any other program.
package testcluster

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/wherry-k8s/wherry/internal/admission/webhook"
	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server"
)

// Config describes a cluster.
type Config struct {
	Nodes       int
	Controllers []string
	// Rule may be nil.
	Rule     simulated.Rule
	Webhooks webhook.Detours
	// Control, if set, serves ControlPath. Its calls are not taken for a client's.
	Control func(*api.Call) error
	Log     *slog.Logger
}

// ControlPath is the route by which the subcommands of `wherry test` reach their cluster.
const ControlPath = "/wherry/test"

// Cluster is a running cluster. It is safe for concurrent use.
type Cluster struct {
	*server.Server
	cfg     Config
	clock   clock.Clock
	runtime *simulated.Runtime

	timers  timers
	traffic traffic
	journal journal
	faults  faults

	nodesMu sync.Mutex
	nodes   int // how many there have been
}

// Start returns a cluster that is ready.
func Start(ctx context.Context, cfg Config) (c *Cluster, err error) {
	c = &Cluster{cfg: cfg, nodes: cfg.Nodes}
	nodes := func(ctx context.Context, env runtime.Environment) (runtime.Nodes, error) {
		opened, err := simulated.Factory(cfg.Nodes, cfg.Rule)(ctx, env)
		c.runtime, _ = opened.Runtime.(*simulated.Runtime)
		return opened, err
	}
	if err := cfg.Webhooks.Check(); err != nil {
		return nil, err
	}
	c.Server, err = server.Start(ctx, server.Config{
		Controllers: cfg.Controllers, Nodes: nodes, Intercept: c.intercept, Webhooks: cfg.Webhooks, Clock: &c.clock, Log: cfg.Log,
	})
	return c, err
}

// Close stops the cluster. It fails if a fault was aimed at a call that never came.
func (c *Cluster) Close() error { return errors.Join(c.Server.Close(), c.faults.unmet()) }

// intercept follows each client's call, and puts its faults in the way.
func (c *Cluster) intercept(call *api.Call, serve func(*api.Call) error) error {
	switch info := call.Info; {
	case info.Path == ControlPath && c.cfg.Control != nil:
		return c.cfg.Control(call)
	case isExplainer(call.User):
		return serve(call)
	}
	defer c.traffic.follow(call)()
	err := c.withFaults(call, func(call *api.Call) error { return c.record(call, serve) })
	if err != nil {
		c.traffic.noteFailure(call, err)
	}
	return err
}
