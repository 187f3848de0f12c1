//go:build linux

package images

import (
	"archive/tar"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

// Another node checks a layer against its digest, and so does whoever loads a saved image. Packing
// the unpacked files again would give another digest, and keeping the tar would double the disk. So
// a layer has a skeleton: its tar without the contents of the files, which the directory has.
//
// What it takes to give a layer or a configuration back byte for byte is its original. That is a
// directory among the layers, so that whatever keeps or copies layers can do the same for it.
const (
	skeletonFile = "skeleton.gz"
	// wholeFile is there instead for a pushed tar that unpacking loses a part of, as when it has a name twice.
	wholeFile = "whole.gz"
	// sizeFile has the length of the tar, once the original has been seen to match the digest.
	sizeFile   = "size"
	configFile = "config.json"
)

// originalName is that of the directory with the original of a layer or a configuration.
func originalName(digest string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte("original "+digest)))
}

func (s *Store) original(digest, file string) string {
	return filepath.Join(s.LayerDir(originalName(digest)), file)
}

// writeOriginal puts a file in an original, whole or not at all.
func (s *Store) writeOriginal(digest, file string, fill func(io.Writer) error) error {
	if err := os.MkdirAll(s.original(digest, ""), 0o700); err != nil {
		return err
	}
	return atomicfile.Fill(s.original(digest, file), fill)
}

func (s *Store) keepOriginal(digest, file string, content []byte) error {
	if _, missing := os.Lstat(s.original(digest, file)); missing == nil {
		return nil
	}
	return s.writeOriginal(digest, file, func(w io.Writer) error { _, err := w.Write(content); return err })
}

// unpackedAsIs reports whether an entry's bytes in the tar become a file's.
func unpackedAsIs(h *tar.Header) bool {
	for key := range h.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return false
		}
	}
	return h.Typeflag == tar.TypeReg && h.Size > 0 && !strings.HasPrefix(path.Base(h.Name), ".wh.")
}

// tee is an io.TeeReader whose ends can change. A tar.Reader never reads ahead, so they can between its calls.
type tee struct {
	from io.Reader
	to   io.Writer
}

func (t *tee) Read(p []byte) (int, error) { return io.TeeReader(t.from, t.to).Read(p) }

// dissect copies a tar to whole, and writes its skeleton. It asks admit before the content of each entry.
func dissect(layer io.Reader, whole, skeleton io.Writer, admit func(size int64) error) error {
	packer, _ := gzip.NewWriterLevel(skeleton, gzip.BestSpeed) // the level is valid
	both := io.MultiWriter(whole, packer)
	stream := &tee{layer, both}
	for entries := tar.NewReader(stream); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if err := admit(header.Size); err != nil {
			return err
		}
		if unpackedAsIs(header) {
			stream.to = whole
			if _, err := io.Copy(io.Discard, entries); err != nil {
				return err
			}
			stream.to = both
		}
	}
	if _, err := io.Copy(io.Discard, stream); err != nil { // what follows the last entry counts in the digest
		return err
	}
	return packer.Close()
}

// assemble reverses dissect, given the directory into which the tar was unpacked.
func assemble(out io.Writer, skeleton io.Reader, dir string) error {
	files, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer files.Close()
	stream := &tee{skeleton, out}
	for entries := tar.NewReader(stream); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			_, err := io.Copy(out, skeleton)
			return err
		} else if err != nil {
			return err
		}
		if !unpackedAsIs(header) {
			continue
		}
		content, err := openRegular(files, header.Name)
		if err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, err)
		}
		stream.from = content
		_, err = io.Copy(io.Discard, entries)
		if err := errors.Join(err, content.Close()); err != nil {
			return err
		}
		stream.from = skeleton
	}
}

// openRegular opens a file of a layer. A later entry may have put a link or a device in its place, which it does not touch.
func openRegular(layer *os.File, name string) (*os.File, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	fd, err := unix.Openat2(int(layer.Fd()), name, how)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, errors.New("it is no longer a file")
	}
	return os.Open(filesystem.PathOf(fd))
}

// writeTar writes a layer as it came, if its original is right.
func (s *Store) writeTar(out io.Writer, digest string) error {
	f, err := os.Open(s.original(digest, wholeFile))
	whole := err == nil
	if !whole {
		if f, err = os.Open(s.original(digest, skeletonFile)); err != nil {
			return err
		}
	}
	defer f.Close()
	plain, err := gzip.NewReader(f)
	if err != nil {
		return err
	}
	if whole {
		_, err := io.Copy(out, plain)
		return err
	}
	return assemble(out, plain, s.LayerDir(digest))
}

// tarSize returns the length of a layer's tar, if the store can give that back. The first call reads the whole layer.
func (s *Store) tarSize(digest string) (size int64, ok bool) {
	if _, err := os.Lstat(s.LayerDir(digest)); err != nil {
		return 0, false
	}
	if size, checked := s.checkedSize(digest); checked {
		return size, true
	}
	hash, count := sha256.New(), new(counter)
	if s.writeTar(io.MultiWriter(hash, count), digest) != nil || hex.EncodeToString(hash.Sum(nil)) != digest {
		return 0, false
	}
	_ = s.keepOriginal(digest, sizeFile, strconv.AppendInt(nil, int64(*count), 10)) // without it, the next call reads it again
	return int64(*count), true
}

func (s *Store) checkedSize(digest string) (size int64, checked bool) {
	text, _ := os.ReadFile(s.original(digest, sizeFile))
	size, err := strconv.ParseInt(string(text), 10, 64)
	return size, err == nil
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}
