package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// userOf returns a pod that names a PVC, or nil.
func (c *Client) userOf(ctx context.Context, namespace, claim string) *corev1.Pod {
	pods, err := c.core.Pods(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	if i := slices.IndexFunc(pods.Items, func(pod corev1.Pod) bool { return slices.Contains(objects.ClaimsOf(&pod), claim) }); i >= 0 {
		return &pods.Items[i]
	}
	return nil
}

// unboundPVCs says what is wrong with a pod's PVCs, and gives the remedy for the last. One that only waits for the pod is left out.
func (c *Client) unboundPVCs(ctx context.Context, pod *corev1.Pod) (lines []string, remedy string) {
	for _, name := range objects.ClaimsOf(pod) {
		claim, err := c.core.PersistentVolumeClaims(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil || claim.Status.Phase == corev1.ClaimBound {
			continue
		}
		if o, onlyWaits := c.whyUnbound(ctx, claim); !onlyWaits {
			lines, remedy = append(lines, fmt.Sprintf("persistentvolumeclaim/%s: %s", name, o.Cause)), o.Remedy
		}
	}
	return lines, remedy
}

func (c *Client) whyPVC(ctx context.Context, claim *corev1.PersistentVolumeClaim) (string, *Obstacle, error) {
	if claim.Status.Phase == corev1.ClaimBound {
		summary := "it is bound to " + claim.Spec.VolumeName
		if has, wanted := claim.Status.Capacity.Storage(), claim.Spec.Resources.Requests.Storage(); has.Cmp(*wanted) < 0 {
			summary += fmt.Sprintf(", which its provisioner has yet to grow from %s to %s", has, wanted)
		}
		return summary, c.whyFull(ctx, claim), nil
	}
	summary := "it is " + strings.ToLower(string(claim.Status.Phase))
	o, onlyWaits := c.whyUnbound(ctx, claim)
	if !onlyWaits {
		return summary, o, nil
	}
	if pod := c.userOf(ctx, claim.Namespace, claim.Name); pod != nil && !objects.PodFinished(pod) {
		o.Cause, o.Remedy = fmt.Sprintf("it gets its volume once pod %s has a node", pod.Name), "wait"
		if _, root, _ := c.why(ctx, ref{builtin("", "Pod"), pod.Namespace, pod.Name}); root != nil {
			o.Cause, o.Details, o.Remedy = o.Cause+": "+root.Cause, root.Details, root.Remedy
		}
	}
	return summary, o, nil
}

// whyUnbound explains a PVC that is pending or lost. onlyWaits means that it lacks nothing but a pod that has a node.
func (c *Client) whyUnbound(ctx context.Context, claim *corev1.PersistentVolumeClaim) (o *Obstacle, onlyWaits bool) {
	const again = "delete the PVC and create it again"
	name := volume.GetPersistentVolumeClaimClass(claim)
	classes := kind{APIResource: metav1.APIResource{Group: storagev1.GroupName, Version: "v1", Name: "storageclasses"}}
	class := &storagev1.StorageClass{} // stays empty if the user may not see it
	found, err := c.get(ctx, ref{classes, "", name})
	if err == nil {
		class = as[storagev1.StorageClass](found)
	}
	var said string
	e := c.latestEvent(ctx, &claim.ObjectMeta, "ProvisioningFailed", "FailedBinding", "VolumeMismatch", "ClaimLost", "ClaimMisbound")
	if e != nil {
		said = ": " + e.Message
	}
	o = &Obstacle{Reason: "Unbound", Cause: "it has no volume from the StorageClass " + name}
	switch {
	case claim.Status.Phase == corev1.ClaimLost:
		o.Cause = "it has lost its PersistentVolume " + claim.Spec.VolumeName + said
		o.Remedy = "create that PersistentVolume again if its data is still there; or " + again + ", and restore a backup"
	case claim.Spec.VolumeName != "":
		o.Cause = "it is not bound to the PersistentVolume " + claim.Spec.VolumeName + ", which it names" + said
		o.Remedy = advice{
			{`different claim`, "if that PVC is gone, remove the volume's spec.claimRef; or else " + again + " with another volume"},
			{`Cannot bind`, "make the two agree: change the PersistentVolume, or " + again},
			{``, "create that PersistentVolume, or " + again + " with no volumeName"},
		}.on(said)
	case name == "":
		o.Cause = "it has no StorageClass, and no free PersistentVolume fits it"
		o.Remedy = "create a PersistentVolume that fits, or " + again + " with one of `kubectl get storageclass`"
	case apierrors.IsNotFound(err), err != nil && strings.HasSuffix(said, "not found"):
		o.Cause += ", which does not exist"
		o.Remedy = "create that StorageClass, or " + again + " with one of `kubectl get storageclass`"
	case class.Provisioner == volume.NotSupportedProvisioner:
		o.Cause += ", which makes none, and has no free one that fits"
		o.Remedy = "create a PersistentVolume of that class, with the PVC's access modes and at least its size"
	case awaitsPod(claim, class) && said == "":
		o.Cause, o.Remedy = "it gets its volume once a pod uses it, and none does", "mount it in a pod, or delete it"
		return o, true
	case class.Provisioner == names.Provisioner:
		o.Cause += said
		o.Remedy = advice{
			{`there is no node`, "add a node"},
			{`a directory cannot`, again + " without that, or with a StorageClass that can do it"},
			{`.`, "change the policy, webhook or quota that refuses its PersistentVolume"},
			{``, "wait"},
		}.on(said)
	default:
		o.Cause += said
		o.Remedy = strings.TrimSpace("check the provisioner "+class.Provisioner) + ": that it runs, and what its log says"
	}
	return o, false
}

func awaitsPod(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	return ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer &&
		claim.Annotations[volume.AnnSelectedNode] == ""
}
