package agent

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A penalty is the back-off of a workload whose pod this node has evicted or rejected.
type penalty struct {
	backOff
	why string
}

// workloadOf names a pod's workload and revision, so that a mended revision need not wait. It is empty for a bare pod.
func workloadOf(pod *corev1.Pod) string {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		return string(owner.UID) + "/" + pod.Labels[appsv1.ControllerRevisionHashLabelKey]
	}
	return ""
}

func (g *guard) rememberEviction(pod *corev1.Pod, why string) {
	workload, now := workloadOf(pod), g.clock.Now()
	if workload == "" {
		return
	}
	g.penaltiesMu.Lock()
	defer g.penaltiesMu.Unlock()
	maps.DeleteFunc(g.penalties, func(_ string, s penalty) bool { return now.Sub(s.until) > healthyRun })
	s := g.penalties[workload]
	s.fail(now, firstBackOff)
	s.why = why
	g.penalties[workload] = s
}

// admit decides whether a pod that is new to the node may start, and when. One that
// was admitted by an earlier process stays so, though the node may now offer less.
func (r *round) admit() {
	g := r.guard
	g.penaltiesMu.Lock()
	s := g.penalties[workloadOf(r.pod)]
	g.penaltiesMu.Unlock()
	// A pod that waits out a back-off has a start time, and has not been admitted.
	waited := len(r.containers) > 0 && r.containers[0].trouble != nil
	if r.pod.Status.StartTime != nil && !waited || r.sandbox.Up {
		r.admitted.Store(true)
		return
	}
	if !r.due(s.until) {
		for _, c := range r.containers {
			c.wait("EvictionBackOff", fmt.Sprintf("back-off %v after the node failed another pod of this workload: %s", s.delay, s.why))
		}
		return
	}
	for _, c := range r.containers {
		c.trouble = nil
	}

	g.admitting.Lock()
	defer g.admitting.Unlock()
	if reason, why := misfit(r.pod, g.node(), g.neighbours(r.pod)); reason != "" {
		g.evict(r.pod, eviction{reason: reason, message: "Pod was rejected: " + why, rejection: true})
	} else {
		r.admitted.Store(true)
	}
}

// node returns the Node as the cluster has it, with users' labels and resources, and with what the agent knows better.
func (g *guard) node() *corev1.Node {
	own := g.describe(g.name)
	n := cmp.Or(kinds.Nodes.Get(g.store.Durable(), "", g.name), own).DeepCopy()
	n.Status.Conditions = own.Status.Conditions
	if n.Status.Allocatable == nil {
		n.Labels, n.Status.Allocatable = own.Labels, corev1.ResourceList{}
	}
	maps.Copy(n.Status.Allocatable, own.Status.Allocatable)
	return n
}

// neighbours returns the other pods that take up room on the node. Those that are on their way out do not.
func (g *guard) neighbours(of *corev1.Pod) (pods []*corev1.Pod) {
	for pod := range kinds.Pods.Find(g.store.Durable(), kinds.OnNode(g.name)) {
		p := g.stateOf(pod)
		if p == nil || pod.UID == of.UID || pod.DeletionTimestamp != nil || objects.PodFinished(pod) || p.eviction.Load() != nil {
			continue
		}
		if p.admitted.Load() || pod.Status.StartTime != nil {
			pods = append(pods, pod)
		}
	}
	return pods
}

// misfit returns why a node cannot take a pod, in a kubelet's words. The scheduler has
// checked the same, unless the pod named its node or the node has changed since.
func misfit(pod *corev1.Pod, node *corev1.Node, neighbours []*corev1.Pod) (reason, why string) {
	tolerates := func(taint corev1.Taint) bool {
		return scheduling.TolerationsTolerateTaint(klog.Background(), pod.Spec.Tolerations, &taint, true)
	}
	for _, c := range node.Status.Conditions {
		barred := c.Type == corev1.NodeDiskPressure || c.Type == corev1.NodePIDPressure ||
			c.Type == corev1.NodeMemoryPressure && pod.Status.QOSClass == corev1.PodQOSBestEffort &&
				!tolerates(corev1.Taint{Key: corev1.TaintNodeMemoryPressure, Effect: corev1.TaintEffectNoSchedule})
		if barred && c.Status == corev1.ConditionTrue && priority(pod) < criticalPriority {
			return evicted, fmt.Sprintf("The node had condition: [%s]. ", c.Type)
		}
	}
	reason, why = shortage(pod, node, neighbours)
	if reason != "" {
		return reason, why
	}
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node); !matches {
		return "NodeAffinity", "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector"
	}
	if slices.ContainsFunc(neighbours, func(other *corev1.Pod) bool { return objects.SharedHostPort(pod, other) != 0 }) {
		return "NodePorts", "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports"
	}
	expels := func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectNoExecute && !tolerates(t) }
	if slices.ContainsFunc(node.Spec.Taints, expels) {
		return "TaintToleration", "Predicate TaintToleration failed: node(s) had taints that the pod didn't tolerate"
	}
	return "", ""
}

func shortage(pod *corev1.Pod, node *corev1.Node, neighbours []*corev1.Pod) (reason, why string) {
	requests := func(pod *corev1.Pod) corev1.ResourceList {
		list := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
		list[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
		return list
	}
	wanted, used := requests(pod), corev1.ResourceList{}
	for _, other := range neighbours {
		for name, q := range requests(other) {
			sum := used[name]
			sum.Add(q)
			used[name] = sum
		}
	}
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		value := func(list corev1.ResourceList) int64 {
			q := list[name]
			if name == corev1.ResourceCPU {
				return q.MilliValue()
			}
			return q.Value()
		}
		_, offered := node.Status.Allocatable[name]
		if offered && value(wanted) > 0 && value(wanted) > value(node.Status.Allocatable)-value(used) {
			return "OutOf" + string(name), fmt.Sprintf("Node didn't have enough resource: %s, requested: %d, used: %d, capacity: %d",
				name, value(wanted), value(used), value(node.Status.Allocatable))
		}
	}
	return "", ""
}
