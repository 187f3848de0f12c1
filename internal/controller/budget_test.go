package controller_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/storetest"
)

// Raise a budget in the commit that needs it, with the measurement.

const webPod = "{containers: [{name: app, image: v1, ports: [{containerPort: 80}], resources: {requests: {cpu: 10m, memory: 16Mi}}}]}"

func withinBudget(t *testing.T, what string, got, budget int) {
	t.Helper()
	t.Logf("%s: %d", what, got)
	if got > budget {
		t.Errorf("the budget is %d", budget)
	}
}

// A pod's share includes its event, its endpoints, its index entries and its node's memory of it.
func TestHeapPerPod(t *testing.T) {
	const pods = 500
	disk := &storetest.Disk{}
	synctest.Test(t, func(t *testing.T) {
		c := newTown(t, nil, 5)
		heapWith := func(replicas int) int {
			c.patch(c.get("deploy", "web"), "", fmt.Sprintf("{spec: {replicas: %d}}", replicas))
			c.pass(0)
			c.flushHistory()
			return liveHeap()
		}
		c.create("svc", "web", "")
		c.create("deploy", "web", "{spec: {template: {spec: "+webPod+"}}}")
		few := heapWith(10)
		withinBudget(t, "bytes for a running pod", (heapWith(10+pods)-few)/pods, 8000)

		var records []store.Record
		for pod := range kinds.Pods.List(c.Store.Pending(), "") {
			value, err := pod.Marshal()
			c.must(err)
			records = append(records, store.Record{Key: kinds.Pods.KeyOf(pod), Value: value})
		}
		c.must(disk.Commit(t.Context(), 1, records))
	})

	empty := liveHeap()
	s, err := store.Open(t.Context(), store.Config{Codec: kinds.NewCatalog(builtin.All()), Backend: disk})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	withinBudget(t, "bytes for a pod as it is loaded", (liveHeap()-empty)/s.Durable().Len(), 4200)
}

func TestAllocationsPerWrite(t *testing.T) {
	const runs = 200
	w := newWorld(t, nil)
	w.Runner.Close()
	w.create("rs", "web", "{spec: {template: {spec: "+webPod+"}}}")
	rs := kinds.ReplicaSets.Get(w.Store.Pending(), w.namespace, "web")
	for _, write := range []struct {
		name    string
		budget  int
		request func(old *corev1.Pod) registry.Request
	}{
		{"create", 235, func(*corev1.Pod) registry.Request {
			pod := workload.NewPod(controller.State{Catalog: w.Registry.Catalog}, rs, &rs.Spec.Template)
			return registry.Request{Verb: registry.Create, Object: pod}
		}},
		{"status", 125, func(old *corev1.Pod) registry.Request {
			ready := corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue}
			return registry.Request{
				Verb:        registry.Update,
				Subresource: "status",
				Shared:      true,
				Object:      workload.SetCondition(old, ready, time.Now()).Object,
			}
		}},
		{"update", 210, func(old *corev1.Pod) registry.Request {
			pod := old.DeepCopy()
			metav1.SetMetaDataLabel(&pod.ObjectMeta, "seen", "yes")
			return registry.Request{Verb: registry.Update, Object: pod}
		}},
		{"delete", 70, func(old *corev1.Pod) registry.Request { return registry.Request{Verb: registry.Delete, Object: old} }},
	} {
		var requests []registry.Request
		for i := range runs + 1 { // the first run is not counted
			requests = append(requests, write.request(kinds.Pods.Get(w.Store.Pending(), w.namespace, fmt.Sprint("web-", i+1))))
		}
		revision := w.Store.Pending().Revision()
		allocations := testing.AllocsPerRun(runs, func() {
			w.must(w.submit(requests[0]))
			requests = requests[1:]
		})
		want := uint64(runs + 1)
		if write.name == "delete" {
			want *= 2 // a pod is marked, and then removed
		}
		if stored := w.Store.Pending().Revision() - revision; stored != want {
			t.Errorf("%s: %d writes were stored", write.name, stored)
		}
		withinBudget(t, "allocations for a pod's "+write.name, int(allocations), write.budget)
	}
}
