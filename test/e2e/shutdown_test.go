//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A script stands in for systemctl. The machine in test/vm has the real one, and really reboots.
func TestPodsStopAtAShutdownAndAtNoOtherStop(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	c := startCluster(t)
	s := newSpace(t, c, "shutdown")
	stopWhile := func(state string) {
		s.check(os.WriteFile(filepath.Join(dir, "systemctl"), []byte("#!/bin/sh\necho "+state+"\nexit 1\n"), 0o755))
		c.stop()
	}
	create := func(name, spec, args string) {
		s.create(name, fmt.Sprintf(`{%s, volumes: [{name: v, hostPath: {path: %q}}], containers: [{image: "app:v1", args: %s,
			volumeMounts: [{name: v, mountPath: /v}], lifecycle: {preStop: {exec: {command: [/app, append, /v/hooks, %s]}}}}]}`,
			spec, dir, args, name))
		s.awaitLog(name, "trapped")
	}
	hooks := func() string { return strings.Join(strings.Fields(readText(filepath.Join(dir, "hooks"))), " ") }
	create("job", "restartPolicy: OnFailure", "[do, trap, echo trapped, signalled]")
	create("deaf", "priorityClassName: system-node-critical, terminationGracePeriodSeconds: 2, shareProcessNamespace: true",
		"[do, trap, echo trapped, sleep]")

	stopWhile("degraded")
	c.start()
	s.same(hooks(), "")
	s.await("job", "Running ready")

	stopWhile("stopping")
	s.same(hooks(), "job deaf")
	if left, _ := filepath.Glob(filepath.Join(c.dataDir, "node/pods/*/sandbox/*")); len(left) > 0 {
		t.Errorf("systemd is left to unmount %s", left)
	}
	s.eventually(func() error { // The supervisor leaves once it has no container.
		commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		for _, command := range commands {
			if strings.HasPrefix(readText(command), "wherry-supervisor\x00"+c.dataDir) {
				return fmt.Errorf("%s is the supervisor's", command)
			}
		}
		return nil
	})

	c.start()
	for name, want := range map[string]string{"job": "NodeShutdown 143", "deaf": "NodeShutdown 137"} {
		last := s.await(name, "Running ready+").Status.ContainerStatuses[0].LastTerminationState.Terminated
		s.same(fmt.Sprint(last.Reason, " ", last.ExitCode), want)
	}
}
