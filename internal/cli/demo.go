package cli

import (
	"github.com/spf13/cobra"

	"github.com/wherry-k8s/wherry/internal/cli/demo"
)

func newDemo() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "demo",
		GroupID: clusterGroup,
		Short:   "Roll out an application under load, in a cluster that leaves nothing behind",
		Long: `Start a cluster in a private network namespace, roll a sample application from
v1 to v2 under load, and count the requests lost. A broken v3 is then caught and
undone. Nothing is downloaded, and nothing is left behind.

Containers need Linux, root and runc. Without them the rollout is simulated.`,
		Example: "  sudo wherry demo",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			code, err := demo.Run(cmd.Context(), cmd.OutOrStdout())
			if code != 0 {
				return exitError{code: code} // the copy of this program that failed has said why
			}
			return err
		},
	}
	cmd.AddCommand(&cobra.Command{
		Use: demo.AppCommand, Hidden: true, RunE: func(*cobra.Command, []string) error { return demo.ServeApp() },
	})
	return cmd
}
