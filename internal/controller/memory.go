package controller

import (
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	firstDelay   = 250 * time.Millisecond
	longestRetry = time.Minute
	longestDelay = 5 * time.Minute // between writes marked BackOff
	// longestOutage bounds the wait after failed commits, which holds up every key.
	longestOutage = 10 * time.Second
	// Rests outside these bounds are not worth a timer, or would make a key seem stuck.
	shortestRest, longestRest = 2 * time.Millisecond, 2 * time.Second
)

// backoff spaces out something that keeps happening.
type backoff struct {
	delay time.Duration
	until time.Time
}

// strike doubles the delay, or starts anew if all was well for a good while.
func (b *backoff) strike(now time.Time, longest time.Duration) {
	if b.spent(now, longest) {
		b.delay = 0
	}
	b.delay = min(max(2*b.delay, firstDelay), longest)
	b.until = now.Add(b.delay)
}

func (b *backoff) spent(now time.Time, longest time.Duration) bool {
	return now.Sub(b.until) > longest
}

// history is what a key's next turn needs to know of its earlier ones.
type history struct {
	subject  identity
	refusals []Refusal
	// blocked holds the refused writes that are not yet worth another try.
	blocked map[Target]error
	retries backoff // of refused writes and of panics
	repeats backoff // of writes marked BackOff
}

// standing returns the refusal that target would meet again, or nil if it is worth a try.
func (h *history) standing(target Target, now time.Time) error {
	if err := h.blocked[target]; err != nil && (awaitsChange(err) || now.Before(h.retries.until)) {
		return err
	}
	return nil
}

// awaitsChange tells the refusals that only a change to an obstacle can lift, from
// those of webhooks and policies, which may end at any time.
func awaitsChange(err error) bool {
	return (apierrors.IsForbidden(err) || apierrors.IsNotFound(err)) && !strings.Contains(err.Error(), "denied")
}

// obstacle reports whether a change may lift refusals, and in which namespace if only in one.
func obstacle(key store.Key) (namespace string, ok bool) {
	switch key.Resource {
	case kinds.ResourceQuotas.Resource(), kinds.LimitRanges.Resource(), kinds.ServiceAccounts.Resource():
		return key.Namespace, true
	case kinds.Namespaces.Resource():
		return key.Name, true
	case kinds.PriorityClasses.Resource(), kinds.RuntimeClasses.Resource():
		return "", true
	}
	return "", strings.HasSuffix(key.Resource, ".admissionregistration.k8s.io")
}

// result is how a turn went.
type result struct {
	refusals []Refusal
	refused  map[Target]error
	// tried is whether a refusal is new, and timed whether one calls for a timed retry.
	tried, timed              bool
	stale, repeated, panicked bool
}

func (r *result) refuse(refusal Refusal) {
	if r.refused == nil {
		r.refused = map[Target]error{}
	}
	r.refusals, r.refused[refusal.Target] = append(r.refusals, refusal), refusal.Err
	r.tried = r.tried || refusal.Fresh
	r.timed = r.timed || !awaitsChange(refusal.Err)
}

// memory is the little that the runner knows beyond the store. Losing it only
// makes retries come sooner. A key that is at peace has no record.
type memory struct {
	mu      sync.Mutex
	records map[job]*record
	rests   map[job]*rest
	commits backoff // of every key, after a commit has failed
}

type record struct {
	history
	// lifted says that an obstacle has changed since the key's last turn began.
	lifted bool
}

type rest struct {
	timer *time.Timer
	owed  bool // the key was woken meanwhile
}

// notice looks for failed commits, and wakes the keys whose refusals may have been lifted.
func (m *memory) notice(changes []*store.Change, now time.Time, wake func(job)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	changed := map[string]bool{}
	for _, c := range changes {
		if c.Revision == 0 && !now.Before(m.commits.until) {
			m.commits.strike(now, longestOutage)
		}
		if namespace, ok := obstacle(c.Key); ok {
			changed[namespace] = true
		}
	}
	if len(changed) == 0 {
		return
	}
	for j, r := range m.records {
		if changed[""] || changed[j.key.Namespace] || j.key.Namespace == "" {
			if r.lifted = true; len(r.refusals) > 0 {
				wake(j)
			}
		}
	}
}

// outage returns when writes are next worth trying after a failed commit.
func (m *memory) outage() time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.commits.until
}

// begin starts a turn. The key has a record until end, so that no change to an obstacle is missed.
func (m *memory) begin(j job) history {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.records[j]
	if r == nil {
		r = &record{}
		m.records[j] = r
	}
	if r.lifted {
		r.blocked, r.lifted = nil, false
	}
	return r.history
}

// end finishes a turn, and returns when the key needs another, if it does.
func (m *memory) end(j job, h history, res result, now time.Time) (again time.Time, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.records[j]
	if res.repeated {
		h.repeats.strike(now, longestDelay)
	}
	if res.panicked || res.tried && res.timed {
		h.retries.strike(now, longestRetry)
	}
	// The plan reports refusals, so it must hear when they begin and when they end.
	news := len(res.refusals) != len(h.refusals) || res.tried
	if !res.stale || len(res.refusals) > 0 {
		h.refusals, h.blocked = res.refusals, res.refused
	}
	r.history = h

	troubled := len(h.refusals) > 0 || res.panicked
	if !troubled && (h.subject == identity{} || h.repeats.spent(now, longestDelay)) {
		delete(m.records, j)
	}
	if !res.panicked && (res.stale || news || r.lifted && troubled) {
		return now, true
	}
	return h.retries.until, res.panicked || res.timed
}

// rest keeps a key from being planned for a while. If it is woken meanwhile, wake follows.
func (m *memory) rest(j job, d time.Duration, wake func(job)) {
	if d < shortestRest {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.rests == nil {
		m.rests = map[job]*rest{}
	}
	r := &rest{}
	m.rests[j] = r
	r.timer = time.AfterFunc(min(d, longestRest), func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if delete(m.rests, j); r.owed {
			wake(j)
		}
	})
}

// postpone reports whether a key is resting, in which case it is now owed a turn.
func (m *memory) postpone(j job) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.rests[j]
	if r != nil {
		r.owed = true
	}
	return r != nil
}

// noneOwed reports whether no resting key is owed a turn, and idle is true at that moment.
func (m *memory) noneOwed(idle func() bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.rests {
		if r.owed {
			return false
		}
	}
	return idle()
}

func (m *memory) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.rests {
		r.timer.Stop()
	}
}
