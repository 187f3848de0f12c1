// Package nodes draws the consequences of a node's state: conditions for its
// silence, taints for its conditions, eviction for its taints, and the end of its
// pods when it is gone.
package nodes

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// NewTaints returns the controller that taints nodes for their conditions.
func NewTaints() controller.Controller {
	return controller.Controller{Name: "node", Plan: PlanTaints, Watches: []controller.Watch{
		controller.Self(kinds.Nodes),
		controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
			changed := cmp.Or(node, old)
			if unreachable(old) == unreachable(node) && old != nil && node != nil {
				return
			}
			// If the others are all unreachable, this one decides whether all are.
			if allUnreachable(w, changed.Name) {
				w.AddAll(kinds.Nodes.Resource(), "")
			}
		}),
	}}
}

func unreachable(node *corev1.Node) bool {
	return node != nil && statusOf(node, corev1.NodeReady) == corev1.ConditionUnknown
}

// allUnreachable reports whether every node is, leaving one aside.
func allUnreachable(state store.Reader, but string) bool {
	for node := range kinds.Nodes.List(state, "") {
		if node.Name != but && !unreachable(node) {
			return false
		}
	}
	return true
}

// PlanTaints makes a node's taints agree with its conditions.
func PlanTaints(s controller.State, key store.Key) []controller.Action {
	node := kinds.Nodes.Get(s, "", key.Name)
	if node == nil {
		return nil
	}
	status := func(t corev1.NodeConditionType) corev1.ConditionStatus { return statusOf(node, t) }
	taints, changed := slices.Clone(node.Spec.Taints), false
	keep := func(key string, effect corev1.TaintEffect, wanted bool) {
		taint := corev1.Taint{Key: key, Effect: effect, TimeAdded: new(workload.Stamp(s.Now))}
		switch i := slices.IndexFunc(taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) }); {
		case wanted && i < 0:
			taints, changed = append(taints, taint), true
		case !wanted && i >= 0:
			taints, changed = slices.Delete(taints, i, i+1), true
		}
	}
	const bars, evicts = corev1.TaintEffectNoSchedule, corev1.TaintEffectNoExecute
	ready := status(corev1.NodeReady)
	keep(corev1.TaintNodeNotReady, bars, ready == corev1.ConditionFalse || ready == "")
	keep(corev1.TaintNodeNotReady, evicts, ready == corev1.ConditionFalse)
	keep(corev1.TaintNodeUnreachable, bars, ready == corev1.ConditionUnknown)
	// When no node is heard the fault is likely the server's, and the pods have nowhere to go.
	keep(corev1.TaintNodeUnreachable, evicts, ready == corev1.ConditionUnknown && !allUnreachable(s, node.Name))
	keep(corev1.TaintNodeMemoryPressure, bars, status(corev1.NodeMemoryPressure) == corev1.ConditionTrue)
	keep(corev1.TaintNodeDiskPressure, bars, status(corev1.NodeDiskPressure) == corev1.ConditionTrue)
	keep(corev1.TaintNodePIDPressure, bars, status(corev1.NodePIDPressure) == corev1.ConditionTrue)
	keep(corev1.TaintNodeNetworkUnavailable, bars, status(corev1.NodeNetworkUnavailable) == corev1.ConditionTrue)
	keep(corev1.TaintNodeUnschedulable, bars, node.Spec.Unschedulable)
	if !changed {
		return nil
	}
	return []controller.Action{controller.Update(node, func(node *corev1.Node) { node.Spec.Taints = taints })}
}
