//go:build linux

package e2e

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
	"github.com/wherry-k8s/wherry/internal/base/sandbox"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	root = "../.."
	// patience bounds any one command.
	patience = 2 * time.Minute
)

// scratch holds what the tests share. TestMain makes and removes it.
var scratch string

func TestMain(m *testing.M) {
	sandbox.Main()
	var err error
	if scratch, err = os.MkdirTemp("", "wherry-e2e-"); err == nil {
		err = errors.Join(useLocalResolver(), syscall.Mount("tmpfs", "/var/log", "tmpfs", 0, "size=1m,mode=755"))
	}
	code := 1
	if err == nil {
		code = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, err)
	}
	_ = os.RemoveAll(scratch)
	os.Exit(code)
}

// useLocalResolver names loopback as the sandbox's resolver, where a test may start one.
func useLocalResolver() error {
	conf := filepath.Join(scratch, "resolv.conf")
	if err := os.WriteFile(conf, []byte("nameserver 127.0.0.1\n"), 0o644); err != nil {
		return err
	}
	return syscall.Mount(conf, "/etc/resolv.conf", "", syscall.MS_BIND, "")
}

var raceServer = flag.Bool("race-server", false, "build wherry with the race detector, whose findings make it exit with a failure")

var buildPrograms = sync.OnceValue(func() error {
	tags := "-tags=grpcnotrace"
	if store.Invariants {
		tags += ",invariants"
	}
	if *raceServer {
		// The app stays static, since its images have no C library.
		return errors.Join(goBuild("1", "-race", tags, root+"/cmd/wherry"), goBuild("0", "./app"))
	}
	return goBuild("0", tags, root+"/cmd/wherry", "./app")
})

func goBuild(cgo string, args ...string) error {
	cmd := exec.Command("go", append([]string{"build", "-ldflags=-s -w", "-o", scratch + "/"}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("go build: %w\n%s", err, out)
	}
	return nil
}

// program returns the path of "wherry" or "app", freshly built.
func program(t testing.TB, name string) string {
	t.Helper()
	if err := buildPrograms(); err != nil {
		t.Fatal(err)
	}
	return filepath.Join(scratch, name)
}

// cluster is one `wherry up` with real containers.
type cluster struct {
	t                   testing.TB
	dataDir, kubeconfig string
	flags               []string
	home                string
	log                 *os.File
	// installed, if set, is the binary that the cluster runs in place of this tree's.
	installed string

	server *exec.Cmd     // nil when it is not running
	exited chan struct{} // closed when server has
}

// newCluster returns a cluster that has not been started.
func newCluster(t testing.TB, flags ...string) *cluster {
	t.Helper()
	home := t.TempDir()
	c := &cluster{t: t, home: home, dataDir: filepath.Join(home, "data"), kubeconfig: filepath.Join(home, "kubeconfig"), flags: flags}
	var err error
	c.log, err = os.Create(filepath.Join(home, "log"))
	c.must("", err)
	t.Cleanup(func() { c.stop(); _ = c.log.Close() })
	return c
}

func (c *cluster) executable() string {
	c.t.Helper()
	return cmp.Or(c.installed, program(c.t, "wherry"))
}

// startCluster starts a cluster that holds the images app:v1 to app:v4. When the
// test ends it is stopped and reset; if the test failed, its state is logged first.
func startCluster(t testing.TB, flags ...string) *cluster {
	t.Helper()
	c := newCluster(t, flags...)
	c.startContainers()
	return c
}

// startContainers is startCluster for a cluster that the test has prepared.
func (c *cluster) startContainers() {
	t := c.t
	t.Helper()
	t.Cleanup(func() {
		if t.Failed() {
			state, _ := c.try("get", "pods,endpointslices,events", "-A", "-o", "wide", "--request-timeout=5s")
			t.Logf("%s\nserver log:\n%s", state, c.serverLog())
		}
		c.stop()
		c.wherry("reset", "--yes")
	})
	c.start()
	c.loadApp()
}

// loadApp loads the images app:v1 to app:v4.
func (c *cluster) loadApp() {
	c.t.Helper()
	var images []imagefile.Image
	for _, version := range []string{"v1", "v2", "v3", "v4"} {
		images = append(images, imagefile.Image{
			Name: "app:" + version, Config: v1.Config{Entrypoint: []string{"/app"}, Env: []string{"VERSION=" + version}},
		})
	}
	c.loadImages(imagefile.Files{"/app": program(c.t, "app")}, images...)
}

// start runs `wherry up` on the cluster's data, and waits until it is ready.
func (c *cluster) start() {
	c.t.Helper()
	c.startWith(func(start func() error) error { return start() })
}

// startWith is start, with launch around the making of the process.
func (c *cluster) startWith(launch func(start func() error) error) {
	c.t.Helper()
	if err := os.Remove(c.kubeconfig); err != nil && !errors.Is(err, fs.ErrNotExist) {
		c.t.Fatal(err)
	}
	args := append([]string{"up", "--data-dir", c.dataDir, "--kubeconfig", c.kubeconfig}, c.flags...)
	server := exec.Command(c.executable(), args...)
	server.Env = c.environment()
	c.serve(server, func() error { return launch(server.Start) }, func() bool { return syscall.Access(c.kubeconfig, 0) == nil })
}

// serve starts the cluster's server, and waits until it is ready.
func (c *cluster) serve(server *exec.Cmd, start func() error, ready func() bool) {
	c.t.Helper()
	server.Stdout, server.Stderr = c.log, c.log
	if err := start(); err != nil {
		c.t.Fatal(err)
	}
	exited := make(chan struct{})
	go func() { _ = server.Wait(); close(exited) }()
	c.server, c.exited = server, exited
	eventually(c.t, func() error {
		select {
		case <-exited:
			c.server = nil
			c.t.Fatalf("wherry up: %v\n%s", server.ProcessState, c.serverLog())
		default:
		}
		if !ready() {
			return errors.New("the server is not ready")
		}
		return nil
	})
}

// stop ends the server as a service manager would. Its containers go on.
func (c *cluster) stop() {
	c.t.Helper()
	if server := c.server; server != nil {
		c.signal(syscall.SIGTERM)
		if !server.ProcessState.Success() {
			c.t.Errorf("wherry up, at SIGTERM: %v\n%s", server.ProcessState, c.serverLog())
		}
	}
}

// kill is kill -9 of the server.
func (c *cluster) kill() { c.signal(syscall.SIGKILL) }

func (c *cluster) signal(s syscall.Signal) {
	_ = c.server.Process.Signal(s)
	select {
	case <-c.exited:
	case <-time.After(patience):
		_ = c.server.Process.Signal(syscall.SIGQUIT) // to log where it is stuck
		<-c.exited
	}
	c.server = nil
}

func (c *cluster) serverLog() string {
	data, _ := os.ReadFile(c.log.Name())
	return string(data)
}

func (c *cluster) environment() []string {
	return append(os.Environ(), "HOME="+c.home, "KUBECONFIG="+c.kubeconfig)
}

// run returns a program's trimmed output. An error quotes its standard error.
func (c *cluster) run(stdin, path string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env, cmd.Stdin, cmd.Stderr = c.environment(), strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s %s: %w\n%s%s", filepath.Base(path), strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func (c *cluster) must(out string, err error) string {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
	return out
}

// wherry runs a command that acts on the cluster's data directory.
func (c *cluster) wherry(args ...string) string {
	c.t.Helper()
	return c.must(c.run("", c.executable(), append(args, "--data-dir", c.dataDir)...))
}

const kubectlPath = root + "/bin/kubectl"

// try runs kubectl.
func (c *cluster) try(args ...string) (string, error) { return c.run("", kubectlPath, args...) }

// kubectl runs kubectl, which must succeed.
func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.must(c.try(args...))
}

