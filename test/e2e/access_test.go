//go:build linux

package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
)

var accessCases = []func(*space){logOptions, logRotation, execAndCopy, terminals, attach, portForward, debug, top, scrapesOnLoopback}

func logOptions(s *space) {
	s.create("p", `{restartPolicy: Never, containers: [{args: [do, count 3 0 1, await /more, echo last, count 1 0 40000]}]}`)
	s.awaitLog("p", "3")
	s.same(s.kubectl("logs", "p", "--tail=2"), "2", "3")
	s.same(s.kubectl("logs", "p", "--tail=0"), "")
	s.same(s.kubectl("logs", "p", "--limit-bytes=3"), "1", "2")
	s.same(s.kubectl("logs", "p", "--since=1h"), "1", "2", "3")
	s.same(s.kubectl("logs", "p", "--since-time="+time.Now().Add(time.Hour).UTC().Format(time.RFC3339)), "")
	stamped := s.kubectl("logs", "p", "--timestamps", "--tail=1")
	if !regexp.MustCompile(`^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z 3$`).MatchString(stamped) {
		s.Errorf("with a timestamp: %q", stamped)
	}
	s.contains(s.try("", "logs", "p", "--previous"), `previous terminated container "main" in pod "p" not found`)

	stream, err := s.core.Pods(s.name).GetLogs("p", &corev1.PodLogOptions{Follow: true, TailLines: new(int64(1))}).Stream(s.Context())
	s.check(err)
	defer stream.Close()
	in := bufio.NewReader(stream)
	line, err := in.ReadString('\n')
	s.check(err)
	s.same(line, "3\n")
	s.try("", "exec", "p", "--", "/app", "append", "/more") // the container may end first
	rest, err := io.ReadAll(in)
	s.check(err)
	s.same(string(rest), "last", fmt.Sprintf("%040000d", 1), "")
}

// logRotation writes 60 MB, of which the node keeps the last 40 to 50.
func logRotation(s *space) {
	const lines = 6000
	numbers := strings.Fields(s.output("p", fmt.Sprintf(`containers: [{args: [count, "%d", "0", "10000"]}]`, lines)))
	if len(numbers) < 4000 || len(numbers) > 5300 {
		s.Fatalf("%d lines are kept", len(numbers))
	}
	for i, text := range numbers {
		if n, _ := strconv.Atoi(text); n != lines-len(numbers)+i+1 {
			s.Fatalf("line %d of %d is %d", i, len(numbers), n)
		}
	}
	if tail := strings.Fields(s.kubectl("logs", "p", "--tail=1500")); len(tail) != 1500 {
		s.Errorf("the last 1500 lines are %d", len(tail))
	}
	s.remove("p")
}

func execAndCopy(s *space) {
	s.create("p", `containers: [{}]`)
	s.await("p", "Running ready")
	s.same(s.kubectlWith("to and fro", "exec", "-i", "p", "--", "/app", "cat"), "to and fro")
	s.contains(s.try("", "exec", "p", "--", "/app", "do", "echo out", "cat /absent"), "exit status 1", "out\n", "open /absent")
	s.contains(s.try("", "exec", "p", "--", "/app", "exit", "42"), "exit status 42")
	s.contains(s.try("", "exec", "p", "--", "absent"), "executable file not found")

	content, back := strings.Repeat(rand.Text(), 50_000), s.TempDir()+"/back"
	s.kubectl("cp", textFile(s.T, content), "p:/dev/shm/copy")
	s.kubectl("cp", "p:/dev/shm/copy", back)
	if readText(back) != content {
		s.Error("a file changed on its way to the pod and back")
	}
}

// oneSize is a terminal that is never resized.
type oneSize struct{ size *remotecommand.TerminalSize }

func (o *oneSize) Next() (size *remotecommand.TerminalSize) {
	size, o.size = o.size, nil
	return size
}

// executors returns a client for each way to reach a pod's subresource.
func (s *space) executors(pod, subresource, query string) map[string]remotecommand.Executor {
	url := s.core.RESTClient().Get().Namespace(s.name).Resource("pods").Name(pod).SubResource(subresource).URL()
	url.RawQuery = query
	spdy, err := remotecommand.NewSPDYExecutor(s.config, http.MethodPost, url)
	s.check(err)
	socket, err := remotecommand.NewWebSocketExecutor(s.config, http.MethodGet, url.String())
	s.check(err)
	return map[string]remotecommand.Executor{"SPDY": spdy, "WebSocket": socket}
}

