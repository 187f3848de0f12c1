//go:build linux

package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// The data directories of these tests are at fixed paths, which the records in them hold. So they do not run in parallel.

// startFrom starts a joined node and then its server, on the files that a release left at a power cut.
func startFrom(t *testing.T, fixture string, prepare func(*cluster)) (*cluster, worker) {
	l := newLAN(t)
	if err := unix.Mount(t.TempDir(), "/mnt", "", unix.MS_BIND, ""); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount("/mnt", unix.MNT_DETACH) })
	c, w := newCluster(t, "--runtime", "none", "--listen", ":6443"), worker{newCluster(t), l.add("worker")}
	c.dataDir, w.dataDir = "/mnt/server", "/mnt/node"
	c.must(c.run("", "tar", "-C", "/mnt", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-xzf", "testdata/"+fixture+"/data.tar.gz"))
	c.must(c.run("", "install", "-D", program(t, "app"), "/mnt/bin/app"))
	prepare(c)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the server's log:\n%s\nthe node's:\n%s", c.serverLog(), w.serverLog())
		}
		w.stop()
		w.reset()
	})

	t.Log("with no server, the node starts its pods from its membership and its mirror")
	w.start()
	eventually(t, func() error {
		starts, _ := filepath.Glob("/mnt/node/volumes/pvc-*/starts")
		return lacks(readText(strings.Join(starts, " ")), "here\nhere")
	})
	w.stop()

	// The node's certificate lasts a year. With a token it gets another for the same key.
	c.start()
	w.start(strings.Fields(c.wherry("token"))[2:]...)
	w.awaitLog("msg=ready")
	return c, w
}

// expectOldPods checks those that both fixtures have.
func expectOldPods(c *cluster) {
	c.t.Helper()
	c.kubectl("wait", "pod/keeper", "--for=jsonpath={.status.containerStatuses[0].restartCount}=1", "--timeout=1m")
	expectOutput(c.t, c.kubectl("logs", "keeper", "--previous"), "^here\nthere$")
	eventually(c.t, func() error { return lacks(c.kubectl("logs", "keeper"), "here\nhere\nthere\nthere") })
	// The image's second layer removed /etc/gone.
	expectOutput(c.t, c.kubectl("exec", "keeper", "--", "/bin/app", "do", "ls /etc/*one", "cat /etc/note /tmp/late /login/password"),
		"^/etc/alone\nfirst\nsecond\noarlock$")
	expectOutput(c.t, c.kubectl("logs", "job"), "^it failed$")
	expectOutput(c.t, c.field("pod/job", ".status.containerStatuses[0].state.terminated.exitCode"), "^3$")
	c.refused("a pod uses the image", "image", "remove", "note:v1", "--data-dir", "/mnt/node")

	c.kubectl("delete", "pod/keeper", "pod/job", "pvc/data")
	eventually(c.t, func() error {
		left, _ := filepath.Glob("/mnt/node/volumes/*")
		return lacks(fmt.Sprint(left), "[]")
	})
}

func TestNodeFormat1(t *testing.T) {
	c, _ := startFrom(t, "node1", func(*cluster) {})
	expectOldPods(c)
}

func TestNodeFormat2(t *testing.T) {
	c, w := startFrom(t, "node2", func(c *cluster) {
		// A log is kept for a week from its end.
		c.must(c.run("", "sh", "-c", `sed -i "s/\"end\":\"[^\"]*/\"end\":\"$(date -u +%FT%TZ)/" /mnt/node/node/logs/kept/*/kept.json`))
	})
	wherry := func(args ...string) string { t.Helper(); return c.must(c.run("", program(t, "wherry"), args...)) }
	expectOutput(t, wherry("logs", "pod/gone"), "last words")

	t.Log("a pod that slept sleeps on, and wakes with its pushed image")
	c.kubectl("wait", "pod/sleeper", "--for=condition=wherry/Asleep", "--timeout=1m")
	expectOutput(t, c.kubectl("logs", "sleeper"), "^awake$")
	w.awaitAnswer("http://"+c.field("pod/sleeper", ".status.podIP")+":8080", "pushed sleeper")
	expectOutput(t, c.kubectl("logs", "sleeper"), "^awake\nawake$")

	t.Log("the node gives that image back, and loading checks its digests")
	saved := filepath.Join(t.TempDir(), "saved.tar")
	c.must(c.run("", "sh", "-c", `"$0" image save pushed:v1 >"$1"`, program(t, "wherry"), saved))
	expectOutput(t, newCluster(t).wherry("image", "load", saved), "pushed:v1")
	// The second layer of note:v1 has a file in /tmp, and only the first lists that directory.
	expectOutput(t, c.kubectl("exec", "keeper", "--", "/bin/app", "mode", "/tmp"), "rwxrwxrwx$")
	expectOldPods(c)
}
