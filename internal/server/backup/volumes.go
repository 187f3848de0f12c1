package backup

import (
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	helper "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// machines returns the nodes that have storage, with the one in the server's process first.
func machines(state store.Reader) (nodes []*corev1.Node) {
	for n := range kinds.Nodes.List(state, "") {
		switch {
		case n.Annotations[names.VolumeRoot] == "":
		case n.Annotations[names.LocalNode] != "":
			nodes = slices.Insert(nodes, 0, n)
		default:
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// machine returns the node with a name, or nil if there is none that has storage.
func machine(state store.Reader, name string) *corev1.Node {
	if n := kinds.Nodes.Get(state, "", name); n != nil && n.Annotations[names.VolumeRoot] != "" {
		return n
	}
	return nil
}

func provisioned(pv *corev1.PersistentVolume) bool {
	return slices.Contains(pv.Finalizers, names.DirectoryFinalizer)
}

// unused reports whether a volume may well have no directory.
func unused(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[names.VolumeUsed] == "false" || !provisioned(pv) && pv.Status.Phase == corev1.VolumeAvailable
}

// discarded reports whether a volume's directory is being erased, or soon will be.
func discarded(pv *corev1.PersistentVolume) bool {
	doomed := provisioned(pv) && pv.Status.Phase == corev1.VolumeReleased &&
		pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	return doomed || pv.DeletionTimestamp != nil && pv.Status.Phase != corev1.VolumeBound
}

// directories returns the volumes whose data a full backup holds.
func directories(state store.Reader) (volumes []archive.Volume) {
	for pv := range kinds.PersistentVolumes.List(state, "") {
		block := ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
		if pv.Spec.Local != nil && !block && !discarded(pv) {
			if v := describe(state, pv); v.Node != "" {
				volumes = append(volumes, v)
			}
		}
	}
	return volumes
}

// describe is for a local volume. The result has no Node if the volume suits none that has storage.
func describe(state store.Reader, pv *corev1.PersistentVolume) archive.Volume {
	v := archive.Volume{Name: pv.Name, Path: pv.Spec.Local.Path}
	if claim := claimOf(state, pv); claim != nil {
		v.Namespace, v.Claim = claim.Namespace, claim.Name
	}
	if provisioned(pv) {
		v.Node = pv.Annotations[names.VolumeNode]
		return v
	}
	suitable := slices.DeleteFunc(machines(state), func(n *corev1.Node) bool { return helper.CheckNodeAffinity(pv, n.Labels) != nil })
	for _, n := range suitable {
		for pod := range kinds.Pods.Find(state, kinds.OnNode(n.Name)) {
			if pod.Namespace == v.Namespace && slices.Contains(objects.ClaimsOf(pod), v.Claim) {
				v.Node = n.Name
			}
		}
	}
	if v.Node == "" && len(suitable) > 0 {
		v.Node = suitable[0].Name
	}
	return v
}

func claimOf(state store.Reader, pv *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	if ref := pv.Spec.ClaimRef; ref != nil {
		claim := kinds.PersistentVolumeClaims.Get(state, ref.Namespace, ref.Name)
		if claim != nil && helper.IsVolumeBoundToClaim(pv, claim) {
			return claim
		}
	}
	return nil
}

// together parts a node's volumes into the groups that must be of one instant: those that a pod has, or a chain of pods.
func together(state store.Reader, node string, volumes []archive.Volume) (groups [][]archive.Volume) {
	for _, v := range volumes {
		if v.Node == node {
			groups = append(groups, []archive.Volume{v})
		}
	}
	for pod := range kinds.Pods.Find(state, kinds.OnNode(node)) {
		claims, first := objects.ClaimsOf(pod), -1
		has := func(v archive.Volume) bool { return v.Namespace == pod.Namespace && slices.Contains(claims, v.Claim) }
		for i, group := range groups {
			switch {
			case !slices.ContainsFunc(group, has):
			case first < 0:
				first = i
			default:
				groups[first], groups[i] = append(groups[first], group...), nil
			}
		}
	}
	return slices.DeleteFunc(groups, func(group []archive.Volume) bool { return group == nil })
}

// onNode returns a copy of a local volume that is on a node. With intoRoot, it is among that node's provisioned volumes.
func onNode(pv *corev1.PersistentVolume, node *corev1.Node, intoRoot bool) *corev1.PersistentVolume {
	pv = pv.DeepCopy()
	if intoRoot {
		pv.Spec.Local.Path = path.Join(node.Annotations[names.VolumeRoot], pv.Name)
	}
	if pv.Annotations[names.VolumeNode] != "" {
		pv.Annotations[names.VolumeNode] = node.Name
	}
	if helper.CheckNodeAffinity(pv, node.Labels) != nil {
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{
				Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Labels[corev1.LabelHostname]},
			}},
		}}}}
	}
	return pv
}
