package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/server/backup"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/bolt"
)

type backupOptions struct {
	clusterFlags
	full, keepGoing bool
	// file is "-" for standard output, or for the input of receiver if that is set.
	file     string
	receiver []string
}

func newBackup() *cobra.Command {
	var o backupOptions
	cmd := &cobra.Command{
		Use:     "backup FILE|- [-- COMMAND...]",
		GroupID: clusterGroup,
		Short:   "Save the cluster's objects and keys, and with --full its volumes",
		Long: `Save the cluster's objects and keys, whether it is running or not.

With --full the backup also holds every node's local volumes and its pushed and loaded
images, and the cluster must be running. A pod's volumes are taken as of one instant.

After "-", a COMMAND is given the backup as its input. If the backup fails, the
command is stopped before its input ends, so it keeps nothing as if it were whole.

Whoever can read a backup can act as the administrator.`,
		Example: `  sudo wherry backup --full server.backup
  sudo wherry backup --full - -- restic backup --stdin
  wherry backup --full server.backup --kubeconfig admin.yaml
  sudo wherry backup - | ssh vault 'cat > objects.backup'`,
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() != 1 || len(args) == 1 {
				return cobra.ExactArgs(1)(cmd, args)
			} else if args[0] != "-" {
				return errors.New("a backup goes to a file or to a command: give - in place of the file")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			o.file, o.receiver = args[0], args[1:]
			if o.file == "/dev/stdout" { // Saving to that name would replace the link.
				o.file = "-"
			}
			return o.run(cmd)
		},
	}
	o.addTo(cmd)
	cmd.Flags().BoolVar(&o.full, "full", false, "include the volumes, and the images that were pushed or loaded")
	cmd.Flags().BoolVar(&o.keepGoing, "keep-going", false, "leave out a node or a volume that cannot be read, and do not fail")
	return cmd
}

func (o backupOptions) run(cmd *cobra.Command) error {
	switch {
	case o.file == "-" && len(o.receiver) == 0 && term.IsTerminal(int(os.Stdout.Fd())):
		return errors.New("a backup is binary and holds the cluster's keys, so it is not written to a terminal: " +
			"redirect it, or name a file")
	case o.keepGoing && !o.full:
		return errors.New("--keep-going has no effect without --full")
	case o.full && cmd.Flags().Changed("etcd"):
		return errors.New("etcd holds no volumes: with --full, leave out --etcd, and a running server is asked")
	}
	ctx, notes := cmd.Context(), terminal.New(cmd.ErrOrStderr())
	if !o.full {
		if err := o.deliver(ctx, func(w io.Writer) error { return o.saveObjects(cmd, w) }); err != nil {
			return err
		}
		notes.Say("This backup holds objects and keys, and no volumes or images: --full adds them.")
		return nil
	}

	server, err := o.server(cmd)
	if err != nil {
		return err
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // A reader that has gone is a failure to record.
	record := server.recordBackup(ctx, notes)
	var contents backup.Contents
	err = o.deliver(ctx, func(w io.Writer) (err error) {
		contents, err = o.saveAll(ctx, server, w, notes)
		return err
	})
	if err != nil && ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	record(contents, err)
	if err != nil {
		return fmt.Errorf("the backup has failed: %w", err)
	}
	sayGaps(notes, contents)
	notes.Say("Saved %s.", summarize(contents))
	return nil
}

// deliver gives the destination what save writes. Only standard output can be left with a part of it.
func (o backupOptions) deliver(ctx context.Context, save func(io.Writer) error) error {
	switch {
	case len(o.receiver) > 0:
		return pipeTo(ctx, o.receiver, save)
	case o.file == "-":
		return save(os.Stdout)
	}
	data, _ := os.Stat(datadir.Dir(o.dataDir).Store()) // if there is none, save says so
	if target, err := os.Stat(o.file); err == nil && (os.SameFile(target, data) || !target.Mode().IsRegular()) {
		return fmt.Errorf("%s cannot be replaced by a backup: name another file", o.file)
	}
	if o.full {
		return saveLargeFile(o.file, o.dataDir, save)
	}
	return atomicfile.Fill(o.file, save)
}

// pipeTo runs a command whose input is what save writes. The input ends only if save succeeds.
func pipeTo(ctx context.Context, command []string, save func(io.Writer) error) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer w.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	receiver := exec.CommandContext(ctx, command[0], command[1:]...)
	receiver.Stdin, receiver.Stdout, receiver.Stderr = r, os.Stdout, os.Stderr
	receiver.Cancel = func() error { return receiver.Process.Signal(os.Interrupt) } // so that it can release its locks
	receiver.WaitDelay = 10 * time.Second
	defer dieWithUs(receiver)()
	if err := errors.Join(receiver.Start(), r.Close()); err != nil {
		return err
	}
	if err := save(w); err != nil && !errors.Is(err, syscall.EPIPE) {
		stop()
		_ = receiver.Wait() // it was told to fail
		return err
	} else if err != nil {
		return fmt.Errorf("%s did not take all of it: %w", command[0], cmp.Or(receiver.Wait(), err))
	}
	if err := errors.Join(w.Close(), receiver.Wait()); err != nil {
		return fmt.Errorf("%s: %w", command[0], err)
	}
	return nil
}

