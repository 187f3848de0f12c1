package compose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"

	"github.com/wherry-k8s/wherry/internal/base/imagearchive"
	"github.com/wherry-k8s/wherry/internal/client/images"
)

// Unbuilt returns a name for the image of each service that has a build, for when nothing is to be built.
func (p *Project) Unbuilt() map[string]string {
	built := map[string]string{}
	for name, s := range p.Services {
		if s.Build != nil {
			built[name] = p.repository(name) + ":unbuilt"
		}
	}
	return built
}

func (p *Project) repository(service string) string {
	return "localhost/" + label(p.Name) + "-" + label(service)
}

// Build has the user's own builder make the services' images, and pushes them. It returns their
// names, which are by content, so that only a changed image rolls, and a rollback finds its own.
func (p *Project) Build(ctx context.Context, cluster *images.Client, progress io.Writer) (map[string]string, error) {
	built := p.Unbuilt()
	names := slices.Sorted(maps.Keys(built))
	if len(names) == 0 {
		return nil, nil
	}
	b := builder{Project: p, cluster: cluster, progress: progress}
	var err error
	if b.program, err = findBuilder(); err != nil {
		return nil, fmt.Errorf("%s: %w", p.sources.describe(path{"services", names[0], "build"}), err)
	}
	if b.platform, err = cluster.Platform(ctx); err != nil {
		return nil, err
	}
	if b.dir, err = os.MkdirTemp("", "wherry-build-"); err != nil {
		return nil, err
	}
	defer os.RemoveAll(b.dir)
	for i, name := range names {
		buildsAlike := func(other string) bool { return reflect.DeepEqual(p.Services[other].Build, p.Services[name].Build) }
		if same := slices.IndexFunc(names[:i], buildsAlike); same >= 0 {
			built[name] = built[names[same]]
		} else if built[name], err = b.buildAndPush(ctx, name); err != nil {
			return nil, fmt.Errorf("%s: %w", p.sources.describe(path{"services", name, "build"}), err)
		}
	}
	return built, nil
}

func findBuilder() (string, error) {
	for _, name := range []string{"docker", "podman", "buildah"} {
		if _, err := exec.LookPath(name); err == nil {
			return name, nil
		}
	}
	return "", errors.New("needs docker, podman or buildah on PATH: install one, or name an image in place of the build")
}

type builder struct {
	*Project
	cluster                *images.Client
	progress               io.Writer
	program, platform, dir string
}

func (b builder) buildAndPush(ctx context.Context, service string) (name string, err error) {
	local, archive := b.repository(service)+":latest", filepath.Join(b.dir, "image.tar")
	defer os.Remove(archive)
	arguments, err := b.arguments(b.Services[service].Build, local)
	if err != nil {
		return "", err
	}
	save := []string{"save", "--output", archive, local}
	if b.program == "buildah" {
		save = []string{"push", local, "docker-archive:" + archive + ":" + local}
	}
	for _, step := range [][]string{arguments, save} {
		cmd := exec.CommandContext(ctx, b.program, step...)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), b.secretVariables(b.Services[service].Build)...), b.progress, b.progress
		if err := cmd.Run(); err != nil {
			return "", fmt.Errorf("%s %s failed: %w", b.program, step[0], err)
		}
	}
	saved, err := os.Open(archive)
	if err != nil {
		return "", err
	}
	defer saved.Close()
	id, err := b.imageID(saved)
	if err != nil {
		return "", err
	}
	if _, err := saved.Seek(0, io.SeekStart); err != nil {
		return "", err
	}
	name = b.repository(service) + ":" + id
	return name, b.cluster.Push(ctx, saved, name, b.progress)
}

// imageID returns the start of the digest of an image's configuration. The builder's own ID may cover an attestation, which has the time.
func (b builder) imageID(archive io.Reader) (string, error) {
	dir := filepath.Join(b.dir, "unpacked")
	defer os.RemoveAll(dir)
	_, architecture, _ := strings.Cut(b.platform, "/")
	entries, err := imagearchive.Read(archive, dir, imagearchive.PlatformsOf(architecture, "armv7l"), "built")
	if err != nil {
		return "", err
	}
	id, err := entries[0].Image.ConfigName()
	if err != nil {
		return "", err
	}
	return id.Hex[:12], nil
}

// arguments are the same for all three builders.
func (b builder) arguments(build *types.BuildConfig, tag string) ([]string, error) {
	arguments := []string{"build", "--platform", b.platform, "--tag", tag}
	add := func(flag, value string) {
		if value != "" {
			arguments = append(arguments, flag, value)
		}
	}
	file := build.Dockerfile
	if build.DockerfileInline != "" {
		file = filepath.Join(b.dir, "Dockerfile")
		if err := os.WriteFile(file, []byte(build.DockerfileInline), 0o600); err != nil {
			return nil, err
		}
	} else if filepath.IsAbs(build.Context) && !filepath.IsAbs(file) {
		file = filepath.Join(build.Context, file)
	}
	add("--file", file)
	add("--target", build.Target)
	add("--network", build.Network)
	addEach := func(flag string, values map[string]string) {
		for _, key := range slices.Sorted(maps.Keys(values)) {
			add(flag, key+"="+values[key])
		}
	}
	addEach("--build-arg", build.Args.ToMapping())
	addEach("--label", build.Labels)
	addEach("--build-context", build.AdditionalContexts)
	for _, source := range build.CacheFrom {
		add("--cache-from", source)
	}
	for _, key := range build.SSH {
		add("--ssh", strings.TrimSuffix(key.ID+"="+key.Path, "="))
	}
	for _, ref := range build.Secrets {
		source := "src=" + b.Secrets[ref.Source].File
		if variable := b.Secrets[ref.Source].Environment; variable != "" {
			source = "env=" + variable
		}
		add("--secret", "id="+cmp.Or(ref.Target, ref.Source)+","+source)
	}
	if build.NoCache {
		arguments = append(arguments, "--no-cache")
	} else if b.program == "buildah" {
		arguments = append(arguments, "--layers") // or each build would give another image
	}
	if build.Pull {
		arguments = append(arguments, "--pull")
	}
	return append(arguments, "--", build.Context), nil
}

// secretVariables returns those that a build's secrets are taken from, which may be in .env alone.
func (b builder) secretVariables(build *types.BuildConfig) (variables []string) {
	for _, ref := range build.Secrets {
		if name := b.Secrets[ref.Source].Environment; name != "" {
			variables = append(variables, name+"="+b.Environment[name])
		}
	}
	return variables
}
