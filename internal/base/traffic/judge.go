package traffic

import (
	"hash/fnv"
	"math"
	"time"
)

// A Judge compares a new revision with the old one, by the requests that one edge gives to both.
//
// Each visitor goes to the new revision with probability w. If the two are equally good, each
// failure therefore lands on the new one with probability w, whatever else is happening. If the
// new one fails θ times as often, that probability is θw/(θw+1−w). The evidence is the running
// product of the ratio between the two. For equal revisions its expectation stays 1, so it reaches
// 1,000 at most once in 1,000 trials, however often it is looked at and however w changes.
// Slow answers are counted in the same way.
//
// It is not safe for concurrent use.
type Judge struct {
	evidence         Evidence
	salt             uint64
	failing, slower  product
	oldTimes         Histogram
	newTimes         Histogram
	failed, waited   visitors
	warm             bool // a request has gone to a new pod that is no longer cold
	lastSlowEvidence time.Time
}

// The values of θ, over which the evidence is averaged.
var (
	failureRatios  = [...]float64{2, 4, 10, 50, 1000}
	slownessRatios = [...]float64{4, 10, 50}
)

const (
	// ownAlarm is the product at which an edge stops the new revision without waiting for the leader.
	// It is higher than alarm, since each edge has a chance of its own to be wrong.
	ownAlarm = 10 * alarm
	// margin is how much more often, of all its requests, a revision may fail that is called no worse.
	margin = 0.05

	// An answer is slow once it has taken slowFactor times the old revision's P90, and minSlowness more than that.
	slowFactor, minSlowness = 1.5, 5 * time.Millisecond
	minTimes                = 20 // of the old revision, before anything is slow
	// slowGap separates the slow answers that are evidence, since one pause of a pod holds up many.
	slowGap = 500 * time.Millisecond

	// A pod is cold for its first requests and its first moments with them.
	coldRequests, coldTime = 20, 5 * time.Second
)

// NewJudge returns one that has seen nothing.
func NewJudge(trial Trial) *Judge {
	hash := fnv.New64a()
	hash.Write([]byte(trial.ID))
	return &Judge{evidence: Evidence{Trial: trial}, salt: hash.Sum64()}
}

// A Visit is one request.
type Visit struct {
	Visitor uint64
	// New says which revision has it, and Share with what probability that is the new one.
	New   bool
	Share float64
	// Cold is for the caller to set, by the pod's Warmth.
	Cold bool
}

// Assign gives a request to a revision. Every edge gives a visitor to the same one, and a rising share moves nobody back.
func (j *Judge) Assign(visitor uint64, share float64) Visit {
	if j.evidence.Stopped.Worse() {
		share = 0
	}
	// The finalizer of SplitMix64 spreads the bits.
	x := visitor ^ j.salt
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return Visit{Visitor: visitor, New: float64((x^x>>31)>>11)/(1<<53) < share, Share: share}
}

// compares reports whether the visit could have gone either way.
func (v Visit) compares() bool { return v.Share > 0 && v.Share < 1 }

func (j *Judge) tally(v Visit) *Tally {
	if v.New {
		return &j.evidence.New
	}
	return &j.evidence.Old
}

// SetStep has the evidence for the new revision start afresh if the step is another.
func (j *Judge) SetStep(step int) {
	if step != j.evidence.Step {
		j.evidence.Step, j.evidence.Assurance = step, 0
	}
}

// Begin returns after how long, with no answer, Slow is to be called. Zero means never.
func (j *Judge) Begin(v Visit) time.Duration {
	j.warm = j.warm || v.New && !v.Cold
	if !v.compares() || j.oldTimes.Total < minTimes || !v.New && !j.warm {
		return 0
	}
	usual := j.oldTimes.Percentile(90)
	limit := max(time.Duration(slowFactor*float64(usual)), usual+minSlowness)
	if v.New && v.Cold {
		return max(limit, coldTime)
	}
	j.tally(v).Timed++
	return limit
}

