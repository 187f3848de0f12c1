package objects

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// SharedHostPort returns a port of the node that two pods both ask for, or 0.
func SharedHostPort(a, b *corev1.Pod) int32 {
	hostPorts := func(pod *corev1.Pod) (ports []corev1.ContainerPort) {
		for i := range pod.Spec.Containers {
			ports = append(ports, pod.Spec.Containers[i].Ports...)
		}
		return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.HostPort == 0 })
	}
	everywhere := func(p corev1.ContainerPort) bool { return p.HostIP == "" || p.HostIP == "0.0.0.0" }
	for _, p := range hostPorts(a) {
		for _, q := range hostPorts(b) {
			if p.HostPort == q.HostPort && p.Protocol == q.Protocol && (p.HostIP == q.HostIP || everywhere(p) || everywhere(q)) {
				return p.HostPort
			}
		}
	}
	return 0
}
