package wherrytest_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"

	"github.com/wherry-k8s/wherry/wherrytest"
)

func configMap(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}
}

func TestAimedFaults(t *testing.T) {
	c, ctx := wherrytest.New(t), t.Context()
	maps := kubernetes.NewForConfigOrDie(c.ClientConfig(wherrytest.ServiceAccount("default", "default"))).CoreV1().ConfigMaps("default")
	if _, err := maps.List(ctx, metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("an account with no rights got %v", err)
	}
	maps = client(c).CoreV1().ConfigMaps("default")
	for fault, want := range map[wherrytest.Fault]struct {
		reason metav1.StatusReason
		lands  bool
	}{
		wherrytest.TooManyRequests: {metav1.StatusReasonTooManyRequests, false},
		wherrytest.Unavailable:     {metav1.StatusReasonServiceUnavailable, false},
		wherrytest.Timeout:         {metav1.StatusReasonTimeout, true},
		wherrytest.Restart:         {metav1.StatusReasonUnknown, true},
	} {
		c.Inject(fault, "create", "configmaps")
		_, err := maps.Create(ctx, configMap(string(fault)), metav1.CreateOptions{})
		c.SettleAll()
		_, missing := maps.Get(ctx, string(fault), metav1.GetOptions{})
		if err == nil || apierrors.ReasonForError(err) != want.reason || want.lands != (missing == nil) {
			t.Errorf("%s: the create gave %v, and a get %v", fault, err, missing)
		}
	}

	t.Log("a conflict is a real change, and spares a write that names no version")
	read := ok(maps.Create(ctx, configMap("shared"), metav1.CreateOptions{}))
	events := ok(maps.Watch(ctx, metav1.ListOptions{ResourceVersion: read.ResourceVersion}))
	defer events.Stop()
	c.Inject(wherrytest.Conflict, "update", "configmaps")
	if _, err := maps.Update(ctx, read, metav1.UpdateOptions{}); !apierrors.IsConflict(err) ||
		(<-events.ResultChan()).Type != watch.Modified {
		t.Errorf("the update gave %v", err)
	}
	c.Inject(wherrytest.Conflict, "patch", "configmaps")
	c.Inject(wherrytest.Lag, "watch", "configmaps")
	began := time.Now()
	ok(maps.Patch(ctx, "shared", types.MergePatchType, []byte(`{}`), metav1.PatchOptions{}))
	if <-events.ResultChan(); time.Since(began) < time.Second {
		t.Error("the event did not lag")
	}
	c.Inject(wherrytest.Expired, "watch", "configmaps")
	if last := <-events.ResultChan(); last.Type != watch.Error || !apierrors.IsResourceExpired(apierrors.FromObject(last.Object)) {
		t.Errorf("the watch ended with %v", last)
	}
}

func TestASeedGivesTheSameFaults(t *testing.T) {
	c := wherrytest.New(t, manifest(t, `{apiVersion: v1, kind: ConfigMap, metadata: {name: shared}}`))
	outcomes := func(seed uint64) (all []metav1.StatusReason) {
		maps := kubernetes.NewForConfigOrDie(c.ClientConfig(wherrytest.Hostile(seed))).CoreV1().ConfigMaps("default")
		for range 20 {
			read := ok(client(c).CoreV1().ConfigMaps("default").Get(t.Context(), "shared", metav1.GetOptions{}))
			_, err := maps.Update(t.Context(), read, metav1.UpdateOptions{})
			all = append(all, apierrors.ReasonForError(err))
		}
		return all
	}
	first, again, other := outcomes(1), outcomes(1), outcomes(2)
	if !slices.Equal(first, again) || slices.Equal(first, other) || !slices.Contains(first, metav1.StatusReasonConflict) {
		t.Errorf("seed 1 gave %q and %q, and seed 2 %q", first, again, other)
	}
}

func TestSettleAllWaitsOutABurstOfFailures(t *testing.T) {
	c := wherrytest.New(t)
	maps := client(c).CoreV1().ConfigMaps("default")
	backOff := workqueue.DefaultTypedControllerRateLimiter[int]()
	var wait time.Duration
	for range 9 { // Events bring these attempts sooner than the queue would.
		c.Inject(wherrytest.Unavailable, "create", "configmaps")
		if _, err := maps.Create(t.Context(), configMap("late"), metav1.CreateOptions{}); err != nil {
			wait = backOff.When(0)
		}
	}
	retry := time.AfterFunc(wait, func() { ok(maps.Create(t.Context(), configMap("late"), metav1.CreateOptions{})) })
	defer retry.Stop()
	c.SettleAll()
	if _, err := maps.Get(t.Context(), "late", metav1.GetOptions{}); err != nil {
		t.Errorf("the retry after %s was not waited for: %v", wait, err)
	}
}

func TestAWorkQueueKeepsTheClustersTime(t *testing.T) {
	c := wherrytest.New(t)
	maps, began := client(c).CoreV1().ConfigMaps("default"), c.Now()
	queue := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[int]{Clock: c.Clock()})
	var worker sync.WaitGroup
	defer worker.Wait()
	defer queue.ShutDown()
	worker.Go(func() {
		for key, ended := queue.Get(); !ended; key, ended = queue.Get() {
			ok(maps.Create(context.Background(), configMap(fmt.Sprint("hour-", int(c.Clock().Since(began).Hours()))),
				metav1.CreateOptions{}))
			queue.AddAfter(key, time.Hour)
			queue.Done(key)
		}
	})
	queue.Add(0)
	c.SettleAll()
	c.Advance(3*time.Hour + 30*time.Minute)
	var names []string
	for _, m := range ok(maps.List(t.Context(), metav1.ListOptions{})).Items {
		names = append(names, m.Name)
	}
	if got := strings.Join(names, " "); got != "hour-0 hour-1 hour-2 hour-3 kube-root-ca.crt" {
		t.Errorf("the worker made %s", got)
	}
}

func webhooks(t *testing.T) wherrytest.Option {
	hook := func(name string) string {
		return `{name: ` + name + `.example.com, admissionReviewVersions: [v1], sideEffects: None,
  rules: [{apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE]}],
  clientConfig: {service: {namespace: default, name: ` + name + `, path: /check}}}`
	}
	return manifest(t, `{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: chart},
  webhooks: [`+hook("mine")+`, `+hook("other")+`]}`)
}

func TestAWebhookIsLedToTheTestOrSkipped(t *testing.T) {
	var path atomic.Value
	refuse := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		must(json.NewDecoder(r.Body).Decode(&review))
		path.Store(r.URL.Path)
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Result: &metav1.Status{Message: "not today"}}
		must(json.NewEncoder(w).Encode(review))
	})
	plain, secure := httptest.NewServer(refuse), httptest.NewTLSServer(refuse)
	defer plain.Close()
	defer secure.Close()
	other := wherrytest.SkipWebhooks("other.example.com")
	for _, test := range []struct {
		options []wherrytest.Option
		want    string
	}{
		{nil, "failed calling webhook"},
		{[]wherrytest.Option{wherrytest.SkipWebhooks("chart")}, "<nil>"},
		{[]wherrytest.Option{other, wherrytest.Webhook("default", "mine", plain.URL)}, "not today"},
		{[]wherrytest.Option{other, wherrytest.Webhook("default", "mine", secure.URL)}, "not today"},
	} {
		c := wherrytest.New(t, append(test.options, webhooks(t))...)
		err := makeSecret(t.Context(), c.RESTConfig(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default"}})
		if !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("got %v, want %s", err, test.want)
		}
	}
	if path.Load() != "/check" {
		t.Errorf("the path was %v", path.Load())
	}
}
