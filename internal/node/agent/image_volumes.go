package agent

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// findVolumeImages returns the images of the image volumes that a container mounts, by volume.
// If one has yet to be pulled, the container waits as it would for its own.
func (r *round) findVolumeImages(c *container) (images map[string]runtime.Image, complete bool) {
	for i := range r.pod.Spec.Volumes {
		v := &r.pod.Spec.Volumes[i]
		if v.Image == nil || !slices.ContainsFunc(c.spec.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == v.Name }) {
			continue
		}
		if r.volumeImage(v.Name) == nil {
			spec := &corev1.Container{Name: c.spec.Name, Image: v.Image.Reference, ImagePullPolicy: v.Image.PullPolicy}
			r.seek(c, wantedImage{spec: spec, volume: v.Name})
		}
		image := r.volumeImage(v.Name)
		if image == nil {
			return nil, false
		}
		if images == nil {
			images = map[string]runtime.Image{}
		}
		images[v.Name] = *image
	}
	return images, true
}

// volumeImage returns what an image volume stands for, or nil if that is still open. It is settled
// once for the pod, so all its containers see the same files, through every restart of theirs or the agent's.
func (r *round) volumeImage(volume string) *runtime.Image {
	for _, run := range r.sandbox.Runs {
		if image, mounted := run.Volumes[volume]; mounted {
			return &image
		}
	}
	return r.setUp().images[volume]
}

// gotImage keeps an image that a container was waiting for.
func (r *round) gotImage(c *container, wanted wantedImage, image runtime.Image) {
	if c.trouble != nil {
		c.trouble.pull = backOff{} // The next image has not failed.
	}
	if wanted.volume == "" {
		c.image = &image
		return
	}
	s := r.setUp()
	if s.images == nil {
		s.images = map[string]*runtime.Image{}
	}
	s.images[wanted.volume] = &image
}
