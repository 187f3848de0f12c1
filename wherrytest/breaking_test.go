package wherrytest_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/wherrytest"
)

func manifest(t *testing.T, text string) wherrytest.Option {
	path := filepath.Join(t.TempDir(), "objects.yaml")
	must(os.WriteFile(path, []byte(text), 0o600))
	return wherrytest.Manifests(path)
}

func must(err error) { ok(0, err) }

func pods(c *wherrytest.Cluster) []corev1.Pod {
	return ok(client(c).CoreV1().Pods("default").List(context.Background(), metav1.ListOptions{})).Items
}

// expectPods compares each pod's node, state and restarts, in sorted order.
func expectPods(t *testing.T, c *wherrytest.Cluster, want ...string) {
	t.Helper()
	var got []string
	for _, pod := range pods(c) {
		state := map[bool]string{true: "ready", false: "unready"}[objects.PodReady(&pod)]
		if pod.DeletionTimestamp != nil {
			state = "terminating"
		}
		for _, s := range pod.Status.ContainerStatuses {
			if s.RestartCount > 0 {
				state += fmt.Sprint(" ", s.RestartCount, " ", s.LastTerminationState.Terminated.Reason)
			}
		}
		got = append(got, pod.Spec.NodeName+" "+state)
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Fatalf("the pods are %q, want %q", got, want)
	}
}

func TestANodeStopsAndStarts(t *testing.T) {
	c := wherrytest.New(t, web)
	nodes := client(c).CoreV1().Nodes()
	c.StopNode("node-1")
	node := ok(nodes.Get(t.Context(), "node-1", metav1.GetOptions{}))
	if objects.NodeReady(node) || !strings.Contains(fmt.Sprint(node.Spec.Taints), "node.kubernetes.io/unreachable") {
		t.Errorf("the node is %v", node)
	}
	expectPods(t, c, "node-1 unready", "node-1 unready", "node-1 unready")
	c.StartNode("node-1")
	c.Advance(time.Minute)
	const rebooted = "node-1 ready 1 ContainerStatusUnknown"
	expectPods(t, c, rebooted, rebooted, rebooted)

	t.Log("after five minutes the pods are replaced, and the old ones wait for their node")
	added := c.AddNode()
	c.StopNode("node-1")
	c.Advance(time.Hour)
	const stuck = "node-1 terminating 1 ContainerStatusUnknown"
	expectPods(t, c, stuck, stuck, stuck, added+" ready", added+" ready", added+" ready")
	c.StartNode("node-1")
	expectPods(t, c, "node-2 ready", "node-2 ready", "node-2 ready")

	t.Log("a Node that is deleted takes its pods with it, and comes back when it is started")
	c.StopNode(added)
	must(nodes.Delete(t.Context(), added, metav1.DeleteOptions{}))
	c.Advance(2 * time.Minute)
	c.StartNode(added)
	expectPods(t, c, "node-1 ready", "node-1 ready", "node-1 ready")
	if node := ok(nodes.Get(t.Context(), added, metav1.GetOptions{})); !objects.NodeReady(node) || len(node.Spec.Taints) > 0 {
		t.Errorf("the node is %v", node)
	}
}

func TestContainersBreakAndMend(t *testing.T) {
	c := wherrytest.New(t, web)
	all := pods(c)
	c.Crash("default", all[0].Name, "")
	c.KillForMemory("default", all[1].Name, "")
	c.SetReady("default", all[2].Name, "", false)
	c.Advance(time.Minute)
	expectPods(t, c, "node-1 ready 1 Error", "node-1 ready 1 OOMKilled", "node-1 unready")
	c.SetReady("default", all[2].Name, "", true)
	expectPods(t, c, "node-1 ready", "node-1 ready 1 Error", "node-1 ready 1 OOMKilled")
}

func podWith(fields string) string {
	return `{apiVersion: v1, kind: Pod, metadata: {name: slow}, spec: {containers: [{name: app, image: "slow:1", ` + fields + `}]}}`
}

