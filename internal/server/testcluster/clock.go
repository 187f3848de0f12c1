package testcluster

import (
	"context"
	"sync"
	"time"

	kubeclock "k8s.io/utils/clock"

	"github.com/wherry-k8s/wherry/internal/base/clock"
)

// Now returns the cluster's time.
func (c *Cluster) Now() time.Time { return c.clock.Now() }

// Advance moves the clock from one thing that falls due to the next, and settles after each.
// If that is a timer of Clock, it waits for the clients too.
func (c *Cluster) Advance(ctx context.Context, d time.Duration) error {
	err := c.Settle(ctx)
	for err == nil && d > 0 {
		step := d
		if next, ok := c.clock.Next(); ok {
			step = min(max(next.Sub(c.Now()), time.Millisecond), d)
		}
		wakesClient := c.timers.anyDue(c.Now().Add(step))
		c.clock.Advance(step)
		d -= step
		if wakesClient {
			err = c.SettleAll(ctx, Quiet)
		} else {
			err = c.Settle(ctx)
		}
	}
	return err
}

// Clock returns the cluster's clock, in the form that client-go and controller-runtime take.
func (c *Cluster) Clock() kubeclock.WithTickerAndDelayedExecution { return clientClock{c} }

type clientClock struct{ *Cluster }

func (c clientClock) Since(t time.Time) time.Duration        { return c.Now().Sub(t) }
func (c clientClock) After(d time.Duration) <-chan time.Time { return c.NewTimer(d).C() }
func (c clientClock) Sleep(d time.Duration)                  { <-c.After(d) }
func (c clientClock) Tick(d time.Duration) <-chan time.Time  { return c.NewTicker(d).C() }

func (c clientClock) NewTimer(d time.Duration) kubeclock.Timer { return c.AfterFunc(d, nil) }

func (c clientClock) AfterFunc(d time.Duration, f func()) kubeclock.Timer {
	t := &timer{cluster: c.Cluster, fired: make(chan time.Time, 1), run: f}
	t.alarm = c.clock.NewAlarm(t.ring)
	t.Reset(d)
	return t
}

// timers holds the time of each that is set.
type timers struct {
	mu  sync.Mutex
	set map[*timer]time.Time
}

func (t *timers) anyDue(by time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, at := range t.set {
		if !at.After(by) {
			return true
		}
	}
	return false
}

type timer struct {
	cluster *Cluster
	alarm   *clock.Alarm
	fired   chan time.Time
	run     func() // nil for one that sends its time
}

func (t *timer) C() <-chan time.Time { return t.fired }

func (t *timer) ring() {
	all, now := &t.cluster.timers, t.cluster.Now()
	all.mu.Lock()
	defer all.mu.Unlock()
	if at, set := all.set[t]; !set || at.After(now) { // It was stopped or reset as it rang.
		return
	}
	delete(all.set, t)
	if t.run != nil {
		go t.run()
	} else {
		t.fired <- now
	}
}

func (t *timer) stopLocked() (wasSet bool) {
	_, wasSet = t.cluster.timers.set[t]
	delete(t.cluster.timers.set, t)
	t.alarm.Stop()
	select {
	case <-t.fired: // As with package time, nothing stale is received afterwards.
		return true
	default:
		return wasSet
	}
}

func (t *timer) Stop() bool {
	t.cluster.timers.mu.Lock()
	defer t.cluster.timers.mu.Unlock()
	return t.stopLocked()
}

func (t *timer) Reset(d time.Duration) bool {
	all, at := &t.cluster.timers, t.cluster.Now().Add(d)
	all.mu.Lock()
	defer all.mu.Unlock()
	wasSet := t.stopLocked()
	if all.set == nil {
		all.set = map[*timer]time.Time{}
	}
	all.set[t] = at
	t.alarm.Set(at)
	return wasSet
}

// NewTicker returns one that ticks once for a jump of the clock, however long. A work queue has
// one of half a second, and Advance would otherwise stop for it 7,200 times an hour.
func (c clientClock) NewTicker(d time.Duration) kubeclock.Ticker {
	t := &ticker{ticks: make(chan time.Time, 1)}
	t.alarm = c.clock.NewAlarm(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.stopped {
			return
		}
		t.alarm.Set(c.Now().Add(d))
		select {
		case t.ticks <- c.Now():
		default:
		}
	})
	t.alarm.MaySkip = true
	t.alarm.Set(c.Now().Add(d))
	return t
}

type ticker struct {
	alarm *clock.Alarm
	ticks chan time.Time

	mu      sync.Mutex
	stopped bool
}

func (t *ticker) C() <-chan time.Time { return t.ticks }

func (t *ticker) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	t.alarm.Stop()
}