// saveAll copies a full backup from the server, and checks it as it passes.
func (o backupOptions) saveAll(ctx context.Context, server *adminClient, w io.Writer, notes *terminal.Screen) (backup.Contents, error) {
	query := url.Values{}
	if o.keepGoing {
		query.Set(backup.KeepGoing, "true")
	}
	body, err := server.call(ctx, http.MethodGet, backup.FullRoute, query, nil)
	if err != nil {
		return backup.Contents{}, err
	}
	defer body.Close()
	if len(o.receiver) > 0 { // it shows its own progress
		notes = terminal.New(io.Discard)
	}
	copied := &tee{from: body, to: w}
	progress := newProgress(copied, notes, "Saving")
	defer progress.end()
	r, err := progress.open()
	if err != nil {
		return backup.Contents{}, cmp.Or(copied.failure, err)
	}
	err = r.Verify()
	return r.Contents, cmp.Or(copied.failure, err)
}

// tee is io.TeeReader, but keeps a failure apart from what the reader makes of the bytes.
type tee struct {
	from    io.Reader
	to      io.Writer
	failure error
}

func (t *tee) Read(data []byte) (int, error) {
	n, err := t.from.Read(data)
	if err != nil && !errors.Is(err, io.EOF) {
		t.failure = fmt.Errorf("the connection to the server broke: %w", err)
	}
	if _, err := t.to.Write(data[:n]); err != nil {
		t.failure = err
		return 0, err
	}
	return n, err
}

// saveObjects writes a plain backup of the cluster that the flags name.
func (o backupOptions) saveObjects(cmd *cobra.Command, w io.Writer) error {
	ctx, codec := cmd.Context(), kinds.NewCatalog(builtin.All())
	switch dir := datadir.Dir(o.dataDir); {
	case o.remote(cmd):
		return o.download(cmd, w)
	case len(o.etcd.Endpoints) > 0:
		return withEtcd(ctx, o.etcd, func(backend store.Backend) error { return backup.FromBackend(ctx, w, backend, codec) })
	case dir.Role() == datadir.Server:
		err := backup.FromFile(ctx, w, dir.Store(), codec)
		if errors.Is(err, bolt.ErrLocked) {
			return o.download(cmd, w)
		}
		return err
	case dir.Role() == datadir.SharedServer:
		if err := o.download(cmd, w); err != nil {
			return fmt.Errorf("%w; with --etcd, a backup needs no running server", err)
		}
		return nil
	}
	return o.errNoCluster()
}

// download fetches a plain backup from a running server, and checks that it arrived whole.
func (o backupOptions) download(cmd *cobra.Command, w io.Writer) error {
	if !o.remote(cmd) { // whatever KUBECONFIG says
		o.connection = connection{kubeconfig: datadir.Dir(o.dataDir).Kubeconfig()}
	}
	server, err := o.server(cmd)
	if err != nil {
		return err
	}
	body, err := server.call(cmd.Context(), http.MethodGet, backup.Route, nil, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	if _, err := backup.Read(io.TeeReader(body, w), func(store.Record) error { return nil }); err != nil {
		return fmt.Errorf("the backup was not saved: %w", err)
	}
	return nil
}
