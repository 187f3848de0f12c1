//go:build linux

package e2e

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

// TestNode runs its cases side by side on one cluster, each in a namespace of its own.
func TestNode(t *testing.T) {
	c := startCluster(t)
	c.loadTools()
	runCases(t, c, slices.Concat(podCases, isolationCases, volumeCases, imageCases, accessCases, logCases, whyCases))
}

func (c *cluster) loadTools() {
	t := c.t
	app := program(t, "app")
	c.loadImages(imagefile.Files{
		"/app":        app,
		"/bin/tar":    app,
		"/etc/passwd": textFile(t, "web:x:1000:2000::/home/web:/app\n"),
		"/etc/group":  textFile(t, "extra:x:3000:web\n"),
	},
		imagefile.Image{Name: "tools:v1", Config: v1.Config{Entrypoint: []string{"/app"}, Cmd: []string{"sleep"}}},
		imagefile.Image{
			Name:   "tools:web",
			Config: v1.Config{Entrypoint: []string{"/app"}, User: "web", WorkingDir: "/srv", StopSignal: "SIGUSR1"},
		})
}

func runCases(t *testing.T, c *cluster, tests []func(*space)) {
	var cases errgroup.Group
	cases.SetLimit(6)
	for _, test := range tests {
		name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
		name = name[strings.LastIndex(name, ".")+1:]
		cases.Go(func() error {
			t.Run(name, func(t *testing.T) { test(newSpace(t, c, strings.ToLower(name))) })
			return nil
		})
	}
	_ = cases.Wait()
}

// space is a namespace of a cluster, and the test that uses it.
type space struct {
	*testing.T
	cluster *cluster
	name    string
	config  *rest.Config
	core    *corev1client.CoreV1Client
}

func newSpace(t *testing.T, c *cluster, name string) *space {
	t.Helper()
	s := &space{T: t, cluster: c, name: name}
	var err error
	s.config, err = clientcmd.BuildConfigFromFlags("", c.kubeconfig)
	s.check(err)
	s.config.QPS = -1
	s.core = corev1client.NewForConfigOrDie(s.config)
	_, err = s.core.Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	s.check(err)
	s.eventually(func() error {
		_, err := s.core.ServiceAccounts(name).Get(t.Context(), "default", metav1.GetOptions{})
		return err
	})
	return s
}

func (s *space) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *space) eventually(check func() error) {
	s.Helper()
	eventually(s.T, check)
}

// same compares texts, whose lines may be given one by one.
func (s *space) same(got string, want ...string) {
	s.Helper()
	if want := strings.Join(want, "\n"); got != want {
		s.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func (s *space) contains(got string, want ...string) {
	s.Helper()
	for _, part := range want {
		if !strings.Contains(got, part) {
			s.Errorf("got\n%s\nwhich lacks %q", got, part)
		}
	}
}

// becomes waits until a text is as wanted.
func (s *space) becomes(get func() string, want string) {
	s.Helper()
	s.eventually(func() error {
		if got := get(); got != want {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
}

// try runs kubectl in the namespace, and returns its output or else its complaint.
func (s *space) try(stdin string, args ...string) string {
	out, err := s.cluster.run(stdin, kubectlPath, append([]string{"-n", s.name}, args...)...)
	if err != nil {
		return err.Error()
	}
	return out
}

func (s *space) kubectlWith(stdin string, args ...string) string {
	s.Helper()
	out, err := s.cluster.run(stdin, kubectlPath, append([]string{"-n", s.name}, args...)...)
	s.check(err)
	return out
}

func (s *space) kubectl(args ...string) string { s.Helper(); return s.kubectlWith("", args...) }

func (s *space) apply(manifest string) {
	s.Helper()
	s.kubectlWith(manifest, "apply", "--validate=false", "-f", "-")
}

// exec runs command lines of the test application in a pod.
func (s *space) exec(pod string, lines ...string) string {
	s.Helper()
	return s.kubectl(append([]string{"exec", pod, "--", "/app", "do"}, lines...)...)
}

// create makes a pod from its spec in YAML. A container's name defaults to
// "main", and its image to tools:v1.
func (s *space) create(name, spec string) {
	s.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": name}}}
	s.check(yaml.UnmarshalStrict([]byte(spec), &pod.Spec))
	for _, list := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			list[i].Name, list[i].Image = cmp.Or(list[i].Name, "main"), cmp.Or(list[i].Image, "tools:v1")
		}
	}
	_, err := s.core.Pods(s.name).Create(s.Context(), pod, metav1.CreateOptions{})
	s.check(err)
}

// output runs a pod of one container to its end, and returns its log.
func (s *space) output(name, spec string) string {
	s.Helper()
	s.create(name, "restartPolicy: Never\n"+spec)
	s.await(name, "Succeeded Completed:0")
	return s.logs(name, "")
}

func (s *space) pod(name string) *corev1.Pod {
	s.Helper()
	pod, err := s.core.Pods(s.name).Get(s.Context(), name, metav1.GetOptions{})
	s.check(err)
	return pod
}

// await waits for a pod to have a summary.
func (s *space) await(name, want string) (pod *corev1.Pod) {
	s.Helper()
	s.eventually(func() error {
		pod = s.pod(name)
		if objectstest.Summary(pod) != want {
			status, _ := yaml.Marshal(pod.Status)
			return fmt.Errorf("pod %s is %q, want %q\n%s", name, objectstest.Summary(pod), want, status)
		}
		return nil
	})
	return pod
}

// refused creates a pod of one container, and returns why that may not start.
func (s *space) refused(name, spec string) string {
	s.Helper()
	s.create(name, spec)
	return s.await(name, "Pending CreateContainerConfigError").Status.ContainerStatuses[0].State.Waiting.Message
}

func (s *space) remove(name string) {
	s.Helper()
	s.check(s.core.Pods(s.name).Delete(s.Context(), name, metav1.DeleteOptions{}))
	s.eventually(func() error {
		if pod, err := s.core.Pods(s.name).Get(s.Context(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("pod %s is still %q (%w)", name, objectstest.Summary(pod), err)
		}
		return nil
	})
}

func (s *space) logs(pod, container string) string {
	s.Helper()
	data, err := s.core.Pods(s.name).GetLogs(pod, &corev1.PodLogOptions{Container: container}).DoRaw(s.Context())
	s.check(err)
	return strings.TrimSpace(string(data))
}

// awaitLog waits until the log of a pod's only container has some text.
func (s *space) awaitLog(pod, text string) {
	s.Helper()
	s.eventually(func() error {
		data, err := s.core.Pods(s.name).GetLogs(pod, &corev1.PodLogOptions{}).DoRaw(s.Context())
		if err == nil && !strings.Contains(string(data), text) {
			err = fmt.Errorf("the log of %s lacks %q:\n%s", pod, text, data[max(len(data)-1000, 0):])
		}
		return err
	})
}

// awaitEvents waits for events about a pod whose "reason: message" begin as given.
func (s *space) awaitEvents(pod string, want ...string) {
	s.Helper()
	s.eventually(func() error {
		list, err := s.core.Events(s.name).List(s.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + pod})
		if err != nil {
			return err
		}
		got := "\n"
		for _, e := range list.Items {
			got += e.Reason + ": " + e.Message + "\n"
		}
		for _, event := range want {
			if !strings.Contains(got, "\n"+event) {
				return fmt.Errorf("no event %q among%s", event, got)
			}
		}
		return nil
	})
}

func textFile(t testing.TB, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}
