package controller_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/server"
	"github.com/wherry-k8s/wherry/internal/store"
)

// world is a real control plane, stepped on the test's goroutine. The test plays
// the nodes. Inside a synctest bubble, time passes only when the test says so.
type world struct {
	*server.Plane
	t         testing.TB
	namespace string
	// manual stops pods from starting and stopping by themselves.
	manual bool
	// webhook sees each write, as a mutating one would.
	webhook func(*registry.Write) error
	heard   func(controller.Turn)
	// before is the state in which the latest turn began.
	before *store.Snapshot

	generated map[store.Key]int
	addresses int
}

func newWorld(t testing.TB, backend store.Backend) *world {
	plane, err := server.OpenPlane(t.Context(), server.Config{Backend: backend}, netip.MustParseAddrPort("127.0.0.1:6443"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = plane.Close() })
	w := &world{Plane: plane, t: t, namespace: "default", generated: map[store.Key]int{}, heard: func(controller.Turn) {}}
	plane.Registry.Admission.Mutate = append(plane.Registry.Admission.Mutate, w.admit)
	w.restart()
	w.settle()
	return w
}

// admit numbers generated names, so that transcripts repeat.
func (w *world) admit(_ context.Context, write *registry.Write) error {
	if w.webhook != nil {
		if err := w.webhook(write); err != nil {
			return err
		}
	}
	if obj := write.New; w.generated != nil && !write.DryRun && write.Verb == registry.Create && obj.GetName() == "" {
		series := write.Kind.Key(write.Namespace, obj.GetGenerateName())
		w.generated[series]++
		obj.SetName(fmt.Sprint(series.Name, w.generated[series]))
	}
	return nil
}

// restart replaces the runner with one that remembers nothing, and has any further controllers.
func (w *world) restart(more ...controller.Controller) {
	w.Runner.Close()
	// The test plays the nodes, which send no heartbeats and have no addresses.
	left := []string{"node-lifecycle", "load-balancer", "clusterrole-aggregation"}
	all := server.Controllers([]byte("root"), w.Tokens.ForSecret, nil, nil)
	controllers := slices.DeleteFunc(all, func(c controller.Controller) bool {
		return c.Required || slices.Contains(left, c.Name)
	})
	controllers = append(controllers, more...)
	w.Runner = controller.NewRunner(w.Registry, w.Events, slog.New(slog.NewTextHandler(failOnWrite{w.t}, nil)), controllers...)
}

type failOnWrite struct{ t testing.TB }

func (f failOnWrite) Write(p []byte) (int, error) {
	f.t.Errorf("logged: %s", p)
	return len(p), nil
}

func (w *world) step() bool {
	w.before = w.Store.Pending()
	turn, ok := w.Runner.Step(w.t.Context())
	if ok {
		w.heard(turn)
	}
	return ok
}

// settle runs the controllers, and the pods, until nothing changes.
func (w *world) settle() {
	w.t.Helper()
	w.proceed()
	w.checkNothingMissed()
}

// proceed is settle without its check.
func (w *world) proceed() {
	w.t.Helper()
	for turns := 0; w.step() || !w.manual && w.runPods(); turns++ {
		if turns > 100_000 {
			w.t.Fatal("the controllers never settle")
		}
	}
}

// checkNothingMissed fails if the controllers, which are idle, have left work undone.
func (w *world) checkNothingMissed() {
	w.t.Helper()
	if _, benchmark := w.t.(*testing.B); benchmark {
		return
	}
	if missed := w.Runner.MissedWrites(w.t.Context()); len(missed) > 0 {
		w.t.Fatalf("the controllers are idle, but a fresh runner makes %d writes, such as %s", len(missed), missed[0])
	}
}

// advance lets time pass, settling at each timer on the way.
func (w *world) advance(d time.Duration) {
	for end := time.Now().Add(d); ; {
		w.settle()
		if !time.Now().Before(end) {
			return
		}
		next, ok := w.Registry.Clock.Next()
		if !ok || next.After(end) {
			next = end
		}
		time.Sleep(time.Until(next))
	}
}

// runPods does what nodes would, and reports whether there was anything to do.
func (w *world) runPods() (acted bool) {
	for pod := range kinds.Pods.List(w.Store.Pending(), "") {
		acted = w.runPod(pod) || acted
	}
	return acted
}

