package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/wherry-k8s/wherry/internal/base/kubeconfig"
	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// testVariable tells a command's subcommands which cluster is theirs, whatever it has done to KUBECONFIG.
const testVariable = "WHERRY_TEST_KUBECONFIG"

// A testRun is one `wherry test -- COMMAND`.
type testRun struct {
	config                      testcluster.Config
	manifests, images, webhooks []string

	cluster *testcluster.Cluster
	dir     string
}

func newTest() *cobra.Command {
	r := &testRun{}
	cmd := &cobra.Command{
		Use:     "test [flags] -- COMMAND [ARG...]",
		GroupID: clusterGroup,
		Short:   "Run a command with a throw-away cluster",
		Long: `Run a command with KUBECONFIG set to a cluster of its own: in memory, with every
controller and simulated nodes. Signals and the exit status are passed on. If the
command fails, what the cluster knows of the reason is printed, and with
WHERRY_KEEP=10m the cluster stays up for that long.

The subcommands are for the command to run. They act on its cluster.

A BEHAVIOUR is run, stay-unready, fail-to-pull or exit:CODE[:AFTER], and after a
comma, ready-after:TIME and stop-after:TIME.`,
		Example: `  wherry test -- ./test.sh
  wherry test --nodes 3 -f config/crd --image bad:1=fail-to-pull -- pytest`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 || cmd.ArgsLenAtDash() != 0 {
				return errors.New("give the command after --, as in `wherry test -- ./test.sh`; see 'wherry test --help'")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return r.run(cmd.Context(), args, cmd.ErrOrStderr()) },
	}
	f := cmd.Flags()
	f.IntVar(&r.config.Nodes, "nodes", 1, "number of simulated nodes")
	f.StringSliceVar(&r.config.Controllers, "controllers", nil, "controllers to run, as for up")
	f.StringArrayVarP(&r.manifests, "filename", "f", nil, "file or folder of manifests to apply first")
	f.StringArrayVar(&r.images, "image", nil, "NAME=BEHAVIOUR of the containers with an image")
	f.StringArrayVar(&r.webhooks, "webhook", nil, "NAMESPACE/SERVICE=URL of a server on loopback that stands in for a webhook's")
	f.StringSliceVar(&r.config.Webhooks.Skipped, "skip-webhook", nil, "admission webhook, or configuration of them, that is not called")
	for _, a := range testActions() {
		cmd.AddCommand(a.command())
	}
	return cmd
}

func (r *testRun) run(ctx context.Context, args []string, stderr io.Writer) (err error) {
	keep, err := testcluster.KeepFor()
	if err != nil {
		return err
	}
	if r.config.Rule, err = testcluster.ParseImages(r.images); err != nil {
		return fmt.Errorf("--image %w", err)
	}
	r.config.Webhooks.Services = map[string]string{}
	for _, flag := range r.webhooks {
		service, url, _ := strings.Cut(flag, "=")
		r.config.Webhooks.Services[service] = url
	}
	r.config.Control = r.serveAction
	r.config.Log = slog.New(slog.NewTextHandler(stderr, &slog.HandlerOptions{Level: slog.LevelError}))

	signals := make(chan os.Signal, 4)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer signal.Stop(signals)
	if r.dir, err = os.MkdirTemp("", "wherry-test-"); err != nil {
		return err
	}
	defer os.RemoveAll(r.dir)
	if r.cluster, err = testcluster.Start(ctx, r.config); err != nil {
		return err
	}
	if err = r.prepare(ctx, stderr); err == nil {
		err = r.runCommand(args, signals)
	}
	if exit, ended := errors.AsType[exitError](err); ended && exit.cause == nil && ctx.Err() == nil {
		r.explain(stderr, keep, signals)
	}
	if closed := r.cluster.Close(); err == nil {
		return closed
	}
	return err
}

func (r *testRun) kubeconfig() string { return filepath.Join(r.dir, "kubeconfig") }

func (r *testRun) prepare(ctx context.Context, stderr io.Writer) error {
	if err := r.cluster.Load(ctx, r.manifests, func(note string) { fmt.Fprintln(stderr, "Warning:", note) }); err != nil {
		return err
	}
	if self, err := os.Executable(); err == nil {
		_ = os.Symlink(self, filepath.Join(r.dir, "wherry"+filepath.Ext(self))) // Without it, the one in PATH is found.
	}
	// The command may edit its own, as `kubectl config` does.
	config := r.cluster.RESTConfig()
	return errors.Join(kubeconfig.Write(r.kubeconfig(), config), kubeconfig.Write(r.kubeconfig()+"-admin", config), r.cluster.Settle(ctx))
}

// runCommand returns an exitError with the status that a shell would give, unless that is 0.
func (r *testRun) runCommand(args []string, signals <-chan os.Signal) error {
	if err := os.Setenv("PATH", r.dir+string(os.PathListSeparator)+os.Getenv("PATH")); err != nil {
		return err
	}
	command := exec.Command(args[0], args[1:]...)
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	command.Env = append(os.Environ(), "KUBECONFIG="+r.kubeconfig(), testVariable+"="+r.kubeconfig()+"-admin")
	if err := command.Start(); errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{127, err}
	} else if err != nil {
		return exitError{126, err}
	}
	ended := make(chan error, 1)
	go func() { ended <- command.Wait() }()
	for {
		select {
		case s := <-signals:
			// A terminal has sent these two to the command already, and many take a second as an order to quit at once.
			if typed := s == os.Interrupt || s == syscall.SIGQUIT; !typed || !term.IsTerminal(int(os.Stdin.Fd())) {
				_ = command.Process.Signal(s) // It may have just ended.
			}
		case err := <-ended:
			if status := command.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
				return exitError{code: 128 + int(status.Signal())}
			} else if err != nil {
				return exitError{code: command.ProcessState.ExitCode()}
			}
			return nil
		}
	}
}

func (r *testRun) explain(stderr io.Writer, keep time.Duration, signals <-chan os.Signal) {
	if text := r.cluster.Explain(); text != "" {
		fmt.Fprintf(stderr, "\nwherry test: the cluster at the end of the command\n%s", text)
	}
	if keep == 0 {
		return
	}
	fmt.Fprintf(stderr, "The cluster stays up for %s, or until Ctrl-C:\n  export KUBECONFIG=%s\n", keep, r.kubeconfig())
	select {
	case <-signals:
	case <-time.After(keep):
	}
}
