//go:build linux

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/wherry-k8s/wherry/internal/cli/demo/traffic"
)

// worker is one `wherry join`, on a machine of its own. Its cluster stands for
// the process and its data directory, and has no kubeconfig.
type worker struct {
	*cluster
	*machine
}

// join runs on a new machine what `wherry token` prints, and waits until the node is ready.
func (c *cluster) join(l *lan, name string) worker {
	c.t.Helper()
	w := worker{newCluster(c.t), l.add(name)}
	c.admit(w)
	w.loadApp()
	return w
}

// admit is join for a worker that the test has prepared, and loads no image.
func (c *cluster) admit(w worker, flags ...string) {
	c.t.Helper()
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("the log of %s:\n%s", w.name, w.serverLog())
		}
		w.stop()
		w.reset()
	})
	w.start(append(strings.Fields(c.wherry("token"))[2:], flags...)...)
	w.awaitLog("msg=ready")
}

// start runs `wherry join`, with a fresh log.
func (w worker) start(args ...string) {
	w.t.Helper()
	w.must("", w.log.Truncate(0))
	_, err := w.log.Seek(0, 0)
	w.must("", err)
	agent := exec.Command(w.executable(), append([]string{"join", "--data-dir", w.dataDir}, args...)...)
	exited := make(chan struct{})
	agent.Stdout, agent.Stderr, agent.Env = w.log, w.log, w.environment()
	w.check(w.within(agent.Start))
	go func() { _ = agent.Wait(); close(exited) }()
	w.server, w.exited = agent, exited
}

func (w worker) awaitLog(phrase string) {
	w.t.Helper()
	eventually(w.t, func() error {
		if log := w.serverLog(); !strings.Contains(log, phrase) {
			return fmt.Errorf("the log of %s lacks %q:\n%s", w.name, phrase, log)
		}
		return nil
	})
}

func (w worker) reset() (out string) {
	w.t.Helper()
	path := program(w.t, "wherry")
	w.check(w.within(func() (err error) {
		out, err = w.run("", path, "reset", "--yes", "--data-dir", w.dataDir)
		return err
	}))
	return out
}

// awaitAnswer waits until a GET from the worker's machine has an answer that contains want.
func (w worker) awaitAnswer(url, want string) {
	w.t.Helper()
	path := program(w.t, "app")
	eventually(w.t, func() error {
		return w.within(func() error {
			got, err := w.run("", path, "get", url)
			if err == nil && !strings.Contains(got, want) {
				err = fmt.Errorf("%s, from %s: got %q, want %q", url, w.name, got, want)
			}
			return err
		})
	})
}

