package hub

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
)

// trafficTimeout is how long a scrape waits for a node. Prometheus waits ten seconds for the whole.
const trafficTimeout = 3 * time.Second

// Traffic returns a collector of the requests that the nodes' edges have served. It asks them at each scrape.
func (h *Hub) Traffic() prometheus.Collector { return trafficCollector{h} }

type trafficCollector struct{ *Hub }

func (trafficCollector) Describe(chan<- *prometheus.Desc) {}

func (h trafficCollector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), trafficTimeout)
	defer cancel()
	state := h.store.Durable()
	var asking sync.WaitGroup
	defer asking.Wait()
	for node := range kinds.Nodes.List(state, "") {
		if !joined(node) || !h.isLinked(node.Name) {
			continue
		}
		asking.Go(func() {
			var counts []traffic.Counts
			if err := h.fetch(ctx, node.Name, nodeapi.TrafficPath, &counts); err != nil {
				h.cfg.Log.Debug("cannot get a node's traffic", "node", node.Name, "error", err)
			}
			publishTraffic(out, state, node.Name, counts)
		})
	}
	if agent := h.Local(); agent != nil {
		if counts := agent.Traffic(ctx); len(counts) > 0 {
			publishTraffic(out, state, agent.Nodes()[0].Name, counts)
		}
	}
}

// publishTraffic passes over whatever names no Ingress or route, so that a node cannot invent series.
func publishTraffic(out chan<- prometheus.Metric, state *store.Snapshot, node string, counts []traffic.Counts) {
	seen := map[store.Key]bool{}
	for _, c := range counts {
		key := kinds.Ingresses.Key(c.Namespace, c.Name)
		if kind, name, isRoute := strings.Cut(c.Name, "/"); isRoute {
			key.Resource, key.Name = map[string]string{"httproute": gateway.HTTPRoutes, "grpcroute": gateway.GRPCRoutes}[kind], name
		}
		if seen[key] || c.Namespace+c.Name != "" && state.Get(key) == nil {
			continue
		}
		seen[key] = true
		describe := func(name, help string, more ...string) *prometheus.Desc {
			labels := prometheus.Labels{"node": node, "namespace": c.Namespace, "ingress": c.Name}
			return prometheus.NewDesc("wherry_ingress_"+name, help, more, labels)
		}
		requests := describe("requests_total", "Requests that have ended, by the class of their status.", "code")
		for class, n := range c.ByClass {
			out <- prometheus.MustNewConstMetric(requests, prometheus.CounterValue, float64(n), strconv.Itoa(class+1)+"xx")
		}
		total, buckets := uint64(0), map[float64]uint64{}
		for i, n := range c.ByLatency {
			total += n
			if i < len(traffic.LatencyBounds) {
				buckets[traffic.LatencyBounds[i].Seconds()] = total
			}
		}
		latency := describe("request_duration_seconds", "Time until the answer began.")
		out <- prometheus.MustNewConstHistogram(latency, total, c.Latency.Seconds(), buckets)
		sent := describe("response_bytes_total", "Bytes of the bodies that pods answered with.")
		out <- prometheus.MustNewConstMetric(sent, prometheus.CounterValue, float64(c.BytesSent))
	}
}
