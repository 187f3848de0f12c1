//go:build linux

package images

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	archive "github.com/moby/go-archive"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	maxLayers      = 127 // what Docker can build, and what fits a mount's options
	parallelLayers = 3
	layerAttempts  = 3
)

// receive runs a function that brings images in, and then clears up after it.
func (s *Store) receive(bring func() error) error {
	s.Collect()
	unlock, err := s.lock("layers.lock", unix.LOCK_SH)
	if err != nil {
		return err
	}
	err = bring()
	unlock()
	s.sweep()
	s.Collect()
	return err
}

// unpack stores the layers of an image, and describes it.
func (s *Store) unpack(ctx context.Context, source v1.Image) (Image, error) {
	raw, err := source.RawConfigFile()
	if err != nil {
		return Image{}, err
	}
	file, err := source.ConfigFile()
	if err != nil {
		return Image{}, err
	}
	if file.OS != "" && file.OS != "linux" || file.Architecture != "" && file.Architecture != runtime.GOARCH {
		return Image{}, fmt.Errorf("the image is for %q, and this machine is linux/%s", file.OS+"/"+file.Architecture, runtime.GOARCH)
	}
	layers, err := source.Layers()
	if err != nil {
		return Image{}, err
	}
	digests := file.RootFS.DiffIDs
	if len(layers) != len(digests) || len(layers) > maxLayers {
		return Image{}, fmt.Errorf("the image has %d layers and its configuration lists %d; they must agree, and be at most %d", len(layers), len(digests), maxLayers)
	}
	c := file.Config
	image := Image{
		ID: fmt.Sprintf("%x", sha256.Sum256(raw)), Added: time.Now(),
		Config: Config{Entrypoint: c.Entrypoint, Cmd: c.Cmd, Env: c.Env, User: c.User, WorkingDir: c.WorkingDir, StopSignal: c.StopSignal},
	}
	for _, digest := range digests {
		if digest.Algorithm != "sha256" {
			return Image{}, errors.New("the image has a layer without a SHA-256 digest")
		}
		image.Layers = append(image.Layers, digest.Hex)
	}
	if known, err := s.Get(image.ID); err == nil {
		image.Size = known.Size
		return image, nil
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLayers)
	for i, layer := range layers {
		group.Go(func() error { return s.ensureLayer(ctx, image.Layers[i], layer) })
	}
	if err := group.Wait(); err != nil {
		return Image{}, err
	}
	for _, layer := range image.Layers {
		image.Size += treeSize(s.LayerDir(layer))
	}
	return image, nil
}

// ensureLayer unpacks a layer unless it is here. Pods that pull at once take turns.
func (s *Store) ensureLayer(ctx context.Context, digest string, layer v1.Layer) (err error) {
	mine := make(chan struct{})
	for {
		s.mu.Lock()
		other, busy := s.unpacking[digest]
		if !busy {
			s.unpacking[digest] = mine
		}
		s.mu.Unlock()
		if !busy {
			break
		}
		select {
		case <-other:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.unpacking, digest)
		close(mine)
	}()
	for attempt := 0; ; attempt++ {
		if _, missing := os.Lstat(s.LayerDir(digest)); missing == nil {
			return nil
		}
		if attempt == layerAttempts || ctx.Err() != nil || errors.Is(err, unix.ENOSPC) {
			return fmt.Errorf("layer %.12s: %w", digest, errors.Join(err, ctx.Err()))
		}
		err = s.unpackLayer(digest, layer)
	}
}

func (s *Store) unpackLayer(digest string, layer v1.Layer) error {
	dir, err := os.MkdirTemp(filepath.Join(s.dir, "incoming"), "layer")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	stream, err := layer.Uncompressed()
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	hash := sha256.New()
	hashed := io.TeeReader(stream, hash)
	// Unpack resolves every name and link inside dir.
	if err := archive.Unpack(hashed, dir, &archive.TarOptions{WhiteoutFormat: archive.OverlayWhiteoutFormat, BestEffortXattrs: true}); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, hashed); err != nil {
		return err
	}
	if hex.EncodeToString(hash.Sum(nil)) != digest {
		return errors.New("its content does not match its digest")
	}
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer func() { _ = d.Close() }()
	// Once the layer has its name it is trusted, also after a power cut.
	if err := errors.Join(d.Chmod(0o755), unix.Syncfs(int(d.Fd()))); err != nil {
		return err
	}
	return os.Rename(dir, s.LayerDir(digest))
}

func treeSize(dir string) (size int64) {
	_ = filepath.WalkDir(dir, func(_ string, e fs.DirEntry, err error) error {
		if err == nil && e.Type().IsRegular() {
			if info, err := e.Info(); err == nil {
				size += info.Size()
			}
		}
		return nil
	})
	return size
}

// add records an unpacked image, which takes its names from any image that had them.
func add(images []Image, image Image) []Image {
	i := slices.IndexFunc(images, func(i Image) bool { return i.ID == image.ID })
	for j := range images {
		if j != i {
			images[j].Names = without(images[j].Names, image.Names...)
		}
	}
	if i < 0 {
		return append(images, image)
	}
	known := &images[i]
	known.Names = append(without(known.Names, image.Names...), image.Names...)
	known.Loaded = known.Loaded || image.Loaded
	if len(image.Credentials) == 0 {
		known.Credentials = nil
	} else if len(known.Credentials) > 0 {
		known.Credentials = append(without(known.Credentials, image.Credentials...), image.Credentials...)
	}
	return images
}
