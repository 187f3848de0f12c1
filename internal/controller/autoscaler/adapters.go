package autoscaler

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/apiregistration"
	"github.com/wherry-k8s/wherry/internal/kinds/autoscaling"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// An adapter is an extension server for custom or external metrics. One task asks all that an autoscaler needs.
const (
	pollTask = "poll"
	// pollInterval is from the end of one poll to the start of the next.
	pollInterval = 15 * time.Second
	maxAsking    = 4

	customMetrics, externalMetrics = "custom.metrics.k8s.io", "external.metrics.k8s.io"
)

// Getter reads a path below the group version of an APIService, as some user.
type Getter func(ctx context.Context, as user.Info, apiService, path string) ([]byte, error)

// A query asks an adapter for one metric.
type query struct{ apiService, path string }

// values is the answer to a query.
type values struct {
	byObject map[string]float64 // for a custom metric
	sum      float64
	err      error
}

// poll is the work of asking adapters. Its outcome is a polled.
type poll struct {
	get     Getter
	queries []query
	// readyPods is how many the target had. A total says how far off that many were, however many there are later.
	readyPods float64
}

type polled struct {
	answers   map[query]values
	readyPods float64
	at        time.Time
}

func (p poll) Do(ctx context.Context) any {
	answers := make([]values, len(p.queries))
	var asking errgroup.Group
	asking.SetLimit(maxAsking)
	for i, q := range p.queries {
		asking.Go(func() error {
			answers[i] = p.ask(ctx, q)
			return nil
		})
	}
	_ = asking.Wait() // each answer has its own error
	outcome := polled{answers: map[query]values{}, readyPods: p.readyPods}
	for i, q := range p.queries {
		outcome.answers[q] = answers[i]
	}
	return outcome
}

func (p poll) ask(ctx context.Context, q query) values {
	// As the controller's account, which may read metrics and nothing else: a path is made of what an autoscaler's author wrote.
	as := &user.DefaultInfo{Name: account, Groups: append(serviceaccount.MakeGroupNames(metav1.NamespaceSystem), user.AllAuthenticated)}
	body, err := p.get(ctx, as, q.apiService, q.path)
	if err != nil {
		return values{err: err}
	}
	return readValues(body)
}

// readValues reads a list of custom or external metrics. Every version of those has the fields that matter here.
func readValues(body []byte) values {
	var list struct {
		Items []struct {
			DescribedObject struct{ Name string }
			Value           json.RawMessage
		}
	}
	if err := json.Unmarshal(body, &list); err != nil {
		return values{err: fmt.Errorf("the answer is no list of metrics: %w", err)}
	}
	if len(list.Items) == 0 {
		return values{err: errors.New("no metrics were returned")}
	}
	found := values{byObject: map[string]float64{}}
	for _, item := range list.Items {
		if weight.Extreme(item.Value) {
			return values{err: weight.ErrExtreme}
		}
		var value resource.Quantity
		if string(item.Value) == "null" || value.UnmarshalJSON(item.Value) != nil {
			return values{err: errors.New("a metric's value is no quantity")}
		}
		found.byObject[item.DescribedObject.Name] = plausible(amount(&value))
		found.sum += plausible(amount(&value))
	}
	return found
}

// read returns an adapter's last answer to a query, and has the query polled for as long as plans read it.
func (d *decision) read(group, path string, selector *metav1.LabelSelector, selectorName string, params url.Values) (values, error) {
	var q query
	known := false
	for _, version := range []string{"v1beta1", "v1beta2"} {
		service := kinds.APIServices.Get(d.State, "", version+"."+group)
		known = known || service != nil
		if service != nil && service.Spec.Service != nil && apiregistration.Available(service) {
			q.apiService = service.Name
		}
	}
	switch {
	case !known && group == externalMetrics:
		return values{}, fmt.Errorf("no external metrics API (%s) is served", group)
	case !known:
		return values{}, fmt.Errorf("no custom metrics API (%s) is served, and only %s and %s are built in",
			group, autoscaling.RequestsPerSecond, autoscaling.RequestsInFlight)
	case q.apiService == "":
		return values{}, lacking{fmt.Errorf("the APIService of %s is not available", group)}
	}
	if selector != nil {
		parsed, err := metav1.LabelSelectorAsSelector(selector)
		if err != nil {
			return values{}, err
		}
		params.Set(selectorName, parsed.String())
	}
	q.path = "namespaces/" + d.hpa.Namespace + "/" + path + "?" + params.Encode()
	if !slices.Contains(d.queries, q) {
		d.queries = append(d.queries, q)
	}
	switch found, asked := d.memo.polled.answers[q]; {
	case !asked || !d.before(d.memo.polled.at.Add(2*pollInterval)):
		return values{}, lacking{fmt.Errorf("%s has not answered yet", group)}
	case found.err != nil:
		return values{}, lacking{fmt.Errorf("unable to fetch metrics from %s: %w", group, found.err)}
	default:
		return found, nil
	}
}

