// Package clock provides a cluster's time: the wall clock, plus however far a
// test has advanced it.
package clock

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Clock tells the time. The zero value is the wall clock.
type Clock struct {
	offset atomic.Int64

	mu     sync.Mutex
	alarms map[*Alarm]struct{}
}

// Now returns the current time.
func (c *Clock) Now() time.Time { return time.Now().Add(time.Duration(c.offset.Load())) }

// Advance moves the clock forward, and rings the alarms that it passes.
func (c *Clock) Advance(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.offset.Add(int64(d))
	for a := range c.alarms {
		a.timer.Reset(a.at.Sub(c.Now()))
	}
}

// Follow keeps alarms true to the date until ctx ends. Without it they miss the
// time that the host sleeps, or that its clock is set forward by.
func (c *Clock) Follow(ctx context.Context) {
	tick := time.NewTicker(time.Minute)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			c.Advance(0)
		}
	}
}

// Next returns the time of the earliest alarm that is set, except for those that may be skipped.
func (c *Clock) Next() (at time.Time, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for a := range c.alarms {
		if !a.MaySkip && (!ok || a.at.Before(at)) {
			at, ok = a.at, true
		}
	}
	return at, ok
}

// Alarm calls a function, on a goroutine of its own, when the clock reaches a time.
type Alarm struct {
	// MaySkip lets a test's clock jump past the alarm, which then rings late. It is set before the first Set.
	MaySkip bool

	clock *Clock
	ring  func()
	at    time.Time
	timer *time.Timer
}

// NewAlarm returns an alarm that is not yet set.
func (c *Clock) NewAlarm(ring func()) *Alarm { return &Alarm{clock: c, ring: ring} }

// Set replaces the alarm's time.
func (a *Alarm) Set(at time.Time) {
	c := a.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.alarms == nil {
		c.alarms = map[*Alarm]struct{}{}
	}
	a.at, c.alarms[a] = at, struct{}{}
	if a.timer == nil {
		a.timer = time.AfterFunc(at.Sub(c.Now()), a.expire)
	} else {
		a.timer.Reset(at.Sub(c.Now()))
	}
}

// Stop unsets the alarm.
func (a *Alarm) Stop() {
	a.clock.mu.Lock()
	defer a.clock.mu.Unlock()
	if a.timer != nil {
		a.timer.Stop()
	}
	delete(a.clock.alarms, a)
}

func (a *Alarm) expire() {
	c := a.clock
	c.mu.Lock()
	_, due := c.alarms[a]
	if left := a.at.Sub(c.Now()); due && left > 0 { // it was set again, or the wall clock went back
		a.timer.Reset(left)
		due = false
	}
	if due {
		delete(c.alarms, a)
	}
	c.mu.Unlock()
	if due {
		a.ring()
	}
}
