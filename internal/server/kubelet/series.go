package kubelet

import (
	"net/http"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
)

// Families gathers series under their names. They share their labels, which a
// prometheus.Registry would copy and hash for each of some thousands.
type Families struct {
	list   []*dto.MetricFamily
	byName map[string]*dto.MetricFamily
	// timestamp, if it is set, is that of every series.
	timestamp *int64
}

type labels []*dto.LabelPair

// with returns l and more, which alternates names and values.
func (l labels) with(more ...string) labels {
	l = slices.Clip(l)
	for pair := range slices.Chunk(more, 2) {
		l = append(l, &dto.LabelPair{Name: &pair[0], Value: &pair[1]})
	}
	return l
}

// add makes a counter if the name ends in _total, and otherwise a gauge.
func (f *Families) add(name string, l labels, value float64) {
	counter := strings.HasSuffix(name, "_total")
	family := f.byName[name]
	if family == nil {
		family = &dto.MetricFamily{Name: new(name), Type: dto.MetricType_GAUGE.Enum()}
		if counter {
			family.Type = dto.MetricType_COUNTER.Enum()
		}
		f.list, f.byName[name] = append(f.list, family), family
	}
	metric := &dto.Metric{Label: l, TimestampMs: f.timestamp}
	if counter {
		metric.Counter = &dto.Counter{Value: &value}
	} else {
		metric.Gauge = &dto.Gauge{Value: &value}
	}
	family.Metric = append(family.Metric, metric)
}

func newFamilies() *Families { return &Families{byName: map[string]*dto.MetricFamily{}} }

func seconds(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }

// Send answers a scrape in Prometheus' text format.
func Send(w http.ResponseWriter, f *Families) error {
	w.Header().Set("Content-Type", string(expfmt.NewFormat(expfmt.TypeTextPlain)))
	for _, family := range f.list {
		if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
			return err
		}
	}
	return nil
}
