package controller_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/disruption"
	"github.com/wherry-k8s/wherry/internal/controller/replicaset"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/registry/events"
	"github.com/wherry-k8s/wherry/internal/store"
)

// start runs the controllers on their own goroutines, until the test ends.
func (w *world) start() {
	w.generated = nil
	var running sync.WaitGroup
	running.Go(func() { w.Runner.Run(w.t.Context()) })
	w.t.Cleanup(running.Wait)
}

func (w *world) total(resource string) int {
	return len(slices.Collect(w.Store.Pending().List(resource, w.namespace)))
}

// copier is a controller that makes a Secret for each ConfigMap that is labelled for it.
func copier(before func(*corev1.ConfigMap)) controller.Controller {
	return controller.Controller{
		Name: "copier", Watches: []controller.Watch{controller.Self(kinds.ConfigMaps)},
		Plan: func(s controller.State, key store.Key) []controller.Action {
			cm := kinds.ConfigMaps.Get(s, key.Namespace, key.Name)
			if cm == nil || cm.Data["copy"] == "" || kinds.Secrets.Get(s, key.Namespace, key.Name) != nil {
				return nil
			}
			before(cm)
			secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}
			return []controller.Action{controller.Create(secret)}
		},
	}
}

func TestAPlanIsDroppedIfItsSubjectGoes(t *testing.T) {
	w := newWorld(t, nil)
	w.restart(copier(func(cm *corev1.ConfigMap) { w.must(w.delete(cm, metav1.DeleteOptions{})) }))
	w.create("cm", "a", "{data: {copy: please}}")
	w.settle()
	if w.get("secret", "a") != nil {
		t.Error("a Secret was made for a ConfigMap that had been deleted")
	}
}

func TestAPanicIsLoggedAndHoldsUpNoOtherKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, panics := newWorld(t, nil), 0
		var log strings.Builder
		w.Runner.Close()
		w.Runner = controller.NewRunner(w.Registry, w.Events, slog.New(slog.NewTextHandler(&log, nil)), copier(func(cm *corev1.ConfigMap) {
			if cm.Name == "hostile" {
				panics++
				panic("unexpected")
			}
		}))
		w.create("cm", "hostile", "{data: {copy: please}}")
		w.create("cm", "plain", "{data: {copy: please}}")
		w.advance(time.Minute)
		if w.get("secret", "plain") == nil || panics != 8 ||
			!strings.Contains(log.String(), "key=configmaps/default/hostile cause=unexpected") {
			t.Errorf("after %d panics in a minute, the other key made %v, and the log is:\n%s", panics, w.get("secret", "plain"), &log)
		}
	})
}

func TestWritesCarryUpstreamsIdentities(t *testing.T) {
	w, writers := newWorld(t, nil), map[string]string{}
	w.webhook = func(write *registry.Write) error {
		writers[fmt.Sprint(write.Verb, " ", write.Kind.Plural, "/", write.Subresource)] = write.User.GetName() + " " + write.Manager
		return nil
	}
	w.create("node", "n1", "")
	w.create("deploy", "web", "")
	w.settle()
	for write, want := range map[string]string{
		"CREATE replicasets/": "system:serviceaccount:kube-system:deployment-controller kube-controller-manager",
		"CREATE pods/":        "system:serviceaccount:kube-system:replicaset-controller kube-controller-manager",
		"CREATE pods/binding": "system:kube-scheduler kube-scheduler",
	} {
		if writers[write] != want {
			t.Errorf("%s is by %q, want %q", write, writers[write], want)
		}
	}
}

func TestASlowWebhookHoldsUpOnlyWhatItMatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, nil)
		w.webhook = func(write *registry.Write) error {
			if write.Kind.Name == "Pod" && write.Verb == registry.Create && strings.HasPrefix(write.New.GetGenerateName(), "slow") {
				time.Sleep(10 * time.Second)
			}
			return nil
		}
		for i := range 30 {
			w.create("rs", fmt.Sprint("slow", i), "")
		}
		w.create("rs", "quick", "")
		w.start()
		time.Sleep(time.Second)
		if w.total("pods") != 1 || w.Runner.Idle() {
			t.Errorf("after a second there are %d pods and idle is %t; want the quick one alone, and busy",
				w.total("pods"), w.Runner.Idle())
		}
		time.Sleep(11 * time.Second)
		if w.total("pods") != 31 || !w.Runner.Idle() {
			t.Errorf("in the end there are %d pods and idle is %t", w.total("pods"), w.Runner.Idle())
		}
		w.checkNothingMissed()
	})
}

