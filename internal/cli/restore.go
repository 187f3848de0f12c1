package cli

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/server/backup"
	"github.com/wherry-k8s/wherry/internal/store"
)

type restoreOptions struct {
	clusterFlags
	verify, singleNode, yes    bool
	nodeName, namespace, claim string

	cmd      *cobra.Command
	file     *os.File
	out      *terminal.Screen
	progress *progress
}

func newRestore() *cobra.Command {
	var o restoreOptions
	cmd := &cobra.Command{
		Use:     "restore FILE|-",
		GroupID: clusterGroup,
		Short:   "Make a cluster from a backup, or bring back a namespace or a claim",
		Long: `Make a cluster from a backup, in a data directory or in etcd. The node of the backup's
server comes to this machine, with its pods, volumes and images. Then run "wherry up".

With -n or --claim, restore that part of a full backup into a running cluster.

Nothing is changed until the whole backup has been read, and found to be sound.`,
		Args: cobra.ExactArgs(1),
		Example: `  sudo wherry restore server.backup
  restic dump latest stdin | sudo wherry restore -
  sudo wherry restore server.backup -n shop --claim data
  wherry restore server.backup --verify`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			o.cmd, o.out = cmd, terminal.New(cmd.OutOrStdout())
			if err := o.check(); err != nil {
				return err
			}
			if o.file, err = openInput(args[0]); err != nil {
				return err
			}
			defer o.file.Close()
			if err := o.run(); err != nil {
				return fmt.Errorf("cannot restore %s: %w", o.file.Name(), err)
			}
			return nil
		},
	}
	o.addTo(cmd)
	f := cmd.Flags()
	f.BoolVar(&o.verify, "verify", false, "only check the backup, and list what it holds")
	f.BoolVar(&o.singleNode, "single-node", false, "bring the pods, volumes and images of every node to this machine")
	f.StringVar(&o.nodeName, "node-name", "", "which of the backup's nodes this machine is, or a new name for its server's; "+
		"with -n or --claim, the node for volumes that have none")
	f.StringVarP(&o.namespace, "namespace", "n", "", "restore only this namespace, into the running cluster")
	f.StringVar(&o.claim, "claim", "", "restore only this PersistentVolumeClaim of the namespace, into the running cluster")
	f.BoolVarP(&o.yes, "yes", "y", false, "do not ask before replacing data")
	return cmd
}

// openInput opens a binary file, or for "-" standard input.
func openInput(name string) (*os.File, error) {
	if name != "-" {
		return os.Open(name)
	}
	if term.IsTerminal(int(os.Stdin.Fd())) {
		return nil, errors.New("standard input is a terminal: redirect it, or name a file")
	}
	return os.Stdin, nil
}

func (o *restoreOptions) partial() bool { return o.namespace != "" || o.claim != "" }

func (o *restoreOptions) check() error {
	given := o.cmd.Flags().Changed
	switch {
	case given("namespace") && o.namespace == "", given("claim") && o.claim == "":
		return errors.New("-n and --claim need a name")
	case o.verify && (o.partial() || o.singleNode):
		return errors.New("--verify checks the whole backup, and restores nothing: leave out -n, --claim and --single-node")
	case o.partial() && (o.singleNode || given("etcd")):
		return errors.New("-n and --claim restore into a running cluster: leave out --single-node and --etcd")
	case !o.partial() && o.remote(o.cmd):
		return errors.New("a running cluster takes only a part of a backup: give -n or --claim, or leave out --kubeconfig and --context")
	case len(o.etcd.Endpoints) > 0 && (o.singleNode || given("node-name")):
		return errors.New("--single-node and --node-name are for a data directory: leave out --etcd")
	}
	return nil
}

func (o *restoreOptions) run() error {
	if len(o.etcd.Endpoints) > 0 && !o.verify && !o.partial() {
		return o.toEtcd()
	}
	o.progress = newProgress(o.file, terminal.New(o.cmd.ErrOrStderr()), "Reading")
	r, err := o.progress.open()
	switch {
	case err != nil:
		return err
	case o.partial():
		return o.intoCluster(r)
	case !o.verify:
		return o.toDir(r)
	}
	err = r.Verify()
	o.progress.end()
	if err == nil {
		printContents(o.out, r.Contents)
	}
	return err
}

