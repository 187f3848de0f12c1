package ops

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
)

// podObstacle follows a pod's life in order, and returns the first step that it has not got past.
func (s *state) podObstacle(pod *corev1.Pod) (o *Obstacle) {
	if objects.PodReady(pod) || pod.Status.Phase == corev1.PodSucceeded {
		return nil
	}
	defer func() { o.pod = pod }()
	if o := cmp.Or(failedByCluster(pod), s.schedulingObstacle(pod)); o != nil {
		return o
	}
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	for i := range statuses {
		if o := s.containerObstacle(pod, &statuses[i]); o != nil {
			o.container = &statuses[i]
			return o
		}
	}
	switch ready := podCondition(pod, corev1.PodReady); {
	case pod.Status.Phase == corev1.PodFailed:
		return &Obstacle{Reason: "PodFailed", Cause: "a pod failed, and gives no reason", Remedy: failedPodAdvice.on(""), fatal: true}
	case ready.Reason == "ReadinessGatesNotReady":
		return &Obstacle{
			Reason: "Gated", Cause: "a pod is held by its readinessGates: " + ready.Message,
			Remedy: "see to the controller that sets that condition, or remove the gate",
		}
	case podCondition(pod, corev1.ContainersReady).Status == corev1.ConditionTrue && s.warningOf(pod, "NodeNotReady") != "":
		return nodeDown(pod, "is not ready", "see to the node: `wherry why node/NAME` says what is wrong")
	}
	return cmp.Or(s.setupObstacle(pod, statuses), startingObstacle(pod, statuses))
}

// failedByCluster explains a pod that has failed through no exit of its own.
func failedByCluster(pod *corev1.Pod) *Obstacle {
	reason, message := pod.Status.Reason, pod.Status.Message
	if c := podCondition(pod, corev1.DisruptionTarget); reason == "" && c.Status == corev1.ConditionTrue {
		reason, message = c.Reason, c.Message
	}
	if pod.Status.Phase != corev1.PodFailed || reason == "" {
		return nil
	}
	o := evictionObstacle(message)
	o.fatal = true
	if reason != "Evicted" {
		o.Reason, o.Cause = "PodFailed", fmt.Sprintf("a pod failed: %s: %s", reason, message)
	}
	return o
}

// schedulingObstacle returns nil for a pod that has a node.
func (s *state) schedulingObstacle(pod *corev1.Pod) *Obstacle {
	c, refusal := podCondition(pod, corev1.PodScheduled), s.warningOf(pod, "FailedScheduling")
	switch {
	case pod.Spec.NodeName != "":
		return nil
	case len(pod.Spec.SchedulingGates) > 0:
		return &Obstacle{
			Reason: "Gated", Cause: "a pod is held by its scheduling gate " + pod.Spec.SchedulingGates[0].Name,
			Remedy: "see to the controller that removes it, or remove it from spec.schedulingGates",
		}
	case strings.HasPrefix(refusal, "Binding rejected"), strings.HasPrefix(refusal, "Preemption rejected"):
		return &Obstacle{
			Reason: "Refused", Cause: "the scheduler was refused: " + refusal, Remedy: "change the policy or webhook that refuses it",
		}
	case c.Status == corev1.ConditionFalse && pod.Status.NominatedNodeName != "":
		return preempting(pod)
	case c.Status == corev1.ConditionFalse && c.Reason != corev1.PodReasonSchedulingGated:
		why, _, _ := strings.Cut(c.Message, " preemption: ")
		why = strings.TrimSuffix(why, " no new claims to deallocate,") // which upstream adds even for a pod that has none
		return &Obstacle{
			Reason: unschedulable, Cause: "no node can take a pod: " + why, Remedy: "loosen the pod's constraints, or add a node",
		}
	case pod.Spec.SchedulerName != corev1.DefaultSchedulerName:
		return waiting("check that this scheduler runs, or remove schedulerName",
			"pod %s waits for the scheduler %s, which has said nothing of it", pod.Name, pod.Spec.SchedulerName)
	}
	return waiting("if this lasts, check that the cluster's scheduler runs", "pod %s waits for the scheduler", pod.Name)
}

// lacksSandbox reports whether a pod's node has yet to give it its volumes and its network.
func lacksSandbox(pod *corev1.Pod) bool {
	return podCondition(pod, corev1.PodReadyToStartContainers).Status == corev1.ConditionFalse
}

