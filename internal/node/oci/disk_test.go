//go:build linux

package oci

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestAllThatAContainerCanWriteIsMeasured(t *testing.T) {
	r, err := New(Config{Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	run, data := r.pod("p").runDir("main", 0), make([]byte, mebibyte)
	_, _ = rand.Read(data) // so that no file system compresses it
	for _, name := range []string{"upper/file", "0.log", messageFile} {
		path := filepath.Join(run, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, data, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	if use := r.PodDisk(t.Context(), "p"); use.Total/mebibyte != 3 || use.Containers["main"] != use.Total {
		t.Errorf("the pod has %+v, want 3 MiB", use)
	}
}
