package scheduler

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// volumes is what a pod's claims ask of its node.
type volumes struct {
	// problem is why no node will do.
	problem string
	bound   []*corev1.PersistentVolume
	// undecided claims wait for the pod's node to be chosen, and pinned ones have had it chosen.
	undecided, pinned []*corev1.PersistentVolumeClaim
	// exclusive claims serve one pod at a time.
	exclusive []*corev1.PersistentVolumeClaim
}

func claimNames(pod *corev1.Pod) []string {
	names := objects.ClaimsOf(pod)
	slices.Sort(names)
	return slices.Compact(names)
}

func (c *cluster) readVolumes(pod *corev1.Pod) (v volumes) {
	for _, name := range claimNames(pod) {
		claim := kinds.PersistentVolumeClaims.Get(c, pod.Namespace, name)
		switch {
		case claim == nil:
			return volumes{problem: fmt.Sprintf("persistentvolumeclaim %q not found", name)}
		case claim.DeletionTimestamp != nil:
			return volumes{problem: fmt.Sprintf("persistentvolumeclaim %q is being deleted", name)}
		case claim.Spec.VolumeName != "":
			pv := kinds.PersistentVolumes.Get(c, "", claim.Spec.VolumeName)
			if pv == nil {
				problem := fmt.Sprintf("persistentvolumeclaim %q bound to non-existent persistentvolume %q", name, claim.Spec.VolumeName)
				return volumes{problem: problem}
			}
			v.bound = append(v.bound, pv)
		case !c.waitsForConsumer(claim):
			return volumes{problem: "pod has unbound immediate PersistentVolumeClaims"}
		case claim.Annotations[volume.AnnSelectedNode] == "":
			v.undecided = append(v.undecided, claim)
		default:
			v.pinned = append(v.pinned, claim)
		}
		if slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod) {
			v.exclusive = append(v.exclusive, claim)
		}
	}
	return v
}

func (c *cluster) waitsForConsumer(claim *corev1.PersistentVolumeClaim) bool {
	class := kinds.StorageClasses.Get(c, "", volume.GetPersistentVolumeClaimClass(claim))
	return class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

func (v *volumes) objection(c *cluster, n *node) string {
	for _, pv := range v.bound {
		if volume.CheckNodeAffinity(pv, n.Labels) != nil {
			return "node(s) didn't match PersistentVolume's node affinity"
		}
	}
	for _, claim := range slices.Concat(v.undecided, v.pinned) {
		selected := cmp.Or(claim.Annotations[volume.AnnSelectedNode], c.selected[kinds.PersistentVolumeClaims.KeyOf(claim)])
		if selected != n.Name && (selected != "" || !c.canSupply(claim, n)) {
			return "node(s) didn't find available persistent volumes to bind"
		}
	}
	if slices.ContainsFunc(v.exclusive, c.inUse) {
		return "node has pod using PersistentVolumeClaim with the same name and ReadWriteOncePod access mode"
	}
	return ""
}

// canSupply reports whether a claim could get a volume on a node, new or existing.
func (c *cluster) canSupply(claim *corev1.PersistentVolumeClaim, n *node) bool {
	if kinds.StorageClasses.Get(c, "", volume.GetPersistentVolumeClaimClass(claim)).Provisioner != volume.NotSupportedProvisioner {
		return true
	}
	pv, _ := volume.FindMatchingVolume(claim, slices.Collect(kinds.PersistentVolumes.List(c, "")), n.Node, nil, true, true)
	return pv != nil
}

func (c *cluster) inUse(claim *corev1.PersistentVolumeClaim) bool {
	uses := func(pod *corev1.Pod) bool {
		return pod.Namespace == claim.Namespace && slices.Contains(claimNames(pod), claim.Name)
	}
	for pod := range kinds.Pods.List(c, claim.Namespace) {
		if pod.Spec.NodeName != "" && !objects.PodFinished(pod) && !c.absent[pod] && uses(pod) {
			return true
		}
	}
	return slices.ContainsFunc(c.placed, func(p placement) bool { return uses(p.pod) }) ||
		slices.ContainsFunc(c.nodes, func(n *node) bool { return slices.ContainsFunc(n.nominees, uses) })
}
