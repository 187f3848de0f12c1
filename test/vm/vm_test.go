//go:build vm

package vm

import (
	"strings"
	"testing"
)

func TestSmallServer(t *testing.T) {
	registry := newImageRegistry(t)
	s := &server{machine: newMachine(t, registry.address), registry: registry}
	s.boot(t)
	for _, c := range []struct {
		name string
		test func(*server)
		// reboots excuses the neighbour from keeping its process.
		reboots bool
	}{
		{name: "upgrade", test: upgrade}, // It comes first, since it needs a machine without Wherry.
		{name: "unit", test: unit},
		{name: "room", test: room},
		{name: "runc", test: underRunc},
		{name: "crun", test: underCrun},
		{name: "container", test: insideAContainer},
		{name: "memory-hog", test: memoryHog},
		{name: "fork-bomb", test: forkBomb},
		{name: "full-disk", test: fullDisk},
		{name: "reboot", test: reboot, reboots: true},
		{name: "power-cut", test: powerCut, reboots: true},
		{name: "sleepers", test: sleepers, reboots: true},
		{name: "bare-kernel", test: bareKernel, reboots: true}, // It comes last, since it leaves the machine so.
	} {
		passed := t.Run(c.name, func(t *testing.T) {
			s.T = t
			defer s.explainFailure()
			switch {
			case c.name == "upgrade":
				s.install("released.deb")
			case s.client == nil:
				s.install("current.deb")
			}
			s.removePods() // An earlier case may have failed.
			before := s.settle()
			c.test(s)
			s.answering(s.removePods)
			if after := s.settle(); after != before && !c.reboots {
				t.Errorf("the neighbour's process was %s, and is %s", before, after)
			}
		})
		if !passed {
			if _, err := s.try("systemctl is-active wherry"); err != nil {
				t.Fatal("the machine is of no use to further cases:", err)
			}
		}
	}
}

func (s *server) explainFailure() {
	if !s.Failed() {
		return
	}
	s.Log(s.evidence())
	if s.client != nil {
		events, err := s.events()
		lines := strings.Split(events, "\n")
		s.Logf("events (%v):\n%s", err, strings.Join(lines[max(0, len(lines)-30):], "\n"))
	}
}
