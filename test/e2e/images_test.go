//go:build linux

package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

var imageCases = []func(*space){pulls, loadedImages, impliedParents, imageVolumes, pushedImageVolumes}

func (s *space) imageArchive(image, version string) string {
	path := s.TempDir() + "/image.tar"
	s.check(imagefile.Create(path, imagefile.Files{"/app": program(s, "app")},
		imagefile.Image{
			Name: image, Config: v1.Config{Entrypoint: []string{"/app", "env", "VERSION"}, Env: []string{"VERSION=" + version}},
		}))
	return path
}

func pulls(s *space) {
	var requests atomic.Int64
	inner := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		user, password, _ := r.BasicAuth()
		if user+":"+password != "me:sesame" && (r.URL.Path == "/v2/" || strings.HasPrefix(r.URL.Path, "/v2/private/")) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		inner.ServeHTTP(w, r)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()
	push := func(repository, version string) (digest string) {
		image, err := tarball.ImageFromPath(s.imageArchive("pushed:v1", version), nil)
		s.check(err)
		ref, err := name.ParseReference(host + "/" + repository)
		s.check(err)
		s.check(remote.Write(ref, image, remote.WithAuth(&authn.Basic{Username: "me", Password: "sesame"})))
		hash, err := image.Digest()
		s.check(err)
		return hash.String()
	}
	spec := func(image, policy string) string {
		return "containers: [{image: '" + host + "/" + image + "', imagePullPolicy: " + policy + "}]"
	}

	first := push("open:v1", "first")
	s.same(s.output("pulled", spec("open:v1", "IfNotPresent")), "VERSION=first")
	s.same(s.pod("pulled").Status.ContainerStatuses[0].ImageID, host+"/open@"+first)
	s.awaitEvents("pulled", "Pulling: Pulling image", "Pulled: Successfully pulled image")
	push("open:v1", "second")
	before := requests.Load()
	s.same(s.output("present", spec("open:v1", "IfNotPresent")), "VERSION=first")
	if requests.Load() != before {
		s.Error("the registry was asked for an image that is present")
	}
	s.same(s.output("always", spec("open:v1", "Always")), "VERSION=second")
	s.same(s.output("digest", spec("open@"+first, "Always")), "VERSION=first")

	push("private:v1", "private")
	s.create("denied", "restartPolicy: Never\nimagePullSecrets: [{name: login}]\n"+spec("private:v1", "IfNotPresent"))
	s.contains(s.await("denied", "Pending ImagePullBackOff").Status.ContainerStatuses[0].State.Waiting.Message, "401")
	s.kubectl("create", "secret", "docker-registry", "login", "--docker-server="+host, "--docker-username=me", "--docker-password=sesame")
	s.await("denied", "Succeeded Completed:0")
	s.create("stranger", spec("private:v1", "IfNotPresent")) // it is here now, but not for those who could not have pulled it
	s.await("stranger", "Pending ImagePullBackOff")
	s.remove("stranger")

	mounting := func(image, policy string) string {
		return "volumes: [{name: v, image: {reference: '" + host + "/" + image + "', pullPolicy: " + policy + "}}]\n" +
			"containers: [{args: [ls, /v/*], volumeMounts: [{name: v, mountPath: /v}]}]"
	}
	before = requests.Load()
	s.same(s.output("volume-present", mounting("open:v1", "IfNotPresent")), "/v/app")
	if requests.Load() != before {
		s.Error("the registry was asked for a volume's image that is present")
	}
	s.same(s.output("volume-always", mounting("open:v1", "Always")), "/v/app")
	s.awaitEvents("volume-always", "Pulling: Pulling image \""+host)
	s.create("volume-stranger", mounting("private:v1", "IfNotPresent"))
	stranger := s.await("volume-stranger", "Pending ImagePullBackOff")
	s.contains(stranger.Status.ContainerStatuses[0].State.Waiting.Message, `of volume "v"`, "401")
	s.awaitWhy("pod/volume-stranger", `image "`+host+`/private:v1" cannot be pulled`)
	s.remove("volume-stranger")
	s.same(s.output("volume-private", "imagePullSecrets: [{name: login}]\n"+mounting("private:v1", "Always")), "/v/app")

	s.create("invalid", `containers: [{image: "Not An Image"}]`)
	s.await("invalid", "Pending InvalidImageName")
}

func impliedParents(s *space) {
	image, err := tarball.ImageFromPath(s.imageArchive("base:v1", ""), nil)
	s.check(err)
	for _, header := range []*tar.Header{{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}, {Name: "tmp/x"}} {
		var packed bytes.Buffer
		w := tar.NewWriter(&packed)
		s.check(errors.Join(w.WriteHeader(header), w.Close()))
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
		s.check(err)
		image, err = mutate.AppendLayers(image, layer)
		s.check(err)
	}
	path := s.TempDir() + "/image.tar"
	s.check(tarball.WriteToFile(path, name.MustParseReference("parents:v1"), image))
	_, err = s.cluster.run("", program(s, "wherry"), "image", "load", path, "--data-dir", s.cluster.dataDir)
	s.check(err)
	s.same(s.output("p", `containers: [{image: "parents:v1", command: [/app, do, mode /tmp, ls /tmp/*]}]`), "dtrwxrwxrwx", "/tmp/x")
}

// onDataDir runs a command of wherry on the node's data directory, and returns its output or its error.
func (s *space) onDataDir(args ...string) string {
	out, err := s.cluster.run("", program(s, "wherry"), append(args, "--data-dir", s.cluster.dataDir)...)
	if err != nil {
		return err.Error()
	}
	return out
}

func loadedImages(s *space) {
	wherry := s.onDataDir
	s.create("p", `{restartPolicy: Never, containers: [{image: "late:v1", imagePullPolicy: Never}]}`)
	s.await("p", "Pending ErrImageNeverPull")

	archive := s.imageArchive("late:v1", "late")
	data, err := os.ReadFile(archive)
	s.check(err)
	s.contains(wherry("image", "load", textFile(s.T, string(data[:len(data)/2]))), "exit status 1", "not a whole image archive")
	if list := wherry("image", "list"); strings.Contains(list, "late") {
		s.Errorf("half an archive was loaded:\n%s", list)
	}

	s.same(wherry("image", "load", archive), "Loaded docker.io/library/late:v1")
	s.await("p", "Succeeded Completed:0")
	s.contains(wherry("image", "list"), "docker.io/library/late:v1", "docker.io/library/tools:web")
	s.contains(wherry("image", "remove", "late:v1"), "exit status 1", "a pod uses the image")
	s.remove("p")
	s.same(wherry("image", "remove", "late:v1"), "Removed late:v1")
	s.contains(wherry("image", "remove", "late:v1"), "exit status 1", `there is no image "late:v1"`)
}
