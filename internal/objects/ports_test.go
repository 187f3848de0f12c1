package objects

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestASidecarHoldsItsHostPort(t *testing.T) {
	c := corev1.Container{Ports: []corev1.ContainerPort{{ContainerPort: 1}, {ContainerPort: 80, HostPort: 8080}}}
	regular := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{c}}}
	for policy, want := range map[corev1.ContainerRestartPolicy]int32{"Always": 8080, "Never": 0} {
		c.RestartPolicy = &policy
		other := &corev1.Pod{Spec: corev1.PodSpec{InitContainers: []corev1.Container{c}}}
		if a, b := SharedHostPort(regular, other), SharedHostPort(other, regular); a != want || b != want {
			t.Errorf("with an init container that restarts %s, the pods share %d and %d, want %d", policy, a, b, want)
		}
	}
}
