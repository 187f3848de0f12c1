//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/wherry-k8s/wherry/internal/datadir"
)

// refused runs, on the worker's machine, a command of wherry's that must fail for a reason.
func (w worker) refused(reason string, args ...string) {
	w.t.Helper()
	program(w.t, "wherry")
	w.check(w.within(func() error {
		w.cluster.refused(reason, append(args, "--data-dir", w.dataDir)...)
		return nil
	}))
}

func TestANodeBecomesAServerAndThenTheOnlyOne(t *testing.T) {
	t.Parallel()
	s := startEtcd(t, 1)
	// No machine has this address: the others must go by the one that is listened on.
	first := s.prepare("--etcd", s.etcd, "--runtime", "none", "--node-ip", s.lan.address(200))
	first.flags = append(first.flags, "--listen", first.address+":6443")
	first.start()
	w, simulated := worker{newCluster(t), s.lan.add("worker")}, worker{newCluster(t), s.lan.add("simulated")}
	private := s.lan.address(100)
	w.check(w.within(func() error { return bringUp("eth0", private) }))
	first.admit(w, "--node-ip", private)
	first.admit(simulated, "--runtime", "simulated")
	w.loadApp()
	first.serveOn(w.name, "kept")
	first.kubectl("top", "pod", "kept")
	state := func(c *cluster) string {
		return c.field("pod/kept", "..containerID") + " " + c.field("nodes", "..addresses[0].address") + " " +
			c.field("nodes", "..containerRuntimeVersion")
	}
	want := state(first.cluster)
	same := func(c *cluster) {
		t.Helper()
		if got := state(c); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
	}

	t.Log("a node remembers how it was started")
	for _, node := range []worker{w, simulated} {
		node.stop()
		node.start()
		node.awaitLog("msg=ready")
	}
	same(first.cluster)
	w.stop()
	w.refused("with another --runtime", "join", "--runtime", "simulated")
	w.refused("start it with `wherry join`", "up")

	t.Log("it becomes a server, but of no other cluster")
	w.refused("that this etcd does not have", "up", "--etcd", s.etcd, "--etcd-prefix", "/mistyped")
	promoted := replica(w)
	promoted.flags = []string{"--etcd", s.etcd}
	promoted.start()
	same(promoted.cluster)

	t.Log("the cluster leaves etcd for its data directory")
	first.stop()
	promoted.stop()
	file := filepath.Join(w.home, "backup")
	promoted.wherry("backup", file, "--etcd", s.etcd)
	promoted.wherry("restore", file)
	promoted.flags = []string{"--listen", ":6443", "--node-ip", private}
	promoted.start()
	same(promoted.cluster)
	promoted.apply(`{apiVersion: v1, kind: Pod, metadata: {name: late},
		spec: {nodeName: simulated, containers: [{name: app, image: app}]}}`)
	promoted.kubectl("wait", "pod/late", "--for=condition=Ready", "--timeout=1m")

	t.Log("a server takes no name that a machine has joined with")
	worker(first).reset()
	first.wherry("restore", file)
	worker(first).refused(`already has a node named "worker"`, "up", "--node-name", "worker")
	first.flags = []string{"--runtime", "none"}
	first.startWith(first.within)
	worker(first).awaitLog("cannot reach a server on loopback")
}

func TestAPodCanBeDeletedFromANodeWhoseDiskIsFull(t *testing.T) {
	t.Parallel()
	s := &servers{t: t, lan: newLAN(t)}
	server := s.prepare("--listen", ":6443", "--runtime", "none")
	server.start()
	w := worker{newCluster(t), s.lan.add("worker")}
	w.must("", os.Mkdir(w.dataDir, 0o700))
	w.must("", syscall.Mount("tmpfs", w.dataDir, "tmpfs", 0, "size=48m,mode=700"))
	t.Cleanup(func() { w.must("", syscall.Unmount(w.dataDir, syscall.MNT_DETACH)) })
	server.admit(w)
	w.loadApp()
	server.serveOn(w.name, "kept")
	// It is critical, or the node might evict it, and so make room, before the test has seen the disk full.
	server.apply(`{apiVersion: v1, kind: Pod, metadata: {name: hog}, spec: {nodeName: worker, volumes: [{name: scratch, emptyDir: {}}],
  priorityClassName: system-node-critical,
  containers: [{name: app, image: "app:v1", volumeMounts: [{name: scratch, mountPath: /scratch}]}]}}`)
	server.kubectl("wait", "pod/hog", "--for=condition=Ready", "--timeout=1m")
	container := server.field("pod/kept", "..containerID")

	scratch, _ := filepath.Glob(filepath.Join(w.dataDir, "node", "pods", server.field("pod/hog", ".metadata.uid"), "*", "scratch"))
	fill := func(name string) {
		t.Helper()
		err := os.WriteFile(filepath.Join(strings.Join(scratch, ""), name), make([]byte, 48<<20), 0o600)
		if !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("the disk did not fill: %v", err)
		}
	}
	if len(scratch) != 1 {
		t.Fatalf("the volume is at %v", scratch)
	}
	tries := 0
	eventually(t, func() error { // The node may give up its reserve in between.
		tries++
		fill(fmt.Sprint("ballast-", tries))
		server.kubectl("annotate", "pod/hog", "--overwrite", fmt.Sprint("bulk=", tries, strings.Repeat("x", 100_000)))
		return lacks(w.serverLog(), "in memory alone")
	})
	fill("more")
	w.kill()
	w.start()
	w.awaitLog("msg=ready")
	server.kubectl("delete", "pod/hog", "--timeout=1m")

	changes := 0
	eventually(t, func() error {
		changes++
		server.kubectl("annotate", "pod/kept", "--overwrite", fmt.Sprint("change=", changes))
		_, err := os.Stat(datadir.Dir(w.dataDir).Mirror())
		return err
	})
	w.awaitLog("on disk again")
	url := "http://" + server.field("pod/kept", ".status.podIP") + ":8080"
	server.kubectl("expose", "pod/kept", "--name=late", "--port=80", "--target-port=8080")
	w.awaitAnswer(url+"/get?http://late", "v1 kept")

	t.Log("the new copy is whole")
	server.stop()
	w.kill()
	w.start()
	w.awaitAnswer(url+"/get?http://late", "v1 kept") // by the node's DNS
	server.start()
	w.awaitLog("msg=ready")
	if now := server.field("pod/kept", "..containerID"); now != container {
		t.Errorf("the container %s was replaced by %s", container, now)
	}
}
