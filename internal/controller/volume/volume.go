// Package volume binds claims to persistent volumes, provisions the volumes of
// the built-in class, reclaims them, and keeps both from being deleted in use.
//
// A provisioned volume is a directory on the node of the first pod to claim it.
// This package only writes the objects: the node makes the directory when it
// first mounts it, and erases it when the volume is deleted. Once a container has
// had it, the volume is marked as used, and the node never makes it again. On a node
// with no storage, such as a simulated one, there is nothing behind the volume.
package volume

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	helper "k8s.io/component-helpers/storage/volume"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	claimProtection = "kubernetes.io/pvc-protection"
	isDefaultClass  = "storageclass.kubernetes.io/is-default-class"
)

// DefaultClass returns the StorageClass that a new cluster has.
func DefaultClass() *storagev1.StorageClass {
	return &storagev1.StorageClass{
		ObjectMeta:           metav1.ObjectMeta{Name: "standard", Annotations: map[string]string{isDefaultClass: "true"}},
		Provisioner:          names.Provisioner,
		ReclaimPolicy:        new(corev1.PersistentVolumeReclaimDelete),
		VolumeBindingMode:    new(storagev1.VolumeBindingWaitForFirstConsumer),
		AllowVolumeExpansion: new(true),
	}
}

// New returns the controller. Its keys are claims, volumes, and pods with ephemeral volumes.
func New() controller.Controller {
	return controller.Controller{
		Name:      "persistent-volume",
		User:      "system:serviceaccount:kube-system:persistent-volume-binder",
		Component: "persistentvolume-controller",
		Plan:      Plan,
		Watches: []controller.Watch{
			controller.OnEither(kinds.PersistentVolumeClaims, func(w controller.Waker, claim *corev1.PersistentVolumeClaim) {
				w.Add(kinds.PersistentVolumeClaims.KeyOf(claim))
				w.AddOwner(kinds.Pods.Resource(), claim)
				if name := claim.Spec.VolumeName; name != "" {
					w.Add(kinds.PersistentVolumes.Key("", name))
				}
			}),
			controller.OnEither(kinds.PersistentVolumes, func(w controller.Waker, volume *corev1.PersistentVolume) {
				w.Add(kinds.PersistentVolumes.KeyOf(volume))
				if ref := volume.Spec.ClaimRef; ref != nil {
					w.Add(kinds.PersistentVolumeClaims.Key(ref.Namespace, ref.Name))
				} else {
					wakeUnbound(w)
				}
			}),
			controller.OnEither(kinds.StorageClasses, func(w controller.Waker, _ *storagev1.StorageClass) { wakeUnbound(w) }),
			controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
				if old == nil {
					wakeUnbound(w)
				} else if node == nil {
					w.AddAll(kinds.PersistentVolumes.Resource(), "")
				}
			}),
			controller.On(kinds.Pods, wakeForPod),
		},
	}
}

func wakeUnbound(w controller.Waker) {
	for claim := range kinds.PersistentVolumeClaims.List(w, "") {
		if claim.Status.Phase != corev1.ClaimBound {
			w.Add(kinds.PersistentVolumeClaims.KeyOf(claim))
		}
	}
}

func wakeForPod(w controller.Waker, old, pod *corev1.Pod) {
	if pod == nil {
		pod = old
	} else if old != nil && holdsClaims(old) == holdsClaims(pod) && slices.Equal(mountedClaims(old), mountedClaims(pod)) {
		return
	}
	for _, v := range pod.Spec.Volumes {
		if name := objects.ClaimOf(pod, &v); name != "" {
			w.Add(kinds.PersistentVolumeClaims.Key(pod.Namespace, name))
		}
		if v.Ephemeral != nil {
			w.Add(kinds.Pods.KeyOf(pod))
		}
	}
}

// Plan returns the next step for a claim, a volume or a pod.
func Plan(state controller.State, key store.Key) []controller.Action {
	switch obj := state.Get(key).(type) {
	case *corev1.PersistentVolumeClaim:
		return planClaim(state, obj)
	case *corev1.PersistentVolume:
		return planVolume(state, obj)
	case *corev1.Pod:
		return planEphemeral(state, obj)
	}
	return nil
}

