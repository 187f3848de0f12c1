package podspec

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

func TestAPodThatCannotSleepDrawsAWarning(t *testing.T) {
	ports := func(protocols ...corev1.Protocol) func(*corev1.PodSpec) {
		return func(s *corev1.PodSpec) {
			for _, p := range protocols {
				s.Containers[0].Ports = append(s.Containers[0].Ports, corev1.ContainerPort{ContainerPort: 53, Protocol: p})
			}
		}
	}
	for _, c := range []struct {
		text    string
		edit    func(*corev1.PodSpec)
		after   time.Duration
		warning string
	}{
		{"10m", ports(), 10 * time.Minute, ""},
		{"1h30m", ports("TCP"), 90 * time.Minute, ""},
		{"10", ports(), 0, "never sleep: must be a time"},
		{"", ports(), 0, "never sleep: must be a time"},
		{"-1m", ports(), 0, "never sleep: must be a time"},
		{"99ms", ports(), 0, "never sleep: must be a time"},
		{"10m", ports("UDP"), 0, "never sleep: only a TCP connection"},
		{"10m", ports("UDP", "TCP"), 10 * time.Minute, "its other ports get nothing"},
		{"10m", func(s *corev1.PodSpec) { s.HostNetwork = true }, 0, "never sleep: connections to the host's network"},
		{"10m", func(s *corev1.PodSpec) { s.RestartPolicy = corev1.RestartPolicyOnFailure }, 0, "never sleep: its restartPolicy"},
	} {
		annotations := map[string]string{names.SleepAfter: c.text}
		spec := &corev1.PodSpec{RestartPolicy: corev1.RestartPolicyAlways, Containers: []corev1.Container{{}}}
		c.edit(spec)
		after, _ := SleepAfter(annotations, spec)
		got := strings.Join(Warnings("", annotations, spec), "\n")
		if after != c.after || (got == "") != (c.warning == "") || !strings.Contains(got, c.warning) {
			t.Errorf("%q: got %v and %q, want %v and %q", c.text, after, got, c.after, c.warning)
		}
	}
	misplaced := WorkloadWarnings(map[string]string{names.SleepAfter: "10m"}, &corev1.PodTemplateSpec{})
	if len(misplaced) != 1 || !strings.Contains(misplaced[0], "move it to spec.template") {
		t.Errorf("on the workload itself: got %q", misplaced)
	}
}

// FuzzSleepAfter checks that a pod either gets a time that is long enough, or is told why not.
func FuzzSleepAfter(f *testing.F) {
	for _, text := range []string{"10m", "", "0", "99ms", "-1h", "9999999h"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		after, err := SleepAfter(map[string]string{names.SleepAfter: text}, &corev1.PodSpec{RestartPolicy: corev1.RestartPolicyAlways})
		if err == nil && after < minSleepAfter || err != nil && after != 0 {
			t.Errorf("%q is %s, %v", text, after, err)
		}
	})
}
