//go:build linux

package host_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/node/images"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

func isOriginal(dir string) bool {
	found, _ := filepath.Glob(dir + "/skeleton.gz")
	_, err := os.Stat(dir + "/config.json")
	return found != nil || err == nil
}

func tarOf(t testing.TB, l v1.Layer) (digest string, data []byte) {
	r, err := l.Uncompressed()
	check(t, err)
	data, err = io.ReadAll(r)
	check(t, err)
	return fmt.Sprintf("%x", sha256.Sum256(data)), data
}

func call(s *images.Store, c nodeapi.ImageCall, body []byte) ([]byte, error) {
	answer, err := s.Answer(context.Background(), c, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	return io.ReadAll(answer)
}

func gzipped(data []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(data)
	_ = w.Close()
	return packed.Bytes()
}

func upload(s *images.Store, digest string, offset int, piece []byte) error {
	_, err := call(s, nodeapi.ImageCall{Do: nodeapi.UploadLayer, Digests: []string{digest}, Offset: int64(offset)}, piece)
	return err
}

func unpack(s *images.Store, digest string) error {
	_, err := call(s, nodeapi.ImageCall{Do: nodeapi.UnpackLayer, Digests: []string{digest}}, nil)
	return err
}

func stockOf(t testing.TB, s *images.Store, digest string) (stock nodeapi.Stock) {
	answer, err := call(s, nodeapi.ImageCall{Do: nodeapi.TakeStock, Digests: []string{digest}}, nil)
	check(t, err)
	check(t, json.Unmarshal(answer, &stock))
	return stock
}

func wantTar(t testing.TB, s *images.Store, digest string, want []byte) {
	t.Helper()
	packed, err := call(s, nodeapi.ImageCall{Do: nodeapi.SendContent, Digests: []string{digest}}, nil)
	check(t, err)
	plain, err := gzip.NewReader(bytes.NewReader(packed))
	check(t, err)
	got, err := io.ReadAll(plain)
	check(t, err)
	if size := stockOf(t, s, digest).Whole[digest]; !bytes.Equal(got, want) || size != int64(len(want)) {
		t.Errorf("the store promises %d bytes and gives %d, which are not the %d that it got", size, len(got), len(want))
	}
}

func refused(t testing.TB, err error, why string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), why) {
		t.Errorf("got %v, want a refusal with %q", err, why)
	}
}

func noise(size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return strings.ReplaceAll(string(data), ">", "<") // which layer would take for a link
}

// FuzzPushedLayer holds that whatever tar a store accepts, it gives back byte for byte.
func FuzzPushedLayer(f *testing.F) {
	var seeds []string
	for _, entries := range [][]string{
		{},
		{"etc/ 755 0", "etc/a=one", "etc/empty=", "b->etc/a", "c=>etc/a", "/absolute=two", "./dotted=three"},
		{"etc/.wh.gone=", "etc/.wh..wh..opq=", "etc/.wh.full=text", strings.Repeat("long/", 60) + "näme=four"},
		{"twice=first", "twice=again"},
		{"swapped=first", "swapped->/dev/zero"},
		{"real/ 755 0", "link->/real", "link/through=five"},
	} {
		_, data := tarOf(f, layer(f, entries...))
		seeds = append(seeds, string(data), string(data)+"and what follows the end")
	}
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		s, digest := newStore(t), fmt.Sprintf("%x", sha256.Sum256(data))
		check(t, upload(s, digest, 0, gzipped(data)))
		if err := unpack(s, digest); err == nil {
			wantTar(t, s, digest, data)
		} else if slices.Contains(seeds, string(data)) {
			t.Error(err)
		}
	})
}

func TestAnUploadResumesAndIsChecked(t *testing.T) {
	s := newStore(t)
	digest, data := tarOf(t, layer(t, "big="+noise(1<<20)))
	refused(t, upload(s, digest, 10, gzipped(data[10:])), "does not have the start")
	refused(t, upload(s, "../"+digest[3:], 0, gzipped(data)), "not a SHA-256 digest")
	refused(t, upload(s, digest, 0, gzipped(data)[:600_000]), "unexpected EOF")
	arrived := int(stockOf(t, s, digest).Begun[digest])
	if arrived < 500_000 || arrived > 610_000 {
		t.Fatalf("of an upload that was cut at 600,000 bytes, %d count", arrived)
	}
	check(t, upload(s, digest, arrived, gzipped(bytes.Repeat([]byte{0}, len(data)-arrived))))
	refused(t, unpack(s, digest), "does not match its digest")
	if stock := stockOf(t, s, digest); len(stock.Whole)+len(stock.Begun) > 0 {
		t.Errorf("a damaged layer is kept: %v", stock)
	}
	check(t, upload(s, digest, 0, gzipped(data[:arrived])))
	check(t, upload(s, digest, arrived-100, gzipped(data[arrived-100:]))) // as when an answer was lost
	check(t, unpack(s, digest))
	check(t, unpack(s, digest))
	wantTar(t, s, digest, data)
}