func TestReadinessTakesItsTime(t *testing.T) {
	for name, options := range map[string][]wherrytest.Option{
		"behaviour": {manifest(t, podWith("")), wherrytest.Image("slow:1", wherrytest.Behaviour{}.ReadyAfter(time.Hour))},
		"readiness": {manifest(t, podWith("readinessProbe: {tcpSocket: {port: 80}, initialDelaySeconds: 3600}"))},
		"startup":   {manifest(t, podWith("startupProbe: {tcpSocket: {port: 80}, initialDelaySeconds: 3600}"))},
	} {
		t.Run(name, func(t *testing.T) {
			c := wherrytest.New(t, options...)
			c.Advance(55 * time.Minute)
			expectPods(t, c, "node-1 unready")
			c.Advance(5 * time.Minute)
			expectPods(t, c, "node-1 ready")
		})
	}
}

func TestTerminationTakesItsTimeUpToTheGracePeriod(t *testing.T) {
	for slow, gone := range map[time.Duration]time.Duration{10 * time.Minute: 10 * time.Minute, 24 * time.Hour: time.Hour} {
		c := wherrytest.New(t, manifest(t, podWith("")), wherrytest.Image("slow:1", wherrytest.Run().StopAfter(slow)))
		must(client(c).CoreV1().Pods("default").Delete(t.Context(), "slow", *metav1.NewDeleteOptions(3600)))
		c.Advance(gone - 5*time.Minute)
		expectPods(t, c, "node-1 terminating")
		c.Advance(5 * time.Minute)
		expectPods(t, c)
	}
}

func makeSecret(ctx context.Context, config *rest.Config, pod *corev1.Pod) error {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "made-by-hook"}}
	_, err := kubernetes.NewForConfigOrDie(config).CoreV1().Secrets(pod.Namespace).Create(ctx, secret, metav1.CreateOptions{})
	return err
}

func TestAFunctionRunsWithItsPodsRights(t *testing.T) {
	stopped := make(chan struct{})
	c := wherrytest.New(t, wherrytest.Manifests("testdata/hook.yaml"), manifest(t, podWith("")),
		wherrytest.Image("hook:1", wherrytest.Call(makeSecret)),
		wherrytest.Image("slow:1", wherrytest.Call(func(ctx context.Context, _ *rest.Config, _ *corev1.Pod) error {
			<-ctx.Done()
			close(stopped)
			return errors.New("too late")
		})))
	core := client(c).CoreV1()
	ok(core.Secrets("default").Get(t.Context(), "made-by-hook", metav1.GetOptions{}))
	var phases []corev1.PodPhase
	for _, pod := range pods(c) {
		phases = append(phases, pod.Status.Phase)
	}
	log := ok(core.Pods("default").GetLogs("no-rights", &corev1.PodLogOptions{}).DoRaw(t.Context()))
	if fmt.Sprint(phases) != "[Succeeded Failed Running]" || !strings.Contains(string(log), "secrets is forbidden") {
		t.Errorf("the pods are %v, and the log is %s", phases, log)
	}
	got := fmt.Sprint(c.Rights("default", "hook"), c.Rights("default", "default"))
	if got != "{[] [delete secrets]} {[create secrets] []}" {
		t.Errorf("the rights are %s", got)
	}
	must(core.Pods("default").Delete(t.Context(), "slow", metav1.DeleteOptions{}))
	<-stopped
}

func TestAnIngressGetsAnAddress(t *testing.T) {
	c := wherrytest.New(t, manifest(t, `{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web},
  spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}}`))
	ingress := ok(client(c).NetworkingV1().Ingresses("default").Get(t.Context(), "web", metav1.GetOptions{}))
	if got := ingress.Status.LoadBalancer.Ingress; len(got) != 1 || got[0].IP != "10.128.0.1" {
		t.Errorf("its addresses are %v", got)
	}
}
