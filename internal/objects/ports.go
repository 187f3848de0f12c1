package objects

import (
	"iter"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// ServedPorts yields the ports of the containers that run for as long as their pod does: the regular ones, and sidecars.
func ServedPorts(pod *corev1.Pod) iter.Seq[corev1.ContainerPort] {
	return func(yield func(corev1.ContainerPort) bool) {
		for i, containers := range [...][]corev1.Container{pod.Spec.Containers, pod.Spec.InitContainers} {
			for j := range containers {
				c := &containers[j]
				if i == 1 && ptr.Deref(c.RestartPolicy, "") != corev1.ContainerRestartPolicyAlways {
					continue
				}
				for _, port := range c.Ports {
					if !yield(port) {
						return
					}
				}
			}
		}
	}
}

// SameHostPort reports whether two of containers' ports ask for one port of their node.
func SameHostPort(a, b corev1.ContainerPort) bool {
	everywhere := func(ip string) bool { return ip == "" || ip == "0.0.0.0" }
	return a.HostPort != 0 && a.HostPort == b.HostPort && a.Protocol == b.Protocol &&
		(a.HostIP == b.HostIP || everywhere(a.HostIP) || everywhere(b.HostIP))
}

// SharedHostPort returns a port of the node that two pods both ask for, or 0.
func SharedHostPort(a, b *corev1.Pod) int32 {
	for p := range ServedPorts(a) {
		if p.HostPort == 0 {
			continue
		}
		for q := range ServedPorts(b) {
			if SameHostPort(p, q) {
				return p.HostPort
			}
		}
	}
	return 0
}