func TestUploadsAreBounded(t *testing.T) {
	s := newStore(t)
	s.Reserve = 4 << 20 // of 10
	digest, data := tarOf(t, layer(t, "zeros="+string(make([]byte, 7<<20))))
	refused(t, upload(s, digest, 0, gzipped(data)), "no room")
	digest, data = tarOf(t, layer(t, "zeros="+string(make([]byte, 4<<20))))
	check(t, upload(s, digest, 0, gzipped(data)))
	refused(t, unpack(s, digest), "no room")
	if left, _ := filepath.Glob(s.Dir() + "/incoming/*/*.tar"); left != nil {
		t.Errorf("what did not fit is left: %v", left)
	}

	s, err := images.Open(t.TempDir())
	check(t, err)
	refused(t, upload(s, digest, 0, gzipped(make([]byte, imageapi.MaxPieceBytes+1))), "one upload 16 MiB")
	for i := 1; i < 256; i++ {
		check(t, upload(s, fmt.Sprintf("%064x", i), 0, gzipped(nil)))
	}
	refused(t, upload(s, fmt.Sprintf("%064x", 0), 0, gzipped(nil)), "256 layers of unfinished pushes")
	check(t, upload(s, digest, 0, gzipped(nil)))
}

func TestAPulledLayerNeedsNoPush(t *testing.T) {
	s, base := newStore(t), layer(t, "bin/ 755 0", "bin/sh="+noise(100_000))
	ref := newRegistry(t, nil) + "/base:v1"
	push(t, ref, image(t, base))
	_, err := s.Pull(t.Context(), "pod", ref, nil)
	check(t, err)
	digest, data := tarOf(t, base)
	wantTar(t, s, digest, data)
}

// The first release kept only a layer's files.
func TestALayerOfTheFirstReleaseIsPushedOnceAndItsFilesStay(t *testing.T) {
	s := newStore(t)
	check(t, exec.Command("tar", "-C", s.Dir(), "--xattrs", "--xattrs-include=*", "-xzf", "testdata/images1/store.tar.gz").Run())
	contents(t, s, "[note:v1] in 2")
	data, err := exec.Command("gzip", "-dc", "testdata/images1/layer.tar.gz").Output()
	check(t, err)
	digest := fmt.Sprintf("%x", sha256.Sum256(data))
	before, err := os.Stat(s.LayerDir(digest) + "/etc/note")
	check(t, err)
	if stock := stockOf(t, s, digest); len(stock.Whole) > 0 {
		t.Errorf("the store promises a layer that it cannot give: %v", stock)
	}
	check(t, upload(s, digest, 0, gzipped(data)))
	check(t, unpack(s, digest))
	wantTar(t, s, digest, data)
	if after, err := os.Stat(s.LayerDir(digest) + "/etc/note"); err != nil || !os.SameFile(before, after) {
		t.Errorf("the layer was replaced under its containers (%v)", err)
	}
}

func TestOriginalsGoWithTheirImages(t *testing.T) {
	from, to, top := newStore(t), newStore(t), layer(t, "app=right")
	pushed := load(t, from, "app:v1", layer(t, "base=1"), top)
	topDigest, _ := tarOf(t, top)
	lying := true
	to.Cluster = func(ctx context.Context, digest string) (io.ReadCloser, error) {
		if _, other := tarOf(t, layer(t, "app=wrong")); lying && digest == topDigest {
			return io.NopCloser(bytes.NewReader(gzipped(other))), nil
		}
		return from.Answer(ctx, nodeapi.ImageCall{Do: nodeapi.SendContent, Digests: []string{digest}}, nil)
	}
	const tag = "docker.io/library/app:v1"
	_, err := to.Fetch(t.Context(), "pod", tag, pushed.ID)
	refused(t, err, "does not match its digest")
	lying = false
	_, err = to.Fetch(t.Context(), "pod", tag, pushed.ID)
	check(t, err)

	count := func(want int) {
		t.Helper()
		_, err = call(to, nodeapi.ImageCall{Do: nodeapi.RetainImages}, nil)
		check(t, err)
		if dirs, _ := filepath.Glob(to.LayerDir("*")); len(dirs) != want {
			t.Errorf("the store has %d layers and originals, want %d", len(dirs), want)
		}
	}
	count(2 + 2 + 1) // while a pod has it
	check(t, to.Release("pod"))
	check(t, to.Remove(pushed.ID))
	count(0)
}
