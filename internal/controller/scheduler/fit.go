package scheduler

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	// detailMark parts the reasons, in upstream's words, from what each node lacks.
	detailMark = " By node: "
	maxDetails = 8
)

// objection returns why a node cannot take a pod, or "" if it can.
func (c *cluster) objection(r *request, n *node) string {
	tolerations := r.pod.Spec.Tolerations
	cordon := []corev1.Taint{{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}}
	if n.Spec.Unschedulable && workload.Untolerated(cordon, tolerations, corev1.TaintEffectNoSchedule) != nil {
		return "node(s) were unschedulable"
	}
	if taint := r.barredBy(n); taint != nil {
		return "node(s) had untolerated taint {" + taint.Key + ": " + taint.Value + "}"
	}
	if !r.selects(n) {
		return "node(s) didn't match Pod's node affinity/selector"
	}
	c.count(n)
	if r.takenPort(n) != 0 {
		return "node(s) didn't have free ports for the requested pod ports"
	}
	if slices.ContainsFunc(r.resources, func(name corev1.ResourceName) bool { return r.lacks(n, name) }) {
		return insufficient
	}
	if why := r.volumes.objection(c, n); why != "" {
		return why
	}
	if why := r.topology.objection(n); why != "" || len(n.nominees) == 0 {
		return why
	}
	// A nominee may never arrive, so it can keep a pod away but cannot satisfy its affinity.
	r.topology.add(c, n, 1, n.nominees...)
	defer r.topology.add(c, n, -1, n.nominees...)
	return r.topology.objection(n)
}

// insufficient stands for one reason for each resource that a node lacks.
const insufficient = "Insufficient "

func (r *request) barredBy(n *node) *corev1.Taint {
	return workload.Untolerated(n.Spec.Taints, r.pod.Spec.Tolerations, corev1.TaintEffectNoSchedule, corev1.TaintEffectNoExecute)
}

func (r *request) lacks(n *node, name corev1.ResourceName) bool {
	return r.demand.get(name) > n.free(name)
}

func (n *node) free(name corev1.ResourceName) int64 {
	return max(n.capacity.get(name)-n.used.get(name), 0)
}

// takenPort returns a host port that the pod needs and the node has given away, or 0.
func (r *request) takenPort(n *node) int32 {
	for _, want := range r.ports {
		for _, used := range n.ports {
			if objects.SameHostPort(want, used) {
				return want.HostPort
			}
		}
	}
	return 0
}

// explain says why no node can take a pod.
func (c *cluster) explain(r *request) string {
	if len(c.nodes) == 0 {
		return "no nodes available to schedule pods"
	}
	message := fmt.Sprintf("0/%d nodes are available: ", len(c.nodes))
	if r.volumes.problem != "" {
		return message + r.volumes.problem + "."
	}
	counts := map[string]int{}
	var details []string
	detail := func(format string, args ...any) {
		if len(details) < maxDetails {
			details = append(details, fmt.Sprintf(format, args...))
		}
	}
	for _, n := range c.nodes {
		why := c.objection(r, n)
		if why != insufficient {
			counts[why]++
			if strings.Contains(why, "free ports") {
				detail("%s has port %d in use", n.Name, r.takenPort(n))
			}
			continue
		}
		for _, name := range r.resources {
			switch {
			case !r.lacks(n, name):
			case name == corev1.ResourcePods:
				counts["Too many pods"]++
				detail("%s has %d of %d pods", n.Name, n.used.pods, n.capacity.pods)
			default:
				counts[insufficient+string(name)]++
				detail("%s has %s of %s %s free, and the pod needs %s",
					n.Name, format(name, n.free(name)), format(name, n.capacity.get(name)), name, format(name, r.demand.get(name)))
			}
		}
	}
	var reasons []string
	for _, why := range slices.Sorted(maps.Keys(counts)) {
		reasons = append(reasons, fmt.Sprintf("%d %s", counts[why], why))
	}
	slices.Sort(reasons)
	message += strings.Join(reasons, ", ") + "."
	if len(details) > 0 {
		message += detailMark + strings.Join(details, "; ") + "."
	}
	return message
}
