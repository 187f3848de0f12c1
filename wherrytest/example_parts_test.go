package wherrytest_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"

	"github.com/wherry-k8s/wherry/wherrytest"
)

// These stand for what a test has: its T, and the code that it tests.
var (
	t               *testing.T
	startOperator   func(*testing.T, *rest.Config)
	checkOperator   func(*testing.T, *wherrytest.Cluster)
	operatorWebhook http.Handler
)

func ExampleCluster_StopNode() {
	c := wherrytest.New(t, wherrytest.Manifests("testdata/web.yaml"))
	c.AddNode()
	c.StopNode("node-1")       // It is NotReady, and its pods have left their Services.
	c.Advance(5 * time.Minute) // They are replaced on node-2, and stay terminating.
	c.StartNode("node-1")      // They go.
}

func ExampleCluster_Crash() {
	c := wherrytest.New(t, wherrytest.Manifests("testdata/database.yaml"))
	c.Crash("default", "database-0", "")
	c.KillForMemory("default", "database-1", "")
	c.SetReady("default", "database-2", "", false)
}

func ExampleBehaviour_ReadyAfter() {
	slow := wherrytest.Run().ReadyAfter(time.Minute).StopAfter(20 * time.Second)
	c := wherrytest.New(t, wherrytest.Manifests("testdata/web.yaml"), wherrytest.Image("web:1", slow))
	c.Advance(time.Minute) // Now the pods are ready.
}

func ExampleCall() {
	hook := wherrytest.Call(func(ctx context.Context, config *rest.Config, pod *corev1.Pod) error {
		secrets := kubernetes.NewForConfigOrDie(config).CoreV1().Secrets(pod.Namespace)
		_, err := secrets.Create(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "password"}}, metav1.CreateOptions{})
		return err
	})
	wherrytest.New(t, wherrytest.Manifests("testdata/hook.yaml"), wherrytest.Image("hook:1", hook))
}

func ExampleHostile() {
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			c := wherrytest.New(t, wherrytest.Manifests("config/crd"))
			startOperator(t, c.ClientConfig(wherrytest.Hostile(seed)))
			checkOperator(t, c)
		})
	}
}

func ExampleCluster_Inject() {
	c := wherrytest.New(t, wherrytest.Manifests("config/crd"))
	c.Inject(wherrytest.Timeout, "create", "secrets") // The Secret is made, and the operator hears that it timed out.
	startOperator(t, c.ClientConfig())
	checkOperator(t, c)
}

func ExampleCluster_SettleAll() {
	c := wherrytest.New(t, wherrytest.Manifests("config/crd", "config/samples"))
	startOperator(t, c.ClientConfig())
	c.SettleAll() // The operator has done all that it will, so the test can also check what it has not done.
}

func ExampleCluster_Eventually() {
	c := wherrytest.New(t, wherrytest.Manifests("config/crd", "config/samples"))
	startOperator(t, c.ClientConfig())
	secrets := kubernetes.NewForConfigOrDie(c.RESTConfig()).CoreV1().Secrets("default")
	c.Eventually(func() error {
		_, err := secrets.Get(t.Context(), "password", metav1.GetOptions{})
		return err
	})
}

func ExampleCluster_Clock() {
	c := wherrytest.New(t)
	queue := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[string]{Clock: c.Clock()})
	defer queue.ShutDown()
	queue.AddAfter("renew", 24*time.Hour)
	c.SettleAll()
	c.Advance(24 * time.Hour) // The key is due.
}

func ExampleCluster_Rights() {
	c := wherrytest.New(t, wherrytest.Manifests("config/crd", "config/rbac"))
	startOperator(t, c.ClientConfig(wherrytest.ServiceAccount("system", "operator")))
	checkOperator(t, c)
	if rights := c.Rights("system", "operator"); len(rights.Denied)+len(rights.Unused) > 0 {
		t.Errorf("the role does not fit: %+v", rights)
	}
}

func ExampleWebhook() {
	server := httptest.NewServer(operatorWebhook)
	defer server.Close()
	wherrytest.New(t, wherrytest.Manifests("rendered.yaml"),
		wherrytest.Webhook("system", "operator-webhook", server.URL), wherrytest.SkipWebhooks("webhook.cert-manager.io"))
}
