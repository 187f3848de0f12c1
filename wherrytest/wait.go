package wherrytest

import (
	"context"
	"time"

	"k8s.io/utils/clock"

	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// Settle returns once the cluster's controllers and nodes have nothing left to do
// but wait for the clock. For controllers that the test runs itself, there is SettleAll.
func (c *Cluster) Settle() {
	c.t.Helper()
	c.must(c.inner.Settle(context.Background()))
}

// SettleAll is Settle that waits for the cluster's clients too: until they have had every event, regained
// their watches, retried what failed, and then been silent for at least 150 ms. It cannot see a
// controller that is waiting for something else, such as another server: use Eventually for that.
func (c *Cluster) SettleAll() {
	c.t.Helper()
	c.must(c.inner.SettleAll(context.Background(), testcluster.Quiet))
}

// Eventually calls check until it returns nil. If that has not happened within 30 seconds,
// or what Patience says, the test fails with the last error. The cluster's clock is not advanced.
func (c *Cluster) Eventually(check func() error) {
	c.t.Helper()
	deadline := time.Now().Add(c.patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			c.t.Fatalf("wherrytest: still, after %s: %v", c.patience, err)
		}
		time.Sleep(pause)
	}
}

// Now returns the cluster's time: the real time, plus all that it was advanced by.
func (c *Cluster) Now() time.Time { return c.inner.Now() }

// Clock returns the cluster's clock, for a controller or its work queue to use in place of package time.
// Advance stops at each of its timers, and waits for the clients as SettleAll does. A ticker ticks once for a jump.
func (c *Cluster) Clock() clock.WithTickerAndDelayedExecution { return c.inner.Clock() }

// Advance moves the cluster's clock forward by d. Whatever falls due on the way
// happens in order, and the cluster has settled when it returns.
//
// ServiceAccount tokens expire by this clock. The configurations that this package returns do not.
func (c *Cluster) Advance(d time.Duration) {
	c.t.Helper()
	c.must(c.inner.Advance(context.Background(), d))
}
