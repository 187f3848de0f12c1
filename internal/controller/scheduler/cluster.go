package scheduler

import (
	"iter"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// cluster is the nodes and their pods, with what the plan has placed so far.
type cluster struct {
	controller.State
	nodes  []*node
	byName map[string]*node
	next   int // where the search for a node begins

	placed    []placement
	repellers []repeller
	siblings  map[types.UID]map[*node]int // the pods of an owner on each node
	selected  map[store.Key]string        // the node chosen for each claim

	// These stay nil until a pod considers preemption.
	absent    map[*corev1.Pod]bool // what a trial supposes to be gone
	preempted map[*corev1.Pod]bool // the victims of this plan
	budgets   *budgets
}

type placement struct {
	pod  *corev1.Pod
	node *node
}

// node is a Node with its totals, which are valid once counted.
type node struct {
	*corev1.Node
	counted        bool
	capacity, used amounts
	ports          []corev1.ContainerPort
	lowest         int32 // the lowest priority among its pods

	nominees  []*corev1.Pod // waiting pods whose room is in the totals
	residents []*corev1.Pod // nil until residentsOf is called
}

func newCluster(s controller.State) *cluster {
	c := &cluster{State: s, byName: map[string]*node{}, siblings: map[types.UID]map[*node]int{}, selected: map[store.Key]string{}}
	for n := range kinds.Nodes.List(s, "") {
		c.byName[n.Name] = &node{Node: n}
		c.nodes = append(c.nodes, c.byName[n.Name])
	}
	if len(c.nodes) > sample {
		c.next = int(s.Revision()*sample) % len(c.nodes) // successive plans begin far apart
	}
	for pod := range kinds.Pods.Find(s, kinds.Repelling()) {
		if n := c.byName[pod.Spec.NodeName]; n != nil && !objects.PodFinished(pod) {
			c.repellers = append(c.repellers, c.repellersOf(pod, n)...)
		}
	}
	return c
}

// count adds up a node's pods, once. Those that are being deleted still take room.
func (c *cluster) count(n *node) {
	if n.counted {
		return
	}
	n.counted, n.lowest = true, math.MaxInt32
	n.capacity.addList(n.Status.Allocatable)
	for pod := range kinds.Pods.Find(c, kinds.OnNode(n.Name)) {
		if !objects.PodFinished(pod) {
			n.take(pod)
		}
	}
}

// residentsOf returns the pods that take room on a node, with those that the plan has placed there.
func (c *cluster) residentsOf(n *node) []*corev1.Pod {
	if n.residents == nil {
		n.residents = slices.DeleteFunc(slices.Collect(kinds.Pods.Find(c, kinds.OnNode(n.Name))), objects.PodFinished)
		for _, p := range c.placed {
			if p.node == n {
				n.residents = append(n.residents, p.pod)
			}
		}
	}
	return n.residents
}

// recount adds up a counted node again, less its absent pods. Totals saturate, so nothing can be subtracted from them.
func (c *cluster) recount(n *node) {
	n.used, n.ports = amounts{}, nil
	for _, pod := range slices.Concat(c.residentsOf(n), n.nominees) {
		if !c.absent[pod] {
			n.take(pod)
		}
	}
}

func (n *node) take(pod *corev1.Pod) {
	n.lowest = min(n.lowest, priority(pod))
	n.used.addPod(pod)
	n.ports = appendHostPorts(n.ports, pod)
}

func appendHostPorts(ports []corev1.ContainerPort, pod *corev1.Pod) []corev1.ContainerPort {
	for port := range objects.ServedPorts(pod) {
		if port.HostPort != 0 {
			ports = append(ports, port)
		}
	}
	return ports
}

func (c *cluster) place(r *request, pod *corev1.Pod, n *node) {
	n.take(pod)
	c.placed = append(c.placed, placement{pod, n})
	if n.residents != nil {
		n.residents = append(n.residents, pod)
	}
	c.repellers = append(c.repellers, c.repellersOf(pod, n)...)
	if r.siblings != nil {
		r.siblings[n]++
	}
	r.topology.add(c, n, 1, pod)
}

// matching yields the pods of a namespace that a selector matches, with their nodes.
func (c *cluster) matching(namespace string, selector labels.Selector) iter.Seq2[*corev1.Pod, *node] {
	return func(yield func(*corev1.Pod, *node) bool) {
		for pod := range workload.Matching(c.State, namespace, selector) {
			if n := c.byName[pod.Spec.NodeName]; n != nil && !objects.PodFinished(pod) && !yield(pod, n) {
				return
			}
		}
		for _, p := range c.placed {
			if p.pod.Namespace == namespace && selector.Matches(labels.Set(p.pod.Labels)) && !yield(p.pod, p.node) {
				return
			}
		}
	}
}

// siblingsOf counts the replicas that a pod had better be spread away from, or returns nil.
func (c *cluster) siblingsOf(pod *corev1.Pod) map[*node]int {
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner == nil || len(c.nodes) == 1 ||
		owner.Kind != "ReplicaSet" && owner.Kind != "ReplicationController" && owner.Kind != "StatefulSet" {
		return nil
	}
	if c.siblings[owner.UID] == nil {
		counts := map[*node]int{}
		for sibling := range kinds.Pods.Find(c, kinds.OwnedBy(owner.UID)) {
			if n := c.byName[sibling.Spec.NodeName]; n != nil && workload.Active(sibling) {
				counts[n]++
			}
		}
		c.siblings[owner.UID] = counts
	}
	return c.siblings[owner.UID]
}
