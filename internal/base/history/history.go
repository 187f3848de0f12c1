// Package history keeps a week of measurements in bounded memory, coarser with age.
//
// Every sample goes into each of four tiers. A tier adds up the samples of its present step,
// latencies included, and at the step's end keeps one Point of them. So a percentile of
// an hour is that of the hour's requests, and no average of percentiles.
package history

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
)

const (
	// MaxSpan is how long anything is kept.
	MaxSpan = 7 * 24 * time.Hour
	// maxSeries bounds the subjects. One with a whole week takes about 30 KiB.
	maxSeries   = 1000
	maxRollouts = 100
	// recentSeconds is the least that a series' Now is averaged over.
	recentSeconds = 30
)

var tiers = [...]struct{ step, span time.Duration }{
	{10 * time.Second, 15 * time.Minute},
	{time.Minute, 3 * time.Hour},
	{10 * time.Minute, 24 * time.Hour},
	{time.Hour, MaxSpan},
}

// A Sample is a subject's activity since the one before, in the units of a Point.
type Sample struct {
	Requests, Failures, CPU float64
	Memory, Disk            float64
	Latencies               *traffic.Histogram
	// Owner is the UID of the subject's namespace, and Revisions its latest rollouts, oldest first.
	Owner     string
	Revisions Revisions
}

// Revisions are those of one object, which its UID tells from an earlier one of its name.
type Revisions struct {
	UID      string
	Rollouts []Rollout
}

// History is not safe for concurrent use. Its zero value is empty.
type History struct {
	head   head
	series map[Subject]*series
}

// head is what all series share. The fields here and in series are the format of the checkpoint.
type head struct {
	// Sampled is the time of the last sample, in Unix milliseconds.
	Sampled int64 `json:"sampled"`
	// Open has each tier's present step.
	Open [len(tiers)]step `json:"open"`
	// recent has the seconds that each of series.recent covers.
	recent [2]float64
}

// A step begins At, and samples have covered so many Seconds of it.
type step struct {
	At      int64   `json:"at"`
	Seconds float64 `json:"seconds"`
}

type series struct {
	Subject
	Owner    string              `json:"owner,omitempty"`
	Sampled  int64               `json:"sampled"`
	Points   [len(tiers)][]Point `json:"points"`
	Open     [len(tiers)]*sum    `json:"open"`
	Rollouts []Rollout           `json:"rollouts,omitempty"`
	// Revision is the highest that has been seen of the object with this UID.
	UID      string `json:"uid,omitempty"`
	Revision int64  `json:"revision,omitempty"`

	recent       [2]*sum // the older first
	memory, disk float64
}

// A sum holds totals of rates, and maxima of sizes. A nil one has had no sample.
type sum struct {
	Requests  float64            `json:"requests,omitempty"`
	Failures  float64            `json:"failures,omitempty"`
	CPU       float64            `json:"cpu,omitempty"`
	Memory    float64            `json:"memory,omitempty"`
	Disk      float64            `json:"disk,omitempty"`
	Latencies *traffic.Histogram `json:"latencies,omitempty"`
}

func (s *sum) plus(more *sum) *sum {
	if more == nil {
		return s
	}
	if s == nil {
		s = &sum{}
	}
	s.Requests, s.Failures, s.CPU = s.Requests+more.Requests, s.Failures+more.Failures, s.CPU+more.CPU
	s.Memory, s.Disk = max(s.Memory, more.Memory), max(s.Disk, more.Disk)
	if more.Latencies != nil {
		if s.Latencies == nil {
			s.Latencies = &traffic.Histogram{}
		}
		s.Latencies.Merge(more.Latencies)
	}
	return s
}

func (s *sum) point(of step) Point {
	p := Point{
		At: of.At, Requests: measure(s.Requests / of.Seconds), Failures: measure(s.Failures / of.Seconds), CPU: measure(s.CPU / of.Seconds),
		Memory: measure(s.Memory), Disk: measure(s.Disk),
	}
	if s.Latencies != nil {
		p.Median, p.P95 = float32(s.Latencies.Percentile(50).Seconds()), float32(s.Latencies.Percentile(95).Seconds())
	}
	return p
}

func measure(value float64) float32 { return float32(bounded(value)) }

// bounded keeps whatever a node has said to numbers that can be added up, stored and drawn.
func bounded(value float64) float64 {
	const most = 1e18
	if value > 0 {
		return min(value, most)
	}
	return 0 // NaN too
}

// Add records the samples of one moment. A subject that they leave out has done nothing since the last.
func (h *History) Add(now time.Time, samples map[Subject]*Sample) {
	last := time.UnixMilli(h.head.Sampled)
	covered := now.Sub(last)
	if covered <= 0 || covered > 2*Interval { // The server was down, or its clock was set.
		covered = time.Second
	}
	h.head.Sampled = now.UnixMilli()
	h.advance(now.Add(-covered/2), covered.Seconds())
	for subject, sample := range samples {
		s := h.series[subject]
		if s == nil || s.Owner != sample.Owner {
			s = &series{Subject: subject, Owner: sample.Owner}
			h.put(s)
		}
		s.Sampled = h.head.Sampled
		s.add(sample, covered.Seconds())
		s.noteRollouts(sample.Revisions, last, now)
	}
	h.trim()
}

func (h *History) put(s *series) {
	if h.series == nil {
		h.series = map[Subject]*series{}
	}
	h.series[s.Subject] = s
}

