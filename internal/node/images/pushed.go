//go:build linux

package images

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
)

// A pushed image has no tag in a store, since what a tag stands for is up to the cluster, and differs
// between revisions. Pods ask for it by its ID. A name made of that keeps it in the index.
func pushedName(tag, id string) string { return imageapi.Repository(tag) + "@sha256:" + id }

// Fetch gets a pushed image from the cluster's other nodes. The image stays until owner is released.
func (s *Store) Fetch(ctx context.Context, owner, tag, id string) (Image, error) {
	from, err := s.Cluster(ctx, id)
	if err != nil {
		return Image{}, err
	}
	defer from.Close()
	config, err := readGzipped(from, imageapi.MaxConfigBytes)
	if err != nil {
		return Image{}, err
	}
	if fmt.Sprintf("%x", sha256.Sum256(config)) != id {
		return Image{}, errors.New("its configuration does not match its digest")
	}
	return s.install(ctx, owner, tag, config)
}

func readGzipped(r io.Reader, limit int64) ([]byte, error) {
	plain, err := gzip.NewReader(r)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(plain, limit))
}

// install adds a pushed image, and fetches the layers that are not here. owner may be empty.
func (s *Store) install(ctx context.Context, owner, tag string, config []byte) (Image, error) {
	file, err := v1.ParseConfigFile(bytes.NewReader(config))
	if err != nil {
		return Image{}, err
	}
	image, err := s.describeConfig(config, file)
	if err != nil {
		return Image{}, err
	}
	var layers []layerSource
	for _, digest := range image.Layers {
		layers = append(layers, clusterLayer{ctx, s, digest})
	}
	defer s.sweep(keepUnfinished)
	w, err := s.begin(pullPrefix + image.ID)
	if err != nil {
		return Image{}, err
	}
	defer w.end()
	w.guarded = true
	if err := w.keep(image.Layers); err != nil { // first, since a pulled base image may be collected
		return Image{}, err
	}
	s.Collect()
	if image.Size, err = w.unpack(ctx, image, layers); err != nil {
		return Image{}, err
	}
	image.Names, image.Pushed, image.Loaded = []string{pushedName(tag, image.ID)}, []string{tag}, true
	return image, s.edit(func(images []Image) ([]Image, error) {
		if owner == "" {
			return add(images, image), nil
		}
		return add(images, image), s.hold(owner, image.ID)
	})
}

// clusterLayer is a layer on another node.
type clusterLayer struct {
	ctx    context.Context
	store  *Store
	digest string
}

func (l clusterLayer) Uncompressed() (io.ReadCloser, error) {
	body, err := l.store.Cluster(l.ctx, l.digest)
	if err != nil {
		return nil, err
	}
	plain, err := gzip.NewReader(body)
	if err != nil {
		return nil, errors.Join(err, body.Close())
	}
	return struct {
		io.Reader
		io.Closer
	}{io.LimitReader(plain, imageapi.MaxLayerBytes), body}, nil
}

// retain removes the pushed images that are not among tags, which has those of each ID.
// One that a pod uses goes later, and one that was also pulled or loaded stays as that.
func (s *Store) retain(tags map[string][]string) error {
	defer s.sweep(keepUnfinished)
	return s.edit(func(images []Image) ([]Image, error) {
		for i := range images {
			image := &images[i]
			if len(image.Pushed) == 0 {
				continue
			}
			image.Pushed = tags[image.ID]
			if len(image.Pushed) == 0 {
				image.Names = slices.DeleteFunc(image.Names, func(name string) bool { return strings.HasSuffix(name, ":"+image.ID) })
				image.Loaded = len(image.Names) > 0
			}
		}
		return images, nil
	})
}

// HasPushed reports whether any image has come by a push.
func (s *Store) HasPushed() bool {
	images, _ := s.List()
	return slices.ContainsFunc(images, func(i Image) bool { return len(i.Pushed) > 0 })
}

// Rows returns the names to show for an image: its tags, or else its digests.
func (i Image) Rows() (rows []imageapi.Row) {
	show := func(source string, names ...string) {
		for _, name := range names {
			rows = append(rows, imageapi.Row{Name: name, ID: i.ID, Size: i.Size, Source: source, Added: i.Added})
		}
	}
	source := imageapi.Pulled
	if i.Loaded {
		source = imageapi.Loaded
	}
	show(imageapi.Pushed, i.Pushed...)
	show(source, slices.DeleteFunc(slices.Clone(i.Names), func(name string) bool { return !isTag(name) })...)
	if rows == nil {
		show(source, i.Names...)
	}
	if rows == nil {
		show(source, "<none>")
	}
	return rows
}
