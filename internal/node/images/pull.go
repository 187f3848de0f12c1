//go:build linux

package images

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Pull fetches an image from its registry, trying each of keys that is for it
// and then none. The image stays until owner is released.
func (s *Store) Pull(ctx context.Context, owner, ref string, keys Keyring) (image Image, err error) {
	r, err := parse(ref)
	if err != nil {
		return Image{}, err
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.ResponseHeaderTimeout = time.Minute
	defer transport.CloseIdleConnections()
	err = s.receive(func() (first error) {
		for _, credential := range append(keys.For(ref), Credential{}) {
			if image, err = s.pull(ctx, owner, r, credential, transport); err == nil {
				return nil
			}
			if first == nil {
				first = err
			}
		}
		return first
	})
	if err != nil {
		err = fmt.Errorf("failed to pull and unpack image %q: %w", canonical(r), err)
		if images, _ := s.List(); slices.ContainsFunc(images, func(i Image) bool { return i.Loaded && slices.Contains(i.Names, canonical(r)) }) {
			err = fmt.Errorf("%w (to use the loaded image of that name, set imagePullPolicy to IfNotPresent)", err)
		}
	}
	return image, err
}

func (s *Store) pull(ctx context.Context, owner string, r name.Reference, credential Credential, transport http.RoundTripper) (Image, error) {
	auth, private := authn.Anonymous, credential != Credential{}
	if private {
		auth = authn.FromConfig(authn.AuthConfig{Username: credential.Username, Password: credential.Password})
	}
	found, err := remote.Get(r, remote.WithContext(ctx), remote.WithAuth(auth), remote.WithTransport(transport), remote.WithUserAgent("wherry"))
	if err != nil {
		return Image{}, err
	}
	var source v1.Image
	if found.MediaType.IsIndex() {
		var index v1.ImageIndex
		if index, err = found.ImageIndex(); err == nil {
			source, err = forThisMachine(index, 0)
		}
	} else {
		source, err = found.Image()
	}
	if err != nil {
		return Image{}, err
	}
	image, err := s.unpack(ctx, source)
	if err != nil {
		return Image{}, err
	}
	image.Names = slices.Compact([]string{canonical(r), repository(r) + "@" + found.Digest.String()})
	if private {
		image.Credentials = []string{credential.fingerprint()}
	}
	return image, s.edit(func(images []Image) ([]Image, error) { return add(images, image), s.hold(owner, image.ID) })
}

// forThisMachine chooses from an index, which is nested depth deep in others.
// Of several variants it takes the first, which by custom asks least of the processor.
func forThisMachine(index v1.ImageIndex, depth int) (v1.Image, error) {
	manifest, err := index.IndexManifest()
	if err != nil {
		return nil, err
	}
	for _, m := range manifest.Manifests {
		if p := m.Platform; p == nil || p.OS == "linux" && p.Architecture == runtime.GOARCH {
			return openEntry(index, m, depth+1)
		}
	}
	return nil, errors.New("no match for platform linux/" + runtime.GOARCH + " in the image index")
}

// openEntry returns the image that an entry of an index stands for.
func openEntry(index v1.ImageIndex, entry v1.Descriptor, depth int) (v1.Image, error) {
	const maxDepth = 4
	if !entry.MediaType.IsIndex() {
		return index.Image(entry.Digest)
	}
	if depth > maxDepth {
		return nil, errors.New("the image's indexes are nested too deep")
	}
	inner, err := index.ImageIndex(entry.Digest)
	if err != nil {
		return nil, err
	}
	return forThisMachine(inner, depth)
}
