package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
)

// nodeProblems are the conditions that keep pods off a node while they are true, even if it is Ready.
var nodeProblems = []string{"NetworkUnavailable", "MemoryPressure", "DiskPressure", "PIDPressure"}

// judgeNode goes by a node's Ready condition first, and then by its problems.
func judgeNode(r ref, obj *object) (summary string, o *Obstacle) {
	var types, texts []string
	for _, c := range as[anyObject](obj).Status.Conditions {
		if c.Status == "True" && slices.Contains(nodeProblems, c.Type) {
			types = append(types, c.Type)
			texts = append(texts, c.String())
		}
	}
	summary, o = judgeByConditions(r, obj)
	switch {
	case o.known():
		o.Details = texts
	case len(types) > 0:
		summary, o = "it reports "+strings.Join(types, ", "), &Obstacle{Reason: "Condition", Cause: texts[0], Details: texts[1:]}
	case o == nil && as[corev1.Node](obj).Spec.Unschedulable:
		return summary + ", but it is cordoned, and takes no new pod until `kubectl uncordon " + r.name + "`", nil
	default:
		return summary, o
	}
	o.Remedy = strings.ReplaceAll(nodeAdvice.on(o.Cause), "NAME", r.name)
	return summary, o
}

// whyNodeIsDown returns nil unless a pod's node is known to be down. What the pod's status says is then out of date.
func (c *Client) whyNodeIsDown(ctx context.Context, pod *corev1.Pod) *Obstacle {
	if pod == nil || pod.Spec.NodeName == "" || objects.PodFinished(pod) {
		return nil
	}
	node, err := c.core.Nodes().Get(ctx, pod.Spec.NodeName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nodeDown(pod, "does not exist", "correct nodeName, or add that node")
	}
	if err != nil || objects.NodeReady(node) {
		return nil
	}
	ready := objects.NodeCondition(node, corev1.NodeReady)
	if ready == nil {
		return nil
	}
	said := condition{Type: string(ready.Type), Status: string(ready.Status), Reason: ready.Reason, Message: ready.Message}.String()
	o := nodeDown(pod, "is not ready", nodeAdvice.on(said))
	o.Details = []string{said}
	return o
}

func nodeDown(pod *corev1.Pod, how, remedy string) *Obstacle {
	return &Obstacle{
		Reason: "NodeDown", Cause: fmt.Sprintf("pod %s is on node %s, which %s", pod.Name, pod.Spec.NodeName, how),
		Remedy: strings.ReplaceAll(remedy, "NAME", pod.Spec.NodeName), pod: pod,
	}
}