func (d *decision) readCustom(path string, metric autoscalingv2.MetricIdentifier, params url.Values) (values, error) {
	return d.read(customMetrics, path+"/"+url.PathEscape(metric.Name), metric.Selector, "metricLabelSelector", params)
}

func (d *decision) externalValue(metric autoscalingv2.MetricIdentifier) (float64, error) {
	found, err := d.read(externalMetrics, url.PathEscape(metric.Name), metric.Selector, "labelSelector", url.Values{})
	return found.sum, err
}

func (d *decision) objectValue(m *autoscalingv2.ObjectMetricSource) (float64, error) {
	of := m.DescribedObject
	gvk := schema.FromAPIVersionAndKind(of.APIVersion, of.Kind)
	plural, _ := meta.UnsafeGuessKindToResource(gvk) // for a kind of an extension server
	if kind := d.Catalog.ByKind(gvk.GroupKind()); kind != nil {
		plural = kind.GVR()
	}
	path := url.PathEscape(plural.GroupResource().String()) + "/" + url.PathEscape(of.Name)
	if gvk.Group == "" && gvk.Kind == "Namespace" { // Whichever it names, an autoscaler sees its own.
		path = "metrics"
	}
	found, err := d.readCustom(path, m.Metric, url.Values{})
	return found.sum, err
}

// podValues takes the census of a custom metric of pods.
func (d *decision) podValues(metric autoscalingv2.MetricIdentifier) (c census, err error) {
	found, err := d.readCustom("pods/*", metric, url.Values{"labelSelector": {d.target.selector}})
	if err != nil {
		return c, err
	}
	for _, pod := range d.pods {
		value, measured := found.byObject[pod.Name]
		c.count(pod, value, measured && pod.Status.Phase != corev1.PodPending)
	}
	if c.measured.count == 0 {
		return c, lacking{errors.New("did not receive metrics for targeted pods (pods might be unready)")}
	}
	return c, nil
}

// count adds a pod to the census of a metric that is no resource. A sleeping one needs no measurement.
func (c *census) count(pod *corev1.Pod, value float64, measured bool) {
	switch {
	case measured, objects.PodAsleep(pod):
		c.measured.count, c.sum = c.measured.count+1, c.sum+value
	case pod.Status.Phase == corev1.PodPending:
		c.unready.count++
	default:
		c.missing.count++
	}
}

// recallPoll keeps the outcome of a poll in the memo, since the next poll takes its place.
func (d *decision) recallPoll() {
	if task := d.Tasks[pollTask]; task.Work != nil && !task.Running() {
		d.memo.polled, _ = task.Outcome.(polled)
		d.memo.polled.at = task.Ended
	}
}

// nextPoll starts a poll if one is due, or there is a new query.
func (d *decision) nextPoll(get Getter) []controller.Action {
	task := d.Tasks[pollTask]
	last, _ := task.Work.(poll)
	switch {
	case task.Running(), task.Work == nil && d.queries == nil:
		return nil
	case d.queries == nil:
		d.memo.polled = polled{}
		return []controller.Action{controller.Forget(pollTask)}
	case slices.Equal(last.queries, d.queries) && d.before(task.Ended.Add(pollInterval)):
		return nil
	}
	return []controller.Action{controller.Start{Name: pollTask, Work: poll{get, d.queries, d.readyPods()}}}
}
