package logs

import (
	"cmp"
	"context"
	"iter"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func byTime(a, b Line) int { return a.Time.Compare(b.Time) }

// A head is a log that is being merged, and its next line.
type head struct {
	run  *run
	line Line
	next func() (Line, error, bool)
	stop func()
}

// merge passes on all that the runs have logged. It opens a log only when the merge
// reaches its start, so a week of a CronJob's pods takes one request at a time.
func (r *reader) merge(ctx context.Context, runs []*run, each func(Line) error) error {
	var heads []*head // in order of their lines
	defer func() {
		for _, h := range heads {
			h.stop()
		}
	}()
	for len(runs)+len(heads) > 0 {
		var h *head
		if len(heads) == 0 || len(runs) > 0 && !runs[0].Start.After(heads[0].line.Time) {
			h, runs = &head{run: runs[0]}, runs[1:]
			h.next, h.stop = iter.Pull2(r.lines(ctx, h.run, corev1.PodLogOptions{}))
		} else {
			h = heads[0]
			if err := each(h.line); err != nil {
				return err
			}
			heads = slices.Delete(heads, 0, 1)
		}
		line, err, ok := h.next()
		if ok && err == nil {
			h.line = line
			i, _ := slices.BinarySearchFunc(heads, line, func(h *head, l Line) int { return byTime(h.line, l) })
			heads = slices.Insert(heads, i, h)
			continue
		}
		h.stop()
		if err := r.miss(ctx, h.run, err); err != nil {
			return err
		}
	}
	return nil
}

// tail passes on the last lines of the merge. It reads the runs that ended last first, until the rest are too old to matter.
func (r *reader) tail(ctx context.Context, runs []*run, each func(Line) error) error {
	never := time.Now().AddDate(100, 0, 0)
	runs = slices.SortedStableFunc(slices.Values(runs), func(a, b *run) int { return cmp.Or(b.End, never).Compare(cmp.Or(a.End, never)) })
	var last []Line
	for _, run := range runs {
		if len(last) == r.Tail && run.ended() && run.End.Before(last[0].Time) {
			break
		}
		var lines []Line
		for line, err := range r.lines(ctx, run, corev1.PodLogOptions{TailLines: new(int64(r.Tail))}) {
			if err == nil {
				lines = append(lines, line)
			} else if err := r.miss(ctx, run, err); err != nil {
				return err
			}
		}
		if len(lines) == r.Tail && run.read.lines == r.Tail {
			run.read.lines = math.MaxInt // The cut fell among lines of one time, so their number is unknown.
		}
		last = append(lines, last...)
		slices.SortStableFunc(last, byTime)
		last = last[max(len(last)-r.Tail, 0):]
	}
	for _, line := range last {
		if err := each(line); err != nil {
			return err
		}
	}
	return nil
}
