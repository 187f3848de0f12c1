//go:build linux

package keptlogs

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
)

// overhead is charged for each run besides its logs. It pays for its directory, and
// bounds the index: a budget of 256 MiB holds at most 4,096 runs.
const overhead = 64 << 10

// Trim removes the logs that are too old or whose namespace is gone, and then as much
// as the budget and the disk require. It returns when the next will be too old, if any is left.
func (s *Store) Trim() (next time.Time) {
	next = s.expire()
	for s.makeRoom() { // The lock is let go between steps, so that no pod waits for them all.
	}
	return next
}

func (s *Store) expire() (next time.Time) {
	defer s.lock()()
	state, now := s.cfg.Cluster.Durable(), s.cfg.Clock.Now()
	// A joined node's mirror lacks even this one until a server has filled it.
	informed := kinds.Namespaces.Get(state, "", metav1.NamespaceSystem) != nil
	for _, e := range s.entries {
		namespace, expiry := kinds.Namespaces.Get(state, "", e.Namespace.Name), e.Run.End.Add(maxAge)
		if !now.Before(expiry) || informed && (namespace == nil || namespace.UID != e.Namespace.UID) {
			s.removeLocked(e)
		} else if next.IsZero() || expiry.Before(next) {
			next = expiry
		}
	}
	return next
}

// removeLocked forgets a run even if the disk refuses, so that trimming ends. The next start finds it again.
func (s *Store) removeLocked(e *entry) {
	_ = os.RemoveAll(e.dir)
	delete(s.entries, e.dir)
}

// makeRoom takes one step towards the limits, and reports whether one was needed.
func (s *Store) makeRoom() bool {
	defer s.lock()()
	all := group(slices.Collect(maps.Values(s.entries)))
	if len(all) == 0 {
		return false
	}
	switch size, spare := all.size(), s.cfg.Spare(); {
	case size <= s.cfg.Budget && spare >= 0:
		return false
	case size+spare <= 0: // The disk wants it all, so there is nothing to choose.
		for _, e := range all {
			s.removeLocked(e)
		}
		return false
	}
	if e := all.nextToShrink(); e.size <= 2*overhead || !e.shorten() {
		s.removeLocked(e)
	}
	return true
}

// A group is some runs. It is never empty.
type group []*entry

func (g group) size() (bytes int64) {
	for _, e := range g {
		bytes += e.size
	}
	return bytes
}

func (g group) oldest() *entry {
	return slices.MinFunc(g, func(a, b *entry) int { return cmp.Or(a.Run.End.Compare(b.Run.End), cmp.Compare(a.dir, b.dir)) })
}

// split returns the groups that have one key each, the largest first, and of equal ones the older.
func (g group) split(key func(*entry) string) []group {
	byKey := map[string]group{}
	for _, e := range g {
		byKey[key(e)] = append(byKey[key(e)], e)
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b group) int {
		return cmp.Or(cmp.Compare(b.size(), a.size()), a.oldest().Run.End.Compare(b.oldest().Run.End))
	})
}

// nextToShrink returns the run that has to give way. It is of the largest workload in the largest
// namespace. There it is the oldest, unless one pod has more than twice as much as the median pod:
// a CronJob loses its old runs first, but a noisy replica only its own lines.
func (g group) nextToShrink() *entry {
	namespace := g.split(func(e *entry) string { return string(e.Namespace.UID) })[0]
	workload := namespace.split((*entry).workload)[0]
	pods := workload.split(func(e *entry) string { return string(e.Run.Pod.UID) })
	if noisiest, median := pods[0], pods[len(pods)/2]; noisiest.size() > 2*median.size() {
		return noisiest.oldest()
	}
	return workload.oldest()
}

// workload is the same for all the revisions of a Deployment, for all the Jobs of a CronJob, and for all pods that have no owner.
func (e *entry) workload() string {
	kind, name := e.Run.Pod.OwnerKind, e.Run.Pod.OwnerName
	if i := strings.LastIndexByte(name, '-'); i > 0 && (kind == "ReplicaSet" || kind == "Job") {
		name = name[:i]
	}
	return kind + "/" + name
}

// shorten drops the start of a log: its first file, or the first half of its only one.
// It reports false if it cannot, as on a full disk.
func (e *entry) shorten() bool {
	segments, before := supervisor.Segments(e.dir), e.size
	if len(segments) == 0 {
		return false
	}
	drop := os.Remove
	if len(segments) == 1 {
		drop = dropFirstHalf
	}
	err := drop(supervisor.SegmentPath(e.dir, segments[0]))
	e.measure()
	return err == nil && e.size < before
}

// dropFirstHalf replaces a file with the lines that begin in its second half.
func dropFirstHalf(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	rest := bufio.NewReader(io.NewSectionReader(f, size/2, size))
	if _, skipErr := rest.ReadBytes('\n'); err != nil || skipErr != nil {
		return errors.Join(err, skipErr)
	}
	return atomicfile.Fill(path, func(w io.Writer) error {
		_, err := rest.WriteTo(w)
		return err
	})
}
