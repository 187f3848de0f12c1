package cli

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/node/host"
	"github.com/wherry-k8s/wherry/internal/node/remote"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
)

// joinOptions are the flags of `wherry join` that are not simply fields of the agent's Config.
type joinOptions struct {
	remote.Config
	daemon
	runtime string
}

func newJoin() *cobra.Command {
	var o joinOptions
	cmd := &cobra.Command{
		Use:     "join [URL]",
		GroupID: clusterGroup,
		Short:   "Run this machine as a node of a cluster, in the foreground",
		Long: `Run this machine as a node of a cluster, in the foreground. "wherry token" prints
the command for the first start; later ones need no token, and remember the URL,
--node-name, --node-ip and --runtime.

Containers, DNS and the ingress go on when it stops; "wherry reset" ends them.
Each flag can also come from the environment: --token from WHERRY_TOKEN.`,
		Example: `  sudo wherry join https://192.0.2.1:6443 --token TOKEN
  sudo wherry join`,
		Args:    cobra.MaximumNArgs(1),
		PreRunE: fromEnvironment,
		RunE: func(cmd *cobra.Command, args []string) error {
			o.Servers = args
			return o.serve(cmd.Context(), o.run)
		},
	}
	addDataDir(cmd, &o.DataDir)
	f := cmd.Flags()
	f.StringVar(&o.Token, "token", "", `what "wherry token" printed`)
	o.addFlags(cmd, &o.Name, &o.Address)
	f.StringVar(&o.runtime, "runtime", "", "what runs pods, for good: containers (the default) or simulated")
	completeFlag(cmd, "runtime", "containers", "simulated")
	return cmd
}

func (o joinOptions) run(ctx context.Context, log *slog.Logger, ready func(...any)) (err error) {
	if o.DataDir, err = filepath.Abs(o.DataDir); err != nil {
		return err
	}
	kept, _ := datadir.Dir(o.DataDir).Membership() // Run reports damage
	if o.runtime == "" && kept.Simulated {
		o.runtime = "simulated"
	}
	o.runtime = cmp.Or(o.runtime, "containers")
	switch o.runtime {
	case "containers":
		if err := host.Check(); err != nil {
			return err
		}
		ctx, o.Nodes = host.WithShutdown(ctx, o.DataDir, o.reserve)
	case "simulated":
		o.Nodes, o.Simulated = simulated.Factory(1, nil), true
	default:
		return fmt.Errorf("unknown --runtime %q: use containers or simulated", o.runtime)
	}
	o.Log = log
	o.Ready = func(name string) { ready("node", name, "runtime", o.runtime) }
	defer announceDespiteOutage(o.Log).Stop()
	return remote.Run(ctx, o.Config)
}
