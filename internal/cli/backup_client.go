package cli

import (
	"context"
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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/server/backup"
	"github.com/wherry-k8s/wherry/internal/store/etcd"
)

// clusterFlags name the cluster of a backup or a restore.
type clusterFlags struct {
	dataDir    string
	etcd       etcd.Config
	connection connection
}

func (f *clusterFlags) addTo(cmd *cobra.Command) {
	addDataDir(cmd, &f.dataDir)
	addEtcd(cmd, &f.etcd)
	f.connection.addFlags(cmd.Flags())
	cmd.Flags().Lookup("kubeconfig").Usage = "an administrator's kubeconfig, in place of the data directory"
}

// remote reports whether the user has named a cluster by its kubeconfig.
func (clusterFlags) remote(cmd *cobra.Command) bool {
	return cmd.Flags().Changed("kubeconfig") || cmd.Flags().Changed("context")
}

func (f clusterFlags) errNoCluster() error {
	_, why := os.Stat(datadir.Dir(f.dataDir).Store())
	return fmt.Errorf("found no cluster (%w): give --data-dir the directory that `wherry up` uses, or give --kubeconfig", why)
}

// server returns the way to a running server, which it finds as `wherry token` does.
func (f clusterFlags) server(cmd *cobra.Command) (*adminClient, error) {
	admin := adminConnection{connection: f.connection, dataDir: f.dataDir}
	if err := admin.connect(cmd); err != nil {
		return nil, err
	}
	admin.rest.Timeout = 0
	client, err := rest.HTTPClientFor(admin.rest)
	return &adminClient{admin.core, client, strings.TrimSuffix(admin.rest.Host, "/")}, err
}

// adminClient calls the routes that are Wherry's own, with no limit on time.
type adminClient struct {
	core *corev1client.CoreV1Client
	http *http.Client
	url  string
}

// call returns the body of a success.
func (c *adminClient) call(ctx context.Context, method, route string, query url.Values, body io.Reader) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.url+"/"+route+"?"+query.Encode(), body)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, fmt.Errorf("this needs a running server: %w", errors.Unwrap(err))
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		return resp.Body, nil
	}
	defer resp.Body.Close()
	var status metav1.Status
	_ = json.NewDecoder(io.LimitReader(resp.Body, 1<<20)).Decode(&status) // a proxy may answer with anything
	switch {
	case resp.StatusCode == http.StatusNotFound, resp.StatusCode == http.StatusMethodNotAllowed:
		return nil, fmt.Errorf("the server at %s is not Wherry, or is too old for this", c.url)
	case status.Message != "":
		return nil, errors.New(status.Message)
	}
	return nil, fmt.Errorf("the server answered %s", resp.Status)
}

// recordBackup notes in the cluster that a backup has begun, and returns a function that notes its
// end. The command does so and not the server, which cannot know whether the backup was stored.
func (c *adminClient) recordBackup(ctx context.Context, notes *terminal.Screen) func(backup.Contents, error) {
	now := func() string { return time.Now().UTC().Format(time.RFC3339) }
	started := now()
	_ = c.applyRecord(ctx, "wherry-backup", map[string]string{ // the backup itself is about to meet any such trouble
		objects.BackupStarted: started, objects.BackupOutcome: objects.BackupUnfinished,
	})
	return func(contents backup.Contents, failure error) {
		ctx := context.WithoutCancel(ctx)
		outcome, message := objects.BackupSucceeded, summarize(contents)
		if failure != nil {
			outcome, message = objects.BackupFailed, failure.Error()
		} else if contents.Partial() {
			outcome = objects.BackupPartial
		}
		err := c.applyRecord(ctx, "wherry-backup", map[string]string{
			objects.BackupStarted: started, objects.BackupFinished: now(), objects.BackupOutcome: outcome, objects.BackupMessage: message,
		})
		if err == nil && outcome == objects.BackupSucceeded { // under a manager of its own, it outlasts later failures
			err = c.applyRecord(ctx, "wherry-backup-success", map[string]string{objects.BackupLastSuccess: started})
		}
		if err != nil && failure == nil {
			notes.Say("warning: the outcome was not recorded in the cluster: %v", err)
		}
	}
}

func (c *adminClient) applyRecord(ctx context.Context, manager string, data map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	record := corev1apply.ConfigMap(objects.LastBackup, metav1.NamespaceSystem).WithData(data)
	_, err := c.core.ConfigMaps(metav1.NamespaceSystem).Apply(ctx, record, metav1.ApplyOptions{FieldManager: manager, Force: true})
	return err
}
