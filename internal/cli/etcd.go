package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/etcd"
)

// addEtcd gives a command the flags that name a cluster in etcd.
func addEtcd(cmd *cobra.Command, cfg *etcd.Config) {
	f := cmd.Flags()
	f.StringSliceVar(&cfg.Endpoints, "etcd", nil, "URLs of the etcd that holds the cluster, in place of the data directory")
	f.StringVar(&cfg.Prefix, "etcd-prefix", etcd.DefaultPrefix, "prefix of the cluster's keys in etcd")
	f.StringVar(&cfg.CAFile, "etcd-cafile", "", "authority that signed etcd's certificates")
	f.StringVar(&cfg.CertFile, "etcd-certfile", "", "client certificate for etcd")
	f.StringVar(&cfg.KeyFile, "etcd-keyfile", "", "key of that certificate")
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		err := fromEnvironment(cmd, args)
		f.Visit(func(flag *pflag.Flag) {
			if err == nil && len(cfg.Endpoints) == 0 && strings.HasPrefix(flag.Name, "etcd") {
				err = fmt.Errorf("--%s has no effect without a URL in --etcd", flag.Name)
			}
		})
		return err
	}
}

// withEtcd runs a backup or restore straight on etcd.
func withEtcd(ctx context.Context, cfg etcd.Config, use func(store.Backend) error) error {
	client, err := etcd.Dial(ctx, cfg)
	if err != nil {
		return err
	}
	return errors.Join(use(client.Direct()), client.Close())
}
