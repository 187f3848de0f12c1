//go:build linux

package oci

import (
	"testing"

	"github.com/wherry-k8s/wherry/internal/base/formattest"
	"github.com/wherry-k8s/wherry/internal/node/images"
	"github.com/wherry-k8s/wherry/internal/node/keptlogs"
)

// The names are those by which a new agent finds the containers that an old one left running.
func TestReleasedFormats(t *testing.T) {
	p := &pod{uid: "uid", dir: "pods/uid"}
	c, woken := newContainer(p, p.runDir("app", 2)), newContainer(p, p.runDir("app", 2))
	woken.record.Run.Wakes = 3
	formattest.Check(t, map[string]any{
		"sandbox.json": new(sandboxRecord), "run.json": new(runRecord), "index.json": new([]images.Image),
		"asleep.json": new(sleepRecord), "pod.json": new(origin), "kept.json": new(keptlogs.Record),

		"runDir": c.dir, "namespace": p.sandboxFile("net"), "sleepFile": p.sleepFile(), "originFile": p.originFile(),
		"cgroupRoot": findCgroups("/var/lib/wherry/node").root, "cgroup": c.cgroup(), "id": c.id(), "wokenID": woken.id(),
		"command": new(Runtime).command(c, "state"), "messageFile": messageFile, "pauseContainer": pauseContainer,
	})
}