// runPod starts or stops a pod. A container with the image "bad" never starts.
func (w *world) runPod(pod *corev1.Pod) bool {
	switch {
	case kinds.Nodes.Get(w.Store.Pending(), "", pod.Spec.NodeName) == nil:
		return false
	case pod.DeletionTimestamp != nil && *pod.DeletionGracePeriodSeconds > 0:
		w.stop(pod)
	case pod.Status.Phase != corev1.PodPending || len(pod.Status.ContainerStatuses) > 0:
		return false
	case pod.Spec.Containers[0].Image == "bad":
		w.report(pod, corev1.PodPending, false, corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"}})
	default:
		w.run(pod, true)
	}
	return true
}

func (w *world) run(pod *corev1.Pod, ready bool) {
	w.report(pod, corev1.PodRunning, ready, corev1.ContainerState{Running: &corev1.ContainerStateRunning{}})
}

func (w *world) exit(pod *corev1.Pod, code int32) {
	phase := corev1.PodFailed
	if code == 0 {
		phase = corev1.PodSucceeded
	}
	ended := &corev1.ContainerStateTerminated{ExitCode: code, FinishedAt: w.Registry.Now()}
	w.report(pod, phase, false, corev1.ContainerState{Terminated: ended})
}

func (w *world) stop(pod *corev1.Pod) {
	if !objects.PodFinished(pod) {
		w.exit(pod, 137)
	}
	if w.Store.Pending().Get(kinds.Pods.KeyOf(pod)) != nil {
		w.must(w.delete(pod, metav1.DeleteOptions{GracePeriodSeconds: new(int64)}))
	}
}

func (w *world) report(pod *corev1.Pod, phase corev1.PodPhase, ready bool, state corev1.ContainerState) {
	w.t.Helper()
	condition := corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionFalse}
	if ready {
		condition.Status = corev1.ConditionTrue
	}
	pod = workload.SetCondition(pod, condition, time.Now()).Object.(*corev1.Pod)
	pod.Status.Phase, pod.Status.StartTime = phase, cmp.Or(pod.Status.StartTime, new(workload.Stamp(time.Now())))
	if pod.Status.PodIP == "" && phase == corev1.PodRunning {
		w.addresses++
		pod.Status.PodIP = fmt.Sprintf("10.%d.%d.%d", w.addresses>>16, w.addresses>>8&255, w.addresses&255)
		pod.Status.PodIPs = []corev1.PodIP{{IP: pod.Status.PodIP}}
	}
	c := pod.Spec.Containers[0]
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: c.Name, Image: c.Image, Ready: ready, State: state}}
	w.must(w.submit(registry.Request{Verb: registry.Update, Object: pod, Verbatim: true}))
}

func (w *world) submit(req registry.Request) error {
	_, err := w.Registry.Submit(w.t.Context(), req)
	return err
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) delete(obj kinds.Object, options metav1.DeleteOptions) error {
	return w.submit(registry.Request{Verb: registry.Delete, Object: obj, DeleteOptions: options})
}

// kind finds a kind by its singular or short name.
func (w *world) kind(name string) *kinds.Kind {
	w.t.Helper()
	for _, k := range w.Registry.Catalog.All() {
		if k.Singular == name || slices.Contains(k.ShortNames, name) {
			return k
		}
	}
	w.t.Fatalf("there is no kind %q", name)
	return nil
}

func (w *world) get(kind, name string) kinds.Object {
	return w.Store.Pending().Get(w.kind(kind).Key(w.namespace, name))
}

// stock is what an object is like unless a test says otherwise.
func stock(kind *kinds.Kind, name string) string {
	const (
		pod      = "containers: [{name: app, image: v1}]"
		template = "template: {metadata: {labels: {app: NAME}}, spec: {" + pod + "}}"
		selected = "{spec: {selector: {matchLabels: {app: NAME}}, " + template + "}}"
		job      = "{spec: {template: {spec: {restartPolicy: Never, " + pod + "}}}}"
	)
	return strings.ReplaceAll(cmp.Or(map[string]string{
		"Pod": "{spec: {" + pod + "}}", "Deployment": selected, "ReplicaSet": selected, "DaemonSet": selected, "StatefulSet": selected,
		"ReplicationController":   "{spec: {" + template + "}}",
		"Job":                     job,
		"CronJob":                 "{spec: {timeZone: UTC, jobTemplate: " + job + "}}",
		"Service":                 "{spec: {selector: {app: NAME}, ports: [{port: 80}]}}",
		"PodDisruptionBudget":     "{spec: {selector: {matchLabels: {app: NAME}}}}",
		"HorizontalPodAutoscaler": "{spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: NAME}, maxReplicas: 100}}",
		"PersistentVolumeClaim":   "{spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}",
		"Node": "{metadata: {labels: {kubernetes.io/hostname: NAME}}, " +
			"status: {allocatable: {cpu: 2, memory: 4Gi, pods: 110}, conditions: [{type: Ready, status: 'True'}]}}",
	}[kind.Name], "{}"), "NAME", name)
}

// merged applies YAML merge patches to an object.
func (w *world) merged(kind *kinds.Kind, base kinds.Object, patches ...string) kinds.Object {
	w.t.Helper()
	data, err := json.Marshal(base)
	w.must(err)
	for _, text := range patches {
		patch, err := yaml.YAMLToJSON([]byte(cmp.Or(text, "{}")))
		w.must(err)
		data, err = jsonpatch.MergePatch(data, patch)
		w.must(err)
	}
	obj := kind.New()
	w.must(yaml.UnmarshalStrict(data, obj))
	return obj
}

func (w *world) create(kind, name, patch string) {
	w.t.Helper()
	k := w.kind(kind)
	obj := w.merged(k, k.New(), stock(k, name), patch)
	w.must(w.submit(registry.Request{Verb: registry.Create, Kind: k, Namespace: w.namespace, Object: named(obj, name)}))
}

func named(obj kinds.Object, name string) kinds.Object {
	obj.SetName(name)
	return obj
}

func (w *world) patch(obj kinds.Object, subresource, patch string) {
	w.t.Helper()
	kind := w.Registry.Catalog.Of(obj)
	w.must(w.submit(registry.Request{
		Verb: registry.Update, Kind: kind, Namespace: obj.GetNamespace(), Name: obj.GetName(), Subresource: subresource,
		Edit: func(current kinds.Object) (kinds.Object, error) { return w.merged(kind, current, patch), nil },
	}))
}

func imagePatch(image string) string {
	return "{spec: {template: {spec: {containers: [{name: app, image: " + image + "}]}}}}"
}
