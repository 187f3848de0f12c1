//go:build linux

package images

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	archive "github.com/moby/go-archive"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

const (
	maxLayers      = imageapi.MaxLayers
	parallelLayers = 3
	layerAttempts  = 3
)

// receive runs a function that brings images in, and then clears up after it.
func (s *Store) receive(bring func() error) error {
	s.Collect()
	err := bring()
	s.sweep(keepUnfinished)
	s.Collect()
	return err
}

// layerSource is the part of a v1.Layer that unpacking needs.
type layerSource interface {
	Uncompressed() (io.ReadCloser, error)
}

// describe reads an image's configuration, and lists its layers without fetching them.
func (s *Store) describe(source v1.Image) (Image, []v1.Layer, error) {
	raw, err := source.RawConfigFile()
	if err != nil {
		return Image{}, nil, err
	}
	file, err := source.ConfigFile()
	if err != nil {
		return Image{}, nil, err
	}
	image, err := s.describeConfig(raw, file)
	if err != nil {
		return Image{}, nil, err
	}
	layers, err := source.Layers()
	if err == nil && len(layers) != len(image.Layers) {
		err = fmt.Errorf("the image has %d layers and its configuration lists %d; they must agree", len(layers), len(image.Layers))
	}
	return image, layers, err
}

func (s *Store) describeConfig(raw []byte, file *v1.ConfigFile) (Image, error) {
	if err := s.platforms.Check(file); err != nil {
		return Image{}, err
	}
	if n := len(file.RootFS.DiffIDs); n > maxLayers {
		return Image{}, fmt.Errorf("the image has %d layers, and they must be at most %d", n, maxLayers)
	}
	c := file.Config
	image := Image{
		ID: fmt.Sprintf("%x", sha256.Sum256(raw)), Added: time.Now(), raw: raw,
		Config: Config{Entrypoint: c.Entrypoint, Cmd: c.Cmd, Env: c.Env, User: c.User, WorkingDir: c.WorkingDir, StopSignal: c.StopSignal},
	}
	for _, digest := range file.RootFS.DiffIDs {
		if digest.Algorithm != "sha256" {
			return Image{}, errors.New("the image has a layer without a SHA-256 digest")
		}
		image.Layers = append(image.Layers, digest.Hex)
	}
	return image, nil
}

func sources(layers []v1.Layer) (all []layerSource) {
	for _, layer := range layers {
		all = append(all, layer)
	}
	return all
}

// unpack stores the layers and the configuration of an image, and returns the layers' size.
func (w *work) unpack(ctx context.Context, image Image, layers []layerSource) (size int64, err error) {
	if err := w.keep(append([]string{image.ID}, image.Layers...)); err != nil {
		return 0, err
	}
	if known, err := w.Get(image.ID); err == nil {
		return known.Size, w.keepOriginal(image.ID, configFile, image.raw)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLayers)
	for i, layer := range layers {
		group.Go(func() error { return w.ensureLayer(ctx, image.Layers[i], layer) })
	}
	if err := group.Wait(); err != nil {
		return 0, err
	}
	for _, layer := range image.Layers {
		size += treeSize(w.LayerDir(layer))
	}
	return size, w.keepOriginal(image.ID, configFile, image.raw)
}

// lockLayer has those who unpack one layer take turns.
func (s *Store) lockLayer(ctx context.Context, digest string) (unlock func(), err error) {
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
			return nil, ctx.Err()
		}
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.unpacking, digest)
		close(mine)
	}, nil
}

// ensureLayer unpacks a layer unless it is here.
func (w *work) ensureLayer(ctx context.Context, digest string, layer layerSource) error {
	unlock, err := w.lockLayer(ctx, digest)
	if err != nil {
		return err
	}
	defer unlock()
	for attempt := 0; ; attempt++ {
		if _, missing := os.Lstat(w.LayerDir(digest)); missing == nil {
			return nil
		}
		full := errors.Is(err, unix.ENOSPC) || errors.Is(err, errNoRoom)
		if attempt == layerAttempts || ctx.Err() != nil || full || errors.Is(err, errStalled) {
			return fmt.Errorf("layer %.12s: %w", digest, errors.Join(err, ctx.Err()))
		}
		var stream io.ReadCloser
		if stream, err = layer.Uncompressed(); err == nil {
			err = w.unpackTar(ctx, digest, stream)
			_ = stream.Close()
		}
	}
}

// unpackTar stores a layer with its skeleton. One that is here already only gains the skeleton.
func (w *work) unpackTar(ctx context.Context, digest string, stream io.Reader) error {
	dir, err := os.MkdirTemp(w.dir, "layer")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	skeleton, err := os.CreateTemp(w.dir, "skeleton")
	if err != nil {
		return err
	}
	defer func() { _, _ = skeleton.Close(), os.Remove(skeleton.Name()) }()
	admit := func(size int64) error {
		if w.guarded && ctx.Err() == nil {
			return w.roomFor(size)
		}
		return ctx.Err()
	}
	hash := sha256.New()
	tar := piped(func(out io.Writer) error {
		return dissect(bufio.NewReader(stream), io.MultiWriter(out, hash), skeleton, admit)
	})
	defer tar.Close()
	// Unpack resolves every name and link inside dir.
	options := &archive.TarOptions{WhiteoutFormat: archive.OverlayWhiteoutFormat, BestEffortXattrs: true}
	if err := archive.Unpack(tar, dir, options); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, tar); err != nil {
		return err
	}
	if hex.EncodeToString(hash.Sum(nil)) != digest {
		return errors.New("its content does not match its digest")
	}
	markImplied(dir)
	// Once the layer has its name it is trusted, also after a power cut.
	if err := errors.Join(os.Chmod(dir, 0o755), os.MkdirAll(w.original(digest, ""), 0o700), filesystem.SyncAll(dir)); err != nil {
		return err
	}
	if err := os.Rename(skeleton.Name(), w.original(digest, skeletonFile)); err != nil {
		return err
	}
	if err := os.Rename(dir, w.LayerDir(digest)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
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
	known.Pushed = append(without(known.Pushed, image.Pushed...), image.Pushed...)
	known.Loaded = known.Loaded || image.Loaded
	if len(image.Credentials) == 0 {
		known.Credentials = nil
	} else if len(known.Credentials) > 0 {
		known.Credentials = append(without(known.Credentials, image.Credentials...), image.Credentials...)
	}
	return images
}
