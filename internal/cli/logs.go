package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/wherry-k8s/wherry/internal/client/logs"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

// logTime is RFC 3339 with milliseconds, so that lines align.
const logTime = "2006-01-02T15:04:05.000Z07:00"

func newLogs() *cobra.Command {
	var q logs.Query
	cmd := &cobra.Command{
		Use:   "logs KIND/NAME",
		Short: "Print the logs of a workload's pods, past and present, in order of time",
		Long: `Merge the logs of all the containers of a workload's pods. Each line begins with its
time, its pod and its container.

A Wherry cluster keeps the logs of pods that are gone for up to a week, so the
workload itself may be gone too. Any other cluster shows its present pods alone.`,
		Example: `  wherry logs deployment/web --since 1h -f
  wherry logs cronjob/report --tail 20`,
	}
	cmd.Flags().DurationVar(&q.Since, "since", 0, "leave out lines older than this, such as 30m or 48h")
	cmd.Flags().IntVar(&q.Tail, "tail", 0, "print only the last so many lines; 0 is all")
	cmd.Flags().BoolVarP(&q.Follow, "follow", "f", false, "go on with new lines, of new pods too")
	return clientCommand(cmd, func(ctx context.Context, c *ops.Client, args []string) error {
		if q.Since < 0 || q.Tail < 0 {
			return errors.New("--since and --tail must not be negative")
		}
		screen := terminal.New(cmd.OutOrStdout())
		err := c.Logs(ctx, args, q, func(line logs.Line) error {
			screen.Say("%s %s/%s %s", line.Time.Local().Format(logTime), line.Pod, line.Container, line.Text)
			return nil
		})
		if q.Follow && ctx.Err() != nil {
			return nil // Ctrl-C is how following ends.
		}
		return err
	})
}
