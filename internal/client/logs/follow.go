package logs

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
)

const (
	// New lines are gathered for batchDelay, or until there are maxBatch, to be put in order.
	batchDelay = 100 * time.Millisecond
	maxBatch   = 1024
	// retryPause separates attempts to regain the watch or a log. For a log that keeps
	// ending with nothing new, as a sleeping pod's does, it grows to maxPause.
	retryPause = time.Second
	maxPause   = 30 * time.Second
	// patience is how often in a row a log must fail before that is told of, so that a server can restart unnoticed.
	patience = 4
)

// A track is the runs of the containers that bear one name in pods of one name. It is read
// one run after another, with one cursor, since other clusters cannot be asked for a
// certain run, and may answer with the next.
type track struct {
	// waiting holds the runs that have not been read to their ends, oldest first.
	waiting []*run
	read    cursor
	// busy means that a request is under way, and failures counts the last ones that failed.
	busy     bool
	failures int
	// The next request comes pause after the last began, or when the pod changes.
	asked time.Time
	pause time.Duration
}

type trackKey struct{ pod, container string }

// outcome is the end of one request, for a copy of the run as it was known at the start.
type outcome struct {
	run *run
	err error
}

// follower is the state of a Read that follows. Only the goroutine of follow touches it, but for the channels.
type follower struct {
	*reader
	tracks map[trackKey]*track
	// seen holds the runs of the present pods that have been put on a track, or had ended before.
	seen map[types.UID]map[runKey]*run

	tasks    sync.WaitGroup
	arrivals chan Line
	outcomes chan outcome
}

// podNews is a change to one pod, or with listed all the pods that there are.
type podNews struct {
	pods            []corev1.Pod
	listed, deleted bool
	err             error
}

// follow passes on what is logged after the cursors of the runs, and by new runs.
func (r *reader) follow(ctx context.Context, runs []*run, each func(Line) error) error {
	f := &follower{
		reader: r, tracks: map[trackKey]*track{}, seen: map[types.UID]map[runKey]*run{},
		arrivals: make(chan Line), outcomes: make(chan outcome),
	}
	defer f.tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, run := range runs {
		f.remember(run)
		if !run.ended() {
			f.enqueue(run)
		}
	}
	news := make(chan podNews)
	f.tasks.Go(func() { r.watchPods(ctx, news) })
	retry := time.NewTicker(retryPause)
	defer retry.Stop()

	var batch []Line
	var due <-chan time.Time
	for {
		var err error
		select {
		case line := <-f.arrivals:
			batch = append(batch, line)
			if len(batch) == 1 {
				due = time.After(batchDelay)
			} else if len(batch) == maxBatch {
				batch, err = nil, passOn(batch, each)
			}
		case <-due:
			batch, err = nil, passOn(batch, each)
		case n := <-news:
			f.notice(ctx, n)
			err = n.err
		case o := <-f.outcomes:
			err = f.finish(ctx, o)
		case <-retry.C:
			for _, t := range f.tracks {
				f.resume(ctx, t)
			}
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			return err
		}
	}
}

func passOn(batch []Line, each func(Line) error) error {
	slices.SortStableFunc(batch, byTime)
	for _, line := range batch {
		if err := each(line); err != nil {
			return err
		}
	}
	return nil
}

func (f *follower) remember(r *run) {
	if f.seen[r.Pod.UID] == nil {
		f.seen[r.Pod.UID] = map[runKey]*run{}
	}
	f.seen[r.Pod.UID][r.key()] = r
}

// enqueue puts a run on its track, where it shows that those before it have ended.
func (f *follower) enqueue(r *run) {
	key := trackKey{r.Pod.Name, r.Container}
	if f.tracks[key] == nil {
		f.tracks[key] = &track{}
	}
	t := f.tracks[key]
	for _, earlier := range t.waiting {
		earlier.End, earlier.previous = time.Now(), earlier.Pod.UID == r.Pod.UID
	}
	t.waiting = append(t.waiting, r)
}

