package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/base/kubeconfig"
	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// otherProcessQuiet is how long `wherry test settle` listens. It cannot tell whether another process is at work.
const otherProcessQuiet = 500 * time.Millisecond

// A testAction is a subcommand of `wherry test`. It is carried out in the process that has the cluster.
type testAction struct {
	// use has its name, and a word in capitals for each argument.
	use, short string
	flags      []string
	do         func(ctx context.Context, r *testRun, asked testRequest) (output string, err error)
}

// A testRequest goes from a subcommand to its cluster.
type testRequest struct {
	Action string
	Args   []string
	Flags  map[string]string
}

func (q testRequest) container() testcluster.Container {
	return testcluster.Container{Namespace: q.Flags["namespace"], Pod: strings.TrimPrefix(q.Args[0], "pod/"), Name: q.Flags["container"]}
}

func (a testAction) name() string { return strings.Fields(a.use)[0] }

func testActions() []testAction {
	ofContainer := []string{"namespace", "container"}
	return []testAction{
		{"settle", "Wait until the cluster and its clients have nothing left to do", nil,
			func(ctx context.Context, r *testRun, _ testRequest) (string, error) {
				return "", r.cluster.SettleAll(ctx, otherProcessQuiet)
			}},
		{"advance TIME", "Move the cluster's clock on, such as by 5m", nil,
			func(ctx context.Context, r *testRun, q testRequest) (string, error) {
				d, err := time.ParseDuration(q.Args[0])
				if err != nil || d < 0 {
					return "", fmt.Errorf("%q is not a time such as 90s or 3h", q.Args[0])
				}
				return "", r.cluster.Advance(ctx, d)
			}},
		{"add-node", "Add a node, and print its name", nil,
			func(ctx context.Context, r *testRun, _ testRequest) (string, error) { return r.cluster.AddNode(ctx) }},
		{"stop-node NODE", "Cut a node's power, and move the clock on until it is NotReady", nil,
			func(ctx context.Context, r *testRun, q testRequest) (string, error) {
				return "", r.cluster.StopNode(ctx, q.Args[0])
			}},
		{"start-node NODE", "Boot a node that was stopped", nil,
			func(ctx context.Context, r *testRun, q testRequest) (string, error) {
				return "", r.cluster.StartNode(ctx, q.Args[0])
			}},
		{"crash POD", "End a running container with the code 1", ofContainer,
			func(ctx context.Context, r *testRun, q testRequest) (string, error) {
				return "", r.cluster.Crash(ctx, q.container())
			}},
		{"kill-for-memory POD", "End a running container as OOMKilled", ofContainer,
			func(ctx context.Context, r *testRun, q testRequest) (string, error) {
				return "", r.cluster.KillForMemory(ctx, q.container())
			}},
		{"set-ready POD true|false", "Turn a running container's readiness on or off", ofContainer,
			func(ctx context.Context, r *testRun, q testRequest) (string, error) {
				ready, err := strconv.ParseBool(q.Args[1])
				if err != nil {
					return "", fmt.Errorf("give true or false, and not %q", q.Args[1])
				}
				return "", r.cluster.SetReady(ctx, q.container(), ready)
			}},
		{"inject FAULT VERB RESOURCE", "Have the next such call meet a fault, as in: timeout create secrets", nil,
			func(_ context.Context, r *testRun, q testRequest) (string, error) {
				return "", r.cluster.Inject(testcluster.Fault(q.Args[0]), q.Args[1], q.Args[2])
			}},
		{"kubeconfig", "Print the path of a kubeconfig for a ServiceAccount, or with a hostile API",
			[]string{"namespace", "service-account", "hostile"}, writeTestKubeconfig},
		{"rights SERVICEACCOUNT", "List what an account was denied, and which of its grants it has not used",
			[]string{"namespace"}, listRights},
	}
}

func writeTestKubeconfig(_ context.Context, r *testRun, q testRequest) (string, error) {
	var client testcluster.Client
	if name := q.Flags["service-account"]; name != "" {
		client.Account = testcluster.Account{Namespace: q.Flags["namespace"], Name: name}
	}
	if text := q.Flags["hostile"]; text != "" {
		seed, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			return "", fmt.Errorf("--hostile takes a seed, which is a whole number, and not %q", text)
		}
		client.Seed = &seed
	}
	config, err := r.cluster.ClientConfig(client)
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(r.dir, "client-")
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "kubeconfig")
	return path, kubeconfig.Write(path, config)
}

func listRights(_ context.Context, r *testRun, q testRequest) (string, error) {
	rights, err := r.cluster.Rights(testcluster.Account{Namespace: q.Flags["namespace"], Name: q.Args[0]})
	var lines []string
	for _, right := range rights.Denied {
		lines = append(lines, "denied "+right)
	}
	for _, right := range rights.Unused {
		lines = append(lines, "unused "+right)
	}
	return strings.Join(lines, "\n"), err
}

func (a testAction) command() *cobra.Command {
	cmd := &cobra.Command{Use: a.use, Short: a.short, Args: cobra.ExactArgs(len(strings.Fields(a.use)) - 1)}
	known := map[string]struct{ short, value, usage string }{
		"namespace":       {"n", "default", "namespace"},
		"container":       {"c", "", "container (default: the pod's first)"},
		"service-account": {"", "", "account whose rights the client has (default: the administrator's)"},
		"hostile":         {"", "", "`SEED` of the faults that the client's calls meet"},
	}
	for _, name := range a.flags {
		cmd.Flags().StringP(name, known[name].short, known[name].value, known[name].usage)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		asked := testRequest{a.name(), args, map[string]string{}}
		for _, name := range a.flags {
			asked.Flags[name] = cmd.Flag(name).Value.String()
		}
		output, err := asked.send(cmd.Context())
		if output != "" {
			fmt.Fprintln(cmd.OutOrStdout(), output)
		}
		return err
	}
	return cmd
}

func (q testRequest) send(ctx context.Context) (output string, err error) {
	cluster := connection{kubeconfig: os.Getenv(testVariable)}
	if cluster.kubeconfig == "" {
		return "", fmt.Errorf("%s acts on a test's cluster, so run it from the command of `wherry test -- COMMAND`", q.Action)
	}
	config, err := cluster.restConfig()
	if err != nil {
		return "", err
	}
	client, err := corev1client.NewForConfig(config)
	if err != nil {
		return "", err
	}
	body, _ := json.Marshal(q) // It holds only strings.
	result := client.RESTClient().Post().AbsPath(testcluster.ControlPath).Body(body).Do(ctx)
	if err := result.Error(); err != nil {
		return "", err
	}
	answer, _ := result.Raw()
	err = json.Unmarshal(answer, &output)
	return output, err
}

func (r *testRun) serveAction(c *api.Call) error {
	var asked testRequest
	body, err := c.ReadSmallBody(1 << 20)
	if err = cmp.Or(err, json.Unmarshal(body, &asked)); err != nil || c.Request.Method != http.MethodPost || !rbac.Privileged(c.User) {
		return apierrors.NewBadRequest("this path is for the subcommands of wherry test")
	}
	actions := testActions()
	i := slices.IndexFunc(actions, func(a testAction) bool { return a.name() == asked.Action })
	if i < 0 || len(asked.Args) != len(strings.Fields(actions[i].use))-1 {
		return errors.New("the cluster is of another version of wherry than this command")
	}
	output, err := actions[i].do(c.Context(), r, asked)
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	return c.SendJSON(output)
}
