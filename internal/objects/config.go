package objects

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// A Config names a ConfigMap or a Secret in some namespace.
type Config struct{ Kind, Name string }

// ConfigsOf returns those that a pod's containers read, and whether each is optional.
func ConfigsOf(spec *corev1.PodSpec) map[Config]bool {
	found := map[Config]bool{}
	add := func(c Config, optional *bool) {
		soFar, known := found[c]
		found[c] = ptr.Deref(optional, false) && (soFar || !known)
	}
	configMap := func(name string, optional *bool) { add(Config{"ConfigMap", name}, optional) }
	secret := func(name string, optional *bool) { add(Config{"Secret", name}, optional) }

	for _, v := range spec.Volumes {
		if v.ConfigMap != nil {
			configMap(v.ConfigMap.Name, v.ConfigMap.Optional)
		} else if v.Secret != nil {
			secret(v.Secret.SecretName, v.Secret.Optional)
		}
		for _, p := range ptr.Deref(v.Projected, corev1.ProjectedVolumeSource{}).Sources {
			if p.ConfigMap != nil {
				configMap(p.ConfigMap.Name, p.ConfigMap.Optional)
			} else if p.Secret != nil {
				secret(p.Secret.Name, p.Secret.Optional)
			}
		}
	}
	environment := func(c *corev1.Container) {
		for _, from := range c.EnvFrom {
			if from.ConfigMapRef != nil {
				configMap(from.ConfigMapRef.Name, from.ConfigMapRef.Optional)
			} else if from.SecretRef != nil {
				secret(from.SecretRef.Name, from.SecretRef.Optional)
			}
		}
		for _, env := range c.Env {
			if from := ptr.Deref(env.ValueFrom, corev1.EnvVarSource{}); from.ConfigMapKeyRef != nil {
				configMap(from.ConfigMapKeyRef.Name, from.ConfigMapKeyRef.Optional)
			} else if from.SecretKeyRef != nil {
				secret(from.SecretKeyRef.Name, from.SecretKeyRef.Optional)
			}
		}
	}
	for i := range spec.InitContainers {
		environment(&spec.InitContainers[i])
	}
	for i := range spec.Containers {
		environment(&spec.Containers[i])
	}
	for i := range spec.EphemeralContainers {
		environment((*corev1.Container)(&spec.EphemeralContainers[i].EphemeralContainerCommon))
	}
	return found
}