func planVolume(state controller.State, volume *corev1.PersistentVolume) []controller.Action {
	phase := volumePhase(state, volume)
	switch {
	case phase != volume.Status.Phase:
		return step(controller.UpdateStatus(volume, func(v *corev1.PersistentVolume) {
			v.Status = corev1.PersistentVolumeStatus{Phase: phase}
		}))
	case phase == corev1.VolumeBound:
	case volume.DeletionTimestamp != nil:
		done := []string{objects.VolumeProtection}
		if kinds.Nodes.Get(state, "", volume.Annotations[names.VolumeNode]) == nil {
			done = append(done, names.DirectoryFinalizer) // the directory has left with its node
		}
		return release(volume, done...)
	case phase == corev1.VolumeReleased && provisioned(volume) &&
		volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete:
		return step(controller.Delete(volume).IfUnchanged())
	}
	return nil
}

func volumePhase(state controller.State, volume *corev1.PersistentVolume) corev1.PersistentVolumePhase {
	ref := volume.Spec.ClaimRef
	if ref == nil || ref.UID == "" {
		return corev1.VolumeAvailable
	}
	claim := kinds.PersistentVolumeClaims.Get(state, ref.Namespace, ref.Name)
	switch {
	case claim != nil && claim.UID == ref.UID && (claim.Spec.VolumeName == "" || claim.Spec.VolumeName == volume.Name):
		return corev1.VolumeBound
	case volume.Status.Phase == corev1.VolumeFailed: // its provisioner has said so
		return corev1.VolumeFailed
	}
	return corev1.VolumeReleased
}

// provisioned reports whether this package made a volume.
func provisioned(volume *corev1.PersistentVolume) bool {
	return volume.Annotations[helper.AnnDynamicallyProvisioned] == names.Provisioner
}

// release removes those of the finalizers that obj has.
func release[T kinds.Object](obj T, finalizers ...string) []controller.Action {
	done := func(f string) bool { return slices.Contains(finalizers, f) }
	if !slices.ContainsFunc(obj.GetFinalizers(), done) {
		return nil
	}
	return step(controller.Update(obj, func(obj T) { obj.SetFinalizers(slices.DeleteFunc(obj.GetFinalizers(), done)) }))
}

func step(actions ...controller.Action) []controller.Action { return actions }

// holdsClaims reports whether a pod has a node, and its node has not yet let go of it.
func holdsClaims(pod *corev1.Pod) bool {
	grace := pod.DeletionGracePeriodSeconds
	return pod.Spec.NodeName != "" && (grace == nil || *grace > 0)
}

// consumer returns a pod that holds a claim, or nil.
func consumer(state store.Reader, claim *corev1.PersistentVolumeClaim) *corev1.Pod {
	for pod := range kinds.Pods.List(state, claim.Namespace) {
		if holdsClaims(pod) && slices.Contains(objects.ClaimsOf(pod), claim.Name) {
			return pod
		}
	}
	return nil
}

// planEphemeral creates the claims of a pod's ephemeral volumes, which the pod owns.
func planEphemeral(state controller.State, pod *corev1.Pod) (actions []controller.Action) {
	for _, v := range pod.Spec.Volumes {
		if v.Ephemeral == nil || pod.DeletionTimestamp != nil ||
			kinds.PersistentVolumeClaims.Get(state, pod.Namespace, objects.ClaimOf(pod, &v)) != nil {
			continue
		}
		template := v.Ephemeral.VolumeClaimTemplate.DeepCopy()
		actions = append(actions, controller.Create(&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: pod.Namespace, Name: objects.ClaimOf(pod, &v), Labels: template.Labels, Annotations: template.Annotations,
				OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))},
			},
			Spec: template.Spec,
		}).Else(controller.Warning(pod, "FailedBinding", "ephemeral volume: ")))
	}
	return actions
}
