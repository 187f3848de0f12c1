// Package objects answers the questions about API objects that controllers, nodes and
// commands must answer alike. It needs no store, and changes nothing that it is given.
package objects

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

// VolumeProtection is the finalizer that holds a PersistentVolume for as long as it is claimed.
const VolumeProtection = "kubernetes.io/pv-protection"

// PodFinished reports whether a pod has succeeded or failed, which is final.
func PodFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// PodCondition returns a pod's condition of a type, or nil.
func PodCondition(pod *corev1.Pod, t corev1.PodConditionType) *corev1.PodCondition {
	for i := range pod.Status.Conditions {
		if c := &pod.Status.Conditions[i]; c.Type == t {
			return c
		}
	}
	return nil
}

// PodReady reports whether a pod's Ready condition is true.
func PodReady(pod *corev1.Pod) bool {
	c := PodCondition(pod, corev1.PodReady)
	return c != nil && c.Status == corev1.ConditionTrue
}

// PodAsleep reports whether a pod's containers are stopped until its next connection.
func PodAsleep(pod *corev1.Pod) bool {
	c := PodCondition(pod, names.Asleep)
	return c != nil && c.Status == corev1.ConditionTrue
}

// ContainerStatus returns the reported status of a container of any kind, or nil.
func ContainerStatus(pod *corev1.Pod, container string) *corev1.ContainerStatus {
	s := &pod.Status
	for _, list := range [...][]corev1.ContainerStatus{s.ContainerStatuses, s.InitContainerStatuses, s.EphemeralContainerStatuses} {
		for i := range list {
			if list[i].Name == container {
				return &list[i]
			}
		}
	}
	return nil
}

// NodeCondition returns a node's condition of a type, or nil.
func NodeCondition(node *corev1.Node, t corev1.NodeConditionType) *corev1.NodeCondition {
	for i := range node.Status.Conditions {
		if c := &node.Status.Conditions[i]; c.Type == t {
			return c
		}
	}
	return nil
}

// NodeReady reports whether a node's Ready condition is true.
func NodeReady(node *corev1.Node) bool {
	c := NodeCondition(node, corev1.NodeReady)
	return c != nil && c.Status == corev1.ConditionTrue
}

// ClaimsOf returns the names of a pod's PersistentVolumeClaims.
func ClaimsOf(pod *corev1.Pod) (claims []string) {
	for i := range pod.Spec.Volumes {
		if name := ClaimOf(pod, &pod.Spec.Volumes[i]); name != "" {
			claims = append(claims, name)
		}
	}
	return claims
}

// ClaimOf returns the name of the PersistentVolumeClaim behind one of a pod's volumes, or "".
func ClaimOf(pod *corev1.Pod, v *corev1.Volume) string {
	switch {
	case v.PersistentVolumeClaim != nil:
		return v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		return pod.Name + "-" + v.Name
	}
	return ""
}
