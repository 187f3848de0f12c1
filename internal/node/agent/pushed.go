package agent

import (
	"context"
	"io"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

// Images implements nodeapi.Agent.
func (a *Agent) Images(ctx context.Context, call nodeapi.ImageCall, body io.Reader) (io.ReadCloser, error) {
	if a.opened.Images == nil {
		return nil, apierrors.NewBadRequest("a simulated node has no images")
	}
	return a.opened.Images(ctx, call, body)
}

// pushedImage returns the ID of the pushed image that a container is to run or mount, or "".
// A container that has run under a pushed name goes on with the image that it had.
func (r *round) pushedImage(c *container, wanted wantedImage) string {
	state := r.store.Durable()
	if !lookup.AnyPushed(state) {
		return ""
	}
	name, _ := imageapi.FullName(wanted.spec.Image) // one that is not valid has no tag
	tag := lookup.PushedTag(state, name)
	switch {
	case tag == nil:
		return ""
	case wanted.volume == "" && c.run != nil && c.run.Image == c.spec.Image && c.run.ImageKey != "":
		return c.run.ImageKey
	}
	return tag.ImageFor(r.pod)
}

// awaitPush has a pod that lacks an image woken when its name is pushed.
func (r *round) awaitPush(image string) {
	if name, err := imageapi.FullName(image); err == nil {
		_ = r.waitFor(lookup.TagKey(name), nil)
	}
}