func terminals(s *space) {
	s.create("p", `{shareProcessNamespace: true, containers: [{}]}`)
	s.await("p", "Running ready")
	const query = "stdin=1&stdout=1&tty=1&command=/app&command=do&command=size+91&command=cat&command=exit+3"
	for protocol, e := range s.executors("p", "exec", query) {
		var out bytes.Buffer
		err := e.StreamWithContext(s.Context(), remotecommand.StreamOptions{
			Stdin: io.MultiReader(strings.NewReader("typed\n\x04"), blocked{s.Context()}), Stdout: &out,
			Tty: true, TerminalSizeQueue: &oneSize{&remotecommand.TerminalSize{Width: 91, Height: 23}},
		})
		s.contains(fmt.Sprint(protocol, " ", err, " ", out.String()), "exit code 3", "91 23\r\n", "typed\r\n")
	}

	// A command goes when its client does.
	processes := func() string { return fmt.Sprint(len(strings.Fields(s.exec("p", "ls /proc/[0-9]*")))) }
	for _, e := range s.executors("p", "exec", "stdout=1&command=/app&command=sleep") {
		ctx, hangUp := context.WithCancel(s.Context())
		go func() { _ = e.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: io.Discard}) }()
		s.becomes(processes, "4") // with process 1, the container's own, and the one that counts
		hangUp()
		s.becomes(processes, "3")
	}
}

// blocked is an input that stays open.
type blocked struct{ ctx context.Context }

func (b blocked) Read([]byte) (int, error) {
	<-b.ctx.Done()
	return 0, io.EOF
}

func attach(s *space) {
	s.create("pipe", `{restartPolicy: Never, containers: [{args: [cat], stdin: true, stdinOnce: true}]}`)
	s.await("pipe", "Running ready")
	s.same(s.kubectlWith("once", "attach", "-iq", "pipe"), "once")
	s.await("pipe", "Succeeded Completed:0")
	s.same(s.logs("pipe", ""), "once")

	s.create("terminal", `{restartPolicy: Never, containers: [{args: [do, size 77, cat], stdin: true, tty: true}]}`)
	s.await("terminal", "Running ready")
	var out bytes.Buffer
	attach := s.executors("terminal", "attach", "stdin=1&stdout=1&tty=1")["WebSocket"]
	s.check(attach.StreamWithContext(s.Context(), remotecommand.StreamOptions{
		Stdin: io.MultiReader(strings.NewReader("typed\n\x04"), blocked{s.Context()}), Stdout: &out,
		Tty: true, TerminalSizeQueue: &oneSize{&remotecommand.TerminalSize{Width: 77, Height: 11}},
	}))
	s.contains(out.String(), "77 11\r\n", "typed\r\n")
	s.await("terminal", "Succeeded Completed:0")
}

// forward returns a URL that leads to a pod's port 8080 until the test ends.
func (s *space) forward(pod string, environment ...string) string {
	cmd := exec.Command(kubectlPath, "-n", s.name, "port-forward", "--address=127.0.0.1", pod, ":8080")
	cmd.Env = append(s.cluster.environment(), environment...)
	out, err := cmd.StdoutPipe()
	s.check(err)
	s.check(cmd.Start())
	s.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	var address string
	_, err = fmt.Fscanf(out, "Forwarding from %s", &address)
	s.check(err)
	return "http://" + address
}

func portForward(s *space) {
	s.create("p", `containers: [{image: "app:v3", readinessProbe: {tcpSocket: {port: 8080}}}]`)
	s.await("p", "Running ready")
	for _, sockets := range []string{"true", "false"} {
		url := s.forward("p", "KUBECTL_PORT_FORWARD_WEBSOCKETS="+sockets)
		for range 2 {
			answer, err := request(http.MethodGet, url, "", "")
			s.check(err)
			s.same(answer, "v3 p")
		}
	}
}

func debug(s *space) {
	s.create("p", `containers: [{}]`)
	s.await("p", "Running ready")
	s.kubectl("debug", "p", "--image=app:v1", "--target=main", "-c", "helper", "--", "/app", "cat", "/proc/1/cmdline")
	s.becomes(func() string { return s.try("", "logs", "p", "-c", "helper") }, "/app\x00sleep\x00")
	s.becomes(func() string {
		return s.kubectl("get", "pod/p", "-o", "jsonpath={.status.ephemeralContainerStatuses[0].state.terminated.reason}")
	}, "Completed")
	s.await("p", "Running ready")
}

func top(s *space) {
	s.create("p", `containers: [{args: [do, fill 40, echo full, spin], resources: {limits: {cpu: 200m}, requests: {cpu: 1m}}}]`)
	s.awaitLog("p", "full")
	s.eventually(func() error {
		var millicores, mebibytes int
		line := s.kubectl("top", "pod", "p", "--no-headers")
		_, err := fmt.Sscanf(line, "p %dm %dMi", &millicores, &mebibytes)
		if err != nil || millicores == 0 || millicores > 300 || mebibytes < 40 || mebibytes > 80 {
			return fmt.Errorf("top says %q", line)
		}
		return nil
	})
	s.contains(s.kubectl("top", "pods", "--containers", "-l", "app=p"), "main")
	if line := s.kubectl("top", "node", "--no-headers"); !regexp.MustCompile(`\s\d+m\s+\d+%\s+[1-9]\d*Mi\s+\d+%`).MatchString(line) {
		s.Errorf("top node says %q", line)
	}
	s.remove("p")
}
