//go:build linux

package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

// Each client waits longer after a request that found its pod awake, and less after one that did not.
// So the requests gather about the moment of falling asleep, wherever this machine has it.
func TestRequestsThatRaceFallingAsleepAreNotLost(t *testing.T) {
	const pods, requests = 10, 100
	s := newSpace(t, startCluster(t), "race")
	var clients sync.WaitGroup
	var woke, lost atomic.Int64
	for i := range pods {
		name := fmt.Sprint("p", i)
		url, host := s.createSleeper(name, `containers: [{image: "app:v1"}]`), ""
		s.annotate(name, `"100ms"`)
		if i%2 == 0 {
			url, host = "http://127.0.0.1", s.publish(name)
		}
		clients.Go(func() {
			random, pause, last := rand.New(rand.NewPCG(uint64(i), 0)), 220*time.Millisecond, ""
			for range requests {
				birth, err := request(http.MethodPost, url+"/birth", host, "which the ingress would not repeat")
				step := time.Duration(random.Int64N(int64(20 * time.Millisecond)))
				switch {
				case err != nil:
					lost.Add(1)
					t.Error(name, err)
				case birth != last:
					woke.Add(1)
					pause -= step
				default:
					pause += step
				}
				last = birth
				time.Sleep(pause) // This is the aim of the request, and no wait for anything.
			}
		})
	}
	clients.Wait()
	t.Logf("of %d requests, %d woke their pod and %d were lost", pods*requests, woke.Load(), lost.Load())
	if woke.Load() < pods*requests/10 || woke.Load() > pods*requests*9/10 {
		t.Error("the requests did not race")
	}
	for i := range pods {
		s.same(objectstest.Summary(s.awaitSleep(fmt.Sprint("p", i))), "Running ready")
	}
}

func TestSleepSurvivesARestartAndAReboot(t *testing.T) {
	c := startCluster(t)
	s, dir := newSpace(t, c, "restarts"), t.TempDir()
	spec := `{` + withDirectory(dir) + `, initContainers: [{name: init, image: "app:v1", args: [append, /v/inits, init], ` + mounted + `}],
		containers: [{image: "app:v1"}]}`
	url := s.createSleeper("a", spec)
	s.createSleeper("b", spec)
	untouched := s.pod("b").ResourceVersion

	for _, stop := range []func(){c.stop, c.kill} {
		s.awaitSleep("a")
		stop()
		var client sync.WaitGroup
		client.Go(func() { s.same(s.get(url, ""), "v1 a") })
		c.start()
		client.Wait()
	}
	s.awaitSleep("a")
	s.same(s.pod("b").ResourceVersion, untouched)

	t.Log("a reboot")
	c.kill()
	for _, point := range slices.Backward(mountsOf(c.dataDir)) {
		s.check(syscall.Unmount(point, syscall.MNT_DETACH))
	}
	c.start()
	s.eventually(func() error { // The pod keeps its address, so its status does not show that its sandbox is back.
		_, err := os.Stat(filepath.Join(c.dataDir, "node", "pods", string(s.pod("a").UID), "sandbox", "sandbox.json"))
		return err
	})
	s.awaitSleep("a")
	s.same(readText(dir+"/inits"), "init", "init")
	s.same(s.get(url, ""), "v1 a")
	s.same(objectstest.Summary(s.awaitSleep("a")), "Running Completed:0+ ready") // as after any reboot, its init container ran again
	s.same(objectstest.Summary(s.awaitSleep("b")), "Running Completed:0 ready")
	s.same(readText(dir+"/inits"), "init", "init", "init")

	t.Log("a rollout starts its pods awake")
	c.apply(strings.Replace(web, "labels: {app: web}\n", "labels: {app: web}\n      annotations: {wherry/sleep-after: 300ms}\n", 1))
	c.awaitRollout("web")
	service := "http://" + c.field("service/web", ".spec.clusterIP")
	c.kubectl("wait", "pods", "-l", "app=web", "--for=condition=wherry/Asleep", "--timeout=1m")
	c.kubectl("patch", "deployment/web", "-p", `{"spec": {"template": {"spec": {"containers": [{"name": "app", "args": ["exit", "1"]}]}}}}`)
	s.becomes(func() string { return c.field("pods", `.items[*].status.containerStatuses[0].state.waiting.reason`) }, "CrashLoopBackOff")
	s.contains(s.get(service, ""), "v1 web-")
	c.kubectl("rollout", "undo", "deployment/web")
	c.rollTo("web", "app:v2")()
	s.contains(s.get(service, ""), "v2 web-")
}

// sleepsOnAWorker is part of TestThreeNodes.
func sleepsOnAWorker(s *space, home, other worker) {
	url := s.createSleeper("web", `{nodeName: `+home.name+`, containers: [{image: "app:v1", readinessProbe: {tcpSocket: {port: 8080}}}]}`)
	host := s.publish("web")
	s.awaitSleep("web")
	s.same(s.get("http://127.0.0.1", host), "v1 web")
	s.awaitSleep("web")
	s.check(other.within(func() error {
		answer, err := other.run("", program(s, "app"), "get", url)
		s.same(answer, "v1 web")
		return err
	}))
	s.awaitSleep("web")
	s.same(s.exec("web", "echo awake"), "awake")
	s.remove("web")
}
