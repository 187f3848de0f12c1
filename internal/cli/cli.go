// Package cli holds the commands of the wherry binary: their flags, help and exit codes.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/datadir"
)

// The groups of commands in the help.
const (
	clusterGroup  = "cluster"
	workloadGroup = "workloads"
)

// Main runs the command in args, which begin with the program's name, and returns its exit code.
func Main(args []string) int {
	klog.SetSlogLogger(slog.New(slog.DiscardHandler)) // libraries' failures come back as errors too
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	root, program := newRoot(), strings.TrimSuffix(filepath.Base(args[0]), ".exe")
	if standIn := newStandIn(program); standIn != nil {
		root = standIn
	}
	if strings.HasPrefix(program, "kubectl-") {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl wherry"}
	}
	root.SetArgs(args[1:])
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	exit, hasCode := errors.AsType[exitError](err)
	if !hasCode {
		exit = exitError{code: 1, cause: err}
	}
	if exit.cause != nil {
		fmt.Fprintln(os.Stderr, "error:", terminal.Plain(exit.cause.Error()))
	}
	return exit.code
}

// An exitError ends the program with a code of its own, and prints its cause if it has one.
type exitError struct {
	code  int
	cause error
}

func (e exitError) Error() string { return fmt.Sprint("exit status ", e.code) }

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:           "wherry",
		Short:         "Kubernetes in one small binary",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	root.AddGroup(
		&cobra.Group{ID: clusterGroup, Title: "Run a cluster:"},
		&cobra.Group{ID: workloadGroup, Title: "Manage workloads, on any Kubernetes:"},
	)
	root.AddCommand(
		newUp(),
		newToken(),
		newJoin(),
		newKubeconfig(),
		newImage(),
		newBackup(),
		newRestore(),
		newTest(),
		newEnvtest(),
		newDemo(),
		newVersion(),
	)
	root.AddCommand(newDeploy(), newWhy(), newLogs(), newScale(), newRollingUpdate(), newHistory(), newRollback(), newPromote())
	root.AddCommand(newStop(), newExport(), newStatus(), newConsole())
	root.AddCommand(machineCommands()...)
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	beStrict(root)
	return root
}

func newVersion() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			k := version.Kubernetes()
			fmt.Fprintf(cmd.OutOrStdout(), "wherry %s (Kubernetes %s.%s, %s, %s)\n",
				version.Wherry(), k.Major, k.Minor, k.GoVersion, k.Platform)
		},
	}
}

// fromEnvironment is a PreRunE that takes each flag that was not given from its
// variable: --data-dir from WHERRY_DATA_DIR.
func fromEnvironment(cmd *cobra.Command, _ []string) (err error) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		variable := "WHERRY_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(variable); value != "" && !f.Changed && err == nil {
			if err = f.Value.Set(value); err != nil {
				err = fmt.Errorf("%s=%q: %w", variable, value, err)
			}
		}
	})
	return err
}

// addDataDir gives a command that acts on this machine's cluster its --data-dir.
func addDataDir(cmd *cobra.Command, dir *string) {
	cmd.PersistentFlags().StringVar(dir, "data-dir", defaultDataDir(), "directory that holds the cluster")
	_ = cmd.MarkPersistentFlagDirname("data-dir") // the flag exists
}

func defaultDataDir() string {
	if dir := os.Getenv("WHERRY_DATA_DIR"); dir != "" {
		return dir
	}
	if home, err := os.UserHomeDir(); err == nil && os.Geteuid() != 0 {
		return filepath.Join(home, ".local", "share", "wherry")
	}
	return datadir.System
}
