package cli

import (
	"context"
	"errors"
	"os"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/host"
	"github.com/wherry-k8s/wherry/internal/server"
)

// machineCommands are the commands that need Linux.
func machineCommands() []*cobra.Command { return []*cobra.Command{newImage(), newReset()} }

// containerNode checks that this machine can run containers, and returns its node.
// An empty dataDir means that nothing is to outlast the server.
func containerNode(dataDir string) (server.NodeFactory, error) {
	return func(_ context.Context, env server.NodeEnvironment) (nodes server.Nodes, err error) {
		dir, discard := dataDir, func() error { return nil }
		if dir == "" {
			if dir, err = os.MkdirTemp("", "wherry-"); err != nil {
				return nodes, err
			}
			discard = func() error {
				if err := host.Reset(dir); err != nil {
					return err // volumes may still be mounted inside
				}
				return os.RemoveAll(dir)
			}
		}
		h, err := host.Open(host.Config{DataDir: dir, Store: env.Store, ServiceRange: env.ServiceRange, API: env.API, Log: env.Log})
		if err != nil {
			return nodes, errors.Join(err, discard())
		}
		return server.Nodes{
			Runtime: h.Runtime,
			Routed:  true,
			Objects: []*corev1.Node{h.Node},
			Run: func(ctx context.Context) {
				if err := h.Run(ctx); err != nil && ctx.Err() == nil {
					env.Log.Error("the node's network stopped", "error", err)
				}
			},
			Close: func() error { return errors.Join(h.Close(), discard()) },
		}, nil
	}, host.Check()
}
