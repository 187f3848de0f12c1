package traffic

import (
	"math"
	"time"
)

// A Histogram counts latencies. It has four buckets for each doubling, from shortest to about a minute.
// Programs of different versions share them.
type Histogram struct {
	Buckets [73]uint64 `json:"buckets"`
	Total   uint64     `json:"total"`
}

const shortest = 250 * time.Microsecond

// Add counts one latency.
func (h *Histogram) Add(d time.Duration) {
	bucket := int(math.Ceil(4 * math.Log2(float64(max(d, shortest))/float64(shortest))))
	h.Buckets[min(bucket, len(h.Buckets)-1)]++
	h.Total++
}

// Merge counts those of another histogram too.
func (h *Histogram) Merge(more *Histogram) {
	for bucket, n := range more.Buckets {
		h.Buckets[bucket] += n
		h.Total += n
	}
}

// Percentile returns the upper bound of the bucket that holds a percentile, or zero if there is none.
func (h *Histogram) Percentile(percent uint64) time.Duration {
	var below uint64
	for bucket, n := range h.Buckets {
		below += n
		if below > 0 && below*100 >= h.Total*percent {
			return time.Duration(float64(shortest) * math.Exp2(float64(bucket)/4))
		}
	}
	return 0
}
