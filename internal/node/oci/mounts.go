//go:build linux

package oci

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
)

func bind(source, destination string, options ...string) specs.Mount {
	return specs.Mount{Type: "bind", Source: source, Destination: destination, Options: append([]string{"rbind"}, options...)}
}

func access(readOnly bool) string {
	if readOnly {
		return "ro"
	}
	return "rw"
}

func (r *Runtime) kernelMounts(privileged bool) []specs.Mount {
	mount := func(kind, destination string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: destination, Options: append([]string{"nosuid"}, options...)}
	}
	groups := mount("cgroup", cgroupMount, "noexec", "nodev", "relatime", access(!privileged))
	if privileged && r.cgroups.unified {
		// The container is in the machine's cgroup namespace, where a new mount would
		// replace the options of the machine's own, such as nsdelegate.
		groups = bind(cgroupMount, cgroupMount, "rprivate", "nosuid", "noexec", "nodev", "rw")
	}
	return []specs.Mount{
		mount("proc", "/proc", "noexec", "nodev"),
		mount("tmpfs", "/dev", "strictatime", "mode=755", "size=64m"),
		mount("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
		mount("mqueue", "/dev/mqueue", "noexec", "nodev"),
		mount("sysfs", "/sys", "noexec", "nodev", access(!privileged)),
		groups,
	}
}

func (b *bundle) mounts() error {
	c, own := b.container, b.config.Spec
	shm := c.pod.sandboxFile("shm")
	if b.podSpec.Spec.HostIPC {
		shm = "/dev/shm"
	}
	mounts := append(b.kernelMounts(b.privileged), bind(shm, "/dev/shm", "rprivate"))
	// A volume at /dev brings its own terminals, queues and shared memory.
	dev := slices.IndexFunc(own.VolumeMounts, func(m corev1.VolumeMount) bool { return filepath.Join("/", m.MountPath) == "/dev" })
	belowDev := func(m specs.Mount) bool { return strings.HasPrefix(m.Destination, "/dev/") }
	if dev >= 0 {
		mounts = slices.DeleteFunc(mounts, belowDev)
	}
	for _, name := range []string{"hosts", "hostname", "resolv.conf"} {
		mounts = append(mounts, bind(c.pod.sandboxFile(name), "/etc/"+name, "rprivate", access(b.spec.Root.Readonly && name != "hosts")))
	}
	if own.TerminationMessagePath != "" {
		if err := writeFile(c.file(messageFile), "", 0o666); err != nil {
			return err
		}
		mounts = append(mounts, bind(c.file(messageFile), filepath.Join("/", own.TerminationMessagePath), "rprivate"))
	}
	if dev >= 0 && own.VolumeMounts[dev].ReadOnly { // the file for the termination message could not be made
		mounts = slices.DeleteFunc(mounts, belowDev)
	}
	projected := map[string]string{} // directories, by where they are mounted
	for i, m := range own.VolumeMounts {
		mount, err := b.volumeMount(i, m)
		if err != nil {
			return err
		}
		if b.sandbox.Volumes[m.Name].Projected && m.SubPath == "" {
			projected[mount.Destination] = mount.Source
		}
		mounts = append(slices.DeleteFunc(mounts, func(o specs.Mount) bool { return o.Destination == mount.Destination }), mount)
	}
	slices.SortStableFunc(mounts, func(a, b specs.Mount) int {
		return strings.Count(a.Destination, "/") - strings.Count(b.Destination, "/")
	})
	// The runtime cannot make a mount point inside a volume that it has mounted read-only.
	for _, m := range mounts {
		if err := runtime.CheckText("the path of the mount at "+strconv.Quote(m.Destination), m.Source+m.Destination); err != nil {
			return runtime.ConfigError{Err: err}
		}
		for outer, dir := range projected {
			if inner, ok := strings.CutPrefix(m.Destination, outer+"/"); ok && m.Type == "bind" {
				if err := volumes.MakeMountPoint(m.Source, filepath.Join(dir, inner)); err != nil {
					return err
				}
			}
		}
	}
	b.spec.Mounts = mounts
	return nil
}

func (b *bundle) volumeMount(index int, m corev1.VolumeMount) (specs.Mount, error) {
	volume, ok := b.sandbox.Volumes[m.Name]
	if image, isImage := b.config.Run.Volumes[m.Name]; isImage {
		var err error
		if volume, err = b.imageVolume(m.Name, image); err != nil {
			return specs.Mount{}, fmt.Errorf("volume %q: %w", m.Name, err)
		}
	} else if !ok {
		return specs.Mount{}, refuse("cannot find volume %q to mount into container %q", m.Name, b.config.Spec.Name)
	}
	source := volume.Path
	if _, err := os.Stat(source); errors.Is(err, fs.ErrNotExist) {
		return specs.Mount{}, refuse("MountVolume.SetUp failed for volume %q : %w", m.Name, volume.Missing())
	}
	if m.SubPath != "" {
		source = b.container.file(filepath.Join("subpaths", strconv.Itoa(index)))
		if err := volumes.BindSubPath(volume.Path, m.SubPath, source); err != nil {
			return specs.Mount{}, refuse("failed to prepare subPath for volumeMount %q of container %q: %w",
				m.Name, b.config.Spec.Name, err)
		}
	}
	propagation := "rprivate"
	switch ptr.Deref(m.MountPropagation, corev1.MountPropagationNone) {
	case corev1.MountPropagationBidirectional:
		propagation, b.spec.Linux.RootfsPropagation = "rshared", "rshared"
	case corev1.MountPropagationHostToContainer:
		propagation, b.spec.Linux.RootfsPropagation = "rslave", cmp.Or(b.spec.Linux.RootfsPropagation, "rslave")
	}
	options := []string{propagation, access(m.ReadOnly || volume.ReadOnly)}
	if ptr.Deref(m.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled) != corev1.RecursiveReadOnlyDisabled {
		options = append(options, "rro")
	}
	return bind(source, filepath.Join("/", m.MountPath), options...), nil
}
