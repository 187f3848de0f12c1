// Package kubelet presents a node's nodeapi.Stats as a kubelet would: as three sets
// of metrics for Prometheus, and as a summary. It does no I/O but to send them.
package kubelet

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Report is a node's Stats, joined with the objects that they are about.
type Report struct {
	node  *corev1.Node
	stats *nodeapi.Stats
	pods  []podReport
}

type podReport struct {
	pod        *corev1.Pod
	stats      nodeapi.PodStats
	containers []containerReport
	volumes    []volumeReport
}

type containerReport struct {
	name string
	nodeapi.ContainerStats
}

type volumeReport struct {
	// claim is empty for an emptyDir.
	name, claim string
	nodeapi.FileSystem
}

// NewReport believes a node only about the pods that are bound to it, and the containers and volumes that those have.
func NewReport(state store.Reader, node *corev1.Node, pods []*corev1.Pod, stats *nodeapi.Stats) *Report {
	r := &Report{node: node, stats: stats}
	for _, pod := range pods {
		measured, ok := stats.Pods[pod.UID]
		if !ok {
			continue
		}
		p := podReport{pod: pod, stats: measured}
		for _, name := range containerNames(pod) {
			if container, ok := measured.Containers[name]; ok {
				p.containers = append(p.containers, containerReport{name, container})
			}
		}
		for i := range pod.Spec.Volumes {
			if used, ok := measured.Volumes[pod.Spec.Volumes[i].Name]; ok {
				p.volumes = append(p.volumes, r.volume(state, pod, &pod.Spec.Volumes[i], used))
			}
		}
		r.pods = append(r.pods, p)
	}
	return r
}

func containerNames(pod *corev1.Pod) (names []string) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		names = append(names, c.Name)
	}
	for _, c := range pod.Spec.EphemeralContainers {
		names = append(names, c.Name)
	}
	return names
}

// volume presents a claim's directory as a disk of the claim's size, which is also full when the real disk is.
func (r *Report) volume(state store.Reader, pod *corev1.Pod, v *corev1.Volume, used int64) volumeReport {
	out := volumeReport{name: v.Name, claim: objects.ClaimOf(pod, v), FileSystem: r.stats.Disk}
	if claim := kinds.PersistentVolumeClaims.Get(state, pod.Namespace, out.claim); claim != nil {
		size := claim.Status.Capacity[corev1.ResourceStorage]
		out.FileSystem = r.stats.VolumeDisk
		out.Capacity, out.Available = size.Value(), max(min(size.Value()-used, out.Available), 0)
	}
	out.Used = used
	return out
}
