package autoscaler

import (
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/autoscaling"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	// freshness is how long a signal counts. A node repeats itself twice in that time.
	freshness = 2*nodeapi.RepeatInterval + 2*time.Second
	// For cpuInitialization after its start, a pod's CPU counts only while it is ready. After that it counts
	// unless the pod has never been ready, which shows as having been unready since its first initialReadiness.
	cpuInitialization, initialReadiness = 5 * time.Minute, 30 * time.Second
)

// lacking is the error of a metric that has no measurement at present.
type lacking struct{ error }

// A census sorts the pods by what is known of one metric.
type census struct {
	measured, missing, unready group
	sum                        float64 // of the measured ones
}

type group struct {
	count    int
	requests float64 // of the resource, for a target that is relative to those
}

func (g group) plus(more group) group { return group{g.count + more.count, g.requests + more.requests} }

func (d *decision) fresh(node, signal string) (controller.Reading, bool) {
	reading, heard := d.Signals.Latest(node, signal)
	if !heard || !d.before(reading.At.Add(freshness)) {
		return controller.Reading{}, false
	}
	return reading, true
}

// usage takes the census of a resource, in one container or with "" in whole pods.
// Each pod's figures come from its own node.
func (d *decision) usage(name corev1.ResourceName, container string, relative bool) (c census, silent, err error) {
	d.measure.Usage = nil
	for _, pod := range d.pods {
		if node := pod.Spec.NodeName; node != "" {
			if d.measure.Usage == nil {
				d.measure.Usage = map[string][]types.UID{}
			}
			d.measure.Usage[node] = append(d.measure.Usage[node], pod.UID)
		}
	}
	for _, pod := range d.pods {
		containers := lasting(pod, container)
		if len(containers) == 0 { // It is of a revision that lacks the container.
			continue
		}
		one := group{count: 1}
		if relative {
			if one.requests, err = requested(pod, containers, name, container == ""); err != nil {
				return c, nil, err
			}
		}
		reading, heard := d.fresh(pod.Spec.NodeName, nodeapi.Usage)
		use, measured := used(reading.Usage[pod.UID], containers, name)
		switch {
		case objects.PodAsleep(pod):
			c.measured = c.measured.plus(one)
		case pod.Status.Phase == corev1.PodPending:
			c.unready = c.unready.plus(one)
		case !measured:
			c.missing = c.missing.plus(one)
			if !heard && silent == nil && objects.PodReady(pod) {
				silent = fmt.Errorf("node %s does not report what its pods use", pod.Spec.NodeName)
			}
		case name == corev1.ResourceCPU && warmingUp(pod, reading.At):
			c.unready = c.unready.plus(one)
		default:
			c.measured, c.sum = c.measured.plus(one), c.sum+use
		}
	}
	switch {
	case c.measured.count > 0:
		return c, silent, nil
	case len(d.pods) == 0:
		return c, nil, lacking{errNoPods}
	case c.missing.count+c.unready.count == 0:
		return c, nil, fmt.Errorf("no pod has a container named %s", container)
	case silent != nil:
		return c, silent, lacking{fmt.Errorf("unable to get metrics for resource %s: %w", name, silent)}
	}
	return c, nil, lacking{errors.New("did not receive metrics for targeted pods (pods might be unready)")}
}

// lasting returns a pod's containers and sidecars, or the one of them that is named.
func lasting(pod *corev1.Pod, name string) (found []*corev1.Container) {
	add := func(c *corev1.Container) {
		if name == "" || c.Name == name {
			found = append(found, c)
		}
	}
	for i := range pod.Spec.Containers {
		add(&pod.Spec.Containers[i])
	}
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; podspec.IsSidecar(c) {
			add(c)
		}
	}
	return found
}

