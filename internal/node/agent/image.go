package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// findImage sets c.image if the node has the image, and otherwise pulls it when that is due.
func (r *round) findImage(c *container) {
	name := c.spec.Image
	if c.imageOf != name {
		c.image, c.imageOf = nil, name
		if c.trouble != nil {
			c.trouble.pull = backOff{}
		}
	}
	if c.slept() && c.run.ImageKey != "" { // It goes on with the image that it had, and needs no registry.
		c.image = &runtime.Image{Key: c.run.ImageKey, ID: c.run.ImageID}
	}
	if c.image == nil {
		r.seek(c, wantedImage{spec: c.spec})
	}
}

// wantedImage is an image that a container needs: its own, or that of a volume.
type wantedImage struct {
	// spec has its name and pull policy.
	spec   *corev1.Container
	volume string
}

func (w wantedImage) String() string {
	if w.volume != "" {
		return objects.VolumeImage(w.spec.Image, w.volume)
	}
	return fmt.Sprintf("image %q", w.spec.Image)
}

// seek calls gotImage if the node has an image, and otherwise pulls it when that is due.
func (r *round) seek(c *container, wanted wantedImage) {
	name, policy := wanted.spec.Image, wanted.spec.ImagePullPolicy
	request := runtime.ImageRequest{Pod: r.pod, Container: wanted.spec, Pushed: r.pushedImage(c, wanted)}
	for _, ref := range r.pod.Spec.ImagePullSecrets {
		if secret := lookUp(r, kinds.Secrets, r.pod.Namespace, ref.Name); secret != nil {
			request.Secrets = append(request.Secrets, secret)
		}
	}
	if image, ok := r.runtime.FindImage(request); ok {
		r.gotImage(c, wanted, image)
		r.event(c, corev1.EventTypeNormal, "Pulled", fmt.Sprintf("Container image %q already present on machine", name))
		return
	}
	r.awaitPush(name)
	if policy == corev1.PullNever && request.Pushed == "" {
		message := fmt.Sprintf("Container %s is not present with pull policy of Never", wanted)
		if c.trouble == nil || c.trouble.waiting == nil {
			r.event(c, corev1.EventTypeWarning, "ErrImageNeverPull", message)
		}
		c.wait("ErrImageNeverPull", message)
		return
	}
	if t := c.trouble; t != nil && slices.Equal(t.pullSecrets, request.Secrets) && t.pushed == request.Pushed && !r.due(t.pull.until) {
		// The error shows for a moment, and then that it is being waited out.
		if w := t.waiting; w.Reason == "ErrImagePull" && r.due(t.pull.until.Add(time.Second-t.pull.delay)) {
			message := fmt.Sprintf("Back-off pulling image %q", name)
			r.event(c, corev1.EventTypeNormal, "BackOff", message)
			c.wait("ImagePullBackOff", message+": ErrImagePull: "+w.Message)
		}
		return
	}
	r.pull(c, wanted, request)
}

func (r *round) pull(c *container, wanted wantedImage, request runtime.ImageRequest) {
	a, name, began := r.Agent, wanted.spec.Image, r.now
	r.event(c, corev1.EventTypeNormal, "Pulling", fmt.Sprintf("Pulling image %q", name))
	c.pulling = true
	r.spawnStart(func(ctx context.Context) func(*round) {
		image, err := a.runtime.PullImage(ctx, request)
		cancelled := ctx.Err() != nil
		return func(r *round) {
			c.pulling = false
			switch {
			case cancelled:
			case err == nil:
				r.gotImage(c, wanted, image)
				r.event(c, corev1.EventTypeNormal, "Pulled", fmt.Sprintf("Successfully pulled image %q in %v. Image size: %d bytes.",
					name, r.now.Sub(began).Round(time.Millisecond), image.Size))
			default:
				reason := "ErrImagePull"
				if errors.Is(err, runtime.ErrInvalidImageName) {
					reason = "InvalidImageName"
				}
				message := err.Error()
				if wanted.volume != "" {
					message = wanted.String() + ": " + message
				}
				c.wait(reason, message)
				c.trouble.pull.fail(r.now, firstBackOff)
				c.trouble.pullSecrets, c.trouble.pushed = request.Secrets, request.Pushed
				r.event(c, corev1.EventTypeWarning, "Failed", fmt.Sprintf("Failed to pull image %q: %v", name, err))
			}
		}
	})
}
