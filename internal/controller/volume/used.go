package volume

import (
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// usedMark returns what a bound volume's VolumeUsedAnnotation should be.
func usedMark(state store.Reader, volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) string {
	mark := volume.Annotations[names.VolumeUsed]
	if mark == "true" || !slices.Contains(volume.Finalizers, names.DirectoryFinalizer) {
		return mark
	}
	firstPodWaits := false
	for pod := range kinds.Pods.List(state, claim.Namespace) {
		if slices.Contains(mountedClaims(pod), claim.Name) {
			return "true"
		}
		names := slices.Contains(objects.ClaimsOf(pod), claim.Name)
		firstPodWaits = firstPodWaits || names && !volume.CreationTimestamp.Before(&pod.CreationTimestamp)
	}
	if mark != "" {
		return mark
	}
	// The volume is older than the annotation. It has been used if it was made for a pod that has since gone.
	class := kinds.StorageClasses.Get(state, "", volume.Spec.StorageClassName)
	madeForPod := class == nil || ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
	return strconv.FormatBool(madeForPod && !firstPodWaits)
}

// mountedClaims returns the claims that a pod's containers have been started with.
func mountedClaims(pod *corev1.Pod) (claims []string) {
	for _, v := range pod.Spec.Volumes {
		name := objects.ClaimOf(pod, &v)
		if name == "" {
			continue
		}
		if startedWith(v.Name, pod.Spec.InitContainers, pod.Status.InitContainerStatuses) ||
			startedWith(v.Name, pod.Spec.Containers, pod.Status.ContainerStatuses) {
			claims = append(claims, name)
		}
	}
	return claims
}

func startedWith(volume string, containers []corev1.Container, statuses []corev1.ContainerStatus) bool {
	return slices.ContainsFunc(containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) &&
			slices.ContainsFunc(statuses, func(s corev1.ContainerStatus) bool { return s.Name == c.Name && s.ContainerID != "" })
	})
}
