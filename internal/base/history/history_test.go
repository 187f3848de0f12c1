package history

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
)

var (
	web    = Subject{"Deployment", "shop", "web"}
	monday = time.Date(2026, 1, 5, 0, 0, 0, 0, time.UTC)
)

func all(Subject) bool { return true }

func latencies(n int, each time.Duration) *traffic.Histogram {
	h := &traffic.Histogram{}
	for range n {
		h.Add(each)
	}
	return h
}

// record samples web each minute after from, and returns the time of the last sample.
func record(h *History, from time.Time, minutes int, sample func(minute int) *Sample) time.Time {
	for minute := range minutes {
		from = from.Add(time.Minute)
		h.Add(from, map[Subject]*Sample{web: sample(minute)})
	}
	return from
}

// badHour has an hour of slow failures, and one peak of memory, in two quiet days.
func badHour() (*History, time.Time) {
	h := &History{}
	h.Add(monday, nil)
	return h, record(h, monday, 48*60, func(minute int) *Sample {
		s := &Sample{Requests: 2, CPU: 0.25, Memory: 100, Disk: float64(minute), Latencies: latencies(120, 4*time.Millisecond)}
		s.Revisions = Revisions{"a", []Rollout{{monday.Unix(), 1}}}
		if minute/60 == 30 {
			s.Failures, s.Latencies = 1, latencies(120, 512*time.Millisecond)
		}
		if minute == 30*60+7 {
			s.Memory = 900
		}
		return s
	})
}

func expectBadHour(t *testing.T, h *History, now time.Time) {
	t.Helper()
	series := h.Report(now, MaxSpan, all).Series[0]
	want := Point{
		At: monday.Add(30 * time.Hour).Unix(), Requests: 2, Failures: 1, CPU: 0.25, Median: 0.512, P95: 0.512, Memory: 900, Disk: 1859,
	}
	if len(series.Points) != 48 || series.Points[30] != want || series.Points[31].Failures != 0 || series.Points[47].P95 != 0.004 {
		t.Errorf("the week is %+v", series.Points)
	}
	if !slices.Equal(series.Rollouts, []Rollout{{monday.Unix(), 1}}) {
		t.Errorf("the rollouts are %v", series.Rollouts)
	}
}

func TestYesterdayIsKeptInCoarserSteps(t *testing.T) {
	h, now := badHour()
	expectBadHour(t, h, now)
	for span, want := range map[time.Duration]int{15 * time.Minute: 15, time.Hour: 60, 24 * time.Hour: 144} {
		if got := len(h.Report(now, span, all).Series[0].Points); got != want {
			t.Errorf("%s has %d points, want %d", span, got, want)
		}
	}
	if got := h.Report(now, time.Hour, all).Series[0].Now; got.Requests != 2 || got.Memory != 100 || got.Disk != 2879 {
		t.Errorf("now is %+v", got)
	}
}

func TestAPercentileIsOfAllTheRequests(t *testing.T) {
	h := &History{}
	now := record(h, monday, 50, func(minute int) *Sample {
		if minute == 7 {
			return &Sample{Latencies: latencies(10000, 2*time.Millisecond)}
		}
		return &Sample{Latencies: latencies(1, time.Second)}
	})
	if got := h.Report(now, MaxSpan, all).Series[0].Points[0].P95; got != 0.002 {
		t.Errorf("95 in 100 took %v s", got)
	}
}

func TestReadersDoNotChangeTheAverages(t *testing.T) {
	for seed := range uint64(20) {
		random, h, now, total := rand.New(rand.NewPCG(seed, 0)), &History{}, monday.Add(time.Second), 0.0
		h.Add(now, nil)
		for now.Before(monday.Add(50 * time.Minute)) {
			gap, samples := time.Duration(1+random.IntN(60))*time.Second, map[Subject]*Sample{}
			if requests := float64(random.IntN(3) * 100); requests > 0 {
				samples[web], total = &Sample{Requests: requests / gap.Seconds()}, total+requests
			}
			now = now.Add(gap)
			h.Add(now, samples)
		}
		got, want := h.Report(now, MaxSpan, all).Series[0].Points[0].Requests, total/now.Sub(monday).Seconds()
		if math.Abs(float64(got)-want) > 0.001 {
			t.Errorf("seed %d: %v requests a second, want %v", seed, got, want)
		}
	}
}

func TestTheTimeThatTheServerWasDownIsAGap(t *testing.T) {
	h, steady := &History{}, func(int) *Sample { return &Sample{Requests: 3} }
	h.Add(monday, nil)
	now := record(h, record(h, monday, 5, steady).Add(30*time.Minute), 5, steady)
	points := h.Report(now, time.Hour, all).Series[0].Points
	if len(points) != 10 || slices.ContainsFunc(points, func(p Point) bool { return p.Requests != 3 }) {
		t.Errorf("the points are %+v", points)
	}

	t.Log("a clock that is set back takes its future with it")
	now = record(h, monday.Add(2*time.Minute), 3, steady)
	if points = h.Report(now, time.Hour, all).Series[0].Points; len(points) != 5 || points[4].At >= now.Unix() {
		t.Errorf("the points are %+v", points)
	}
}

