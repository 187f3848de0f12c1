package objects

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// ServedPorts returns the ports of the containers that run for as long as their pod does: the regular ones, and sidecars.
func ServedPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for i := range pod.Spec.Containers {
		ports = append(ports, pod.Spec.Containers[i].Ports...)
	}
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			ports = append(ports, c.Ports...)
		}
	}
	return ports
}

// SharedHostPort returns a port of the node that two pods both ask for, or 0.
func SharedHostPort(a, b *corev1.Pod) int32 {
	everywhere := func(p corev1.ContainerPort) bool { return p.HostIP == "" || p.HostIP == "0.0.0.0" }
	for _, p := range ServedPorts(a) {
		if p.HostPort == 0 {
			continue
		}
		for _, q := range ServedPorts(b) {
			if p.HostPort == q.HostPort && p.Protocol == q.Protocol && (p.HostIP == q.HostIP || everywhere(p) || everywhere(q)) {
				return p.HostPort
			}
		}
	}
	return 0
}
