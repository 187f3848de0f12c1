//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/client/logs"
)

var logCases = []func(*space){
	logsFollowARollout, logsOfEveryRun, keptLogsObeyRoles, keptLogsGoWithTheirNamespace, whyQuotesKeptLogs,
}

// merged returns what `wherry logs` prints, or else its complaint.
func (s *space) merged(args ...string) string {
	out, err := s.cluster.client("", append([]string{"logs", "-n", s.name}, args...)...)
	if err != nil {
		return err.Error()
	}
	return out
}

// textsOf returns the texts of merged lines, by pod. With sorted, the lines must be in order of time.
func (s *space) textsOf(merged string, sorted bool) map[string][]string {
	s.Helper()
	texts, times := map[string][]string{}, []string{}
	for line := range strings.Lines(merged) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 3)
		if len(fields) < 3 {
			s.Fatalf("the log has the line %q:\n%s", line, merged)
		}
		pod, _, _ := strings.Cut(fields[1], "/")
		texts[pod], times = append(texts[pod], fields[2]), append(times, fields[0])
	}
	if sorted && !slices.IsSorted(times) {
		s.Errorf("the lines are out of order:\n%s", merged)
	}
	return texts
}

// runAndRemove runs a pod of one container to its end, and waits until its node has only its log.
func (s *space) runAndRemove(name, spec string) (uid string) {
	s.Helper()
	s.create(name, "restartPolicy: Never\n"+spec)
	uid = string(s.await(name, "Succeeded Completed:0").UID)
	s.kubectl("delete", "pod", name)
	s.becomes(func() string { return found(s.cluster.dataDir + "/node/pods/" + uid) }, "")
	return uid
}

func found(pattern string) string {
	paths, _ := filepath.Glob(pattern)
	return strings.Join(paths, " ")
}

func logsFollowARollout(s *space) {
	s.deploy("web", `{containers: [{name: c, image: "tools:v1", args: [count, "5000", "20", "1"]}]}`)
	s.kubectl("scale", "deployment/web", "--replicas=2")
	s.kubectl("rollout", "status", "deployment/web", "--timeout=1m")
	path := filepath.Join(s.TempDir(), "followed")
	out, err := os.Create(path)
	s.check(err)
	defer out.Close()
	follow := exec.CommandContext(s.Context(), program(s, "wherry"), "logs", "-n", s.name, "deployment/web", "-f")
	follow.Env, follow.Stdout, follow.Stderr = s.cluster.environment(), out, out
	s.check(follow.Start())
	followed := func() map[string][]string {
		data, err := os.ReadFile(path)
		s.check(err)
		return s.textsOf(string(data[:strings.LastIndexByte(string(data), '\n')+1]), false)
	}
	s.becomes(func() string { return fmt.Sprint(len(followed())) }, "2")

	s.kubectl("rollout", "restart", "deployment/web")
	s.kubectl("rollout", "status", "deployment/web", "--timeout=1m")
	s.becomes(func() string { return fmt.Sprint(len(followed())) }, "4")
	s.kubectl("delete", "deployment/web", "--cascade=foreground")

	// What was followed is what is kept: every line of the four pods, once.
	all := s.merged("deployment/web")
	kept := s.textsOf(all, true)
	s.becomes(func() string { return fmt.Sprint(followed()) }, fmt.Sprint(kept))
	for pod, texts := range kept {
		if texts[len(texts)-1] != fmt.Sprint(len(texts)) {
			s.Errorf("pod %s has the lines %v", pod, texts)
		}
	}
	lines := strings.Split(all, "\n")
	s.same(fmt.Sprint(s.textsOf(s.merged("deployment/web", "--tail=1"), true)), fmt.Sprint(s.textsOf(lines[len(lines)-1], true)))
	s.check(follow.Process.Signal(os.Interrupt))
	s.check(follow.Wait())
}

// otherCluster makes Wherry answer as a cluster that knows nothing of kept logs.
type otherCluster struct{ http.RoundTripper }

func (o otherCluster) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	query := req.URL.Query()
	maps.DeleteFunc(query, func(name string, _ []string) bool { return strings.HasPrefix(name, "wherry-") })
	req.URL.RawQuery, req.URL.Path = query.Encode(), strings.Replace(req.URL.Path, logapi.RunsPath, "/unknown", 1)
	return o.RoundTripper.RoundTrip(req)
}

