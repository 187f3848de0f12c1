package nodeapi

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Shared returns the resources that every node reads in full, for its Service
// rules, tunnel, DNS, ingress and runtime.
func Shared() []string {
	return append([]string{
		kinds.Services.Resource(), kinds.EndpointSlices.Resource(), kinds.Nodes.Resource(), kinds.Namespaces.Resource(),
		kinds.Ingresses.Resource(), kinds.IngressClasses.Resource(), kinds.RuntimeClasses.Resource(), kinds.PushedImages.Resource(),
	}, gateway.Resources()...)
}

// Private returns the resources of which a node reads only what Uses gives it.
func Private() []string {
	return []string{
		kinds.Pods.Resource(), kinds.ConfigMaps.Resource(), kinds.Secrets.Resource(),
		kinds.PersistentVolumeClaims.Resource(), kinds.PersistentVolumes.Resource(),
	}
}

// Keys is a set of objects, which need not exist.
type Keys map[store.Key]bool

// Uses returns the private objects that a node may read: its pods, what they
// refer to, the volumes on its disk, and the edge's certificates and challenges.
func Uses(state store.Reader, name string) Keys {
	keys := Keys{}
	for pod := range kinds.Pods.Find(state, kinds.OnNode(name)) {
		keys.addPod(state, pod)
	}
	for volume := range kinds.PersistentVolumes.List(state, "") {
		if volume.Annotations[names.VolumeNode] == name {
			keys[kinds.PersistentVolumes.KeyOf(volume)] = true
		}
	}
	certificates := gateway.Secrets(state)
	for in := range kinds.Ingresses.List(state, "") {
		for _, t := range objects.IngressTLS(in) {
			if lookup.ServesIngress(state, in) {
				certificates = append(certificates, kinds.Secrets.Key(in.Namespace, t.SecretName))
			}
		}
	}
	for _, key := range certificates {
		// Naming a Secret as a certificate must not send a password to every node.
		if secret := kinds.Secrets.Get(state, key.Namespace, key.Name); secret != nil && secret.Data[corev1.TLSPrivateKeyKey] != nil {
			keys[key] = true
		}
	}
	for record := range lookup.Challenges(state) {
		keys[kinds.ConfigMaps.KeyOf(record)] = true
	}
	return keys
}

func (k Keys) addPod(state store.Reader, pod *corev1.Pod) {
	ns := pod.Namespace
	k[kinds.Pods.KeyOf(pod)] = true
	for _, ref := range pod.Spec.ImagePullSecrets {
		k[kinds.Secrets.Key(ns, ref.Name)] = true
	}
	for config := range objects.ConfigsOf(&pod.Spec) {
		if config.Kind == "Secret" {
			k[kinds.Secrets.Key(ns, config.Name)] = true
		} else {
			k[kinds.ConfigMaps.Key(ns, config.Name)] = true
		}
	}
	for _, claim := range objects.ClaimsOf(pod) {
		k.addClaim(state, ns, claim)
	}
}

// Projections returns the sources of all of a pod's projected volumes.
func Projections(pod *corev1.Pod) (sources []corev1.VolumeProjection) {
	for i := range pod.Spec.Volumes {
		if p := pod.Spec.Volumes[i].Projected; p != nil {
			sources = append(sources, p.Sources...)
		}
	}
	return sources
}

// addClaim adds a claim's volume only if that names the claim in turn, since
// anybody can write a volume's name in a claim.
func (k Keys) addClaim(state store.Reader, ns, name string) {
	k[kinds.PersistentVolumeClaims.Key(ns, name)] = true
	claim := kinds.PersistentVolumeClaims.Get(state, ns, name)
	if claim == nil {
		return
	}
	if volume := kinds.PersistentVolumes.Get(state, "", claim.Spec.VolumeName); volume != nil {
		if ref := volume.Spec.ClaimRef; ref != nil && ref.Namespace == ns && ref.Name == name {
			k[kinds.PersistentVolumes.KeyOf(volume)] = true
		}
	}
}
