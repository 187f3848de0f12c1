//go:build linux && conformance

package e2e

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

var cyclonusTags = flag.String("cyclonus", "", "run only Cyclonus' cases with one of these tags, separated by spaces")

// TestConformanceOfNetworkPolicy runs Cyclonus with its nine pods on the server's node and a joined one.
func TestConformanceOfNetworkPolicy(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	w := c.join(l, "worker")
	c.must("", goBuild("0", "./agnhost"))
	standIn := filepath.Join(scratch, "agnhost")
	image := imagefile.Image{Name: "mfenwick100/cyclonus-worker:latest"}
	for _, node := range []*cluster{c, w.cluster} {
		node.loadImages(imagefile.Files{"/agnhost": standIn, "/worker": standIn}, image)
	}

	cyclonus := exec.CommandContext(t.Context(), root+"/bin/cyclonus", "-include", *cyclonusTags)
	cyclonus.Env, cyclonus.Stdout, cyclonus.Stderr = c.environment(), os.Stdout, os.Stderr
	if err := cyclonus.Run(); err != nil {
		t.Error(err)
	}
	// Most of its policies are in this namespace.
	nodes := strings.Fields(c.kubectl("get", "pods", "-n", "x", "-o", "jsonpath={.items[*].spec.nodeName}"))
	if onWorker := strings.Count(strings.Join(nodes, " "), w.name); onWorker == 0 || onWorker == len(nodes) {
		t.Errorf("the pods of x were on %v, and not on both nodes", nodes)
	}
}