func (o *restoreOptions) toEtcd() error {
	in := bufio.NewReader(o.file)
	if archive.Begins(in) {
		return errors.New("etcd holds no volumes: restore a full backup to a data directory, and move a plain backup of that to etcd")
	}
	return withEtcd(o.cmd.Context(), o.etcd, func(backend store.Backend) error {
		objects, err := backup.Restore(o.cmd.Context(), in, backend)
		if err == nil {
			o.out.Say("Restored %d objects to %s in etcd.", objects, o.etcd.Prefix)
		}
		return err
	})
}

func (o *restoreOptions) toDir(r *backup.Reader) error {
	done, err := backup.ToDir(o.cmd.Context(), r, backup.Target{
		Dir: datadir.Dir(o.dataDir), NodeName: o.nodeName, SingleNode: o.singleNode,
		Files: machineFiles(func(existing []archive.Volume) error {
			return o.ask(r, existing, o.dataDir+" has some of its volumes already. Stop the containers there, and replace those?")
		}),
	})
	o.progress.end()
	if err != nil {
		return err
	}
	o.out.Say("Restored %d objects to %s.", r.Objects, o.dataDir)
	if done.Node != "" {
		o.out.Say("This machine is now the node %s, with the pods of %s.", done.Node, strings.Join(done.From, ", "))
	}
	for _, v := range done.Volumes {
		if _, restored := r.Wholes[v.Name]; restored {
			o.out.Say("Restored %s to %s.", v, v.Path)
		}
	}
	for _, v := range done.Missing {
		o.out.Say("The backup has no data for %s. Its pods wait until you copy them to %s.", v, v.Path)
	}
	for _, node := range done.Others {
		o.out.Say("The node %s keeps its own pods and volumes. If its machine is gone, restore with --single-node.", node)
	}
	sayGaps(o.out, r.Contents)
	return nil
}

func (o *restoreOptions) intoCluster(r *backup.Reader) error {
	server, err := o.server(o.cmd)
	if err != nil {
		return err
	}
	namespace := cmp.Or(o.namespace, metav1.NamespaceDefault)
	part, err := backup.Select(r, namespace, o.claim)
	if err != nil {
		return err
	}
	question := fmt.Sprintf("Replace the data at %s, and restart the pods that use them?", server.url)
	if o.claim == "" {
		question = fmt.Sprintf("Replace the objects and data of the namespace %s at %s, and restart their pods?", namespace, server.url)
	}
	if err := o.ask(r, part.Volumes, question); err != nil {
		return err
	}

	upload, w := io.Pipe()
	written := make(chan error, 1)
	go func() {
		err := part.Write(w)
		written <- err // first, so that it is there once the server has seen it
		w.CloseWithError(err)
	}()
	body, err := server.call(o.cmd.Context(), http.MethodPost, backup.RestoreRoute, url.Values{backup.Node: {o.nodeName}}, upload)
	select {
	case failure := <-written:
		o.progress.end()
		if failure != nil && !errors.Is(failure, io.ErrClosedPipe) {
			err = failure
		}
	default: // the server has refused, and the backup may be slow to come
	}
	if err != nil {
		return err
	}
	defer body.Close()
	var report backup.Report
	if err := json.NewDecoder(body).Decode(&report); err != nil {
		return err
	}
	for _, v := range report.Volumes {
		o.out.Say("Restored %s on node %s.", v, v.Node)
	}
	o.out.Say("Created %s, and updated %d.", terminal.Count(report.Created, "object"), report.Updated)
	if len(report.Problems) > 0 {
		return fmt.Errorf("the rest was restored, but not these:\n%s", strings.Join(report.Problems, "\n"))
	}
	return nil
}

// ask returns nil if the user agrees to a restore that replaces some volumes.
func (o *restoreOptions) ask(r *backup.Reader, volumes []archive.Volume, question string) error {
	if o.yes {
		return nil
	}
	refusal := errors.New("nothing was changed: answer yes, or give --yes")
	in := o.cmd.InOrStdin()
	if o.file == os.Stdin {
		tty, err := os.Open("/dev/tty")
		if err != nil {
			return refusal
		}
		defer tty.Close()
		in = tty
	}
	text := fmt.Sprintf("The backup is from %s.\n", r.Time.Format(time.RFC3339))
	for _, v := range volumes {
		text += fmt.Sprintf("  %s\n", v)
	}
	if !confirm(o.cmd, in, text+question) {
		return refusal
	}
	return nil
}
