//go:build linux

package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

var imageMegabytes = flag.Int("image-megabytes", 4, "size of the layer that TestAPushedImageRunsOnEveryNode does not send twice")

// noiseLayer returns a layer with one file that does not compress.
func (c *cluster) noiseLayer(file string, size int) v1.Layer {
	var packed bytes.Buffer
	var seed [32]byte
	copy(seed[:], file)
	w := tar.NewWriter(&packed)
	c.must("", w.WriteHeader(&tar.Header{Name: file, Size: int64(size), Mode: 0o644}))
	_, err := io.CopyN(w, rand.NewChaCha8(seed), int64(size))
	c.must("", errors.Join(err, w.Close()))
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
	c.must("", err)
	return layer
}

// release returns an archive of the application with further layers, named web:latest, and the image's ID.
func (c *cluster) release(version string, layers ...v1.Layer) (path, id string) {
	dir, config := c.t.TempDir(), v1.Config{Entrypoint: []string{"/app"}, Env: []string{"VERSION=" + version}}
	files := imagefile.Files{"/app": program(c.t, "app")}
	c.must("", imagefile.Create(dir+"/app.tar", files, imagefile.Image{Name: "app:v1", Config: config}))
	image, err := tarball.ImageFromPath(dir+"/app.tar", nil)
	c.must("", err)
	image, err = mutate.AppendLayers(image, layers...)
	c.must("", err)
	c.must("", tarball.WriteToFile(dir+"/web.tar", name.MustParseReference("web:latest"), image))
	hash, err := image.ConfigName()
	return dir + "/web.tar", c.must(hash.Hex, err)
}

// remotely runs a command with nothing but the cluster's kubeconfig.
func (c *cluster) remotely(args ...string) string {
	c.t.Helper()
	return c.must(c.run("", program(c.t, "wherry"), append(args, "--kubeconfig", c.kubeconfig)...))
}

// awaitVersion waits until the pods with an app label, and no others, answer with a version.
func (c *cluster) awaitVersion(app, version string) {
	c.t.Helper()
	eventually(c.t, func() error {
		addresses := strings.Fields(c.kubectl("get", "pods", "-l", "app="+app, "-o", "jsonpath={.items[*].status.podIP}"))
		if len(addresses) != 1 {
			return fmt.Errorf("the pods of %s are at %v", app, addresses)
		}
		got, err := request("GET", "http://"+addresses[0]+":8080", "", "")
		return errors.Join(err, lacks(got, version+" "))
	})
}