func TestAHugeSetTakesTurnsWithOthers(t *testing.T) {
	w := newWorld(t, nil)
	w.create("rs", "huge", "{spec: {replicas: 100000}}")
	w.create("rs", "small", "")
	for w.get("pod", "small-1") == nil && w.step() {
	}
	if n := w.total("pods"); n != controller.MaxBatch+1 {
		t.Errorf("the small set got its pod when there were %d, want one batch before it", n)
	}
}

func TestFullBatchesFollowEachOtherWithoutAPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pods = 3 * controller.MaxBatch
		w := newWorld(t, nil)
		w.Runner.Close()
		w.Runner = controller.NewRunner(w.Registry, w.Events, nil, replicaset.New())
		w.create("rs", "web", fmt.Sprintf("{spec: {replicas: %d}}", pods))
		w.start()
		synctest.Wait() // No time passes.
		if n := w.total("pods"); n != pods {
			t.Errorf("the set rests with %d pods of %d", n, pods)
		}
	})
}

func TestChangesToManyPodsShareFewPlans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pods = 400
		w := newWorld(t, nil)
		w.create("rs", "web", fmt.Sprintf("{spec: {replicas: %d}}", pods))
		w.settle()
		var statuses atomic.Int32
		w.webhook = func(write *registry.Write) error {
			if write.Kind.Name == "ReplicaSet" {
				statuses.Add(1)
			}
			return nil
		}
		w.start()
		for pod := range kinds.Pods.List(w.Store.Pending(), "") {
			w.run(pod, true)
			time.Sleep(100 * time.Microsecond)
		}
		time.Sleep(time.Second)
		if ready := kinds.ReplicaSets.Get(w.Store.Pending(), "default", "web").Status.ReadyReplicas; ready != pods || statuses.Load() > 10 {
			t.Errorf("%d status writes report %d ready pods of %d", statuses.Load(), ready, pods)
		}
		w.checkNothingMissed()
	})
}

func TestABarePodWakesOnlyThoseWhoMayAdoptIt(t *testing.T) {
	w := newWorld(t, nil)
	w.create("rs", "web", "")
	w.create("rs", "other", "")
	w.settle()
	woken := map[string]bool{}
	w.heard = func(turn controller.Turn) {
		if turn.Controller == "replicaset" {
			woken[turn.Key.Name] = true
		}
	}
	w.create("pod", "bare", "{metadata: {labels: {app: web}}}")
	w.settle()
	if !woken["web"] || woken["other"] {
		t.Errorf("the sets that were planned are %v, want web alone", woken)
	}
}

func TestEndpointsAreCutAtAThousandAndSlicesAreNot(t *testing.T) {
	w := newWorld(t, nil)
	for i := range 10 {
		w.create("node", fmt.Sprint("n", i), "")
	}
	w.create("svc", "web", "")
	w.create("rs", "web", "")
	for _, size := range []struct {
		pods int
		note string
	}{{1000, ""}, {1002, "truncated"}, {999, ""}} {
		w.patch(w.get("rs", "web"), "", fmt.Sprintf("{spec: {replicas: %d}}", size.pods))
		w.settle()
		listed, sliced := w.get("ep", "web").(*corev1.Endpoints), 0
		for slice := range kinds.EndpointSlices.Find(w.Store.Pending(), kinds.Labelled(w.namespace, discoveryv1.LabelServiceName, "web")) {
			sliced += len(slice.Endpoints)
		}
		n, note := len(listed.Subsets[0].Addresses), listed.Annotations[corev1.EndpointsOverCapacity]
		if n != min(size.pods, 1000) || note != size.note || sliced != size.pods {
			t.Errorf("of %d pods, the Endpoints list %d and say %q, and the slices list %d", size.pods, n, note, sliced)
		}
	}
}

// disk is a backend that stores nothing, and can be full.
type disk struct {
	full     atomic.Bool
	failures atomic.Int32
}

func (*disk) Load(context.Context, func(store.Record) error) (uint64, error) { return 0, nil }
func (*disk) Capacity() (records, bytes int)                                 { return 1 << 20, 1 << 30 }
func (*disk) Close() error                                                   { return nil }

func (d *disk) Commit(context.Context, uint64, []store.Record) error {
	if !d.full.Load() {
		return nil
	}
	d.failures.Add(1)
	time.Sleep(time.Millisecond)
	return errors.Join(errors.New("no space left"), store.ErrNotCommitted)
}

func TestAFullDiskIsRetriedAtIntervals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &disk{}
		w := newWorld(t, d)
		w.create("deploy", "web", "{spec: {replicas: 3}}")
		w.must(w.Store.Pending().Wait(t.Context()))
		d.full.Store(true)
		w.start()
		time.Sleep(time.Minute)
		if n := d.failures.Load(); n < 5 || n > 20 {
			t.Errorf("%d commits failed in a minute", n)
		}
		d.full.Store(false)
		time.Sleep(11 * time.Second)
		if w.total("pods") != 3 {
			t.Errorf("with room again, there are %d pods", w.total("pods"))
		}
		w.checkNothingMissed()
	})
}

