package agent_test

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/wherrytest"
)

// world is a cluster with simulated nodes, whose images say how they behave.
type world struct {
	*testing.T
	*wherrytest.Cluster
	core *corev1client.CoreV1Client
}

func newWorld(t *testing.T, opts ...wherrytest.Option) world {
	t.Parallel()
	c := wherrytest.New(t, append(opts,
		wherrytest.Image("crash", wherrytest.Exit(1, 0)), wherrytest.Image("minute", wherrytest.Exit(0, time.Minute)),
		wherrytest.Image("unready", wherrytest.StayUnready()), wherrytest.Image("absent", wherrytest.FailToPull()))...)
	return world{t, c, corev1client.NewForConfigOrDie(c.RESTConfig())}
}

func (w world) check(_ any, err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w world) same(got, want string) {
	w.Helper()
	if got != want {
		w.Errorf("got  %s\nwant %s", got, want)
	}
}

func decode[T any](w world, text string) *T {
	w.Helper()
	obj := new(T)
	w.check(nil, yaml.UnmarshalStrict([]byte(text), obj))
	return obj
}

func (w world) pods() corev1client.PodInterface { return w.core.Pods("default") }

func (w world) create(name, spec string) {
	w.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: *decode[corev1.PodSpec](w, spec)}
	w.check(w.pods().Create(w.Context(), pod, metav1.CreateOptions{}))
}

