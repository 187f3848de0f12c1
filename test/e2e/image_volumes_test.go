//go:build linux

package e2e

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"runtime"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// dataImage returns the archive of an image with nothing to run. Each layer is a list of PATH=TEXT, PATH>LINK or PATH.
func (s *space) dataImage(repository string, layers ...string) string {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH})
	s.check(err)
	for _, entries := range layers {
		var packed bytes.Buffer
		w := tar.NewWriter(&packed)
		for _, entry := range strings.Fields(entries) {
			path, text, _ := strings.Cut(entry, "=")
			header := &tar.Header{Name: path, Mode: 0o644, Size: int64(len(text))}
			if path, target, isLink := strings.Cut(entry, ">"); isLink {
				header = &tar.Header{Name: path, Typeflag: tar.TypeSymlink, Linkname: target}
			}
			s.check(w.WriteHeader(header))
			_, err := io.WriteString(w, text)
			s.check(err)
		}
		s.check(w.Close())
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
		s.check(err)
		image, err = mutate.AppendLayers(image, layer)
		s.check(err)
	}
	ref, err := name.NewTag(repository + ":v1")
	s.check(err)
	path := s.TempDir() + "/image.tar"
	s.check(tarball.WriteToFile(path, ref, image))
	return path
}

func imageVolumes(s *space) {
	wherry := s.onDataDir
	const volume = `volumes: [{name: v, image: {reference: "site:v1", pullPolicy: Never}},
  {name: unused, image: {reference: "missing:v1"}}]` + "\n"
	s.create("p", volume+`securityContext: {runAsUser: 1000, fsGroup: 1000}
containers: [{volumeMounts: [{name: v, mountPath: /v}, {name: v, mountPath: /pages, subPath: www},
  {name: v, mountPath: /one, subPath: www/a}]}]`)
	s.contains(s.await("p", "Pending ErrImageNeverPull").Status.ContainerStatuses[0].State.Waiting.Message, `"site:v1" of volume "v"`)
	wherry("image", "load", s.dataImage("site", "www/a=old www/gone=x out>/etc", "www/a=new www/.wh.gone"))
	s.await("p", "Running ready")
	s.same(s.exec("p", "ls /v/*", "ls /pages/*", "cat /one"), "/v/out /v/www", "/pages/a", "new")

	s.create("root", volume+`containers: [{securityContext: {privileged: true},
  volumeMounts: [{name: v, mountPath: /v, readOnly: false}]}]`)
	s.await("root", "Running ready")
	s.contains(s.try("", "exec", "root", "--", "/app", "append", "/v/www/a", "more"), "read-only file system")
	s.remove("root")
	for subPath, why := range map[string]string{"out": "leads outside", "absent": "does not exist"} {
		s.contains(s.refused(subPath, volume+"containers: [{volumeMounts: [{name: v, mountPath: /v, subPath: "+subPath+"}]}]"), why)
		s.remove(subPath)
	}

	s.contains(wherry("image", "remove", "site:v1"), "a pod uses the image")
	uid := string(s.pod("p").UID)
	s.remove("p")
	s.same(wherry("image", "remove", "site:v1"), "Removed site:v1")
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	if s.check(err); strings.Contains(string(mounts), uid) {
		s.Errorf("the pod has left mounts:\n%s", mounts)
	}

	wherry("image", "load", s.dataImage("blank"))
	s.same(s.output("blank", `volumes: [{name: v, image: {reference: "blank:v1"}}]
containers: [{args: [do, ls /v/*, mode /v], volumeMounts: [{name: v, mountPath: /v}]}]`), "drwxr-xr-x")
}

func pushedImageVolumes(s *space) {
	const spec = `volumes: [{name: v, image: {reference: "model:v1", pullPolicy: Never}}]
containers: [{args: [do, cat /v/weights, echo, await /tmp-stop], volumeMounts: [{name: v, mountPath: /v}]}]`
	s.create("p", spec)
	s.await("p", "Pending ErrImageNeverPull")
	s.cluster.remotely("image", "push", s.dataImage("model", "weights=first"))
	s.awaitLog("p", "first")

	s.cluster.remotely("image", "push", s.dataImage("model", "weights=second"))
	s.create("q", spec)
	s.awaitLog("q", "second")
	s.try("", "exec", "p", "--", "/app", "append", "/tmp-stop") // which ends the container, and perhaps this command
	s.becomes(func() string { return s.kubectl("get", "pod", "p", "-o", "jsonpath={..restartCount} {..started}") }, "1 true")
	s.same(s.exec("p", "cat /v/weights"), "first")

	if pruned := s.cluster.remotely("image", "prune"); strings.Contains(pruned, "model") {
		s.Errorf("a name that only volumes use was pruned: %s", pruned)
	}
}
