package podspec

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds/fill"
)

// dropGated clears the fields whose feature gates are off by default upstream.
func dropGated(s *corev1.PodSpec) {
	s.SchedulingGroup, s.EvictionResponders = nil, nil
	for c := range Containers(s) {
		dropGatedInContainer(c)
	}
	for i := range s.Volumes {
		dropGatedInVolume(&s.Volumes[i].VolumeSource)
	}
}

func dropGatedInContainer(c *corev1.Container) {
	for i := range c.VolumeMounts {
		if c.VolumeMounts[i].BindMountOptions != nil {
			c.VolumeMounts[i].BindMountOptions = nil
		}
	}
	for _, p := range probes(c) {
		if p != nil && p.HTTPGet != nil {
			fill.Drop(&p.HTTPGet.Protocol)
		}
		if p != nil && p.GRPC != nil {
			fill.Drop(&p.GRPC.Mode)
		}
	}
	for _, h := range hooks(c) {
		if h != nil && h.HTTPGet != nil {
			fill.Drop(&h.HTTPGet.Protocol)
		}
	}
	if l := c.Lifecycle; l != nil && l.StopSignal != nil {
		l.StopSignal = nil
		if *l == (corev1.Lifecycle{}) {
			fill.Drop(&c.Lifecycle)
		}
	}
}

func dropGatedInVolume(v *corev1.VolumeSource) {
	if v.EmptyDir != nil {
		fill.Drop(&v.EmptyDir.Mode)
	}
	if v.Secret != nil {
		fill.Drop(&v.Secret.DefaultUser)
		dropKeyOwners(v.Secret.Items)
	}
	if v.ConfigMap != nil {
		fill.Drop(&v.ConfigMap.DefaultUser)
		dropKeyOwners(v.ConfigMap.Items)
	}
	if v.DownwardAPI != nil {
		fill.Drop(&v.DownwardAPI.DefaultUser)
		dropFileOwners(v.DownwardAPI.Items)
	}
	if v.Projected == nil {
		return
	}
	fill.Drop(&v.Projected.DefaultUser)
	for _, s := range v.Projected.Sources {
		if s.Secret != nil {
			dropKeyOwners(s.Secret.Items)
		}
		if s.ConfigMap != nil {
			dropKeyOwners(s.ConfigMap.Items)
		}
		if s.DownwardAPI != nil {
			dropFileOwners(s.DownwardAPI.Items)
		}
		if s.ServiceAccountToken != nil {
			fill.Drop(&s.ServiceAccountToken.User)
		}
		if s.ClusterTrustBundle != nil {
			fill.Drop(&s.ClusterTrustBundle.User)
		}
		if s.PodCertificate != nil {
			fill.Drop(&s.PodCertificate.User)
		}
	}
}

func dropKeyOwners(keys []corev1.KeyToPath) {
	for i := range keys {
		fill.Drop(&keys[i].User)
	}
}

func dropFileOwners(files []corev1.DownwardAPIVolumeFile) {
	for i := range files {
		fill.Drop(&files[i].User)
	}
}
