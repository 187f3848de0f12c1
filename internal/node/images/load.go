//go:build linux

package images

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/moby/go-archive/compression"
)

// entry is an image in an archive.
type entry struct {
	image  v1.Image
	names  []string
	digest string // of its manifest or index, if the archive has that
}

// Load adds all the images in an archive, or none. The archive is what docker
// save writes, or an OCI layout, and may be compressed. With a name that is not
// empty, the archive must hold one image, which gets that name alone.
func (s *Store) Load(ctx context.Context, archive io.Reader, as string) (loaded []Image, err error) {
	err = s.receive(func() error {
		dir, err := os.MkdirTemp(filepath.Join(s.dir, "incoming"), "load")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		entries, err := readArchive(archive, dir)
		if err != nil {
			return fmt.Errorf("not a whole image archive (make one with docker save): %w", err)
		}
		if as != "" && len(entries) != 1 {
			return fmt.Errorf("the archive has %d images, and one name is for one image", len(entries))
		}
		for _, e := range entries {
			if as != "" {
				e.names = []string{as}
			}
			image, err := s.loadEntry(ctx, e)
			if err != nil {
				return err
			}
			loaded = append(loaded, image)
		}
		return s.edit(func(images []Image) ([]Image, error) {
			for _, image := range loaded {
				images = add(images, image)
			}
			return images, nil
		})
	})
	if err != nil {
		return nil, err
	}
	return loaded, nil
}

func (s *Store) loadEntry(ctx context.Context, e entry) (Image, error) {
	if len(e.names) == 0 {
		return Image{}, errors.New("an image in the archive has no name: give it one with --name")
	}
	var names []string
	for _, n := range e.names {
		r, err := parse(n)
		if err != nil {
			return Image{}, err
		}
		if _, byDigest := r.(name.Digest); byDigest && r.Identifier() != e.digest {
			return Image{}, fmt.Errorf("the image named %q does not have that digest", n)
		}
		names = append(without(names, canonical(r)), canonical(r))
		if byDigest := repository(r) + "@" + e.digest; e.digest != "" {
			names = append(without(names, byDigest), byDigest)
		}
	}
	image, err := s.unpack(ctx, e.image)
	if err != nil {
		return Image{}, fmt.Errorf("%s: %w", names[0], err)
	}
	image.Names, image.Loaded = names, true
	return image, nil
}

// readArchive lists the images in an archive, which it keeps in dir.
func readArchive(archive io.Reader, dir string) ([]entry, error) {
	plain, err := compression.DecompressStream(archive)
	if err != nil {
		return nil, err
	}
	defer func() { _ = plain.Close() }()
	file := filepath.Join(dir, "archive.tar")
	if err := save(file, plain); err != nil {
		return nil, err
	}
	var entries []entry
	opener := func() (io.ReadCloser, error) { return os.Open(file) }
	manifest, notDocker := tarball.LoadManifest(opener)
	err = extract(file, dir, func(name string) bool {
		return notDocker != nil && (name == "index.json" || path.Dir(name) == "blobs/sha256")
	})
	if err == nil && notDocker == nil {
		entries, err = dockerEntries(opener, manifest)
	} else if err == nil {
		entries, err = layoutEntries(dir)
	}
	if err == nil && len(entries) == 0 {
		err = errors.New("it has no images")
	}
	return entries, err
}

func save(path string, content io.Reader) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}

func dockerEntries(opener tarball.Opener, manifest tarball.Manifest) ([]entry, error) {
	var entries []entry
	for _, m := range manifest {
		e := entry{names: m.RepoTags}
		var tag *name.Tag
		if len(manifest) > 1 {
			if len(m.RepoTags) == 0 {
				return nil, errors.New("one of its images has no tag")
			}
			t, err := name.NewTag(m.RepoTags[0])
			if err != nil {
				return nil, err
			}
			tag = &t
		}
		var err error
		if e.image, err = tarball.Image(opener, tag); err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

// extract checks that a tar file is whole, and copies the wanted files out.
func extract(file, dir string, wanted func(name string) bool) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	for in := tar.NewReader(f); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		name := path.Clean(header.Name)
		if header.Typeflag == tar.TypeReg && wanted(name) {
			if err := save(filepath.Join(dir, name), in); err != nil {
				return err
			}
		}
	}
}

func layoutEntries(dir string) ([]entry, error) {
	index, err := layout.ImageIndexFromPath(dir)
	if err != nil {
		return nil, errors.New("it has neither a manifest.json nor an index.json")
	}
	manifest, err := index.IndexManifest()
	if err != nil {
		return nil, err
	}
	var entries []entry
	for _, m := range manifest.Manifests {
		e := entry{digest: m.Digest.String()}
		// The standard annotation often holds a bare tag, which names no image.
		if n := cmp.Or(m.Annotations["io.containerd.image.name"], m.Annotations["org.opencontainers.image.ref.name"]); strings.ContainsAny(n, ":/") {
			e.names = []string{n}
		}
		if e.image, err = openEntry(index, m, 0); err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}
