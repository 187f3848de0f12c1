//go:build linux

package oci

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	goruntime "runtime"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
)

func (p *pod) sandboxFile(name string) string { return filepath.Join(p.dir, "sandbox", name) }

// namespace returns the file that pins one of the pod's namespaces, or "" if it has the node's.
func (p *pod) namespace(name string) string {
	if _, err := os.Stat(p.sandboxFile(name)); err != nil {
		return ""
	}
	return p.sandboxFile(name)
}

// MountVolumes implements runtime.Mounter.
func (r *Runtime) MountVolumes(spec *corev1.Pod, wanted []runtime.Volume) error {
	p := r.pod(spec.UID)
	if err := volumes.MountMemory(p.sandboxFile(""), "mode=0700"); err != nil {
		return err
	}
	places := volumes.Places{Disk: filepath.Join(p.dir, "volumes"), Memory: p.sandboxFile("volumes"), Provisioned: r.cfg.VolumeDir}
	sources := map[string]volumes.Source{}
	var errs []error
	for _, v := range wanted {
		if isMachineLogs(v.HostPath) {
			r.beginShipping()
		}
		if src, err := places.SetUp(spec, v); err != nil {
			errs = append(errs, fmt.Errorf("MountVolume.SetUp failed for volume %q : %w", v.Name, err))
		} else {
			sources[v.Name] = src
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if p.sandbox.ID == "" {
		p.sandbox.Volumes = sources
	}
	return errors.Join(errs...)
}

// StartSandbox implements runtime.Runtime.
func (r *Runtime) StartSandbox(_ context.Context, spec *corev1.Pod) (err error) {
	p := r.pod(spec.UID)
	r.recordOrigin(p, spec)
	record := r.sandboxOf(p)
	name, err := hostname(spec)
	if err != nil {
		return err
	}
	own := map[string]int{}
	if !spec.Spec.HostNetwork {
		own["net"], own["uts"] = unix.CLONE_NEWNET, unix.CLONE_NEWUTS
	}
	if !spec.Spec.HostIPC {
		own["ipc"] = unix.CLONE_NEWIPC
		if err := volumes.MountMemory(p.sandboxFile("shm"), "mode=1777,size=64m"); err != nil {
			return err
		}
	}
	if err := p.pinNamespaces(own, name); err != nil {
		return err
	}
	if !spec.Spec.HostNetwork {
		if record.IP, err = r.cfg.Network.Attach(spec, p.sandboxFile("net")); err != nil {
			return err
		}
	}
	files := map[string]string{
		"hostname": name + "\n", "hosts": hostsFile(spec, record.IP), "resolv.conf": resolvConf(spec, r.cfg.Network.Nameserver()),
	}
	for file, content := range files {
		if err := writeFile(p.sandboxFile(file), content, 0o644); err != nil {
			return err
		}
	}
	if err := r.cgroups.limitPod(spec); err != nil {
		return err
	}
	r.limitTasks(spec.UID)
	if err := r.resumeSleep(p, record); err != nil {
		return err
	}
	record.ID, record.Limited = rand.Text(), true
	if err := writeJSON(p.sandboxFile("sandbox.json"), record); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p.sandbox, p.stopped = record, false
	return nil
}

// writeFile writes a file whose mode does not depend on the umask.
func writeFile(path, content string, mode os.FileMode) error {
	return errors.Join(os.WriteFile(path, []byte(content), mode), os.Chmod(path, mode))
}

// pinNamespaces makes those namespaces that the pod lacks, given their names in /proc and their flags.
func (p *pod) pinNamespaces(flags map[string]int, hostname string) error {
	maps.DeleteFunc(flags, func(name string, _ int) bool {
		var fs unix.Statfs_t
		return unix.Statfs(p.sandboxFile(name), &fs) == nil && fs.Type == unix.NSFS_MAGIC
	})
	return visit(slices.Collect(maps.Keys(flags)), func() error {
		for name, flag := range flags {
			if err := unix.Unshare(flag); err != nil {
				return fmt.Errorf("make a %s namespace: %w", name, err)
			}
			if flag == unix.CLONE_NEWUTS {
				if err := unix.Sethostname([]byte(hostname)); err != nil {
					return fmt.Errorf("set the host name: %w", err)
				}
			}
			if err := volumes.Bind("/proc/thread-self/ns/"+name, p.sandboxFile(name)); err != nil {
				return err
			}
		}
		return nil
	})
}

// visit runs away on a thread that may change the named namespaces. A thread
// that cannot get back to its own is never used again.
func visit(namespaces []string, away func() error) error {
	result := make(chan error, 1)
	go func() {
		goruntime.LockOSThread()
		var homes []*os.File
		var err, lost error
		for _, name := range namespaces {
			var home *os.File
			if home, err = os.Open("/proc/thread-self/ns/" + name); err != nil {
				break
			}
			homes = append(homes, home)
		}
		if err == nil {
			err = away()
		}
		for _, home := range homes {
			lost = errors.Join(lost, unix.Setns(int(home.Fd()), 0), home.Close())
		}
		if lost == nil {
			goruntime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// StopSandbox implements runtime.Runtime.
func (r *Runtime) StopSandbox(uid types.UID) error {
	p := r.pod(uid)
	r.mu.Lock()
	if p.stopped {
		r.mu.Unlock()
		return nil
	}
	containers := slices.Collect(maps.Values(p.containers))
	r.mu.Unlock()
	for _, c := range containers {
		if err := r.kill(c); err != nil {
			return err
		}
	}
	if err := errors.Join(r.dismantle(p), volumes.RemoveAll(filepath.Join(p.dir, "volumes"))); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p.sandbox, p.stopped = sandboxRecord{}, true
	return nil
}

// dismantle takes away all of a pod that a reboot would.
func (r *Runtime) dismantle(p *pod) error {
	r.dropGate(p)
	_ = os.Remove(p.sandboxFile("sandbox.json"))
	if err := errors.Join(r.cgroups.remove(podCgroup(p.uid)), r.cfg.Network.Detach(p.uid)); err != nil {
		return err
	}
	return volumes.RemoveAll(p.sandboxFile(""))
}

// Drain implements runtime.Drainer.
func (r *Runtime) Drain(ctx context.Context, spec *corev1.Pod) {
	r.cfg.Network.Drain(ctx, spec, r.pod(spec.UID).namespace("net"))
	if gate := r.existingGate(spec.UID); gate != nil {
		gate.Collect()
	}
}

// Dial implements runtime.Executor.
func (r *Runtime) Dial(ctx context.Context, uid types.UID, port int32) (conn net.Conn, err error) {
	r.mu.Lock()
	p := r.pods[uid]
	up, own := p != nil && p.sandbox.ID != "", p != nil && p.sandbox.IP.IsValid()
	r.mu.Unlock()
	if !up {
		return nil, errors.New("the pod is not running")
	}
	if gate := r.existingGate(uid); gate != nil {
		gate.Await(ctx, uint16(port))
	}
	err = visit([]string{"net"}, func() (err error) {
		if own {
			ns, err := os.Open(p.sandboxFile("net"))
			if err != nil {
				return err
			}
			if err := errors.Join(unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET), ns.Close()); err != nil {
				return err
			}
		}
		for _, loopback := range []string{"127.0.0.1", "::1"} { // a literal address is dialled on this thread
			var refused error
			conn, refused = new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(loopback, strconv.Itoa(int(port))))
			if refused == nil {
				return nil
			}
			err = cmp.Or(err, refused)
		}
		return err
	})
	return conn, err
}
