package proxy

import (
	"net/http"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/utils/lru"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// maxBuckets takes about 6 MiB. Past it, the client that was heard from longest ago starts afresh.
const maxBuckets = 16384

// limits counts the requests of each client, for the routes that limit them.
type limits struct {
	mu      sync.Mutex
	buckets *lru.Cache      // a *rate.Limiter for each bucket
	active  map[visitor]int // requests in progress, which the budget for connections bounds
}

type visitor struct {
	owner  table.Owner
	client netip.Prefix
}

type bucket struct {
	visitor
	rate filters.Rate
}

func newLimits() *limits { return &limits{buckets: lru.New(maxBuckets), active: map[visitor]int{}} }

// clientRange returns the addresses that count as one client. In IPv6, anybody has a whole /64.
func clientRange(addr netip.Addr) netip.Prefix {
	prefix, _ := addr.Prefix(min(addr.BitLen(), 64)) // The length is in range.
	return prefix
}

// admit answers 503 past a limit, as ingress-nginx does.
func (l *limits) admit(x *exchange, asked *filters.Limits) bool {
	if filters.Contains(asked.Exempt, x.client) {
		return true
	}
	v := visitor{x.route.Owner, clientRange(x.client)}
	if !l.enter(v, asked) {
		x.refuse(http.StatusServiceUnavailable)
		return false
	}
	x.onEnd = append(x.onEnd, func() { l.leave(v) })
	return true
}

// enter counts a request, unless a limit turns it away, in which case it uses up none of the others.
func (l *limits) enter(v visitor, asked *filters.Limits) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if asked.Concurrent > 0 && l.active[v] >= asked.Concurrent {
		return false
	}
	now := time.Now()
	for _, r := range asked.Rates {
		if l.limiterLocked(bucket{v, r}).TokensAt(now) < 1 {
			return false
		}
	}
	for _, r := range asked.Rates {
		l.limiterLocked(bucket{v, r}).AllowN(now, 1)
	}
	l.active[v]++
	return true
}

func (l *limits) limiterLocked(b bucket) *rate.Limiter {
	limiter, ok := l.buckets.Get(b)
	if !ok {
		limiter = rate.NewLimiter(rate.Limit(float64(b.rate.Requests)/b.rate.Period.Seconds()), b.rate.Burst)
		l.buckets.Add(b, limiter)
	}
	return limiter.(*rate.Limiter)
}

func (l *limits) leave(v visitor) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.active[v]--
	if l.active[v] == 0 {
		delete(l.active, v)
	}
}

// end releases what the filters hold for a request.
func (x *exchange) end() {
	for _, end := range x.onEnd {
		end()
	}
}
