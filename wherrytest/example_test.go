package wherrytest_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/wherry-k8s/wherry/wherrytest"
)

func TestWebBecomesAvailable(t *testing.T) {
	c := wherrytest.New(t, wherrytest.Manifests("testdata/web.yaml"))
	client := kubernetes.NewForConfigOrDie(c.RESTConfig())

	web, err := client.AppsV1().Deployments("default").Get(t.Context(), "web", metav1.GetOptions{})
	if err != nil || web.Status.AvailableReplicas != 3 {
		t.Fatalf("web is not available: %v, %v", web.Status, err)
	}
}

// A test starts a cluster of its own, and uses it through any Kubernetes client.
func Example() {
	var t *testing.T // the test's

	c := wherrytest.New(t, wherrytest.Manifests("testdata/web.yaml"))
	client := kubernetes.NewForConfigOrDie(c.RESTConfig())

	web, err := client.AppsV1().Deployments("default").Get(t.Context(), "web", metav1.GetOptions{})
	if err != nil || web.Status.AvailableReplicas != 3 {
		t.Fatalf("web is not available: %v, %v", web.Status, err)
	}
}