func (s *state) setupObstacle(pod *corev1.Pod, statuses []corev1.ContainerStatus) *Obstacle {
	begun := func(c corev1.ContainerStatus) bool {
		return c.State.Waiting == nil && (c.State.Terminated == nil || !objects.EndedByNode(c.State.Terminated))
	}
	why := s.warningOf(pod, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
	// A kubelet sets the condition late, so an event is out of date only once it is true.
	setUp := podCondition(pod, corev1.PodReadyToStartContainers).Status == corev1.ConditionTrue
	if why == "" || setUp || slices.ContainsFunc(statuses, begun) {
		return nil
	}
	return cmp.Or(missing(why), &Obstacle{Reason: "SetupFailed", Cause: "a pod cannot be set up: " + why, Remedy: setupAdvice.on(why)})
}

// startingObstacle names the step that a pod with no fault is at.
func startingObstacle(pod *corev1.Pod, statuses []corev1.ContainerStatus) *Obstacle {
	if len(statuses) == 0 {
		return waiting("if this lasts, check that the node's agent runs",
			"node %s has not yet taken up pod %s", pod.Spec.NodeName, pod.Name)
	}
	for i := range statuses[:len(pod.Status.InitContainerStatuses)] {
		c, spec := &statuses[i], containerOf(pod, statuses[i].Name)
		if c.State.Running != nil && spec.RestartPolicy == nil {
			o := waiting("if it should have finished by now, its log may say what it waits for",
				"pod %s waits for its init container %s, which has run since %s", pod.Name, c.Name, moment(c.State.Running.StartedAt.Time))
			o.container, o.showLog = c, true
			return o
		}
	}
	if lacksSandbox(pod) {
		return waiting("if this lasts, read its events, and the log of node "+pod.Spec.NodeName,
			"pod %s has waited for its volumes and its network since %s", pod.Name, moment(pod.CreationTimestamp.Time))
	}
	for i := range statuses {
		if c := &statuses[i]; c.State.Waiting != nil {
			o := waiting("if this lasts, read the pod's events", "container %s of pod %s is being created", c.Name, pod.Name)
			if hooks := containerOf(pod, c.Name).Lifecycle; hooks != nil && hooks.PostStart != nil {
				o.Cause += ", or its postStart hook is running"
				o.Remedy = "if this lasts, make the hook end: nothing goes on until it has"
			}
			o.container = c
			return o
		}
	}
	return waiting("wait", "pod %s is starting, and reports no problem", pod.Name)
}

// containerOf returns an empty container if a pod has none of that name.
func containerOf(pod *corev1.Pod, name string) *corev1.Container {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if c.Name == name {
			return &c
		}
	}
	return &corev1.Container{Name: name}
}

// explainWait adds to a starting pod's obstacle what no warning says: that an image is being
// pulled, or that a volume's source is missing, whose event lasts only an hour.
func (c *Client) explainWait(ctx context.Context, o *Obstacle) {
	pod := o.pod
	e := c.latestEvent(ctx, &pod.ObjectMeta, "Pulling", "Pulled")
	if e != nil && e.Reason == "Pulling" && o.container != nil && !o.showLog {
		if image := containerOf(pod, o.container.Name).Image; strings.Contains(e.Message, fmt.Sprintf("%q", image)) {
			o.Cause = fmt.Sprintf("node %s has been pulling the image %q since %s", pod.Spec.NodeName, image, moment(e.LastTimestamp.Time))
			o.Remedy = "wait if the image is large; or check the node's connection to its registry, or send it with `wherry image push`"
		}
	}
	if !lacksSandbox(pod) {
		return
	}
	for _, v := range pod.Spec.Volumes {
		var err error
		if source := v.Secret; source != nil && (source.Optional == nil || !*source.Optional) {
			_, err = c.core.Secrets(pod.Namespace).Get(ctx, source.SecretName, metav1.GetOptions{})
		} else if source := v.ConfigMap; source != nil && (source.Optional == nil || !*source.Optional) {
			_, err = c.core.ConfigMaps(pod.Namespace).Get(ctx, source.Name, metav1.GetOptions{})
		}
		if apierrors.IsNotFound(err) {
			absent := cmp.Or(missing(err.Error()), o)
			o.Reason, o.Cause, o.Remedy = absent.Reason, absent.Cause, absent.Remedy
			return
		}
	}
	if claims, remedy := c.unboundPVCs(ctx, pod); remedy != "" {
		o.Details, o.Remedy = claims, remedy
	}
}

// missing recognises a node's words for an absent Secret, ConfigMap or key.
func missing(message string) *Obstacle {
	o := &Obstacle{
		Reason: "MissingConfig", Remedy: "create it, correct the name, or mark the reference optional", patience: absencePatience,
	}
	if m := regexp.MustCompile(`(?i)(secret|configmap)s? ("[^"]+") not found`).FindStringSubmatch(message); m != nil {
		o.Cause = fmt.Sprintf("%s %s does not exist", strings.ToLower(m[1]), m[2])
	} else if m := regexp.MustCompile(`couldn't find key (\S+) in (\w+) \S+/(\S+)`).FindStringSubmatch(message); m != nil {
		o.Cause = fmt.Sprintf("%s %q has no key %q", strings.ToLower(m[2]), m[3], m[1])
	} else if m := regexp.MustCompile(`(\w+) (\S+) references non-existent key: (\S+)`).FindStringSubmatch(message); m != nil {
		o.Cause = fmt.Sprintf("%s %q has no key %q", strings.ToLower(m[1]), m[2], m[3])
	} else {
		return nil
	}
	return o
}

// preempting explains a pod that the scheduler has nominated to a node.
func preempting(pod *corev1.Pod) *Obstacle {
	node := pod.Status.NominatedNodeName
	return &Obstacle{
		Reason: "Preempting",
		Cause:  "a pod is waiting for pods of lower priority to stop on node " + node + ", to take their room",
		Remedy: "wait for their grace periods to end; to see them: kubectl get pods -A --field-selector spec.nodeName=" + node,
	}
}
