package cli

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"sync"

	"github.com/spf13/cobra"

	"github.com/wherry-k8s/wherry/internal/heap"
	"github.com/wherry-k8s/wherry/internal/node/remote"
	"github.com/wherry-k8s/wherry/internal/server"
)

// joinOptions are the flags of `wherry join` that are not simply fields of the agent's Config.
type joinOptions struct {
	remote.Config
	runtime string
	level   slog.Level
}

func newJoin() *cobra.Command {
	var o joinOptions
	cmd := &cobra.Command{
		Use:     "join [URL]",
		GroupID: clusterGroup,
		Short:   "Run this machine as a node of a cluster, in the foreground",
		Long: `Run this machine as a node of a cluster, in the foreground. "wherry token" prints
the command for the first start; later ones need neither the URL nor a token.

Containers keep running when it stops; "wherry reset" removes them.
Each flag can also come from the environment: --token from WHERRY_TOKEN.`,
		Example: `  sudo wherry join https://192.0.2.1:6443 --token TOKEN
  sudo wherry join`,
		Args:    cobra.MaximumNArgs(1),
		PreRunE: fromEnvironment,
		RunE: func(cmd *cobra.Command, args []string) error {
			o.Servers = args
			return o.run(cmd.Context())
		},
	}
	addDataDir(cmd, &o.DataDir)
	f := cmd.Flags()
	f.StringVar(&o.Token, "token", "", `what "wherry token" printed`)
	f.StringVar(&o.Name, "node-name", "", "name of the node, for good (default: the machine's)")
	f.TextVar(&o.Address, "node-ip", netip.Addr{}, "IPv4 `address` at which other nodes reach this one (default: that of the default route)")
	f.StringVar(&o.runtime, "runtime", "containers", "what runs pods: containers or simulated")
	f.TextVar(&o.level, "log-level", slog.LevelInfo, "debug, info, warn or error")
	_ = cmd.RegisterFlagCompletionFunc("runtime", cobra.FixedCompletions([]string{"containers", "simulated"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (o joinOptions) run(ctx context.Context) (err error) {
	if o.DataDir, err = filepath.Abs(o.DataDir); err != nil {
		return err
	}
	if _, err := os.Stat(server.StoreFile(o.DataDir)); err == nil {
		return fmt.Errorf("%s holds a cluster of its own: give --data-dir another directory, or remove that cluster with `wherry reset`", o.DataDir)
	}
	switch o.runtime {
	case "containers":
		if o.Nodes, err = machineNode(o.DataDir); err != nil {
			return err
		}
	case "simulated":
		o.Nodes = server.Simulated(1, nil)
	default:
		return fmt.Errorf("unknown --runtime %q: use containers or simulated", o.runtime)
	}
	o.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: o.level}))
	o.Ready = func(name string) { o.Log.Info("ready", "node", name, "runtime", o.runtime) }

	var tuning sync.WaitGroup
	defer tuning.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tuning.Go(func() { heap.Tune(ctx) })
	return remote.Run(ctx, o.Config)
}

// containerNode is machineNode for a server, which must not take a joined node's pods for strays.
func containerNode(dataDir string) (server.NodeFactory, error) {
	if dataDir != "" && remote.Joined(dataDir) {
		return nil, fmt.Errorf("%s holds a node that has joined a cluster: start it with `wherry join`, or remove it with `wherry reset`", dataDir)
	}
	return machineNode(dataDir)
}
