package policy

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Shortfalls says where a policy does not do what its author would expect.
func Shortfalls(state store.Reader, p *networkingv1.NetworkPolicy) (messages []string) {
	if tooLarge(p) {
		messages = append(messages, fmt.Sprintf("The policy has more than %d rules, ports and selectors, "+
			"so it isolates its pods and allows nothing: divide it into several", maxEntries))
	}
	for n := range kinds.Nodes.List(state, "") {
		if runsContainers := n.Annotations[names.VolumeRoot] != ""; runsContainers && n.Annotations[names.EnforcesPolicies] == "" {
			messages = append(messages, fmt.Sprintf("Node %s runs a version of Wherry that enforces no NetworkPolicy, "+
				"so pods there are not isolated: upgrade or drain it", n.Name))
		}
	}
	for pod := range matching(&p.Spec.PodSelector, kinds.Pods.List(state, p.Namespace)) {
		if pod.Spec.HostNetwork && !objects.PodFinished(pod) {
			return append(messages, "The policy selects pods on the host's network, which it does not isolate")
		}
	}
	return messages
}

// ShutsOutEdge reports whether policies isolate a pod, and have no rule that would admit an edge on any port.
func ShutsOutEdge(state store.Reader, pod *corev1.Pod) bool {
	c, isolated := newCompiler(state, ""), false
	for p := range kinds.NetworkPolicies.List(state, pod.Namespace) {
		if pod.Spec.HostNetwork || !slices.Contains(p.Spec.PolicyTypes, ingress) || !selects(&p.Spec.PodSelector, pod.Labels) {
			continue
		}
		isolated = true
		for _, w := range rulesOf(p, ingress) {
			holdsEdge := func(b Block) bool {
				return slices.ContainsFunc(c.edges(), func(e Pod) bool { return b.Contains(e.Address) })
			}
			if len(w.peers) == 0 || c.selectsSystem(p.Namespace, w, names.Edge) || slices.ContainsFunc(blocksOf(w.peers), holdsEdge) {
				return false
			}
		}
	}
	return isolated
}
