package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/wherry-k8s/wherry/internal/client/console"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

const (
	watchInterval = 2 * time.Second
	statusTimeout = 30 * time.Second
)

// overviewCommand is clientCommand for one that takes no objects, and covers every namespace unless it is given one.
func (c *connection) overviewCommand(cmd *cobra.Command, run func(context.Context, *ops.Client, ops.StatusOptions) error) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = cobra.NoArgs, cobra.NoFileCompletions
	c.command(cmd, func(ctx context.Context, client *ops.Client, _ []string) error {
		return run(ctx, client, ops.StatusOptions{AllNamespaces: c.namespace == ""})
	})
	cmd.Flags().Lookup("namespace").Usage = "namespace (default: all, or that of the context if you may see no more)"
	return cmd
}

func newStatus() *cobra.Command {
	var output format
	var watch bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show how every application and machine is doing",
		Long: `Show each application with its readiness, revision, requests, errors, latency,
memory and address; the machines' memory and disk; open ports, certificates and
the last backup; and why anything is wrong. What a cluster cannot give is left out.`,
		Example: `  wherry status
  wherry status -n shop --watch`,
	}
	output.addTo(cmd)
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "show it again every two seconds")
	return new(connection).overviewCommand(cmd, func(ctx context.Context, c *ops.Client, o ops.StatusOptions) error {
		screen := terminal.New(cmd.OutOrStdout())
		show := func() error {
			ctx, cancel := context.WithTimeout(ctx, statusTimeout)
			defer cancel()
			status, err := c.Status(ctx, o)
			switch {
			case err != nil:
				return err
			case output != "":
				return output.print(cmd.OutOrStdout(), status)
			case watch && screen.Live():
				screen.Draw(statusLines(status))
			default:
				screen.Print(statusLines(status))
			}
			return nil
		}
		if err := show(); err != nil || !watch {
			return err
		}
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(watchInterval):
			}
			if output == "yaml" {
				screen.Say("---")
			} else if output == "" && !screen.Live() {
				screen.Say("")
			}
			switch err := show(); { // A server that restarts is worth waiting for.
			case err == nil || ctx.Err() != nil:
			case output == "" && screen.Live():
				screen.Draw([]terminal.Line{terminal.Text(terminal.Red, err.Error())})
			default:
				terminal.New(cmd.ErrOrStderr()).Say("Warning: %v", err)
			}
		}
	})
}

func newConsole() *cobra.Command {
	var port uint16
	cmd := &cobra.Command{
		Use:   "console",
		Short: "Show the cluster in a browser",
		Long: `Serve what 'wherry status' shows, and a page for each application, to a browser on
this machine. It reads the cluster with your kubeconfig and changes nothing, so the
cluster opens no port for it. Open the address that it prints, which holds a token.`,
		Example: "  wherry console",
	}
	cmd.Flags().Uint16Var(&port, "port", 0, "port on 127.0.0.1 (default: any that is free)")
	conn := &connection{}
	return conn.overviewCommand(cmd, func(ctx context.Context, c *ops.Client, o ops.StatusOptions) error {
		config, err := conn.restConfig()
		if err != nil {
			return err
		}
		return console.Serve(ctx, console.Config{
			Client: c, Options: o, Port: port, Server: config.Host, Kubeconfig: conn.kubeconfig, Context: conn.context,
			Ready: func(url string) { fmt.Fprintf(cmd.OutOrStdout(), "Open %s\nPress Ctrl-C to stop.\n", url) },
		})
	})
}
