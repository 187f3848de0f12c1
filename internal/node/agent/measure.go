package agent

import (
	"context"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

const usageInterval, requestsInterval = 2 * time.Second, time.Second

// A sampler measures for one signal.
type sampler interface {
	demanded(nodeapi.Demand) bool
	// sample returns nil if it has nothing to say yet. With no demand it forgets what it had.
	sample(context.Context, nodeapi.Demand) *nodeapi.Signal
}

// startMeasuring answers the leader's demands, as far as the nodes can.
func (a *Agent) startMeasuring(ctx context.Context) {
	for node := range a.nodes {
		if a.can.Meter != nil {
			a.tasks.Go(func() { a.measure(ctx, node, usageInterval, &usageSampler{runtime: a.runtime, meter: a.can.Meter}) })
		}
		if a.opened.Requests != nil {
			a.tasks.Go(func() { a.measure(ctx, node, requestsInterval, &requestsSampler{edge: a.opened.Requests}) })
		}
	}
}

// measure signals samples while they are demanded, and otherwise has no timer.
func (a *Agent) measure(ctx context.Context, node string, interval time.Duration, s sampler) {
	var last *nodeapi.Signal
	var sent time.Time
	for sampling := false; ctx.Err() == nil; {
		demand, changed := a.link.Demand(node)
		if sampling || s.demanded(demand) {
			signal := s.sample(ctx, demand)
			due := !reflect.DeepEqual(signal, last) || time.Since(sent) >= nodeapi.RepeatInterval
			if signal != nil && due && a.link.Signal(ctx, node, *signal) == nil {
				last, sent = signal, time.Now()
			}
		}
		var next <-chan time.Time
		sampling = s.demanded(demand)
		if sampling {
			changed, next = nil, time.After(interval)
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-next:
		}
	}
}

type usageSampler struct {
	runtime runtime.Runtime
	meter   runtime.Meter
	recent  map[string][]sample // by container ID, oldest first
}

func (*usageSampler) demanded(d nodeapi.Demand) bool { return len(d.Usage) > 0 }

func (s *usageSampler) sample(_ context.Context, d nodeapi.Demand) *nodeapi.Signal {
	earlier, pods := s.recent, map[types.UID]nodeapi.PodUsage{}
	s.recent = nil
	if !s.demanded(d) {
		return nil
	}
	s.recent = map[string][]sample{}
	for _, uid := range d.Usage {
		for _, run := range s.runtime.Inspect(uid).Runs {
			if !run.Running() {
				continue
			}
			usage, err := s.meter.Usage(uid, run.Container)
			if err != nil {
				continue
			}
			now, window := sample{usage, time.Now()}, latest(earlier[run.ID], int(nodeapi.CPUWindow/usageInterval))
			s.recent[run.ID] = append(window, now)
			if len(window) == 0 || usage.CPU < window[0].CPU {
				continue
			}
			if pods[uid] == nil {
				pods[uid] = nodeapi.PodUsage{}
			}
			cores := float64(usage.CPU-window[0].CPU) / float64(now.at.Sub(window[0].at))
			pods[uid][run.Container] = nodeapi.ContainerUsage{CPU: cores, Memory: usage.Memory}
		}
	}
	return &nodeapi.Signal{Name: nodeapi.Usage, Usage: pods}
}

type requestsSampler struct {
	edge   func(context.Context, []traffic.Subject) traffic.Period
	recent []traffic.Period
	// asked says that the edge's next period is this sampler's, and not left from an earlier agent.
	asked bool
}

func (*requestsSampler) demanded(d nodeapi.Demand) bool { return len(d.Requests) > 0 }

func (s *requestsSampler) sample(ctx context.Context, d nodeapi.Demand) *nodeapi.Signal {
	period := s.edge(ctx, d.Requests)
	usable := s.asked && period.Length > 0 && s.demanded(d)
	s.asked = true
	if !usable {
		s.recent = nil
		return nil
	}
	s.recent = latest(append(s.recent, period), int(nodeapi.RequestsWindow/requestsInterval))
	return &nodeapi.Signal{Name: nodeapi.Requests, Requests: traffic.Loads(s.recent)}
}

func latest[T any](all []T, n int) []T { return all[max(len(all)-n, 0):] }
