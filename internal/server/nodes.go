package server

import (
	"context"
	"log/slog"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/admission/addresses"
	"github.com/wherry-k8s/wherry/internal/clock"
	"github.com/wherry-k8s/wherry/internal/events"
	"github.com/wherry-k8s/wherry/internal/node"
	"github.com/wherry-k8s/wherry/internal/node/local"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/store"
)

// NodeFactory makes a server's local nodes. It is how a program plugs in the
// container runtime, which this package must not link.
type NodeFactory func(context.Context, NodeEnvironment) (Nodes, error)

// NodeEnvironment is what a server offers its nodes.
type NodeEnvironment struct {
	Store        *store.Store
	ServiceRange netip.Prefix
	// API is where the server listens.
	API   netip.AddrPort
	Clock *clock.Clock
	Log   *slog.Logger
}

// Nodes are the nodes that one agent serves.
type Nodes struct {
	Runtime node.Runtime
	Objects []*corev1.Node
	// Routed says that this process can reach pods at their addresses.
	Routed bool
	// Run, if set, runs beside the agent until its context ends. Close, if set, follows both.
	Run   func(context.Context)
	Close func() error
}

// Simulated makes n nodes with no processes. A nil rule lets every pod run.
func Simulated(n int, rule simulated.Rule) NodeFactory {
	return func(_ context.Context, env NodeEnvironment) (Nodes, error) {
		objects, err := simulated.Nodes(n)
		if err != nil {
			return Nodes{}, err
		}
		return Nodes{Runtime: simulated.New(env.Clock, objects, rule), Objects: objects}, nil
	}
}

func (s *Core) startNodes(ctx, life context.Context, ranges addresses.Ranges) error {
	nodes, err := s.cfg.Nodes(ctx, NodeEnvironment{Store: s.Store, ServiceRange: ranges.CIDR, API: s.address, Clock: s.cfg.Clock, Log: s.cfg.Log})
	if err != nil {
		return err
	}
	if nodes.Routed {
		s.Webhooks.ReachPods()
	}
	if nodes.Close != nil {
		s.undo = append(s.undo, nodes.Close)
	}
	if nodes.Run != nil {
		s.running.Go(func() { nodes.Run(life) })
	}
	s.agent, err = node.New(ctx, node.Config{
		Store: s.Store, Client: local.Client{Registry: s.Registry, Events: events.NewRecorder(s.Registry), Tokens: s.Tokens},
		Runtime: nodes.Runtime, Nodes: nodes.Objects, Clock: s.cfg.Clock, Log: s.cfg.Log,
	})
	if err == nil {
		s.running.Go(func() { s.agent.Run(life) })
	}
	return err
}