// A change of image restarts a container with no back-off. Wherry has every run, and another cluster the last two.
func logsOfEveryRun(s *space) {
	config := rest.CopyConfig(s.config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return otherCluster{next} })
	elsewhere, q := corev1client.NewForConfigOrDie(config), logs.Query{Namespace: s.name, Kind: "Pod", Name: "p"}
	followed := make(chan string, 100)
	ctx, stop := context.WithCancel(s.Context())
	var following sync.WaitGroup
	defer following.Wait()
	defer stop()
	following.Go(func() {
		q := q
		q.Follow = true
		followed <- fmt.Sprint(logs.Read(ctx, elsewhere, q, func(line logs.Line) error { followed <- line.Text; return nil }))
	})
	s.create("p", `containers: [{image: "app:v1", args: [do, env VERSION, sleep]}]`)
	for _, version := range []string{"v1", "v2", "v3", "v4"} {
		s.kubectl("set", "image", "pod/p", "main=app:"+version)
		s.eventually(func() error {
			if len(followed) == 0 {
				return errors.New("no line of " + version)
			}
			return nil
		})
		s.same(<-followed, "VERSION="+version)
	}
	s.becomes(func() string { return s.kubectl("get", "pod/p", "-o", "jsonpath={..restartCount}") }, "3")
	s.same(fmt.Sprint(s.textsOf(s.merged("pod/p"), true)), "map[p:[VERSION=v1 VERSION=v2 VERSION=v3 VERSION=v4]]")
	var texts []string
	s.check(logs.Read(ctx, elsewhere, q, func(line logs.Line) error { texts = append(texts, line.Text); return nil }))
	s.same(fmt.Sprint(texts, len(followed)), "[VERSION=v3 VERSION=v4] 0")
}

func keptLogsObeyRoles(s *space) {
	s.runAndRemove("open", `containers: [{args: [echo, "\e[2Jopen\a"]}]`)
	uid := s.runAndRemove("secret", `containers: [{args: [echo, hush]}]`)
	s.contains(s.merged("pod/open"), ` open/main \x1b[2Jopen\a`)

	read := func(as, namespace, pod, container string) string {
		return s.try("", "get", "--as", as, "--raw", fmt.Sprintf("/api/v1/namespaces/%s/pods/%s/log?container=%s&%s=%s&%s=0",
			namespace, pod, container, logapi.UIDParam, uid, logapi.AttemptParam))
	}
	list := func() string { return s.try("", "get", "--as=ann", "--raw", logapi.RunsPath+"?namespace="+s.name) }
	s.contains(list(), `cannot list resource "pods"`)
	s.kubectl("create", "role", "list", "--verb=list", "--resource=pods")
	s.kubectl("create", "role", "open", "--verb=get", "--resource=pods/log", "--resource-name=open")
	s.kubectl("create", "rolebinding", "list", "--role=list", "--user=ann")
	s.kubectl("create", "rolebinding", "open", "--role=open", "--user=ann")
	s.kubectl("create", "clusterrolebinding", s.name, "--clusterrole=view", "--user=bob")
	s.contains(list(), uid)
	s.same(read("bob", s.name, "secret", "main"), "hush")
	s.contains(read("ann", s.name, "secret", "main"), `cannot get resource "pods/log"`)
	s.contains(read("ann", s.name, "open", "main"), "NotFound")
	s.contains(read("bob", "default", "secret", "main"), "NotFound")
	s.contains(read("bob", s.name, "secret", "x/../"+uid+".main"), "NotFound")
}

func keptLogsGoWithTheirNamespace(s *space) {
	uid := s.runAndRemove("gone", `containers: [{args: [echo, earlier]}]`)
	s.create("present", `containers: [{args: [do, echo earlier, sleep]}]`)
	present := s.await("present", "Running ready").UID
	s.contains(s.merged("pod/gone"), " gone/main earlier")
	s.kubectl("delete", "namespace", s.name)
	s = newSpace(s.T, s.cluster, s.name)
	s.contains(s.merged("pod/gone"), `pods "gone" not found`)
	s.contains(s.merged("pod/present"), `pods "present" not found`)
	kept := s.cluster.dataDir + "/node/logs/kept/"
	s.becomes(func() string { return found(kept+uid+"*") + found(kept+string(present)+"*") }, "")
}

