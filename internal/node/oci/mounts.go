//go:build linux

package oci

import (
	"cmp"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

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

func kernelMounts(privileged bool) []specs.Mount {
	mount := func(kind, destination string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: destination, Options: append([]string{"nosuid"}, options...)}
	}
	return []specs.Mount{
		mount("proc", "/proc", "noexec", "nodev"),
		mount("tmpfs", "/dev", "strictatime", "mode=755", "size=64m"),
		mount("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
		mount("mqueue", "/dev/mqueue", "noexec", "nodev"),
		mount("sysfs", "/sys", "noexec", "nodev", access(!privileged)),
		mount("cgroup", "/sys/fs/cgroup", "noexec", "nodev", "relatime", access(!privileged)),
	}
}

func (b *bundle) mounts() error {
	c, own := b.container, b.config.Spec
	shm := c.pod.sandboxFile("shm")
	if b.podSpec.Spec.HostIPC {
		shm = "/dev/shm"
	}
	mounts := append(kernelMounts(b.privileged), bind(shm, "/dev/shm", "rprivate"))
	for _, name := range []string{"hosts", "hostname", "resolv.conf"} {
		mounts = append(mounts, bind(c.pod.sandboxFile(name), "/etc/"+name, "rprivate", access(b.spec.Root.Readonly && name != "hosts")))
	}
	if own.TerminationMessagePath != "" {
		if err := writeFile(c.file(messageFile), "", 0o666); err != nil {
			return err
		}
		mounts = append(mounts, bind(c.file(messageFile), filepath.Join("/", own.TerminationMessagePath), "rprivate"))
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
	if !ok {
		return specs.Mount{}, refuse("cannot find volume %q to mount into container %q", m.Name, b.config.Spec.Name)
	}
	source := volume.Path
	if m.SubPath != "" {
		source = b.container.file(filepath.Join("subpaths", strconv.Itoa(index)))
		if err := volumes.BindSubPath(volume.Path, m.SubPath, source); err != nil {
			return specs.Mount{}, refuse("failed to prepare subPath for volumeMount %q of container %q: %w", m.Name, b.config.Spec.Name, err)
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