func (w world) pod(name string) *corev1.Pod {
	w.Helper()
	w.Settle()
	pod, err := w.pods().Get(w.Context(), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	w.check(nil, err)
	return pod
}

func (w world) is(name, want string) {
	w.Helper()
	w.same(objectstest.Summary(w.pod(name)), want)
}

func (w world) delete(name string) {
	w.Helper()
	w.check(nil, w.pods().Delete(w.Context(), name, metav1.DeleteOptions{}))
}

func TestPodIsReadyInOneWrite(t *testing.T) {
	w := newWorld(t)
	watch, err := w.pods().Watch(t.Context(), metav1.ListOptions{})
	w.check(nil, err)
	defer watch.Stop()
	w.create("p", `
nodeName: node-1
initContainers: [{name: init, image: any}, {name: proxy, image: any, restartPolicy: Always}]
containers: [{name: a, image: any, readinessProbe: {httpGet: {port: 80}}}]`)
	w.Advance(24 * time.Hour)
	log, err := w.pods().GetLogs("p", &corev1.PodLogOptions{}).DoRaw(t.Context())
	w.check(nil, err)
	w.same(string(log), "Container a is simulated: no process runs the image any.\n")
	w.delete("p")
	for _, want := range []string{
		"ADDED Pending", "MODIFIED Running Completed:0 ready ready", "MODIFIED Running Completed:0 ready ready",
		"MODIFIED Succeeded Completed:0 Completed:0 Completed:0",
		"MODIFIED Succeeded Completed:0 Completed:0 Completed:0", // its grace period is ended
		"DELETED Succeeded Completed:0 Completed:0 Completed:0",
	} {
		event := <-watch.ResultChan()
		w.same(fmt.Sprint(event.Type, " ", objectstest.Summary(event.Object.(*corev1.Pod))), want)
	}
}

func TestOutcomes(t *testing.T) {
	w := newWorld(t)
	cases := []struct{ spec, now, afterAMinute string }{
		{`{restartPolicy: Never, containers: [{name: a, image: any}]}`, "Succeeded Completed:0", ""},
		{`{restartPolicy: Never, containers: [{name: a, image: crash}, {name: b, image: minute}]}`,
			"Running Error:1 ready", "Failed Error:1 Completed:0"},
		{`{restartPolicy: OnFailure, containers: [{name: a, image: crash}]}`, "Running CrashLoopBackOff+", "Running CrashLoopBackOff+++"},
		{`{containers: [{name: a, image: minute}]}`, "Running ready", "Running ready+"},
		{`{containers: [{name: a, image: unready}]}`, "Running unready", ""},
		{`{containers: [{name: a, image: absent}, {name: b, image: any}]}`, "", "Pending ImagePullBackOff ready"},
		{`{initContainers: [{name: i, image: minute}], containers: [{name: a, image: any}]}`,
			"Pending unready PodInitializing", "Running Completed:0 ready"},
		{`{initContainers: [{name: i, image: crash}], containers: [{name: a, image: any}]}`,
			"Pending CrashLoopBackOff+ PodInitializing", "Pending CrashLoopBackOff+++ PodInitializing"},
		{`{restartPolicy: Never, initContainers: [{name: i, image: crash}], containers: [{name: a, image: any}]}`,
			"Failed Error:1 PodInitializing", ""},
		{`{restartPolicy: Never, initContainers: [{name: i, image: any, restartPolicy: Always}], containers: [{name: a, image: minute}]}`,
			"Running ready ready", "Succeeded Completed:0 Completed:0"},
		{`{initContainers: [{name: i, image: minute, restartPolicy: Always}], containers: [{name: a, image: any}]}`,
			"Running ready ready", "Running ready+ ready"},
		{`{activeDeadlineSeconds: 50, containers: [{name: a, image: any}]}`, "Running ready", "Failed Completed:0"},
		{`{containers: [{name: a, image: crash, restartPolicy: Never}]}`, "Failed Error:1", ""},
		{`{containers: [{name: a, image: crash, restartPolicy: Never,
			restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [1]}}]}]}`,
			"Running CrashLoopBackOff+", "Running CrashLoopBackOff+++"},
		{`{initContainers: [{name: i, image: any}], containers: [{name: a, image: any}, {name: b, image: minute, restartPolicy: Never,
			restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [0]}}]}]}`,
			"Running Completed:0 ready ready", "Running Completed:0+ ready+ ready+"},
	}
	for i, c := range cases {
		w.create(fmt.Sprint("p", i), c.spec)
		if c.now != "" {
			w.is(fmt.Sprint("p", i), c.now)
		}
	}
	w.Advance(time.Minute + time.Second)
	for i, c := range cases {
		if c.afterAMinute != "" {
			w.is(fmt.Sprint("p", i), c.afterAMinute)
		}
		w.delete(fmt.Sprint("p", i))
		w.is(fmt.Sprint("p", i), "gone")
	}
}

func TestBackOffDoublesAndIsForgotten(t *testing.T) {
	var healthy atomic.Bool
	w := newWorld(t, wherrytest.Containers(func(*corev1.Pod, *corev1.Container) (b wherrytest.Behaviour) {
		if healthy.Load() {
			b = wherrytest.Exit(1, time.Hour)
		}
		return b
	}))
	w.create("p", `containers: [{name: a, image: crash}]`)
	for _, delay := range []time.Duration{10, 20, 40, 80, 160, 300, 300} {
		delay *= time.Second
		message := w.pod("p").Status.ContainerStatuses[0].State.Waiting.Message
		w.same(strings.Fields(message)[1], delay.String())
		w.Advance(delay)
	}
	healthy.Store(true)
	w.Advance(5 * time.Minute)
	restarts := w.pod("p").Status.ContainerStatuses[0].RestartCount
	healthy.Store(false)
	w.Advance(w.pod("p").Status.ContainerStatuses[0].State.Running.StartedAt.Add(time.Hour + time.Second).Sub(w.Now()))
	status := w.pod("p").Status.ContainerStatuses[0]
	w.same(fmt.Sprint(status.RestartCount-restarts, " ", strings.Fields(status.State.Waiting.Message)[1]), "1 10s")
}

func TestMissingSourcesBlockAPod(t *testing.T) {
	w := newWorld(t)
	w.create("p", `
volumes: [{name: v, configMap: {name: files}}]
containers: [{name: a, image: any, volumeMounts: [{name: v, mountPath: /v}],
  env: [{name: X, valueFrom: {secretKeyRef: {name: login, key: x}}}]}]`)
	w.is("p", "Pending ContainerCreating")
	files := decode[corev1.ConfigMap](w, `metadata: {name: files}`)
	w.check(w.core.ConfigMaps("default").Create(t.Context(), files, metav1.CreateOptions{}))
	w.is("p", "Pending CreateContainerConfigError")
	secrets := w.core.Secrets("default")
	w.check(secrets.Create(t.Context(), decode[corev1.Secret](w, `metadata: {name: login}`), metav1.CreateOptions{}))
	w.same(w.pod("p").Status.ContainerStatuses[0].State.Waiting.Message, "couldn't find key x in Secret default/login")
	w.check(secrets.Patch(t.Context(), "login", types.MergePatchType, []byte(`{"stringData":{"x":"y"}}`), metav1.PatchOptions{}))
	w.is("p", "Running ready")
}

// A restart changes no pod, keeps their addresses taken, and drops the nodes that are no longer served.
func TestRestart(t *testing.T) {
	t.Parallel()
	dir, w := t.TempDir(), world{T: t}
	var before []corev1.Pod
	for round, nodes := range []int{2, 1} {
		c, err := wherry.Start(t.Context(), wherry.Config{DataDir: dir, Nodes: nodes})
		w.check(nil, err)
		w.core = corev1client.NewForConfigOrDie(c.RESTConfig())
		var now []corev1.Pod
		w.create(fmt.Sprint("p", round), `{nodeName: node-1, initContainers: [{name: i, image: any}], containers: [{name: a, image: any}]}`)
		objectstest.Eventually(t, func() error {
			list, err := w.pods().List(t.Context(), metav1.ListOptions{})
			w.check(nil, err)
			now = list.Items
			if slices.ContainsFunc(now, func(p corev1.Pod) bool { return p.Status.Phase != corev1.PodRunning }) {
				return fmt.Errorf("not all are running: %v", now)
			}
			return nil
		})
		list, err := w.core.Nodes().List(t.Context(), metav1.ListOptions{})
		w.check(nil, err)
		w.same(fmt.Sprint(len(list.Items)), fmt.Sprint(nodes))
		w.check(nil, c.Close())
		if before != nil && (now[0].ResourceVersion != before[0].ResourceVersion || now[1].Status.PodIP == now[0].Status.PodIP) {
			t.Errorf("before: %v\nafter: %v", before, now)
		}
		before = now
	}
}
