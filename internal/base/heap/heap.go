// Package heap tunes the garbage collector for a process that is only a server.
// Its settings are process-wide, so an embedded cluster leaves them to its host.
package heap

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	// Garbage may always grow to headroom. Go's default would collect a small heap very often.
	headroom = 24 << 20
	// maxSpare is the most memory that is spent only to collect less often.
	maxSpare = 512 << 20

	// In a heap that is this large, the collector spends much of its time finding pages.
	large = 64 << 20

	// quiet is how long after the last collection memory is given back.
	quiet = 10 * time.Second
)

// Tune paces the collector until ctx ends, unless GOGC says how. If started is not nil, the collector
// rests until that is closed, since nearly all that a start allocates stays.
// Unless GOMEMLIMIT is set, garbage is always collected rather than take the process past limit bytes.
func Tune(ctx context.Context, limit int64, started <-chan struct{}) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(limit)
	}
	if os.Getenv("GOGC") != "" {
		return
	}
	if started != nil {
		debug.SetGCPercent(-1)
		<-started
	}
	pace := func(live uint64) {
		live = max(live, 4<<20)
		debug.SetGCPercent(int(100 * garbage(live, uint64(limit)) / live))
	}
	if now := read(); now.allocated > large { // A start has loaded that, and no collection has counted it.
		pace(now.allocated)
	} else {
		pace(now.live)
	}
	collected := make(chan struct{}, 1)
	notify(ctx, collected)
	rest := time.NewTimer(quiet)
	defer rest.Stop()
	for released := uint64(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-collected:
			now := read()
			// This comes first, since asking for huge pages can take seconds.
			pace(now.live)
			if now.allocated-released > headroom/8 { // and not merely because of the last release
				rest.Reset(quiet)
			}
			if now.live > large && now.returned < now.live/4 { // huge pages would take back what was returned
				useHugePages()
			}
		case <-rest.C:
			debug.FreeOSMemory()
			released = read().allocated
		}
	}
}

// garbage returns how much of it may gather: from half of what is live to twice, as the machine has memory to spare.
// Of 100 MiB that are live, that is 50 MiB on a machine of 512, and 200 MiB on one of 8 GiB.
func garbage(live, limit uint64) uint64 {
	return max(headroom, live/2, min(2*live, limit/16, maxSpare))
}

// usage is in bytes.
type usage struct{ live, allocated, returned uint64 }

func read() usage {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/gc/heap/allocs:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	metrics.Read(samples)
	return usage{samples[0].Value.Uint64(), samples[1].Value.Uint64(), samples[2].Value.Uint64()}
}

// notify signals after each collection, by leaving it something to collect.
func notify(ctx context.Context, collected chan<- struct{}) {
	runtime.AddCleanup(new(*int), func(struct{}) {
		select {
		case collected <- struct{}{}:
		default:
		}
		if ctx.Err() == nil {
			notify(ctx, collected)
		}
	}, struct{}{})
}