func (c *cluster) apply(manifest string) {
	c.t.Helper()
	c.must(c.run(manifest, kubectlPath, "apply", "-f", "-"))
}

// field returns a JSONPath, such as ".status.podIP", of an object, such as "pod/web".
func (c *cluster) field(object, path string) string {
	c.t.Helper()
	return c.kubectl("get", object, "-o", "jsonpath={"+path+"}")
}

// await returns a field once it is set.
func (c *cluster) await(object, path string) string {
	c.t.Helper()
	c.kubectl("wait", object, "--for=jsonpath={"+path+"}", "--timeout=1m")
	return c.field(object, path)
}

func (c *cluster) loadImages(files imagefile.Files, images ...imagefile.Image) {
	c.t.Helper()
	archive := filepath.Join(c.t.TempDir(), "images.tar")
	if err := imagefile.Create(archive, files, images...); err != nil {
		c.t.Fatal(err)
	}
	c.wherry("image", "load", archive)
}

// eventually fails the test unless check returns nil within a minute.
func eventually(t testing.TB, check func() error) {
	t.Helper()
	objectstest.Eventually(t, check)
}

// request returns the body of an answer with status 200, from a new connection.
// An empty host means the URL's.
func request(method, url, host, body string) (string, error) {
	req, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	req.Host, req.Close = host, true
	resp, err := (&http.Client{Timeout: 20 * time.Second, Transport: &http.Transport{}}).Do(req)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	answer, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, resp.Status, answer)
	}
	return string(answer), err
}

// awaitAnswer waits until a GET's answer contains want.
func awaitAnswer(t testing.TB, url, host, want string) {
	t.Helper()
	eventually(t, func() error {
		got, err := request(http.MethodGet, url, host, "")
		if err == nil && !strings.Contains(got, want) {
			err = fmt.Errorf("%s: got %q, want %q", url, got, want)
		}
		return err
	})
}