func whyQuotesKeptLogs(s *space) {
	// A Job that restarts its containers deletes the pod when it gives up.
	s.apply(`{apiVersion: batch/v1, kind: Job, metadata: {name: import}, spec: {backoffLimit: 1, template: {spec: {restartPolicy: OnFailure,
  containers: [{name: task, image: "tools:v1", args: [do, echo no such table, exit 7]}]}}}}`)
	s.apply(`{apiVersion: batch/v1, kind: CronJob, metadata: {name: report}, spec: {schedule: "0 0 1 1 *", failedJobsHistoryLimit: 0,
  jobTemplate: {spec: {backoffLimit: 0, template: {spec: {restartPolicy: Never,
    containers: [{name: task, image: "tools:v1", args: [do, echo reading, fill 100], resources: {limits: {memory: 20Mi}}}]}}}}}}`)
	// This is what its controller does at the hour.
	created := s.cluster.field("namespace/"+s.name, ".metadata.creationTimestamp")
	s.kubectl("patch", "cronjob/report", "--subresource=status", "-p", `{"status": {"lastScheduleTime": "`+created+`"}}`)
	s.kubectl("create", "job", "report-29000000", "--from=cronjob/report")

	s.becomes(func() string { return s.kubectl("get", "jobs,pods", "-o", "name") }, "job.batch/import")
	s.awaitWhy("job/import", `(?s)backoff limit\n +container task exited with code 7\n.* in pod import-.*\| no such table\n`)
	s.awaitWhy("cronjob/report",
		`(?s)its latest Job is gone.*ran out of memory \(limit 20Mi\).*\| reading\n +remedy: raise its memory limit`)
	s.contains(s.merged("job/report-29000000"), "/task reading")
}

// The disk is of 200 MiB, so the budget is 4 MiB, and kept logs give way when less than 64 MiB is free.
func TestKeptLogsStayWithinTheirBudget(t *testing.T) {
	s := startOnSmallDisk(t)
	c := s.cluster
	keptSize := func() (size int64) {
		for path := range strings.FieldsSeq(found(c.dataDir + "/node/logs/kept/*/*.log")) {
			if info, err := os.Stat(path); err == nil {
				size += info.Size()
			}
		}
		return size
	}

	s.runAndRemove("quiet", `containers: [{args: [echo, still here]}]`)
	s.runAndRemove("noisy", `containers: [{args: [count, "15000", "0", "1000"]}]`)
	s.becomes(func() string { return fmt.Sprint(keptSize() <= 4<<20) }, "true")
	c.kill()
	c.start()
	s.contains(s.merged("pod/quiet"), " quiet/main still here")
	if noisy := s.textsOf(s.merged("pod/noisy"), true)["noisy"]; len(noisy) < 1000 || !strings.HasSuffix(noisy[len(noisy)-1], "015000") {
		t.Errorf("the noisy pod has kept %d lines, or not its last", len(noisy))
	}

	var disk syscall.Statfs_t
	s.check(syscall.Statfs(c.dataDir, &disk))
	s.check(os.WriteFile(c.dataDir+"/ballast", make([]byte, int64(disk.Bavail)*disk.Bsize-50<<20), 0o600))
	s.becomes(func() string { return found(c.dataDir + "/node/logs/kept/*") }, "")
	s.same(c.field("nodes", ".items[0].spec.taints"), "")
}

const shipper = `{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: shipper}, spec: {selector: {matchLabels: {app: shipper}},
  template: {metadata: {labels: {app: shipper}}, spec: {volumes: [{name: logs, hostPath: {path: /var/log}}],
    containers: [{name: c, image: "tools:v1", volumeMounts: [{name: logs, mountPath: /var/log, readOnly: true}]}]}}}}`

