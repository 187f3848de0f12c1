package autoscaler

import (
	"hash/maphash"
	"slices"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/objects"
)

// longestPeriod is that of a policy.
const longestPeriod = 30 * time.Minute

// memo is an autoscaler's history. A plan edits a copy, and replaces the slices that it changes.
type memo struct {
	// What the last plan saw.
	hpa      *autoscalingv2.HorizontalPodAutoscaler
	target   types.UID
	replicas int32

	// recommendations has the last time of each recommended size, oldest first.
	recommendations []entry
	// advised is the time of the last plan, if that had the metrics for a recommendation.
	advised time.Time
	// changes are the autoscaler's own, as differences. One is noted when a plan sees the size that was asked for.
	changes []entry
	asked   int32
	// forgotten is the time of the last change before this memo began, whose size is not known.
	forgotten time.Time

	// readyPods is a digest of those of the target, which last changed at podsChanged.
	readyPods   uint64
	podsChanged time.Time
	// alone is when no other autoscaler had any of the pods, and neighbours a digest of their targets then.
	alone      time.Time
	neighbours uint64

	// polled is what adapters last answered.
	polled polled

	// reported is when the status last changed. It is zero if the spec has since.
	reported time.Time
	// waitingSince is when measurements began to be missing, or zero.
	waitingSince time.Time
	// warned has the warnings that have been recorded, and still hold.
	warned []string
}

type entry struct {
	at       time.Time
	replicas int32
}

// recall brings the memo up to date with what has happened since the last plan.
func (d *decision) recall() {
	last, _ := d.Memo.(*memo)
	if last == nil || last.hpa.UID != d.hpa.UID || last.target != d.target.uid {
		last = &memo{hpa: d.hpa, target: d.target.uid, replicas: d.target.replicas, podsChanged: d.Now}
		if at := d.hpa.Status.LastScaleTime; at != nil && !at.After(d.Now) {
			last.forgotten = at.Time
		}
	}
	m := *last
	d.memo, m.hpa, m.replicas, m.asked, m.advised = &m, d.hpa, d.target.replicas, -1, time.Time{}
	d.waitingSince, m.waitingSince = last.waitingSince, time.Time{}
	if d.Now.Sub(last.advised) > 2*freshness { // Nothing shows that the load was low until now.
		d.recommend(m.replicas)
	}
	if m.replicas != last.replicas && m.replicas == last.asked {
		m.changes = append(since(m.changes, d.Now.Add(-longestPeriod)), entry{d.Now, m.replicas - last.replicas})
	}
	switch {
	case d.hpa == last.hpa:
	case !equality.Semantic.DeepEqual(&d.hpa.Spec, &last.hpa.Spec):
		m.reported = time.Time{}
	case !equality.Semantic.DeepEqual(&d.hpa.Status, &last.hpa.Status):
		m.reported = d.Now
	}
}

// since returns a copy of the entries that are later than a time.
func since(entries []entry, start time.Time) []entry {
	return slices.DeleteFunc(slices.Clone(entries), func(e entry) bool { return !e.at.After(start) })
}

// recommend notes a size, and drops those that no window covers.
func (d *decision) recommend(replicas int32) {
	recent := since(d.memo.recommendations, d.Now.Add(-max(d.windows())))
	others := slices.DeleteFunc(recent, func(e entry) bool { return e.replicas == replicas })
	d.memo.recommendations = append(others, entry{d.Now, replicas})
}

func (d *decision) notePods() {
	var ready []types.UID
	for _, pod := range d.pods {
		if objects.PodReady(pod) {
			ready = append(ready, pod.UID)
		}
	}
	if digest := digestOf(ready); digest != d.memo.readyPods {
		d.memo.readyPods, d.memo.podsChanged = digest, d.Now
	}
}

var seed = maphash.MakeSeed()

func digestOf[T comparable](values []T) uint64 {
	var h maphash.Hash
	h.SetSeed(seed)
	for _, v := range values {
		maphash.WriteComparable(&h, v)
	}
	return h.Sum64()
}
