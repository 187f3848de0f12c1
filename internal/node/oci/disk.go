//go:build linux

package oci

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/filesystem"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// maxDepth bounds the directories that a measurement has open.
const maxDepth = 128

// pruneTimeout is how long an eviction waits for the cluster to make room instead.
const pruneTimeout = 5 * time.Second

// The reserve file holds room for the node's own records, since the kernel lets a pod's root fill a disk to the last block.
func (r *Runtime) reserveFile() (path string, size int64) {
	return filepath.Join(r.cfg.Dir, "reserve"), min(r.cfg.Reserve.Disk/4, 64*mebibyte)
}

// Disk implements runtime.Limiter.
func (r *Runtime) Disk() (level runtime.Level, written int64) {
	free, err := filesystem.FreeBytes(r.cfg.Dir)
	if err != nil {
		return level, 0
	}
	if r.spareForLogs() < 0 {
		r.kept.Nudge()
	}
	path, size := r.reserveFile()
	if info, err := os.Stat(path); (err != nil || info.Size() == 0) && free > r.cfg.Reserve.Disk+2*size {
		if f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
			_, _ = unix.Fallocate(int(f.Fd()), 0, 0, size), f.Close() // some file systems cannot set room aside
		}
	}
	volumes, _ := filesystem.FreeBytes(r.cfg.VolumeDir)
	return runtime.Level{Available: free, Threshold: r.cfg.Reserve.Disk}, free + volumes
}

// SpendReserve implements runtime.Limiter.
func (r *Runtime) SpendReserve() {
	path, size := r.reserveFile()
	if free, err := filesystem.FreeBytes(r.cfg.Dir); err == nil && free < size {
		_ = os.Remove(path) // it may be spent already
	}
}

// FreeDisk implements runtime.Limiter.
func (r *Runtime) FreeDisk() {
	r.kept.Trim()
	r.cfg.Images.Collect()
	if r.diskShort() && r.cfg.Images.HasPushed() {
		ctx, cancel := context.WithTimeout(r.ctx, pruneTimeout)
		defer cancel()
		if err := r.cfg.PruneImages(ctx); err != nil {
			r.cfg.Log.Debug("cannot prune the pushed images", "error", err)
		}
	}
	if !r.diskShort() {
		return
	}
	r.mu.Lock()
	ended := slices.DeleteFunc(slices.Collect(maps.Values(r.pods)), func(p *pod) bool { return !p.stopped })
	r.mu.Unlock()
	for _, p := range ended {
		for _, dir := range p.runDirs() {
			r.shipping.withdraw(dir)
			for _, n := range supervisor.Segments(dir) {
				_ = os.Remove(supervisor.SegmentPath(dir, n)) // the pod may have been removed meanwhile
			}
		}
		_ = r.cfg.Images.Release(string(p.uid)) // Remove tries again
	}
	r.cfg.Images.Collect()
}

func (r *Runtime) diskShort() bool {
	free, err := filesystem.FreeBytes(r.cfg.Dir)
	return err == nil && free < r.cfg.Reserve.Disk
}

// PodDisk implements runtime.Limiter.
func (r *Runtime) PodDisk(ctx context.Context, uid types.UID) (use runtime.DiskUse) {
	p := r.knownPod(uid)
	var data unix.Stat_t
	if p == nil || unix.Stat(r.cfg.Dir, &data) != nil {
		return use
	}
	sandbox := r.sandboxOf(p)
	use = runtime.DiskUse{
		Containers: map[string]int64{}, EmptyDirs: map[string]int64{}, Claims: map[string]int64{}, Exempt: !sandbox.Limited,
	}
	for _, dir := range p.runDirs() {
		name, _, _ := strings.Cut(filepath.Base(dir), ".")
		size := supervisor.LogSize(dir)
		for _, writable := range []string{"upper", messageFile} {
			size += measure(ctx, unix.AT_FDCWD, filepath.Join(dir, writable), data.Dev, 0)
		}
		use.Containers[name] += size
		use.Total += size
	}
	for name, source := range sandbox.Volumes {
		var volume unix.Stat_t
		if unix.Stat(source.Path, &volume) != nil {
			continue
		}
		sizes, onDataDisk := use.Claims, volume.Dev == data.Dev
		switch parent := filepath.Dir(source.Path); {
		case parent == filepath.Join(p.dir, "volumes") && onDataDisk:
			sizes = use.EmptyDirs
		case parent != r.cfg.VolumeDir:
			continue
		}
		sizes[name] = measure(ctx, unix.AT_FDCWD, source.Path, volume.Dev, 0)
		if onDataDisk {
			use.Total += sizes[name]
		}
	}
	return use
}

// measure returns the bytes that a file, or all in a directory, take on a device. A pod may be
// changing the tree, so it goes by descriptors, follows no link, and passes over what it cannot read.
func measure(ctx context.Context, parent int, name string, device uint64, depth int) int64 {
	var stat unix.Stat_t
	if unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil || stat.Dev != device {
		return 0
	}
	size := stat.Blocks * 512
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return size / max(int64(stat.Nlink), 1) // each hard link has its share
	}
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return size
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	for err == nil && ctx.Err() == nil && depth < maxDepth {
		var entries []string
		entries, err = dir.Readdirnames(256)
		for _, entry := range entries {
			size += measure(ctx, fd, entry, device, depth+1)
		}
	}
	return size
}