// requested returns what containers ask for. If they are the whole pod, its own request comes first.
func requested(pod *corev1.Pod, containers []*corev1.Container, name corev1.ResourceName, wholePod bool) (sum float64, _ error) {
	if own := pod.Spec.Resources; wholePod && own != nil {
		if request := own.Requests[name]; !request.IsZero() {
			return amount(&request), nil
		}
	}
	for _, c := range containers {
		request, found := c.Resources.Requests[name]
		if !found {
			return 0, fmt.Errorf("missing request for %s in container %s of Pod %s", name, c.Name, pod.Name)
		}
		sum += amount(&request)
	}
	if sum == 0 {
		return 0, fmt.Errorf("the request for %s of Pod %s is zero", name, pod.Name)
	}
	return sum, nil
}

// used returns what containers use, if all of them were measured.
func used(pod nodeapi.PodUsage, containers []*corev1.Container, name corev1.ResourceName) (sum float64, measured bool) {
	for _, c := range containers {
		usage, found := pod[c.Name]
		switch {
		case !found:
			return 0, false
		case name == corev1.ResourceCPU:
			sum += plausible(usage.CPU)
		default:
			sum += plausible(float64(usage.Memory))
		}
	}
	return sum, true
}

// plausible keeps one node's figure from cancelling those of others, or overflowing a sum.
func plausible(value float64) float64 { return min(max(value, 0), 1e18) }

// warmingUp reports whether a pod's CPU, as averaged until a time, may include the work of starting.
func warmingUp(pod *corev1.Pod, until time.Time) bool {
	ready, started := objects.PodCondition(pod, corev1.PodReady), pod.Status.StartTime
	switch {
	case ready == nil || started == nil:
		return true
	case until.Sub(started.Time) < cpuInitialization:
		return ready.Status != corev1.ConditionTrue || until.Sub(ready.LastTransitionTime.Time) < nodeapi.CPUWindow
	}
	return ready.Status != corev1.ConditionTrue && ready.LastTransitionTime.Sub(started.Time) < initialReadiness
}

// edges is what the nodes have said of requests.
type edges struct {
	reports []map[traffic.Subject]traffic.Load
	silent  error
}

// edges asks for some subjects, and returns the reports so far. Visitors may come to any node, so every
// Ready one is expected to report, apart from those that a client has registered, which have no edge.
func (d *decision) edges(subjects ...traffic.Subject) (e edges) {
	d.measure.Requests = append(d.measure.Requests, subjects...)
	slices.Sort(d.measure.Requests)
	d.measure.Requests = slices.Compact(d.measure.Requests)
	for node := range kinds.Nodes.List(d.State, "") {
		reading, heard := d.fresh(node.Name, nodeapi.Requests)
		ours := node.Annotations[names.LocalNode] != "" || node.Annotations[names.NodeKey] != ""
		if heard {
			e.reports = append(e.reports, reading.Requests)
		} else if e.silent == nil && ours && objects.NodeReady(node) {
			e.silent = fmt.Errorf("node %s does not report its ingress's requests", node.Name)
		}
	}
	return e
}

// sum adds up a metric over the edges, and reports whether any of them leads to the subject.
func (e edges) sum(subject traffic.Subject, metric string) (sum float64, routed bool) {
	for _, report := range e.reports {
		load, found := report[subject]
		routed = routed || found
		if metric == autoscaling.RequestsPerSecond {
			sum += plausible(load.PerSecond)
		} else {
			sum += plausible(load.InFlight)
		}
	}
	return sum, routed
}

// lack says why nothing is known of some subjects.
func (e edges) lack(subjects string) error {
	if len(e.reports) == 0 && e.silent != nil {
		return lacking{e.silent}
	}
	return lacking{fmt.Errorf("no Ingress leads to %s", subjects)}
}

// podRequests takes the census of one of the edge's metrics.
func (d *decision) podRequests(metric string) (c census, silent, err error) {
	if len(d.pods) == 0 {
		return c, nil, lacking{errNoPods}
	}
	subjects := make([]traffic.Subject, len(d.pods))
	for i, pod := range d.pods {
		subjects[i] = traffic.Pod(pod.Namespace, pod.Name)
	}
	edges := d.edges(subjects...)
	for i, pod := range d.pods {
		load, routed := edges.sum(subjects[i], metric)
		c.count(pod, load, routed)
	}
	if c.measured.count == 0 {
		return c, edges.silent, edges.lack("a ready pod of the target")
	}
	return c, edges.silent, nil
}