func TestARollbackIsMarkedWhenItHappens(t *testing.T) {
	h, born := &History{}, monday.Unix()
	now := record(h, monday, 11, func(minute int) *Sample {
		if minute < 10 {
			return &Sample{Revisions: Revisions{"a", []Rollout{{born, 1}}}}
		}
		return &Sample{Revisions: Revisions{"a", []Rollout{{born + 630, 2}, {born, 3}}}}
	})
	want := []Rollout{{born, 1}, {born + 630, 2}, {now.Unix(), 3}}
	if got := h.Report(now, time.Hour, all).Series[0].Rollouts; !slices.Equal(got, want) {
		t.Errorf("the rollouts are %v, want %v", got, want)
	}
}

func TestOneNamespaceCannotPushOutAnother(t *testing.T) {
	h := &History{}
	now := record(h, monday, 3, func(int) *Sample { return &Sample{Memory: 1} })
	for round := range 5 {
		flood := map[Subject]*Sample{}
		for i := range 600 {
			flood[Subject{"Pod", "noisy", fmt.Sprint(round, "-", i)}] = &Sample{Requests: math.MaxFloat64, CPU: -1}
		}
		now = now.Add(time.Minute)
		h.Add(now, flood)
	}
	r := h.Report(now, time.Hour, all)
	if last := r.Series[len(r.Series)-1]; len(r.Series) != maxSeries || last.Subject != web || last.Now != nil {
		t.Errorf("there are %d series, and the last is %+v", len(r.Series), last)
	}
	if _, err := json.Marshal(r); err != nil {
		t.Errorf("absurd numbers spoil the report: %v", err)
	}
	if h.Add(now.Add(MaxSpan+time.Minute), nil); !h.Empty() {
		t.Error("series outlast the week")
	}
}

func TestTwentyWorkloadsFitTheirBudget(t *testing.T) {
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	before, h, now, samples := heap(), &History{}, monday, map[Subject]*Sample{}
	for i := range 20 {
		samples[Subject{"Deployment", "shop", fmt.Sprint("app-", i)}] = &Sample{Requests: 1, Latencies: latencies(1, time.Second)}
	}
	for end := monday.Add(MaxSpan + 24*time.Hour); now.Before(end); now = now.Add(time.Minute) {
		h.Add(now, samples)
	}
	for range 1000 { // Somebody watches.
		now = now.Add(time.Second)
		h.Add(now, samples)
	}
	const budget = 1 << 20
	used := heap() - before
	if t.Logf("%d KiB", used>>10); used > budget {
		t.Errorf("they take %d bytes, and may take %d", used, budget)
	}
	runtime.KeepAlive(h)
}

func checkpoint(t testing.TB, h *History) []byte {
	var saved bytes.Buffer
	if err := h.Save(&saved); err != nil {
		t.Fatal(err)
	}
	return saved.Bytes()
}

func TestARestartInTheMiddleOfAStepLosesNothing(t *testing.T) {
	steady := func(minute int) *Sample {
		return &Sample{CPU: float64(minute), Latencies: latencies(minute, time.Second)}
	}
	h, now := badHour()
	now = record(h, now, 25, steady)
	restarted := &History{}
	if err := restarted.Load(bytes.NewReader(checkpoint(t, h))); err != nil {
		t.Fatal(err)
	}
	record(h, now, 50, steady)
	now = record(restarted, now, 50, steady)
	for _, tier := range tiers {
		if got, want := restarted.Report(now, tier.span, all), h.Report(now, tier.span, all); !reflect.DeepEqual(got, want) {
			t.Errorf("over %s: got %+v, want %+v", tier.span, got, want)
		}
	}
}

// The fixture is a released format. Never write it again.
func TestFormat1Opens(t *testing.T) {
	saved, err := os.ReadFile("testdata/format1.json.gz")
	h := &History{}
	if err == nil {
		err = h.Load(bytes.NewReader(saved))
	}
	if err != nil {
		t.Fatal(err)
	}
	expectBadHour(t, h, monday.Add(48*time.Hour))
	if new(History).Load(bytes.NewReader(saved[:len(saved)-5])) == nil {
		t.Error("a file that was cut short loads without a word")
	}
}

func FuzzLoad(f *testing.F) {
	h, now := badHour()
	f.Add(checkpoint(f, h))
	f.Add([]byte("{}"))
	f.Fuzz(func(t *testing.T, saved []byte) {
		h := &History{}
		_ = h.Load(bytes.NewReader(saved))
		r := h.Report(record(h, now, 2, func(int) *Sample { return &Sample{} }), MaxSpan, all)
		if _, err := json.Marshal(r); err != nil || len(r.Series) > maxSeries {
			t.Errorf("%d series: %v", len(r.Series), err)
		}
	})
}

// FuzzSample checks that nothing that a node says keeps the history from being saved.
func FuzzSample(f *testing.F) {
	for _, value := range []float64{1, math.MaxFloat64, -math.MaxFloat64, math.NaN()} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value float64) {
		h := &History{}
		record(h, monday, 3, func(int) *Sample {
			return &Sample{Requests: value, Failures: value, CPU: value, Memory: value, Disk: value}
		})
		if err := new(History).Load(bytes.NewReader(checkpoint(t, h))); err != nil {
			t.Error(err)
		}
	})
}
