package traffic

import (
	"testing"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/formattest"
)

// The places in a report's arrays mean the same to an edge and a leader of different versions.
func TestReleasedFormats(t *testing.T) {
	var h Histogram
	for _, latency := range []time.Duration{0, time.Millisecond, time.Second, time.Hour} {
		h.Add(latency)
	}
	formattest.Check(t, map[string]any{
		"LatencyBounds": LatencyBounds, "Buckets": h.Buckets, "failureRatios": failureRatios, "slownessRatios": slownessRatios,
		"Fails": Fails, "Slower": Slower, "NoWorse": NoWorse,
	})
}
