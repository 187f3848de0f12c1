package main

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/wherry-k8s/wherry/wherrytest"
)

// onEnvtest reports whether to test through envtest, where no controller runs but the operator.
func onEnvtest() bool { return os.Getenv("KUBEBUILDER_ASSETS") != "" }

// startCluster returns a cluster that has the definition, and webhooks that lead to this process.
func startCluster(t *testing.T) (*rest.Config, *envtest.WebhookInstallOptions) {
	const webhooks = "config/webhooks.yaml"
	if onEnvtest() {
		hooks := envtest.WebhookInstallOptions{Paths: []string{webhooks}}
		env := &envtest.Environment{
			CRDDirectoryPaths: []string{"config"}, WebhookInstallOptions: hooks, ControlPlaneStartTimeout: 2 * time.Minute,
		}
		cfg, err := env.Start()
		must(t, err)
		t.Cleanup(func() { must(t, env.Stop()) })
		return cfg, &env.WebhookInstallOptions
	}
	cfg := wherrytest.New(t, wherrytest.Manifests("config/definition.yaml")).RESTConfig()
	hooks := envtest.WebhookInstallOptions{Paths: []string{webhooks}}
	must(t, hooks.Install(cfg))
	t.Cleanup(func() { must(t, hooks.Cleanup()) })
	return cfg, &hooks
}

// startOperator runs the operator until the test ends, and returns a client once its webhooks answer.
func startOperator(t *testing.T) client.Client {
	ctrl.SetLogger(logr.Discard())
	cfg, hooks := startCluster(t)
	manager, err := newManager(cfg, ctrl.Options{
		WebhookServer: webhook.NewServer(webhook.Options{
			Host: hooks.LocalServingHost, Port: hooks.LocalServingPort, CertDir: hooks.LocalServingCertDir,
		}),
		Metrics:    metrics.Options{BindAddress: "0"},
		Controller: config.Controller{SkipNameValidation: new(true)},
	}, noBug)
	must(t, err)
	must(t, addWebhooks(manager))
	stopped := make(chan error, 1)
	go func() { stopped <- manager.Start(t.Context()) }()
	t.Cleanup(func() { must(t, <-stopped) })

	c, err := client.New(cfg, client.Options{Scheme: manager.GetScheme()})
	must(t, err)
	eventually(t, "the webhooks answer", func() bool {
		probe := site("web:1")
		if err := c.Create(t.Context(), probe, client.DryRunAll); err != nil || probe.Spec.Host == "" {
			return false
		}
		return c.Create(t.Context(), site("web:latest"), client.DryRunAll) != nil
	})
	return client.NewNamespacedClient(c, metav1.NamespaceDefault)
}

func site(image string) *Site {
	return &Site{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "blog"}, Spec: SiteSpec{Image: image}}
}

func TestSitesAreDefaultedAndChecked(t *testing.T) {
	c, blog := startOperator(t), site("web:1")
	must(t, c.Create(t.Context(), blog))
	if want := (SiteSpec{Image: "web:1", Host: "blog.example.com", Replicas: 2}); blog.Spec != want {
		t.Errorf("got %+v, want %+v", blog.Spec, want)
	}
	for spec, want := range map[string]string{
		`{"image":"web:latest"}`: "pin the image to a version",
		`{"host":"elsewhere"}`:   "a site cannot move",
		`{"replicas":-1}`:        "should be greater than or equal to 1",
	} {
		err := c.Patch(t.Context(), blog, client.RawPatch(client.Merge.Type(), []byte(`{"spec":`+spec+`}`)))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", spec, err, want)
		}
	}
}

func TestSiteRunsAndIsClearedAway(t *testing.T) {
	c, blog, ctx := startOperator(t), site("web:1"), t.Context()
	key, deployment, sites := client.ObjectKeyFromObject(blog), &appsv1.Deployment{}, &corev1.ConfigMap{}
	must(t, c.Create(ctx, blog))
	eventually(t, "there is a Deployment", func() bool { return c.Get(ctx, key, deployment) == nil })
	if !metav1.IsControlledBy(deployment, blog) {
		t.Errorf("the Deployment's owners are %v", deployment.OwnerReferences)
	}
	if onEnvtest() {
		bothReady := client.RawPatch(client.Merge.Type(), []byte(`{"status":{"replicas":2,"readyReplicas":2}}`))
		must(t, c.Status().Patch(ctx, deployment, bothReady))
	}
	eventually(t, "the Site is ready", func() bool { return c.Get(ctx, key, blog) == nil && blog.Status.Ready == 2 })
	must(t, c.Get(ctx, client.ObjectKey{Name: directory}, sites))
	if sites.Data["blog"] != "blog.example.com" {
		t.Errorf("the directory is %v", sites.Data)
	}

	must(t, c.Delete(ctx, blog))
	eventually(t, "the Site is gone", func() bool { return apierrors.IsNotFound(c.Get(ctx, key, blog)) })
	must(t, c.Get(ctx, client.ObjectKey{Name: directory}, sites))
	if len(sites.Data) > 0 {
		t.Errorf("the finalizer left %v", sites.Data)
	}
	if !onEnvtest() {
		eventually(t, "its pods are gone", func() bool {
			var pods corev1.PodList
			return c.List(ctx, &pods) == nil && len(pods.Items) == 0
		})
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	condition := func(context.Context) (bool, error) { return holds(), nil }
	if err := wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, time.Minute, true, condition); err != nil {
		t.Fatalf("timed out waiting until %s", what)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