// TestLogsOnTwoNodes has both nodes on one file system, so they also stand for two clusters that share a /var/log.
func TestLogsOnTwoNodes(t *testing.T) {
	t.Cleanup(func() {
		if left := found("/var/log/*"); left != "" {
			t.Errorf("reset has left %s", left)
		}
	})
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	c.loadTools()
	own, s := c.field("nodes", ".items[0].metadata.name"), newSpace(t, c, "logs")

	t.Log("a container from before pod.json is shipped, once a shipper comes")
	s.create("early", `containers: [{args: [do, echo from before, sleep]}]`)
	early := s.await("early", "Running ready")
	c.stop()
	s.check(os.Remove(fmt.Sprintf("%s/node/pods/%s/pod.json", c.dataDir, early.UID)))
	c.start()
	s.same(found("/var/log/*"), "")
	s.apply(shipper)
	s.kubectl("rollout", "status", "daemonset/shipper", "--timeout=1m")
	reader := s.kubectl("get", "pods", "-l", "app=shipper", "-o", "name")
	awaitShipped := func(pattern, want string) {
		t.Helper()
		s.eventually(func() error {
			if got := s.exec(reader, "tails "+pattern); !regexp.MustCompile(want).MatchString(got) {
				return fmt.Errorf("%s has %.500q, want %s", pattern, got, want)
			}
			return nil
		})
	}
	id := strings.TrimPrefix(early.Status.ContainerStatuses[0].ContainerID, "wherry://")
	awaitShipped("/var/log/containers/early_logs_main-"+id+".log", `^\S+ \S+Z stdout F from before <nil>$`)
	awaitShipped(fmt.Sprintf("/var/log/pods/logs_early_%s/main/0.log", early.UID), `F from before <nil>$`)
	s.contains(s.exec(reader, "try append /var/log/pods/x"), "read-only")

	t.Log("a later pod is too, through a rotation, until it is gone")
	s.create("late", `containers: [{args: [do, echo first, await /go, count 11000 0 1000, echo last, sleep]}]`)
	s.await("late", "Running ready")
	awaitShipped("/var/log/containers/late_*", `F first <nil>$`)
	s.exec("late", "append /go")
	awaitShipped("/var/log/pods/logs_late_*/main/*", `^\S+/0.log \S+ stdout F last <nil>\n\S+/0.log.\d{8}-\d{6} \S+ stdout F \d+ <nil>$`)
	s.kubectl("delete", "pod", "late", "early")
	s.becomes(func() string { return s.exec(reader, "ls /var/log/*/*late*", "ls /var/log/*/*early*") }, "")
	s.contains(s.merged("pod/early"), " early/main from before")

	t.Log("a second node leaves /var/log to the first, and keeps logs of its own")
	w := c.join(l, "worker")
	w.loadTools()
	w.awaitLog("/var/log/pods is in use")
	for _, node := range []string{own, w.name} {
		s.apply(fmt.Sprintf(`{apiVersion: batch/v1, kind: Job, metadata: {name: task}, spec: {template: {spec: {restartPolicy: Never,
  nodeName: %s, containers: [{name: c, image: "tools:v1", args: [echo, on %[1]s]}]}}}}`, node))
		s.kubectl("wait", "job/task", "--for=condition=Complete", "--timeout=1m")
		s.kubectl("delete", "job/task", "--cascade=foreground")
	}
	both := regexp.MustCompile(`^\S+ task-\w+/c on ` + own + `\n\S+ task-\w+/c on worker$`)
	s.becomes(func() string { return both.ReplaceAllString(s.merged("job/task"), "both") }, "both")

	t.Log("a node that is away is left out, and learns on its return that the namespace is another")
	s.kubectl("delete", "daemonset/shipper", "--cascade=foreground")
	w.stop()
	c.kubectl("patch", "node/worker", "--subresource=status", "-p", `{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`)
	said := c.must(c.run("", "sh", "-c", program(t, "wherry")+" logs -n logs job/task 2>&1"))
	s.contains(said, "Warning: the logs that node worker keeps are left out", "/c on "+own)
	s.kubectl("delete", "namespace", s.name)
	s = newSpace(t, c, s.name)
	s.contains(found(w.dataDir+"/node/logs/kept/*"), ".c.0")
	w.start()
	w.awaitLog("msg=ready")
	s.contains(s.merged("job/task"), `jobs.batch "task" not found`)
	s.becomes(func() string { return found(w.dataDir + "/node/logs/*/*") }, "")
}