// Slow notes a request that is overdue.
func (j *Judge) Slow(v Visit, now time.Time) {
	if v.New && v.Cold {
		j.evidence.New.Timed++
	}
	j.tally(v).Slow++
	if now.Sub(j.lastSlowEvidence) >= slowGap && j.waited.first(v.Visitor) {
		j.lastSlowEvidence = now
		j.slower.multiply(j.evidence.Slower[:], slownessRatios[:], v)
		j.reconsider()
	}
}

// An Outcome is how a request ended.
type Outcome struct {
	Latency time.Duration
	// Failure describes the request if it failed, and is otherwise empty.
	Failure string
	// OldFailedToo says that it was replayed on the old revision, with no better result.
	OldFailedToo bool
}

// End notes a request's outcome.
func (j *Judge) End(v Visit, o Outcome) {
	e, failed := &j.evidence, o.Failure != ""
	j.tally(v).Requests++
	switch {
	case failed:
		j.tally(v).Failures++
	case v.New:
		j.newTimes.Add(o.Latency)
	default:
		j.oldTimes.Add(o.Latency)
	}
	if !v.compares() {
		return
	}
	if j.warm {
		e.Assurance += math.Log(assurance(v, failed))
	}
	// A visitor keeps to one revision, so only their first failure is news.
	if failed && !o.OldFailedToo && j.failed.first(v.Visitor) {
		if v.New && e.Example == "" {
			e.Example = o.Failure
		}
		j.failing.multiply(e.Failing[:], failureRatios[:], v)
		j.reconsider()
	}
}

// assurance returns a request's factor in a bet that the new revision fails less than margin more often
// than the old. If it does not, the factor's expectation is at most 1. About 120 clean requests win the bet.
func assurance(v Visit, failed bool) float64 {
	difference := 0.0 // an unbiased estimate of that between the two rates
	if failed && v.New {
		difference = 1 / v.Share
	} else if failed {
		difference = -1 / (1 - v.Share)
	}
	return 1 - v.Share/2*(difference-margin)
}

func (j *Judge) reconsider() {
	if verdict := j.evidence.verdictAt(ownAlarm); verdict.Worse() {
		j.evidence.Stopped = verdict
	}
}

// Evidence returns what the judge has seen.
func (j *Judge) Evidence() Evidence {
	e := j.evidence
	e.New.P90, e.Old.P90 = j.newTimes.Percentile(90), j.oldTimes.Percentile(90)
	return e
}

// A product is the running evidence for each ratio. It starts with most of its stake, and puts in a
// little of the rest at each event, so that a long shared outage cannot bury what comes after it.
type product struct {
	events float64
	staked [len(failureRatios)]float64
}

func (p *product) multiply(logarithms, ratios []float64, v Visit) {
	const heldBack, ceiling = 0.2, 1e30
	p.events++
	stake, left := heldBack/(p.events*(p.events+1)), heldBack/(p.events+1)
	if p.events == 1 {
		stake += 1 - heldBack
	}
	for i, ratio := range ratios {
		factor := 1 / (ratio*v.Share + 1 - v.Share)
		if v.New {
			factor *= ratio
		}
		p.staked[i] = min((p.staked[i]+stake)*factor, ceiling)
		logarithms[i] = math.Log(p.staked[i] + left)
	}
}

// visitors remembers recent ones. Each has one place, from which a later one may push it.
type visitors struct{ places *[4096]uint64 }

// first adds a visitor, and reports whether they were unknown.
func (s *visitors) first(visitor uint64) bool {
	if s.places == nil {
		s.places = new([4096]uint64)
	}
	place := &s.places[visitor%uint64(len(s.places))]
	known := *place == visitor
	*place = visitor
	return !known
}

// Warmth says whether a pod is cold. The zero value is one that has had no request.
type Warmth struct {
	first    time.Time
	requests int
}

// Cold counts a request, and reports whether it finds the pod cold.
func (w *Warmth) Cold(now time.Time) bool {
	if w.requests == 0 {
		w.first = now
	}
	w.requests++
	return w.requests <= coldRequests || now.Sub(w.first) < coldTime
}
