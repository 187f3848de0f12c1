//go:build linux

package oci

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
)

// Log shippers look for a kubelet's files:
//
//	/var/log/pods/NAMESPACE_POD_UID/CONTAINER/N.log       the present file of run N
//	/var/log/containers/POD_NAMESPACE_CONTAINER-ID.log    a symbolic link to that
//
// A shipper's pod sees nothing of the data directory, so a symbolic link into it would
// dangle, and /var/log may be on another disk. So the node keeps both directories
// beside its logs, fills the first with hard links, and mounts the two in /var/log.
const (
	machineLogs = "/var/log"
	maxFileName = 255
)

var shippingDirs = []string{"pods", "containers"}

// shipping keeps those directories. It does nothing until it has begun.
type shipping struct {
	dir string // holds the two

	mu    sync.Mutex
	watch *dirWatch             // of the runs' directories; nil until it has begun
	runs  map[string]shippedRun // by directory
}

type shippedRun struct {
	// file and link are relative to shipping.dir.
	file, link string
	watch      int
}

// isMachineLogs reports whether a volume is that of a log shipper.
func isMachineLogs(v *corev1.HostPathVolumeSource) bool {
	if v == nil {
		return false
	}
	rest, inside := strings.CutPrefix(filepath.Clean(v.Path)+"/", machineLogs+"/")
	first, _, _ := strings.Cut(rest, "/")
	return inside && (first == "" || slices.Contains(shippingDirs, first))
}

// hasShipped reports whether the node in whose directory s is has ever begun.
func (s *shipping) hasShipped() bool {
	_, err := os.Stat(filepath.Join(s.dir, shippingDirs[0]))
	return err == nil
}

// beginShipping lays out the logs of every run, and from then on of each new one. A failure stops no pod.
func (r *Runtime) beginShipping() {
	s := &r.shipping
	s.mu.Lock()
	if s.watch != nil {
		s.mu.Unlock()
		return
	}
	var err error
	if err = s.mount(); err != nil {
		r.cfg.Log.Warn("log shippers will not find this node's logs in "+machineLogs, "instead", s.dir, "error", err)
	}
	s.watch, err = watchDir(r.ctx, s.dir, unix.IN_DELETE_SELF)
	s.mu.Unlock()
	if err != nil {
		r.cfg.Log.Warn("cannot lay out the logs for shippers", "error", err)
		return
	}
	r.tasks.Go(s.followRotations)
	for _, p := range r.allPods() {
		for _, dir := range p.runDirs() {
			if c := p.readRun(dir); c != nil {
				r.ship(c)
			}
		}
	}
}

// mount puts the directories in /var/log, unless a kubelet or another node is using that.
func (s *shipping) mount() error {
	var missing []string
	for _, name := range shippingDirs {
		if err := os.MkdirAll(filepath.Join(s.dir, name), 0o755); err != nil {
			return err
		}
		if !sameFile(filepath.Join(s.dir, name), filepath.Join(machineLogs, name)) {
			missing = append(missing, name)
		}
	}
	for _, name := range missing {
		public := filepath.Join(machineLogs, name)
		var stat unix.Statx_t
		_ = unix.Statx(unix.AT_FDCWD, public, 0, 0, &stat) // it need not exist
		if entries, _ := os.ReadDir(public); len(entries) > 0 || stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
			return fmt.Errorf("%s is in use: if nothing needs it, remove it and restart Wherry", public)
		}
	}
	for _, name := range missing {
		public := filepath.Join(machineLogs, name)
		if err := volumes.Bind(filepath.Join(s.dir, name), public); err != nil {
			return err
		}
		// A volume's readOnly does not reach the mounts inside it.
		if err := unix.Mount("", public, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""); err != nil {
			return err
		}
	}
	return nil
}

// StopShipping takes what the node in dir has put in /var/log away.
func StopShipping(dir string) (err error) {
	s := shipping{dir: filepath.Join(dir, "logs")}
	for _, name := range shippingDirs {
		public := filepath.Join(machineLogs, name)
		if sameFile(filepath.Join(s.dir, name), public) {
			err = errors.Join(err, unix.Unmount(public, unix.MNT_DETACH))
		}
		if s.hasShipped() {
			_ = unix.Rmdir(public) // It stays if another has files or a mount there.
		}
	}
	return err
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// ship adds a run, if shipping has begun.
func (r *Runtime) ship(c *container) {
	r.mu.Lock()
	o, run := c.pod.origin, c.record.Run
	r.mu.Unlock()
	s := &r.shipping
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watch == nil || o == nil || run.Container == pauseContainer {
		return
	}
	// As a kubelet does, it cuts a name that is too long. The ID is that from before any sleep, as the log is.
	pod := o.Pod.Name[:min(len(o.Pod.Name), maxFileName-len(o.Namespace.Name)-len(o.Pod.UID)-2)]
	link := fmt.Sprintf("%s_%s_%s-%s", o.Pod.Name, o.Namespace.Name, run.Container, newContainer(c.pod, c.dir).id())
	shipped := shippedRun{
		file: filepath.Join("pods", fmt.Sprintf("%s_%s_%s", o.Namespace.Name, pod, o.Pod.UID), run.Container,
			fmt.Sprint(run.Attempt, ".log")),
		link: filepath.Join("containers", link[:min(len(link), maxFileName-len(".log"))]+".log"),
	}
	var err error
	if shipped.watch, err = s.watch.add(c.dir, unix.IN_CREATE); err == nil {
		s.runs[c.dir] = shipped
		err = s.relinkLocked(c.dir, shipped)
	}
	if err != nil {
		r.cfg.Log.Warn("cannot lay out a log for shippers", "directory", c.dir, "error", err)
	}
}

func (s *shipping) followRotations() {
	defer s.watch.close()
	for events := s.watch.read(); events != nil; events = s.watch.read() {
		if bytes.Contains(events, []byte(".log\x00")) {
			s.mu.Lock()
			for dir, run := range s.runs {
				_ = s.relinkLocked(dir, run) // The next rotation tries again.
			}
			s.mu.Unlock()
		}
	}
}

// relinkLocked makes a run's file the latest of its log. The one before is renamed, which
// tells a shipper of the rotation, and stays until the next.
func (s *shipping) relinkLocked(dir string, run shippedRun) error {
	segments, file := supervisor.Segments(dir), filepath.Join(s.dir, run.file)
	if len(segments) == 0 {
		return nil
	}
	latest := supervisor.SegmentPath(dir, segments[len(segments)-1])
	if sameFile(latest, file) {
		return nil
	}
	removeRotated(file)
	_ = os.Rename(file, file+time.Now().Format(".20060102-150405")) // There is none at first.
	if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.Chmod(latest, 0o640), os.Link(latest, file)); err != nil {
		return err
	}
	if err := os.Symlink(filepath.Join(machineLogs, run.file), filepath.Join(s.dir, run.link)); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

func removeRotated(file string) {
	entries, _ := os.ReadDir(filepath.Dir(file))
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), filepath.Base(file)+".") {
			_ = os.Remove(filepath.Join(filepath.Dir(file), e.Name()))
		}
	}
}

// withdraw takes the run in dir away, if it was added.
func (s *shipping) withdraw(dir string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	run, ok := s.runs[dir]
	if !ok {
		return
	}
	delete(s.runs, dir)
	s.watch.remove(run.watch)
	file := filepath.Join(s.dir, run.file)
	removeRotated(file)
	for _, path := range []string{filepath.Join(s.dir, run.link), file, filepath.Dir(file), filepath.Dir(filepath.Dir(file))} {
		_ = os.Remove(path) // A directory stays while it has another run.
	}
}