func (f *follower) notice(ctx context.Context, n podNews) {
	present := map[types.UID]bool{}
	for i := range n.pods {
		pod := &n.pods[i]
		present[pod.UID] = true
		owner := logapi.PodOf(pod)
		if m, _ := f.middle(); owner.OwnerKind == m.kind {
			if _, known := f.owned[owner.OwnerName]; !known {
				f.lookUpOwners(ctx)
			}
		}
		if f.selects(owner) {
			f.noticeRuns(pod)
		}
	}
	for uid, runs := range f.seen {
		if n.listed && !present[uid] || n.deleted && present[uid] {
			for _, run := range runs {
				run.End = time.Now()
			}
			delete(f.seen, uid)
		}
	}
	for key, t := range f.tracks {
		f.resume(ctx, t)
		if len(t.waiting) == 0 && time.Since(t.read.time) > time.Hour {
			delete(f.tracks, key)
		}
	}
}

func (f *follower) noticeRuns(pod *corev1.Pod) {
	for _, run := range runsOf(pod) {
		if known := f.seen[pod.UID][run.key()]; known == nil {
			f.remember(run)
			f.enqueue(run)
		} else if run.ended() {
			known.End, known.previous = run.End, run.previous
		}
		if t := f.tracks[trackKey{pod.Name, run.Container}]; t != nil {
			t.pause = 0
		}
	}
}

// resume starts a track's next request, if one is due.
func (f *follower) resume(ctx context.Context, t *track) {
	if t.busy || len(t.waiting) == 0 || time.Since(t.asked) < t.pause {
		return
	}
	t.busy, t.asked, t.pause = true, time.Now(), min(max(2*t.pause, retryPause), maxPause)
	run := *t.waiting[0]
	if t.read.covers(run.read) {
		run.read = t.read
	}
	f.tasks.Go(func() {
		o := outcome{run: &run}
		for line, err := range f.lines(ctx, &run, corev1.PodLogOptions{Follow: true}) {
			if err != nil {
				o.err = err
				break
			}
			if !send(ctx, f.arrivals, line) {
				break
			}
		}
		send(ctx, f.outcomes, o)
	})
}

// finish takes the end of a request. A run is done with once it has been read after it was known to have ended.
func (f *follower) finish(ctx context.Context, o outcome) error {
	t := f.tracks[trackKey{o.run.Pod.Name, o.run.Container}]
	if t.read != o.run.read {
		t.pause, t.failures = min(t.pause, retryPause), 0
	}
	t.read, t.busy, t.failures = o.run.read, false, t.failures+1
	if o.err == nil {
		t.failures = 0
	}
	worthTelling := t.failures == patience || isDenial(o.err)
	// The node of a pod that is gone may never be back, and must not hold up the pod's successor.
	abandoned := t.failures >= patience && len(t.waiting) > 1
	if o.run.ended() && (o.err == nil || abandoned) {
		t.waiting, t.failures, t.pause = t.waiting[1:], 0, 0
	}
	f.resume(ctx, t)
	if !worthTelling {
		return nil
	}
	return f.miss(ctx, o.run, o.err)
}

// watchPods sends news until ctx ends. It outlasts a server that restarts, but not one that denies access.
func (r *reader) watchPods(ctx context.Context, news chan<- podNews) {
	for {
		if err := r.watchPodsOnce(ctx, news); isDenial(err) {
			send(ctx, news, podNews{err: err})
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(retryPause):
		}
	}
}

func (r *reader) watchPodsOnce(ctx context.Context, news chan<- podNews) error {
	options := r.listOptions()
	list, err := r.client.Pods(r.Namespace).List(ctx, options)
	if err != nil {
		return err
	}
	send(ctx, news, podNews{pods: list.Items, listed: true})
	options.ResourceVersion = list.ResourceVersion
	w, err := r.client.Pods(r.Namespace).Watch(ctx, options)
	if err != nil {
		return err
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		if pod, ok := event.Object.(*corev1.Pod); ok {
			send(ctx, news, podNews{pods: []corev1.Pod{*pod}, deleted: event.Type == watch.Deleted})
		}
	}
	return nil
}

// send reports false if ctx ended first.
func send[T any](ctx context.Context, to chan<- T, value T) bool {
	select {
	case to <- value:
		return true
	case <-ctx.Done():
		return false
	}
}
