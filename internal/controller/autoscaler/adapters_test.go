package autoscaler

import (
	"math"
	"testing"
)

func FuzzReadValues(f *testing.F) {
	for _, value := range []string{`"1500m"`, `3`, `"-1"`, `"9e999"`, `"1e-999999999"`, `null`, `{}`} {
		f.Add([]byte(`{"items": [{"describedObject": {"name": "a"}, "value": ` + value + `}]}`))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		if found := readValues(body); found.sum < 0 || math.IsNaN(found.sum) || math.IsInf(found.sum, 0) {
			t.Errorf("the values add up to %v", found.sum)
		}
	})
}
