package podspec

import (
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

const (
	// WakeTimeout is how long a connection waits for a sleeping pod.
	WakeTimeout   = time.Minute
	minSleepAfter = 100 * time.Millisecond
)

// SleepAfter returns how long a pod must be idle to fall asleep. That is zero
// for a pod that does not ask to, and for one that cannot, with the reason.
func SleepAfter(annotations map[string]string, s *corev1.PodSpec) (time.Duration, error) {
	text, asks := annotations[names.SleepAfter]
	if !asks {
		return 0, nil
	}
	after, err := time.ParseDuration(text)
	tcp, others := declaredProtocols(s)
	switch {
	case err != nil || after < minSleepAfter:
		return 0, errors.New(`must be a time such as "30s" or "10m", and at least 100ms`)
	case s.HostNetwork:
		return 0, errors.New("connections to the host's network cannot be held")
	case s.RestartPolicy != corev1.RestartPolicyAlways:
		return 0, errors.New("its restartPolicy is not Always, so it has work to finish")
	case others && !tcp:
		return 0, errors.New("only a TCP connection wakes a pod, and it declares no TCP port")
	}
	return after, nil
}

// declaredProtocols reports whether a pod declares TCP ports, and whether it declares any others.
func declaredProtocols(s *corev1.PodSpec) (tcp, others bool) {
	for c := range Containers(s) {
		for _, p := range c.Ports {
			tcp, others = tcp || p.Protocol == corev1.ProtocolTCP, others || p.Protocol != corev1.ProtocolTCP
		}
	}
	return tcp, others
}

func (w *warnings) sleep(annotations map[string]string, s *corev1.PodSpec) {
	after, err := SleepAfter(annotations, s)
	if err != nil {
		w.add("metadata.annotations[%s]: the pod will never sleep: %v", names.SleepAfter, err)
	}
	if after == 0 {
		return
	}
	if _, others := declaredProtocols(s); others {
		w.add("metadata.annotations[%s]: only TCP wakes the pod and keeps it awake; its other ports get nothing while it sleeps",
			names.SleepAfter)
	}
}

// WorkloadWarnings is TemplateWarnings, given the workload's own annotations too.
func WorkloadWarnings(annotations map[string]string, t *corev1.PodTemplateSpec) []string {
	list := TemplateWarnings(t)
	if annotations[names.SleepAfter] != "" && t.Annotations[names.SleepAfter] == "" {
		list = append(list, "metadata.annotations["+names.SleepAfter+"]: has no effect here; move it to spec.template.metadata.annotations")
	}
	return list
}
