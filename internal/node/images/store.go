//go:build linux

// Package images keeps a node's container images. Each layer is unpacked once,
// ready for overlayfs, and shared by the images that have it.
//
// The server and the image commands may use one store at the same time:
//
//	index.json       the images; replaced whole, under index.lock
//	layers/DIGEST    an unpacked layer, which appears only when complete
//	layers/OTHER     the original of a layer or a configuration; see originalName
//	parents/ID       the directories that an image's layers imply and do not list
//	holds/OWNER/ID   an image that a pod uses, and that cannot be removed
//	incoming/NAME    a pull, a load or an upload, and the layers that it needs; see work
//	layers.lock      held briefly: by a sweep to choose its garbage, and shared by work to announce itself
package images

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/base/imagearchive"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

const indexFile = "index.json"

// ErrInvalidName marks a name that is not an image reference.
var ErrInvalidName = errors.New("invalid reference format")

// errNoImage marks a name that the store does not have.
var errNoImage = errors.New("there is no image")

// Image is an image in a store.
type Image struct {
	// ID is the digest of the configuration, in hexadecimal.
	ID string
	// Names are full references, by tag or by digest.
	Names []string
	// Layers are the digests of the uncompressed layers, lowest first.
	Layers []string
	Size   int64
	Config Config
	Added  time.Time
	// Loaded means that it came from a file or by a push, so no pull may be able to replace it.
	Loaded bool `json:",omitempty"`
	// Pushed has the tags under which it was pushed to the cluster. They are for people to read; see pushedName.
	Pushed []string `json:",omitempty"`
	// Credentials, unless it is empty, holds the fingerprints of the credentials
	// that have pulled the image. A pod needs one of them to use it without a pull.
	Credentials []string `json:",omitempty"`

	raw []byte // the configuration, while the image is on its way in
}

// Config is how an image says that it should be run.
type Config struct {
	Entrypoint, Cmd, Env         []string
	User, WorkingDir, StopSignal string
}

// Reference returns the image's name by digest in the repository of ref, or else its ID.
func (i Image) Reference(ref string) string {
	if r, err := parse(ref); err == nil {
		if _, byDigest := r.(name.Digest); byDigest {
			return canonical(r)
		}
		for _, n := range slices.Backward(i.Names) {
			if strings.HasPrefix(n, repository(r)+"@") {
				return n
			}
		}
	}
	return "sha256:" + i.ID
}

func parse(ref string) (name.Reference, error) {
	r, err := name.ParseReference(ref)
	if err != nil {
		return nil, fmt.Errorf("%w: %q", ErrInvalidName, ref)
	}
	return r, nil
}

func repository(r name.Reference) string {
	registry := r.Context().RegistryStr()
	if registry == name.DefaultRegistry {
		registry = "docker.io"
	}
	return registry + "/" + r.Context().RepositoryStr()
}

func canonical(r name.Reference) string {
	if _, byDigest := r.(name.Digest); byDigest {
		return repository(r) + "@" + r.Identifier()
	}
	return repository(r) + ":" + r.Identifier()
}

// Store is a directory of images. It is safe for concurrent use.
type Store struct {
	// StallTimeout is how long a download may get nothing before it is resumed.
	StallTimeout time.Duration
	// Reserve is how many bytes of the disk a pushed image must leave free.
	Reserve int64
	// Cluster is nodeapi.ImageSource.OpenContent. Only a node's store needs it.
	Cluster func(ctx context.Context, digest string) (io.ReadCloser, error)

	dir       string
	platforms imagearchive.Platforms

	collecting sync.Mutex

	mu        sync.Mutex
	unpacking map[string]chan struct{} // by layer; closed when the attempt is over
}

// Open opens the store in dir, which it creates if need be.
func Open(dir string) (*Store, error) {
	for _, sub := range []string{"layers", "holds", "incoming"} {
		if err := os.MkdirAll(filepath.Join(dir, sub), 0o700); err != nil {
			return nil, err
		}
	}
	return &Store{StallTimeout: 30 * time.Second, dir: dir, platforms: thisMachine(), unpacking: map[string]chan struct{}{}}, nil
}

func thisMachine() imagearchive.Platforms {
	var kernel unix.Utsname
	_ = unix.Uname(&kernel)
	return imagearchive.PlatformsOf(runtime.GOARCH, unix.ByteSliceToString(kernel.Machine[:]))
}

// Dir returns the store's directory, into which a file is renamed whenever the images change.
func (s *Store) Dir() string { return s.dir }

// LayerDir returns the directory of an unpacked layer.
func (s *Store) LayerDir(layer string) string { return filepath.Join(s.dir, "layers", layer) }

