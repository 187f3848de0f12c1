//go:build linux

package network

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

func FuzzDrainTimeout(f *testing.F) {
	for _, seed := range []string{"", "3s", "-1h", "2562047h"} {
		f.Add(seed, int64(30))
		f.Add(seed, int64(1)<<62)
	}
	f.Fuzz(func(t *testing.T, text string, grace int64) {
		grace = max(grace, 0) // Validation allows no less.
		pod := &corev1.Pod{Spec: corev1.PodSpec{TerminationGracePeriodSeconds: &grace}}
		pod.Annotations = map[string]string{names.DrainTimeout: text}
		if timeout, _ := drainTimeout(pod); timeout < 0 || timeout.Seconds() > float64(grace)/2 {
			t.Errorf("%q gives %v, with a grace period of %d s", text, timeout, grace)
		}
	})
}

// A SYN's ports are found behind any IP options.
func FuzzFlowOf(f *testing.F) {
	f.Add([]byte{}, uint16(40000), uint16(80))
	f.Add(bytes.Repeat([]byte{1}, 40), uint16(1), uint16(65535))
	f.Fuzz(func(t *testing.T, options []byte, from, to uint16) {
		const header = 20
		options = options[:min(len(options), 40)&^3]
		packet := slices.Concat(make([]byte, header), options, bigEndian(from), bigEndian(to))
		packet[0] = 4<<4 | byte((header+len(options))/4)
		copy(packet[source:], localhost().AsSlice())
		if got, want := flowOf(packet), (flow{netip.AddrPortFrom(localhost(), from), to}); got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
