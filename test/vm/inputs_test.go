//go:build vm

package vm

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

const (
	root = "../.."
	// released is the commit from which an upgrade must work.
	released = "02fa4fc"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// output returns a command's trimmed output. An error quotes its standard error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", cmd.Args[len(cmd.Args)-1], err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// onHost runs a shell script on this machine, with args as $1 and so on.
func onHost(t *testing.T, script string, args ...string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

// cached returns a path in the cache, which create fills if nothing is there.
func cached(t *testing.T, name string, create func(path string)) string {
	dir, err := os.UserCacheDir()
	check(t, err)
	path := filepath.Join(dir, "wherry-test-vm", name)
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	if _, err := os.Stat(path); err != nil {
		t.Log("making", path)
		create(path)
	}
	return path
}

// machineImage returns the directory that make-image fills. A change to that script makes a new one.
func machineImage(t *testing.T) string {
	script, err := os.ReadFile("make-image")
	check(t, err)
	return cached(t, fmt.Sprintf("image-%.6x", sha256.Sum256(script)), func(path string) { onHost(t, `./make-image "$1"`, path) })
}

// buildPackage builds the source in a directory, and packs it with that directory's own packaging.
func buildPackage(t *testing.T, source, version, path string) {
	onHost(t, `cd "$1"
		CGO_ENABLED=0 go build -tags=grpcnotrace -ldflags='-s -w' -o "$4/wherry" ./cmd/wherry
		package=$(COMPRESSION=none packaging/make-deb "$4/wherry" amd64 "$2" "$4")
		mv "$package" "$3"`, source, version, path, t.TempDir())
}

// makeInputs writes the disk that the machine mounts at /mnt. It holds released.deb,
// current.deb, and shell.tar with the image shell:v1, in which /bin/sh is busybox.
func makeInputs(t *testing.T, image, path string) {
	dir := t.TempDir()
	buildPackage(t, root, "v2.0.0", filepath.Join(dir, "current.deb"))
	old := cached(t, released+".deb", func(path string) {
		source := t.TempDir()
		onHost(t, `git -C "$1" archive -o "$3/source.tar" "$2" && tar -C "$3" -xf "$3/source.tar"`, root, released, source)
		buildPackage(t, source, "v1.0.0", path)
	})
	shell := imagefile.Image{Name: "shell:v1", Config: v1.Config{Entrypoint: []string{"/bin/sh", "-c"}}}
	check(t, imagefile.Create(filepath.Join(dir, "shell.tar"), imagefile.Files{"/bin/sh": filepath.Join(image, "busybox")}, shell))
	onHost(t, `cp "$1" "$2/released.deb" && mkfs.ext4 -q -O ^has_journal -d "$2" "$3" 256M`, old, dir, path)
}
