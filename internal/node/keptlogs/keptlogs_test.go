//go:build linux

package keptlogs

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

const mebibyte = 1 << 20

type world struct {
	testing.TB
	*Store
	cluster objectstest.Store
	// disk is what the logs could take if there were no budget.
	disk int64
}

func namespace(name, uid string) *corev1.Namespace {
	return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(uid)}}
}

func newWorld(t testing.TB, budget int64) *world {
	w := &world{TB: t, cluster: objectstest.NewStore(t), disk: 1 << 40}
	w.cluster.Put(namespace(metav1.NamespaceSystem, "system"), namespace("a", "a"), namespace("b", "b"))
	w.Store = New(Config{
		Dir: filepath.Join(t.TempDir(), "kept"), Budget: budget, Cluster: w.cluster.Store, Clock: &clock.Clock{},
		Spare: func() int64 { return w.disk - w.onDisk() },
	})
	return w
}

func (w *world) check(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// keep adds a pod of a Job, a minute after the one before. Its log is files of some sizes, in lines of 64 bytes that count up.
func (w *world) keep(ns, job string, sizes ...int) {
	w.cfg.Clock.Advance(time.Minute)
	dir, number := filepath.Join(filepath.Dir(w.cfg.Dir), "run"), 0
	w.check(os.Mkdir(dir, 0o700))
	for segment, size := range sizes {
		var log []byte
		for ; len(log) < size; number++ {
			log = fmt.Appendf(log, "2026-01-02T03:04:05Z stdout F %033d\n", number)
		}
		w.check(os.WriteFile(supervisor.SegmentPath(dir, segment), log, 0o600))
	}
	pod := logapi.Pod{Name: job, UID: types.UID(ns + "-" + job), OwnerKind: "Job", OwnerName: job}
	w.check(w.Keep(dir, Record{Namespace{ns, types.UID(ns)}, logapi.Run{Pod: pod, Container: "c", End: w.cfg.Clock.Now()}}))
}

// log returns what is kept of a Job.
func (w *world) log(ns, job string) (log []byte) {
	dir, _ := w.Find(types.UID(ns+"-"+job), "c", 0)
	for _, n := range supervisor.Segments(dir) {
		data, err := os.ReadFile(supervisor.SegmentPath(dir, n))
		w.check(err)
		log = append(log, data...)
	}
	return log
}

func (w *world) names(ns string) string {
	var names []string
	for _, run := range w.Runs(Namespace{ns, types.UID(ns)}) {
		names = append(names, run.Pod.Name)
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

func (w *world) onDisk() (size int64) {
	dirs, _ := filepath.Glob(w.cfg.Dir + "/*")
	for _, dir := range dirs {
		size += overhead + supervisor.LogSize(dir)
	}
	return size
}

func (w *world) expect(ns, want string) {
	w.Helper()
	if got := w.names(ns); got != want {
		w.Errorf("namespace %s has %q, want %q", ns, got, want)
	}
}

func TestACronJobLosesItsOwnOldestRuns(t *testing.T) {
	w := newWorld(t, 5*(overhead+1024))
	w.keep("a", "nightly-1", 1024)
	for i := range 9 {
		w.keep("a", fmt.Sprint("minutely-", i), 1024)
		w.Trim()
	}
	w.expect("a", "minutely-5 minutely-6 minutely-7 minutely-8 nightly-1")
}

func TestANoisyPodLosesOnlyItsOwnFirstLines(t *testing.T) {
	w := newWorld(t, mebibyte)
	w.keep("a", "web-1", 1024)
	w.keep("a", "web-2", 1024)
	w.keep("a", "web-3", mebibyte, mebibyte, mebibyte)
	w.Trim()
	w.expect("a", "web-1 web-2 web-3")
	if log := w.log("a", "web-3"); len(log) < mebibyte/4 || !bytes.HasSuffix(log, fmt.Appendf(nil, "0%d\n", 3*mebibyte/64-1)) {
		t.Errorf("the noisy pod has kept %d bytes, or not its last line", len(log))
	}
}

func TestANamespaceGainsNothingByHavingManyWorkloads(t *testing.T) {
	w := newWorld(t, mebibyte)
	w.keep("a", "db", mebibyte/4)
	for i := range 40 {
		w.keep("b", fmt.Sprint("job", i), 1024)
		w.Trim()
	}
	if got := len(w.log("a", "db")); got != mebibyte/4 {
		t.Errorf("the other namespace's log has %d bytes left", got)
	}
}

// Whatever comes, the budget holds, each log is whole lines up to its last, and one within its share is untouched.
func TestRandomLoads(t *testing.T) {
	for seed := range uint64(5) {
		w, random := newWorld(t, mebibyte), rand.New(rand.NewPCG(seed, 0))
		w.keep("a", "quiet", 4096)
		for i := range 30 {
			ns, job := []string{"a", "b"}[random.IntN(2)], fmt.Sprint("job", random.IntN(3), "-", i)
			w.keep(ns, job, slices.Repeat([]int{64 << random.IntN(13)}, 1+random.IntN(3))...)
			whole := w.log(ns, job)
			w.Trim()
			left := w.log(ns, job)
			if w.onDisk() > mebibyte || len(left)%64 != 0 || !bytes.HasSuffix(whole, left) || len(w.log("a", "quiet")) != 4096 {
				t.Fatalf("seed %d, step %d: %d bytes in all, %d of %d in the latest log, and in a: %s",
					seed, i, w.onDisk(), len(left), len(whole), w.names("a"))
			}
		}
	}
}

func TestLogsGiveWayToTheDisk(t *testing.T) {
	w := newWorld(t, 100*mebibyte)
	w.keep("a", "small", 1024)
	w.keep("a", "large", mebibyte)
	w.disk = mebibyte
	w.Trim()
	if w.expect("a", "large small"); w.onDisk() > w.disk {
		t.Errorf("the logs take %d bytes", w.onDisk())
	}
	w.disk = 0
	w.Trim()
	w.expect("a", "")
}

func TestARestartFindsAllButWhatIsTorn(t *testing.T) {
	w := newWorld(t, mebibyte)
	w.keep("a", "whole", 1024)
	w.keep("a", "torn", 1024)
	torn, _ := w.Find("a-torn", "c", 0)
	w.check(os.Truncate(filepath.Join(torn, recordFile), 10))
	w.Store = New(w.cfg)
	w.cluster.Delete(namespace(metav1.NamespaceSystem, ""), namespace("a", "")) // as in a mirror that is yet to be filled
	w.Trim()
	if w.expect("a", "whole"); w.onDisk() != overhead+1024 {
		t.Errorf("the logs take %d bytes", w.onDisk())
	}
}

func TestLogsGoWithAgeAndWithTheirNamespace(t *testing.T) {
	w := newWorld(t, mebibyte)
	w.keep("a", "old", 1024)
	w.cfg.Clock.Advance(maxAge / 2)
	w.keep("a", "young", 1024)
	w.keep("b", "other", 1024)
	var running sync.WaitGroup
	running.Go(func() { w.Run(t.Context()) })
	t.Cleanup(running.Wait)
	await := func(want string, runs int64) {
		objectstest.Eventually(t, func() error {
			if got := w.names("a") + "," + w.names("b"); got != want || w.onDisk() != runs*(overhead+1024) {
				return fmt.Errorf("there are %q in %d bytes, want %q", got, w.onDisk(), want)
			}
			return nil
		})
	}
	w.cluster.Put(namespace("b", "another of that name"))
	await("old young,", 2)
	w.cfg.Clock.Advance(maxAge / 2)
	await("young,", 1)
}

// BenchmarkTrimWhenFull is what the end of a pod costs a node that keeps as many runs as it can.
func BenchmarkTrimWhenFull(b *testing.B) {
	w := newWorld(b, 256*mebibyte)
	w.cfg.Spare = func() int64 { return 1 << 40 }
	for i := range 4096 {
		w.keep("a", fmt.Sprint("cron", i%10, "-", i), 64)
	}
	w.Trim()
	for i := 4096; b.Loop(); i++ {
		w.keep("a", fmt.Sprint("cron", i%10, "-", i), 64)
		w.Trim()
	}
}
