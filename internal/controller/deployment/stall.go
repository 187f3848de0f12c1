package deployment

import (
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// causeMark parts a condition's usual message from the cause of a stall.
const causeMark = " Cause: "

func withoutCause(message string) string {
	message, _, _ = strings.Cut(message, causeMark)
	return message
}

// explain adds the cause of a stall to the condition that a user would look at:
// Progressing during a rollout, and Available after it. It returns an event if the cause is new.
func (r *rollout) explain(status *appsv1.DeploymentStatus) *controller.Event {
	for i := range status.Conditions {
		status.Conditions[i].Message = withoutCause(status.Conditions[i].Message)
	}
	c := condition(status, appsv1.DeploymentProgressing)
	if c == nil || c.Reason == finished || c.Reason == paused {
		c = condition(status, appsv1.DeploymentAvailable)
		if c.Status == corev1.ConditionTrue {
			return nil
		}
	}
	cause := r.cause(status, c.Reason == timedOut)
	if cause == "" {
		return nil
	}
	c.Message += causeMark + cause
	namesCause := func(c appsv1.DeploymentCondition) bool { return strings.HasSuffix(c.Message, causeMark+cause) }
	if slices.ContainsFunc(r.d.Status.Conditions, namesCause) {
		return nil
	}
	return new(controller.Warning(r.d, "Stalled", "%s", cause))
}

// cause says what holds the current set back. A pod that is merely slow is named only when overdue.
func (r *rollout) cause(status *appsv1.DeploymentStatus, overdue bool) string {
	if failure := condition(status, appsv1.DeploymentReplicaFailure); failure != nil {
		return failure.Message
	}
	if r.current == nil {
		return ""
	}
	slow := ""
	for _, pod := range r.current.pods {
		if why := trouble(pod); why != "" {
			return fmt.Sprintf("pod %s %s", pod.Name, why)
		}
		if overdue && slow == "" && workload.Active(pod) && !objects.PodReady(pod) {
			slow = fmt.Sprintf("pod %s has not become ready", pod.Name)
		}
	}
	return slow
}

// trouble says what is wrong with a pod, in words that stay the same as its node tries again.
func trouble(pod *corev1.Pod) string {
	if !workload.Active(pod) || objects.PodReady(pod) {
		return ""
	}
	if c := objects.PodCondition(pod, corev1.PodScheduled); c != nil && c.Reason == corev1.PodReasonUnschedulable {
		return "cannot be scheduled: " + c.Message
	}
	for _, statuses := range [...][]corev1.ContainerStatus{pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses} {
		for i := range statuses {
			if why := containerTrouble(&statuses[i]); why != "" {
				return why
			}
		}
	}
	return ""
}

func containerTrouble(c *corev1.ContainerStatus) string {
	if c.Ready || c.State.Terminated != nil && c.State.Terminated.ExitCode == 0 && c.RestartCount == 0 {
		return ""
	}
	if waiting := c.State.Waiting; waiting != nil {
		switch waiting.Reason {
		case "", "ContainerCreating", "PodInitializing":
		case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName":
			return fmt.Sprintf("cannot pull image %q", objects.AwaitedImage(waiting, c.Image))
		case "CrashLoopBackOff":
			if c.LastTerminationState.Terminated == nil {
				return fmt.Sprintf("is crashing: container %s keeps exiting", c.Name)
			}
		default:
			return fmt.Sprintf("cannot start container %s: %s: %s", c.Name, waiting.Reason, waiting.Message)
		}
	}
	if last := c.LastTerminationState.Terminated; last != nil && !objects.EndedByNode(last) {
		return fmt.Sprintf("is crashing: container %s exited with code %d (%s)", c.Name, last.ExitCode, last.Reason)
	}
	return ""
}