// serveOn runs a pod of the application on a node, and returns its URL.
func (c *cluster) serveOn(node, name string) string {
	c.t.Helper()
	c.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: %[1]s}}, spec: {nodeName: %s,
  containers: [{name: app, image: "app:v1", readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]}}`, name, node))
	c.kubectl("wait", "pod/"+name, "--for=condition=Ready", "--timeout=1m")
	return "http://" + c.field("pod/"+name, ".status.podIP") + ":8080"
}

// TestThreeNodes has the server and its node in the tests' own namespace, and two workers beside it.
func TestThreeNodes(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	own := c.field("nodes", ".items[0].metadata.name")
	a, b := c.join(l, "worker-a"), c.join(l, "worker-b")

	t.Log("pods and Services reach across nodes")
	nodes := []string{own, a.name, b.name}
	var urls []string
	for i, node := range nodes {
		urls = append(urls, c.serveOn(node, fmt.Sprint("p", i)))
		c.kubectl("expose", "pod", fmt.Sprint("p", i), fmt.Sprint("--name=s", i), "--port=80", "--target-port=8080")
	}
	for _, from := range urls {
		for i, to := range urls {
			awaitAnswer(t, from+"/get?"+to, "", fmt.Sprint("v1 p", i))
			awaitAnswer(t, fmt.Sprint(from, "/get?http://s", i), "", fmt.Sprint("v1 p", i))
		}
		awaitAnswer(t, from+"/api?https://kubernetes.default.svc/api", "", "APIVersions")
	}

	t.Log("a rollout loses no request, whichever node that enters by")
	c.deployWeb()
	c.kubectl("create", "ingress", "web", "--rule=web.test/*=web:http")
	used := slices.Compact(slices.Sorted(strings.FieldsSeq(c.field("pods", `.items[?(@.metadata.labels.app=="web")].spec.nodeName`))))
	if len(used) != 3 {
		t.Fatalf("the pods are on %v", used)
	}
	var loads []*traffic.Stream
	for _, address := range []string{l.address(1), a.address, b.address} {
		for _, cfg := range []traffic.Config{
			{URL: "http://" + address + "/slow", Host: "web.test", KeepAlive: true, PerSecond: 30},
			{URL: "http://" + address + ":30080/slow", PerSecond: 30},
		} {
			awaitAnswer(t, cfg.URL, cfg.Host, "v1 ")
			load := traffic.Start(t.Context(), cfg)
			defer load.Stop()
			loads = append(loads, load)
		}
	}
	web := traffic.Config{URL: "http://" + c.field("service/web", ".spec.clusterIP")}
	underLoad(t, web, c.rollTo("web", "app:v2"), c.rollTo("web", "app:v3"))
	for i, load := range loads {
		if tally := load.Stop(); tally.Lost > 0 || tally.Answers["v3"] == 0 {
			t.Errorf("by way %d: %+v", i, tally)
		} else {
			t.Logf("by way %d: %d requests sent, none lost", i, tally.Sent)
		}
	}
	c.kubectl("delete", "deployment/web", "ingress/web")

	t.Log("a worker's pods have logs, streams, metrics and volumes")
	c.kubectl("cordon", own, b.name)
	a.loadTools()
	runCases(t, c, []func(*space){logOptions, execAndCopy, terminals, attach, portForward, top})
	t.Run("claim", func(t *testing.T) { claimOnAWorker(newSpace(t, c, "claim"), a) })
	t.Run("sleep", func(t *testing.T) { sleepsOnAWorker(newSpace(t, c, "sleep"), a, b) })

	survivesBeingCutOff(t, c, b)

	t.Log("a deleted node is refused, and reset leaves nothing of it")
	c.kubectl("delete", "node", b.name)
	b.awaitLog("was deleted")
	<-b.exited
	b.server = nil
	if out := b.reset(); !strings.Contains(out, "Removed the node") {
		t.Errorf("reset said %q", out)
	}
	b.check(b.within(func() error {
		links, err := netlink.LinkList()
		if _, statErr := os.Stat(b.dataDir); len(links) != 2 || statErr == nil {
			t.Errorf("after reset there are %d links, and of the data directory: %v", len(links), statErr)
		}
		return err
	}))
}

func claimOnAWorker(s *space, w worker) {
	s.kubectlWith(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}`, "apply", "-f", "-")
	s.create("p", `{containers: [{volumeMounts: [{name: data, mountPath: /data}]}],
		volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]}`)
	s.await("p", "Running ready")
	directories := func() string {
		found, _ := filepath.Glob(filepath.Join(w.dataDir, "volumes", "pvc-*"))
		return fmt.Sprint(len(found))
	}
	s.same(directories(), "1")
	s.kubectl("delete", "pod/p", "pvc/data")
	s.becomes(directories, "0")
	s.becomes(func() string { return s.kubectl("get", "pv", "-o", "name") }, "")
}

// survivesBeingCutOff needs the pod p2 on w, and its Service s2.
func survivesBeingCutOff(t *testing.T, c *cluster, w worker) {
	t.Log("a node that is cut off keeps its pods and rules, also through a restart")
	dir := t.TempDir()
	c.kubectl("create", "secret", "generic", "word", "--from-literal=WORD=kept")
	c.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: crasher},
  spec: {nodeName: %s, volumes: [{name: dir, hostPath: {path: %q}}],
  containers: [{name: app, image: "app:v1", envFrom: [{secretRef: {name: word}}], volumeMounts: [{name: dir, mountPath: /dir}], args: [do,
    cat /var/run/secrets/kubernetes.io/serviceaccount/token, append /dir/$(WORD), await /dir/crash, rm /dir/crash, exit 1]}]}}`,
		w.name, dir))
	awaitRun := func() {
		t.Helper()
		eventually(t, func() error { return os.Remove(filepath.Join(dir, "kept")) })
	}
	crash := func() {
		t.Helper()
		c.must("", os.WriteFile(filepath.Join(dir, "crash"), nil, 0o600))
		awaitRun()
	}
	awaitRun()
	service, container := "http://"+c.field("service/s2", ".spec.clusterIP"), c.field("pod/p2", ".status.containerStatuses[0].containerID")

	w.unplug()
	crash()
	w.awaitLog("no server for now")
	w.kill()
	w.start()
	crash()
	w.awaitAnswer(service+"/get?http://s2", "v1 p2") // by the node's rules, and then its DNS

	w.plugIn()
	c.kubectl("wait", "pod/crasher", "--for=jsonpath={.status.containerStatuses[0].restartCount}=2", "--timeout=1m")
	awaitAnswer(t, service, "", "v1 p2")
	if now := c.field("pod/p2", ".status.containerStatuses[0].containerID"); now != container {
		t.Errorf("the container %s was replaced by %s", container, now)
	}
	awaitAnswer(t, service+"/api?https://kubernetes.default.svc/api", "", "APIVersions")
}