// List returns the images, oldest first.
func (s *Store) List() ([]Image, error) {
	path := filepath.Join(s.dir, indexFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var images []Image
	if err == nil {
		err = json.Unmarshal(data, &images)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return images, nil
}

// Get returns the image with an ID.
func (s *Store) Get(id string) (Image, error) {
	images, err := s.List()
	if i := slices.IndexFunc(images, func(i Image) bool { return i.ID == id }); i >= 0 {
		return images[i], nil
	}
	return Image{}, errors.Join(fmt.Errorf("image %.12s is gone", id), err)
}

func indexOf(images []Image, ref string) int {
	r, err := parse(ref)
	return slices.IndexFunc(images, func(i Image) bool {
		return ref == "sha256:"+i.ID || err == nil && slices.Contains(i.Names, canonical(r))
	})
}

// UseID returns the image with an ID, if it is here. The image then stays until owner is released.
func (s *Store) UseID(owner, id string) (Image, bool) {
	return s.use(owner, "sha256:"+id, func(Image) bool { return true })
}

// Use returns the image that ref names, if it is here and is public or was
// pulled with one of keys. The image then stays until owner is released.
func (s *Store) Use(owner, ref string, keys Keyring) (Image, bool) {
	return s.use(owner, ref, func(image Image) bool {
		return len(image.Credentials) == 0 ||
			slices.ContainsFunc(keys.For(ref), func(c Credential) bool { return slices.Contains(image.Credentials, c.fingerprint()) })
	})
}

func (s *Store) use(owner, ref string, allowed func(Image) bool) (Image, bool) {
	unlock, err := s.lock("index.lock", unix.LOCK_SH)
	if err != nil {
		return Image{}, false
	}
	defer unlock()
	images, _ := s.List()
	i := indexOf(images, ref)
	if i < 0 || !allowed(images[i]) {
		return Image{}, false
	}
	err = s.hold(owner, images[i].ID)
	return images[i], err == nil
}

func (s *Store) hold(owner, id string) error {
	return os.MkdirAll(filepath.Join(s.dir, "holds", owner, id), 0o700)
}

func (s *Store) held(id string) bool {
	return slices.ContainsFunc(s.Owners(), func(owner string) bool {
		_, err := os.Lstat(filepath.Join(s.dir, "holds", owner, id))
		return err == nil
	})
}

// Owners returns those that hold images.
func (s *Store) Owners() []string { return namesIn(filepath.Join(s.dir, "holds")) }

// Release ends an owner's use of images.
func (s *Store) Release(owner string) error {
	return os.RemoveAll(filepath.Join(s.dir, "holds", owner))
}

// Remove removes a name, and the image with its last tag. Given an ID, or its
// first twelve digits or more, it removes the image with all its names.
func (s *Store) Remove(ref string) error {
	defer s.sweep(keepUnfinished)
	return s.edit(func(images []Image) ([]Image, error) {
		i := indexOf(images, ref)
		if r, err := parse(ref); i >= 0 && err == nil && slices.Contains(images[i].Names, canonical(r)) {
			images[i].Names = without(images[i].Names, canonical(r))
			if slices.ContainsFunc(images[i].Names, isTag) || len(images[i].Pushed) > 0 && len(images[i].Names) > 0 {
				return images, nil
			}
		}
		if id := strings.TrimPrefix(ref, "sha256:"); i < 0 && len(id) >= 12 {
			i = slices.IndexFunc(images, func(i Image) bool { return strings.HasPrefix(i.ID, id) })
		}
		switch {
		case i < 0:
			return nil, fmt.Errorf("%w %q", errNoImage, ref)
		case s.held(images[i].ID):
			return nil, fmt.Errorf("a pod uses the image %q: delete the pod first", ref)
		}
		return slices.Delete(images, i, i+1), nil
	})
}

// isTag reports whether one of an image's names is a tag, and not a digest.
func isTag(name string) bool { return !strings.Contains(name, "@") }

func without(list []string, unwanted ...string) []string {
	return slices.DeleteFunc(list, func(s string) bool { return slices.Contains(unwanted, s) })
}

// edit replaces the index. Images that are left with no name and no user go.
func (s *Store) edit(change func([]Image) ([]Image, error)) error {
	unlock, err := s.lock("index.lock", unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer unlock()
	images, err := s.List()
	if err != nil {
		return err
	}
	before, _ := json.Marshal(images)
	if images, err = change(images); err != nil {
		return err
	}
	images = slices.DeleteFunc(images, func(i Image) bool { return len(i.Names) == 0 && !s.held(i.ID) })
	after, err := json.Marshal(images)
	if err != nil || string(after) == string(before) {
		return err
	}
	if err := atomicfile.Write(filepath.Join(s.dir, indexFile), after); err != nil {
		return err
	}
	return filesystem.SyncDir(s.dir)
}

func (s *Store) lock(file string, how int) (unlock func(), err error) {
	f, err := os.OpenFile(filepath.Join(s.dir, file), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return flock(f, how)
}

// flock locks f, and closes it when it fails or unlocks.
func flock(f *os.File, how int) (unlock func(), err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	return func() {
		_ = unix.Flock(int(f.Fd()), unix.LOCK_UN) // a child between fork and exec has the file open too
		_ = f.Close()
	}, nil
}
