package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/wherry-k8s/wherry/internal/admission/addresses"
	"github.com/wherry-k8s/wherry/internal/server/launch"
)

type upOptions struct {
	launch.Config
	daemon
	acmeCAFile string
}

func newUp() *cobra.Command {
	var o upOptions
	cmd := &cobra.Command{
		Use:     "up",
		GroupID: clusterGroup,
		Short:   "Run a cluster in the foreground",
		Long: `Run a cluster in the foreground, and write its kubeconfig once it is ready.

Containers, DNS and the ingress go on when it stops; "wherry reset" ends them.
Each flag can also come from the environment: --data-dir from WHERRY_DATA_DIR.`,
		Example: `  sudo wherry up
  wherry up --in-memory --runtime simulated --nodes 3 --kubeconfig ./kubeconfig`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	addDataDir(cmd, &o.DataDir)
	addEtcd(cmd, &o.Etcd)
	f := cmd.Flags()
	f.BoolVar(&o.InMemory, "in-memory", false, "keep nothing once the cluster stops")
	f.StringVar(&o.Listen, "listen", "", "HOST:PORT of the API; port 0 picks a free one (default 127.0.0.1:6443, or with --etcd :6443)")
	f.StringSliceVar(&o.Hosts, "tls-san", nil, "further names or addresses for the API's certificate")
	f.StringVar(&o.Kubeconfig, "kubeconfig", "",
		"where to write the administrator's kubeconfig (default: kubeconfig in the data directory)")
	f.StringVar(&o.Runtime, "runtime", "containers", "what runs pods: containers, simulated or none")
	f.IntVar(&o.SimulatedNodes, "nodes", 1, "number of simulated nodes")
	f.StringSliceVar(&o.Controllers, "controllers", []string{"*"}, "controllers to run: *, NAME, -NAME or none")
	f.StringVar(&o.ServiceCIDR, "service-cidr", addresses.DefaultCIDR, "range of cluster IPs")
	f.StringVar(&o.NodePorts, "node-port-range", addresses.DefaultNodePorts, "range of node ports")
	f.Func("trusted-proxies", "`ranges` of the proxies in front of the ingress, such as a CDN's, whose X-Forwarded-For is believed",
		o.addTrustedProxies)
	o.addACME(cmd)
	o.addFlags(cmd, &o.NodeName, &o.NodeIP)
	completeFlag(cmd, "runtime", "containers", "simulated", "none")
	return cmd
}

func (o *upOptions) addTrustedProxies(list string) error {
	for _, text := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		ranges, err := netip.ParsePrefix(text)
		if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
			ranges, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		if err != nil {
			return fmt.Errorf("%q is not an address, or a range such as 192.0.2.0/24", text)
		}
		o.TrustedProxies = append(o.TrustedProxies, ranges.Masked())
	}
	return nil
}

func (o upOptions) run(cmd *cobra.Command) error {
	switch {
	case o.InMemory && cmd.Flags().Changed("data-dir"):
		return errors.New("--in-memory and --data-dir exclude each other: give one of them")
	case o.InMemory && o.Shared():
		return errors.New("--in-memory and --etcd exclude each other: give one of them")
	case o.NodeName != "" && o.Runtime != "containers":
		return errors.New("--node-name names this machine's node, which only --runtime containers has")
	case o.SimulatedNodes < 1:
		return errors.New("--nodes must be at least 1; for a cluster with no node, use --runtime none")
	case o.SimulatedNodes > 1 && o.Runtime != "simulated":
		return errors.New("--nodes counts simulated nodes: add --runtime simulated")
	}
	if err := o.checkACME(cmd); err != nil {
		return err
	}
	return o.serve(cmd.Context(), func(ctx context.Context, log *slog.Logger, ready func(...any)) error {
		o.Log, o.Reserve = log, o.reserve
		o.Ready = func(url, kubeconfig string) { ready("server", url, "kubeconfig", kubeconfig, "runtime", o.Runtime) }
		if o.Shared() {
			defer announceDespiteOutage(log).Stop()
		}
		return launch.Run(ctx, o.Config)
	})
}
