//go:build linux

package e2e

import (
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/wherry-k8s/wherry/internal/demo/traffic"
)

// This follows docs/running.md.
func TestTheNotesExampleKeepsItsData(t *testing.T) {
	c := startCluster(t)
	c.kubectl("apply", "--dry-run=server", "-f", root+"/examples/hello.yaml")

	archive := filepath.Join(t.TempDir(), "notes.tar")
	if out, err := exec.Command("go", "run", root+"/examples/notes/image", archive).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	c.wherry("image", "load", archive)
	c.kubectl("apply", "-f", root+"/examples/notes/notes.yaml")
	c.awaitRollout("store")
	c.awaitRollout("web")
	const url, host = "http://127.0.0.1", "notes.localhost"
	awaitAnswer(t, url, host, "v1 from web-")
	c.must(request(http.MethodPost, url, host, "buy rope"))

	underLoad(t, traffic.Config{URL: url, Host: host, KeepAlive: true}, c.rollTo("web", "notes:v2"))
	c.rollTo("store", "notes:v2")()
	awaitAnswer(t, url, host, "\n- buy rope\n")

	c.must(request(http.MethodPost, url, host, "tar the hull"))
	c.stop()
	c.start()
	awaitAnswer(t, url, host, "\n- tar the hull\n")
	awaitAnswer(t, url, host, "\n- buy rope\n")
}
