package api_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const autoscalers = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers"

// autoscale makes a Deployment of two ready pods, and an autoscaler for it that has no window for scaling down.
func (c *cluster) autoscale(metric string) {
	ok(c.AppsV1().Deployments(ns).Create(c.t.Context(), deployment("web", 2), create))
	c.awaitText(deployments+"/web", `"readyReplicas":2`)
	stored := c.post(autoscalers, `{metadata: {name: web}, spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web},
		maxReplicas: 20, behavior: {scaleDown: {stabilizationWindowSeconds: 0},
		scaleUp: {policies: [{type: Pods, value: 20, periodSeconds: 1}]}},
		metrics: [`+metric+`]}}`).want(201)
	wantText(c.t, stored.header.Get("Warning"), "!measured")
}

// wantReplicas lets some time pass, in steps that are shorter than a poll, and checks the size of that Deployment.
func (c *cluster) wantReplicas(after time.Duration, want int) {
	c.t.Helper()
	for c.settle(); after > 0; after -= 5 * time.Second {
		c.clock.Advance(5 * time.Second)
		c.settle()
	}
	c.get(deployments+"/web/scale").want(200, fmt.Sprintf(`"spec":{"replicas":%d}`, want))
}

func TestAutoscalerAsksAdapters(t *testing.T) {
	const custom, external = "custom.metrics.k8s.io/", "external.metrics.k8s.io/"
	const labelled = "selector: {matchLabels: {queue: mail}}"
	for name, tc := range map[string]struct {
		api, metric, asked string
		want               int
	}{
		"external, summed": {
			external + "v1beta1",
			"{type: External, external: {metric: {name: jobs, " + labelled + "}, target: {type: AverageValue, averageValue: 10}}}",
			"jobs?labelSelector=queue%3Dmail", 6,
		},
		"a total is applied once to the pods that it was measured beside": {
			external + "v1beta1", "{type: External, external: {metric: {name: 'a b?'}, target: {type: Value, value: 30}}}", "a%20b%3F?", 4,
		},
		"pods": {
			custom + "v1beta2",
			"{type: Pods, pods: {metric: {name: jobs, " + labelled + "}, target: {type: AverageValue, averageValue: 10}}}",
			"pods/*/jobs?labelSelector=app%3Dweb&metricLabelSelector=queue%3Dmail", 6,
		},
		"an object": {
			custom + "v1beta1", `{type: Object, object: {describedObject: {apiVersion: networking.k8s.io/v1, kind: Ingress, name: front},
				metric: {name: requests-per-second}, target: {type: AverageValue, averageValue: 20}}}`,
			"ingresses.networking.k8s.io/front/requests-per-second?", 3,
		},
		"only its own namespace": {
			custom + "v1beta2", `{type: Object, object: {describedObject: {apiVersion: v1, kind: Namespace, name: kube-system},
				metric: {name: jobs}, target: {type: AverageValue, averageValue: 12}}}`, "metrics/jobs?", 5,
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := startFull(t)
			e, root := c.newExtension(tc.api), "/apis/"+tc.api+"/namespaces/default/"
			e.HandleFunc(root, func(w http.ResponseWriter, r *http.Request) {
				const account = "system:serviceaccount:kube-system:horizontal-pod-autoscaler"
				if r.RequestURI != root+tc.asked || r.Header.Get("X-Remote-User") != account {
					t.Errorf("%s asked for %s", r.Header["X-Remote-User"], r.RequestURI)
				}
				pods := ok(c.CoreV1().Pods(ns).List(t.Context(), metav1.ListOptions{})).Items
				_, _ = fmt.Fprintf(w, `{"items": [{"describedObject": {"name": %q}, "value": "40"},
					{"describedObject": {"name": %q}, "value": "20000m"}]}`, pods[0].Name, pods[1].Name)
			})
			c.autoscale(tc.metric)
			c.awaitText(autoscalers+"/web", "metrics API ("+strings.Split(tc.api, "/")[0]+") is served")
			e.register()
			e.awaitAvailable()
			c.wantReplicas(5*time.Second, tc.want)
		})
	}
}

func TestAutoscalerKeepsItsPodsWhileAnAdapterFails(t *testing.T) {
	c := startFull(t)
	e := c.extend("external.metrics.k8s.io/v1beta1").awaitAvailable()
	var items atomic.Pointer[string]
	var polls atomic.Int32
	e.reply("/apis/"+e.groupVersion+"/namespaces/default/jobs", func() string {
		polls.Add(1)
		return `{"items": [` + *items.Load() + `]}`
	})
	items.Store(new(`{"value": "50"}`))
	c.autoscale("{type: External, external: {metric: {name: jobs}, target: {type: AverageValue, averageValue: 10}}}")
	c.wantReplicas(time.Minute, 5)
	c.get(autoscalers+"/web").want(200, `"current":{"averageValue":"10"}`, "ValidMetricFound")
	if n := polls.Load(); n < 4 || n > 8 {
		t.Errorf("the adapter was asked %d times in a minute", n)
	}
	for answer, why := range map[string]string{
		``: "no metrics were returned", `{}`: "no quantity", `{"value": "1e-999999999"}`: "exponent", `{`: "no list of metrics",
	} {
		items.Store(&answer)
		c.wantReplicas(45*time.Second, 5)
		c.get(autoscalers+"/web").want(200, "FailedGetExternalMetric", why)
	}
	items.Store(new(`{"value": "20"}`))
	c.wantReplicas(time.Minute, 2)

	c.delete(autoscalers + "/web").want(200)
	c.settle()
	before := polls.Load()
	if c.wantReplicas(time.Minute, 2); polls.Load() != before {
		t.Error("the adapter is still asked")
	}
}
