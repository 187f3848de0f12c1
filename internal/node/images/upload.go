//go:build linux

package images

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

const (
	// uploadFile, in the work of a pushed layer, is as much of its tar as has arrived.
	uploadFile = "upload.tar"
	maxUploads = 256
)

var (
	errNoRoom   = errors.New("the disk has no room for the image, beyond its reserve")
	errOffset   = errors.New("the node does not have the start of the layer")
	errTooLarge = fmt.Errorf("a layer may have %d GiB, and one upload %d MiB", imageapi.MaxLayerBytes>>30, imageapi.MaxPieceBytes>>20)
)

// roomFor fails if so many bytes more would leave less free than the reserve.
func (s *Store) roomFor(size int64) error {
	free, err := filesystem.FreeBytes(s.dir)
	if err == nil && free-s.Reserve < size {
		return errNoRoom
	}
	return err
}

func (s *Store) uploadPath(digest string) string {
	return filepath.Join(s.dir, "incoming", pushPrefix+digest, uploadFile)
}

// beginUpload starts or joins the work on a pushed layer.
func (s *Store) beginUpload(digest string) (*work, error) {
	uploads := func() []string {
		other := func(name string) bool { return !strings.HasPrefix(name, pushPrefix) || name == pushPrefix+digest }
		return slices.DeleteFunc(namesIn(filepath.Join(s.dir, "incoming")), other)
	}
	if len(uploads()) >= maxUploads {
		s.sweep(0)
	}
	if len(uploads()) >= maxUploads {
		return nil, fmt.Errorf("the node has %d layers of unfinished pushes, and drops each an hour after its last use", maxUploads)
	}
	w, err := s.begin(pushPrefix + digest)
	if err != nil {
		return nil, err
	}
	if err := w.keep([]string{digest}); err != nil {
		w.end()
		return nil, err
	}
	return w, nil
}

// upload writes a gzipped piece of a layer's tar. Whatever arrives of it counts. Two
// pushes of one layer write the same bytes in the same places, so they need no lock.
func (s *Store) upload(digest string, offset int64, piece io.Reader) error {
	if offset > imageapi.MaxLayerBytes {
		return errTooLarge
	}
	w, err := s.beginUpload(digest)
	if err != nil {
		return err
	}
	defer w.end()
	f, err := os.OpenFile(s.uploadPath(digest), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || offset < 0 || offset > info.Size() {
		return errOffset
	}
	plain, err := gzip.NewReader(piece)
	if err != nil {
		return err
	}
	const step = 256 << 10
	for out, written := io.NewOffsetWriter(f, offset), int64(0); written <= imageapi.MaxPieceBytes; written += step {
		if err := s.roomFor(step); err != nil {
			return errors.Join(err, os.Remove(f.Name())) // It would keep the node at the edge of eviction.
		}
		n, err := io.CopyN(out, plain, step)
		if errors.Is(err, io.EOF) && written+n <= imageapi.MaxPieceBytes {
			return f.Close()
		} else if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	return errTooLarge
}

// unpackUpload turns an upload into a layer that the store can pass on. It drops one that is not the layer.
func (s *Store) unpackUpload(ctx context.Context, digest string) error {
	w, err := s.beginUpload(digest)
	if err != nil {
		return err
	}
	defer w.end()
	w.guarded = true
	unlock, err := s.lockLayer(ctx, digest)
	if err != nil {
		return err
	}
	defer unlock()
	path := s.uploadPath(digest)
	if _, ok := s.tarSize(digest); !ok {
		err = w.unpackFile(ctx, digest, path)
	}
	if ctx.Err() == nil { // After a cut, the client asks again.
		_ = os.Remove(path)
	}
	return err
}

func (w *work) unpackFile(ctx context.Context, digest, path string) error {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return errOffset
	} else if err != nil {
		return err
	}
	defer f.Close()
	if err := w.unpackTar(ctx, digest, f); err != nil {
		return err
	}
	if _, ok := w.tarSize(digest); ok {
		return nil
	}
	size, err := f.Seek(0, io.SeekCurrent)
	if err := errors.Join(err, w.roomFor(size)); err != nil {
		return err
	}
	return w.writeOriginal(digest, wholeFile, func(out io.Writer) error {
		packer := gzip.NewWriter(out)
		_, err := io.Copy(packer, io.NewSectionReader(f, 0, size))
		return errors.Join(err, packer.Close())
	})
}