// advance opens the steps that hold a time, and counts some more seconds in them.
func (h *History) advance(at time.Time, seconds float64) {
	for i, tier := range tiers {
		open := &h.head.Open[i]
		if begins := at.Truncate(tier.step).Unix(); begins != open.At {
			for _, s := range h.series {
				s.closeStep(i, *open, begins)
			}
			*open = step{At: begins}
		}
		open.Seconds += seconds
	}
	if recent := h.head.recent; recent[1] >= recentSeconds {
		h.head.recent = [2]float64{recent[1], 0}
		for _, s := range h.series {
			s.recent = [2]*sum{s.recent[1], nil}
		}
	}
	h.head.recent[1] += seconds
}

// closeStep ends a tier's step, for one that begins at another time. That is an earlier one if the clock was set back.
func (s *series) closeStep(tier int, ended step, begins int64) {
	oldest := begins - int64(tiers[tier].span.Seconds())
	outside := func(p Point) bool { return p.At < oldest || p.At >= begins }
	points := slices.DeleteFunc(s.Points[tier], outside)
	if total := s.Open[tier]; total != nil && !outside(Point{At: ended.At}) {
		points = append(points, total.point(ended))
	}
	if len(points) == 0 {
		points = nil
	}
	s.Points[tier], s.Open[tier] = points, nil
}

func (s *series) add(sample *Sample, seconds float64) {
	total := &sum{
		Requests: bounded(sample.Requests * seconds), Failures: bounded(sample.Failures * seconds), CPU: bounded(sample.CPU * seconds),
		Memory: bounded(sample.Memory), Disk: bounded(sample.Disk), Latencies: sample.Latencies,
	}
	for i := range s.Open {
		s.Open[i] = s.Open[i].plus(total)
	}
	s.recent[1], s.memory, s.disk = s.recent[1].plus(total), sample.Memory, sample.Disk
}

// noteRollouts keeps the revisions that are new since the last sample.
func (s *series) noteRollouts(revisions Revisions, last, now time.Time) {
	if s.UID != revisions.UID {
		s.UID, s.Revision = revisions.UID, 0
	}
	followed := s.Revision > 0
	for _, r := range revisions.Rollouts {
		if r.Revision <= s.Revision {
			continue
		}
		if followed && r.At < last.Unix() { // A rollback gives an old object a new number.
			r.At = now.Unix()
		}
		s.Rollouts, s.Revision = append(s.Rollouts, r), r.Revision
	}
	s.Rollouts = slices.Delete(s.Rollouts, 0, max(len(s.Rollouts)-maxRollouts, 0))
}

// trim drops the series that have ended long ago. If there are still too many, the namespace
// that has most gives up its stalest, so that it cannot push out the others.
func (h *History) trim() {
	maps.DeleteFunc(h.series, func(_ Subject, s *series) bool { return h.head.Sampled-s.Sampled > MaxSpan.Milliseconds() })
	if len(h.series) <= maxSeries {
		return
	}
	byNamespace := map[string][]*series{}
	for _, s := range h.series {
		byNamespace[s.Namespace] = append(byNamespace[s.Namespace], s)
	}
	groups := slices.Collect(maps.Values(byNamespace))
	for _, group := range groups {
		// Of those that are still sampled the newcomers go, or none would ever have a history.
		slices.SortFunc(group, func(a, b *series) int {
			return cmp.Or(cmp.Compare(a.Sampled, b.Sampled), len(a.Points[1])-len(b.Points[1]), a.compare(b.Subject))
		})
	}
	for len(h.series) > maxSeries {
		largest := 0
		for i := range groups {
			if len(groups[i]) > len(groups[largest]) {
				largest = i
			}
		}
		delete(h.series, groups[largest][0].Subject)
		groups[largest] = groups[largest][1:]
	}
}

func (s Subject) compare(other Subject) int {
	return cmp.Or(cmp.Compare(s.Namespace, other.Namespace), cmp.Compare(s.Name, other.Name), cmp.Compare(s.Kind, other.Kind))
}

// Forget drops the series whose namespace has gone, given the UID that it had.
func (h *History) Forget(gone func(namespace, owner string) bool) {
	maps.DeleteFunc(h.series, func(_ Subject, s *series) bool { return s.Namespace != "" && gone(s.Namespace, s.Owner) })
}

// Empty reports whether there is no series.
func (h *History) Empty() bool { return len(h.series) == 0 }

// Report returns some subjects over the span before now, in the finest steps that cover it.
func (h *History) Report(now time.Time, span time.Duration, wanted func(Subject) bool) Report {
	span, tier := min(span, MaxSpan), 0
	for tiers[tier].span < span {
		tier++
	}
	r := Report{Frame: Frame{From: now.Add(-span).Unix(), To: now.Unix(), Step: int64(tiers[tier].step.Seconds())}, Series: []Series{}}
	for subject, s := range h.series {
		if !wanted(subject) {
			continue
		}
		out := Series{Subject: subject, Points: slices.Clone(s.Points[tier])}
		if total := s.Open[tier]; total != nil {
			out.Points = append(out.Points, total.point(h.head.Open[tier]))
		}
		out.Points = slices.DeleteFunc(out.Points, func(p Point) bool { return p.At+r.Step <= r.From })
		out.Rollouts = slices.DeleteFunc(slices.Clone(s.Rollouts), func(rollout Rollout) bool { return rollout.At < r.From })
		if s.Sampled == h.head.Sampled && s.recent[1] != nil {
			total := new(sum).plus(s.recent[0]).plus(s.recent[1])
			total.Memory, total.Disk = s.memory, s.disk
			out.Now = new(total.point(step{At: s.Sampled / 1000, Seconds: h.head.recent[0] + h.head.recent[1]}))
		}
		r.Series = append(r.Series, out)
	}
	slices.SortFunc(r.Series, func(a, b Series) int { return a.compare(b.Subject) })
	return r
}