// startWeb starts a pod of the image web, which has no tag and so is to be pulled always.
func (c *cluster) startWeb(pod, node string) {
	c.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: %[1]s}},
  spec: {nodeName: %s, containers: [{name: app, image: web}]}}`, pod, node))
}

// meter relays connections to the API, and counts what clients send. It cuts the one that takes the count past cutAt.
type meter struct {
	net.Listener
	sent, cutAt atomic.Int64
}

func (c *cluster) startMeter(address string) *meter {
	listener, err := net.Listen("tcp", address+":0")
	c.must("", err)
	c.t.Cleanup(func() { _ = listener.Close() })
	m := &meter{Listener: listener}
	go func() {
		for client, err := m.Accept(); err == nil; client, err = m.Accept() {
			go m.relay(client)
		}
	}()
	return m
}

func (m *meter) relay(client net.Conn) {
	defer client.Close()
	server, err := net.Dial("tcp", "127.0.0.1:6443")
	if err != nil {
		return
	}
	defer server.Close()
	go func() { _, _ = io.Copy(client, server) }()
	for buffer := make([]byte, 32<<10); err == nil; {
		var n int
		n, err = client.Read(buffer)
		if sent, at := m.sent.Add(int64(n)), m.cutAt.Load(); at > 0 && sent > at && m.cutAt.CompareAndSwap(at, 0) {
			return
		}
		_, _ = server.Write(buffer[:n])
	}
}

func TestAPushedImageRunsOnEveryNode(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	own, laptop, wire := c.field("nodes", ".items[0].metadata.name"), l.add("laptop"), c.startMeter(l.address(1))
	issue := func(name string, flags ...string) string {
		return textFile(t, c.wherry(append([]string{"kubeconfig", name, "--role=edit", "--role=image-pusher", "-n=default"}, flags...)...))
	}
	direct, metered := issue("direct"), issue("metered", "--server=https://"+wire.Addr().String())
	fromLaptop := func(kubeconfig string, args ...string) (out string) {
		t.Helper()
		laptop.check(laptop.within(func() (err error) {
			out, err = c.run("", program(t, "wherry"), append(args, "--kubeconfig", kubeconfig)...)
			return err
		}))
		return out
	}
	// push returns the bytes that crossed the wire.
	push := func(archive string) (out string, sent int64) {
		t.Helper()
		before, began := wire.sent.Load(), time.Now()
		out = fromLaptop(metered, "image", "push", archive)
		took := time.Since(began)
		sent = wire.sent.Load() - before
		t.Logf("%d bytes in %v:\n%s", sent, took.Round(time.Millisecond), out)
		return out, sent
	}

	t.Log("a push that is cut resumes, leaves out the layer that the node has loaded, and starts the pod that waits for it")
	size := *imageMegabytes * 1_000_000
	big := c.noiseLayer("big", size)
	first, firstID := c.release("v1", big, c.noiseLayer("one", 10_000))
	c.apply(workload("Deployment", "web", 1, "image: web"))
	c.kubectl("wait", "pods", "-l", "app=web", "--for=create", "--timeout=1m")
	wire.cutAt.Store(int64(size) * 3 / 4)
	out, sent := push(first)
	expectOutput(t, out, `Trying again`, `Layer 2 of 3: resuming after`, `Pushed docker.io/library/web:latest \(`+firstID[:12])
	if strings.Contains(out, "Layer 1") || sent > int64(size)*101/100+1<<20 {
		t.Errorf("%d bytes were sent for a layer of %d", sent, size)
	}
	c.awaitRollout("web")
	c.awaitVersion("web", "v1")

	t.Log("a small change is a small push, and changes nothing that has run")
	c.apply(`{apiVersion: v1, kind: Pod, metadata: {name: restarted},
  spec: {containers: [{name: app, image: web, command: [/app, do, env VERSION, await /stop]}], terminationGracePeriodSeconds: 1}}`)
	c.kubectl("wait", "pod/restarted", "--for=condition=Ready", "--timeout=1m")
	second, secondID := c.release("v2", big, c.noiseLayer("two", 10_000))
	if _, sent := push(second); sent > 50_000 {
		t.Errorf("%d bytes were sent for a change of 10,000", sent)
	}
	_, _ = c.try("exec", "restarted", "--", "/app", "append", "/stop", "now") // It ends with its container.
	c.kubectl("wait", "pod/restarted", "--for=jsonpath={.status.containerStatuses[0].restartCount}=1", "--timeout=1m")
	eventually(t, func() error { logs, _ := c.try("logs", "restarted"); return lacks(logs, "VERSION=v1") })
	c.kubectl("delete", "pods", "-l", "app=web")
	c.awaitVersion("web", "v1")
	c.kubectl("rollout", "restart", "deployment/web")
	c.awaitRollout("web")
	c.awaitVersion("web", "v2")

	t.Log("a node that joins later runs both, the first in a rollback")
	w := worker{newCluster(t), l.add("late")}
	c.admit(w)
	c.startWeb("late", w.name)
	c.awaitVersion("late", "v2")
	c.kubectl("cordon", own)
	fromLaptop(direct, "rollback", "deployment/web")
	c.awaitRollout("web")
	c.awaitVersion("web", "v1")
	expectOutput(t, fromLaptop(direct, "image", "list"),
		`web:latest +`+secondID[:12]+` .* pushed .*late`, `web:latest +`+firstID[:12]+` .* kept .*late`, `app:v1 .* loaded `)

	t.Log("a saved image is the one that was pushed or loaded")
	saved := filepath.Join(t.TempDir(), "saved.tar")
	c.must(c.run("", "sh", "-c", `"$0" image save web app:v1 >"$1"`, program(t, "wherry"), saved))
	for _, tag := range []string{"app:v1", "web"} {
		ref, err := name.NewTag(tag)
		c.must("", err)
		image, err := tarball.ImageFromPath(saved, &ref)
		c.must("", err)
		c.must("", validate.Image(image, validate.Fast))
		if id, _ := image.ConfigName(); tag == "web" && id.Hex != secondID {
			t.Errorf("%s was pushed, and %s is saved", secondID, id)
		}
	}
	elsewhere := newCluster(t)
	expectOutput(t, elsewhere.wherry("image", "load", saved), "web:latest", "app:v1") // which checks each layer

	t.Log("a prune frees every node of what nothing names")
	c.refused("a pod uses the image", "image", "remove", "web", "--data-dir", c.dataDir)
	c.kubectl("delete", "deployments,pods", "--all", "--cascade=foreground")
	expectOutput(t, c.remotely("image", "prune"), secondID[:12], firstID[:12])
	c.remotely("image", "remove", "app:v4")
	if left := c.wherry("image", "list") + w.wherry("image", "list"); strings.Contains(left, "web") || strings.Contains(left, "app:v4") {
		t.Errorf("the nodes still have:\n%s", left)
	}
}

func TestAPushedImageOutlivesTheLeaderAndANode(t *testing.T) {
	s := startEtcd(t, 1)
	leader := s.add("--runtime", "none")
	archive, _ := leader.release("v1")
	leader.refused("the cluster has no node", "image", "push", archive)
	follower := s.add()
	a := worker{newCluster(t), s.lan.add("a-worker")}
	follower.admit(a)
	if list := follower.remotely("image", "list"); strings.Contains(list, "pushed") {
		t.Errorf("the cluster has a name before its push:\n%s", list)
	}
	follower.remotely("image", "push", archive)
	expectOutput(t, follower.remotely("image", "list"), `pushed .* a-worker,`+follower.name)

	a.stop() // It got the push.
	leader.stop()
	s.leader()
	b := worker{newCluster(t), s.lan.add("b-worker")}
	follower.admit(b)
	follower.startWeb("web", b.name)
	follower.kubectl("wait", "pod/web", "--for=condition=Ready", "--timeout=1m")
	expectOutput(t, follower.remotely("image", "list"), `web.* pushed .*b-worker`)
}

func TestPushedImagesRespectTheDisk(t *testing.T) {
	c := newCluster(t, "--system-reserved", "ephemeral-storage=20Mi")
	c.must("", os.Mkdir(c.dataDir, 0o700))
	c.must("", syscall.Mount("tmpfs", c.dataDir, "tmpfs", 0, "size=100m,mode=700"))
	t.Cleanup(func() { c.must("", syscall.Unmount(c.dataDir, syscall.MNT_DETACH)) })
	c.startContainers()
	huge, _ := c.release("v0", c.noiseLayer("huge", 40<<20))
	c.refused("no room for the image", "image", "push", huge)

	old, oldID := c.release("v1", c.noiseLayer("old", 8<<20))
	c.remotely("image", "push", old)
	c.apply(workload("Deployment", "web", 1, "image: web"))
	c.awaitRollout("web")
	current, currentID := c.release("v2")
	c.remotely("image", "push", current)
	c.kubectl("delete", "deployment/web", "--cascade=foreground")
	expectOutput(t, c.wherry("image", "list"), oldID[:12])

	var disk syscall.Statfs_t
	c.must("", syscall.Statfs(c.dataDir, &disk))
	c.must("", os.WriteFile(c.dataDir+"/ballast", make([]byte, int64(disk.Bavail)*disk.Bsize-18<<20), 0o600))
	eventually(t, func() error {
		if list := c.wherry("image", "list"); strings.Contains(list, oldID[:12]) {
			return fmt.Errorf("short of disk, the node keeps what no revision needs:\n%s", list)
		}
		return nil
	})
	expectOutput(t, c.remotely("image", "list"), currentID[:12], "app:v1") // The first is too young to go.
}