func TestAWriteThatAFailedCommitUndoesIsMadeAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &disk{}
		w := newWorld(t, d)
		w.create("node", "n1", "")
		w.create("rs", "web", "")
		w.settle()
		w.must(w.delete(w.get("rs", "web"), metav1.DeleteOptions{}))
		w.must(w.Store.Pending().Wait(t.Context()))

		// The collector only marks a running pod, so the undoing changes nothing that it watches.
		d.full.Store(true)
		for w.step() {
		}
		time.Sleep(time.Second)
		d.full.Store(false)
		w.advance(time.Minute)
		if d.failures.Load() == 0 || w.total("pods") != 0 {
			t.Errorf("after %d failed commits, %d pods have outlived their set", d.failures.Load(), w.total("pods"))
		}
	})
}

func TestCustomObjectsAreCollectedAsTheirKindGoes(t *testing.T) {
	w := newWorld(t, nil)
	widgets := kinds.Declare(kinds.Declaration[*unstructured.Unstructured, *unstructured.UnstructuredList]{Info: kinds.Info{
		GroupVersion: schema.GroupVersion{Group: "example.com", Version: "v1"}, Name: "Widget", Plural: "widgets", Namespaced: true,
	}})
	w.Registry.Catalog.SetCustom([]*kinds.Kind{widgets})
	owned := func(kind, name string) string {
		return fmt.Sprintf("{metadata: {ownerReferences: [{apiVersion: %s, kind: %s, name: %s, uid: %s}]}}",
			w.kind(kind).GroupVersion, w.kind(kind).Name, name, w.get(kind, name).GetUID())
	}
	w.create("cm", "root", "")
	w.create("widget", "first", owned("cm", "root"))
	w.create("widget", "second", "")
	w.create("secret", "a", owned("widget", "first"))
	w.create("secret", "b", owned("widget", "second"))
	w.must(w.delete(w.get("cm", "root"), metav1.DeleteOptions{}))
	w.settle()
	if w.total(widgets.Resource) != 1 || w.total("secrets") != 1 {
		t.Fatalf("%d widgets and %d Secrets are left, want one of each", w.total(widgets.Resource), w.total("secrets"))
	}
	w.must(w.delete(w.get("widget", "second"), metav1.DeleteOptions{}))
	w.Registry.Catalog.SetCustom(nil)
	w.settle()
	if w.total("secrets") != 0 {
		t.Error("a Secret outlived its owner and the owner's kind")
	}
}

func TestConcurrentEvictionsKeepWithinTheBudget(t *testing.T) {
	w := newWorld(t, nil)
	w.create("node", "n1", "")
	w.create("rs", "web", "{spec: {replicas: 20}}")
	w.create("pdb", "web", "{spec: {minAvailable: 17}}")
	w.settle()
	var evicting sync.WaitGroup
	for pod := range kinds.Pods.List(w.Store.Pending(), "") {
		evicting.Go(func() {
			eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}}
			_, err := w.Registry.Act(t.Context(), disruption.Eviction(), registry.Request{Object: eviction})
			if err != nil && !apierrors.IsTooManyRequests(err) {
				t.Error(err)
			}
		})
	}
	evicting.Wait()
	pods := slices.Collect(kinds.Pods.List(w.Store.Pending(), ""))
	deleted := count(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })
	marked := count(pods, func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget })
	})
	if deleted != 3 || marked != 3 {
		t.Errorf("%d pods were deleted and %d marked, want 3", deleted, marked)
	}
	w.settle()
}

func TestRepeatedEventsMergeAndSlowDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, nil)
		w.create("cm", "noisy", "")
		counts := func(reason string, times int) (counts []int32) {
			for range times {
				w.Events.Record(t.Context(), events.Source{Component: "test"}, events.Event{
					About: w.get("cm", "noisy"), Reason: reason, Message: "again",
				})
			}
			for e := range kinds.Events.List(w.Store.Pending(), "") {
				counts = append(counts, e.Count)
			}
			return slices.Sorted(slices.Values(counts))
		}
		if got := counts("Noise", 100); !slices.Equal(got, []int32{25}) {
			t.Errorf("a burst is recorded as %v", got)
		}
		time.Sleep(10 * time.Minute)
		counts("Noise", 100)
		if got := counts("News", 1); !slices.Equal(got, []int32{1, 27}) {
			t.Errorf("ten minutes later, and with another reason, the counts are %v", got)
		}
	})
}
