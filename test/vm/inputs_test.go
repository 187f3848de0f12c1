//go:build vm

package vm

import (
	"bytes"
	"crypto/sha256"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

const root = "../.."

var release = flag.String("release", "", "the directory with the latest release's binary and packaging")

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

// pack makes a package of a binary, with the packaging in a directory.
func pack(t *testing.T, binary, dir, version, path string) {
	onHost(t, `package=$(COMPRESSION=none "$2/packaging/make-deb" "$1" amd64 "$3" "$5")
		mv "$package" "$4"`, binary, dir, version, path, t.TempDir())
}

// makeInputs writes the disk that the machine mounts at /mnt. It holds released.deb,
// current.deb, and shell.tar with the image shell:v1, in which /bin/sh is busybox.
func makeInputs(t *testing.T, image, path string) {
	dir, current := t.TempDir(), filepath.Join(t.TempDir(), "wherry")
	pack(t, filepath.Join(*release, "wherry"), *release, "v1.0.0", filepath.Join(dir, "released.deb"))
	onHost(t, `CGO_ENABLED=0 go build -tags=grpcnotrace -ldflags='-s -w' -o "$2" "$1/cmd/wherry"`, root, current)
	pack(t, current, root, "v2.0.0", filepath.Join(dir, "current.deb"))
	shell := imagefile.Image{Name: "shell:v1", Config: v1.Config{Entrypoint: []string{"/bin/sh", "-c"}}}
	check(t, imagefile.Create(filepath.Join(dir, "shell.tar"), imagefile.Files{"/bin/sh": filepath.Join(image, "busybox")}, shell))
	onHost(t, `mkfs.ext4 -q -O ^has_journal -d "$1" "$2" 256M`, dir, path)
}
