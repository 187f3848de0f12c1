package ops

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	podresource "k8s.io/component-helpers/resource"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
)

const (
	logLines = 10
	// maxQuoted bounds what is quoted of a log, in bytes.
	maxQuoted = 16 << 10
	// maxListed bounds a list of nodes or of objects in a message.
	maxListed = 20
	// detailTimeout bounds the search for details, which a lost node would hold up.
	detailTimeout = 10 * time.Second
)

// A Verdict says whether an object is ready, and if not, why.
type Verdict struct {
	Object   string    `json:"object"`
	Ready    bool      `json:"ready"`
	Summary  string    `json:"summary,omitempty"`
	Obstacle *Obstacle `json:"obstacle,omitempty"`
}

// Unknown reports whether there was no telling if the object is ready. Ready is then false.
func (v Verdict) Unknown() bool { return v.Obstacle != nil && v.Obstacle.Reason == unknown }

// Why finds the root cause of an object that is not ready.
func (c *Client) Why(ctx context.Context, args []string) (Verdict, error) {
	r, err := c.ref(ctx, args)
	if err != nil {
		return Verdict{}, err
	}
	v := Verdict{Object: r.String()}
	v.Summary, v.Obstacle, err = c.why(ctx, r)
	v.Ready = v.Obstacle == nil
	return v, err
}

func (c *Client) why(ctx context.Context, r ref) (summary string, o *Obstacle, err error) {
	obj, err := c.get(ctx, r)
	switch {
	case err != nil:
		return "", nil, err
	case obj.GetDeletionTimestamp() != nil:
		o, err = c.whyNotDeleted(ctx, r, obj)
		return "it is being deleted", o, err
	case r.kind.is("", "Service"):
		return c.whyService(ctx, as[corev1.Service](obj))
	case r.kind.is("networking.k8s.io", "Ingress"):
		return c.whyIngress(ctx, as[networkingv1.Ingress](obj))
	case r.kind.is("batch", "CronJob"):
		return c.whyCronJob(ctx, r, as[batchv1.CronJob](obj))
	case r.kind.is("", "PersistentVolumeClaim"):
		return c.whyPVC(ctx, as[corev1.PersistentVolumeClaim](obj))
	case r.kind.is("autoscaling", "HorizontalPodAutoscaler"):
		return c.whyAutoscaler(ctx, r)
	case r.kind.is("", "Node"):
		summary, o = judgeNode(r, obj)
		return summary, o, nil
	case !r.kind.runsPods():
		summary, o = judgeByConditions(r, obj)
		return summary, o, nil
	}
	s, err := c.stateOf(ctx, r)
	if err != nil {
		return "", nil, err
	}
	summary = s.summary()
	if s.done() && s.current != nil {
		if n := s.restarts(); n > 0 {
			summary += ", after " + count(n, "restart")
		}
		if o = s.failingRequests(); o != nil {
			o.Details = c.logTail(ctx, o.pod, o.container)
		}
		return summary + s.shortages() + s.canaryNote() + c.autoscalingNote(ctx, r), o, nil
	}
	return summary + c.autoscalingNote(ctx, r), c.explain(ctx, s), nil
}

// explain says why a workload is not done, with the details that take further requests.
func (c *Client) explain(ctx context.Context, s *state) *Obstacle {
	o := s.obstacle()
	if s.onTrial() && (o == nil || s.lostTrial() != "") {
		o = s.trialObstacle()
	}
	return c.detail(ctx, s, o)
}

// detail completes an obstacle, which is nil if none has been found yet.
func (c *Client) detail(ctx context.Context, s *state, o *Obstacle) *Obstacle {
	ctx, cancel := context.WithTimeout(ctx, detailTimeout)
	defer cancel()
	if o == nil || o.Reason == starting {
		o = cmp.Or(s.oldObstacle(), o, s.workloadObstacle())
	}
	switch {
	case o.Reason == unschedulable:
		o.Details = append(c.unboundPVCs(ctx, o.pod), c.nodeLacks(ctx, o.pod)...)
	case o.crashes > 0 || o.showLog:
		o.Details = c.logTail(ctx, o.pod, o.container)
	case o.Reason == jobFailed:
		c.quoteKeptLog(ctx, o, s.ref, &s.Spec.Template.Spec, s.CreationTimestamp.Time)
	}
	s.blameShortage(o)
	return o
}

// oldObstacle returns what is wrong with the pods of earlier revisions, which some controllers wait for.
func (s *state) oldObstacle() *Obstacle {
	for _, r := range s.revisions {
		for _, pod := range r.pods {
			if pod.DeletionTimestamp != nil && pod.DeletionTimestamp.Time.Before(time.Now()) && len(pod.Finalizers) > 0 {
				return &Obstacle{
					Reason: "Deleting",
					Cause:  fmt.Sprintf("pod %s is %s", pod.Name, deletionWaitsFor(&pod.ObjectMeta)),
					Remedy: finalizerRemedy,
				}
			}
			if s.Kind == "StatefulSet" && r != s.current && pod.DeletionTimestamp == nil {
				if o := s.podObstacle(pod); o != nil && o.Reason != starting {
					o.Cause = fmt.Sprintf("pod %s, of revision %d, holds up the rest: %s", pod.Name, r.number, o.Cause)
					o.Remedy += ", or delete that pod"
					return o
				}
			}
		}
	}
	return nil
}

// workloadObstacle explains a workload with nothing wrong in its pods.
func (s *state) workloadObstacle() *Obstacle {
	refusal := s.warningAbout(s.UID, func(e *corev1.Event) bool {
		return slices.Contains([]string{"FailedAdopt", "FailedRelease", "FailedCreate", "FailedUpdate", "FailedDelete"}, e.Reason)
	})
	switch failure := s.condition("Failed"); {
	case s.Spec.Paused:
		return &Obstacle{Reason: "Paused", Cause: "its rollout is paused", Remedy: "kubectl rollout resume " + s.ref.String()}
	case s.Spec.Suspend:
		return suspended()
	case failure.Status == "True":
		return failedJobObstacle(failure)
	case refusal != "":
		return controllerRefused(refusal)
	case !s.observed():
		return &Obstacle{
			Reason: "NoController",
			Cause:  "its controller has not seen the latest change",
			Remedy: "if this lasts, check that the cluster's controllers run",
		}
	}
	return &Obstacle{Reason: starting, Cause: "it is under way, and reports no problem", Remedy: "wait"}
}

// logTail returns the last lines that a container logged, in the run that crashed if one did.
func (c *Client) logTail(ctx context.Context, pod *corev1.Pod, container *corev1.ContainerStatus) []string {
	// The container may have started or ended again since its status was read.
	restarted := container.State.Terminated == nil && container.LastTerminationState.Terminated != nil
	for _, previous := range []bool{restarted, !restarted} {
		options := &corev1.PodLogOptions{
			Container: container.Name, Previous: previous, TailLines: new(int64(logLines)), LimitBytes: new(int64(maxQuoted)),
		}
		log, err := c.core.Pods(pod.Namespace).GetLogs(pod.Name, options).DoRaw(ctx)
		if err == nil && len(log) > 0 {
			return quoteLog(pod.Name, slices.Collect(strings.Lines(string(log))))
		}
	}
	return quoteLog(pod.Name, nil)
}

func quoteLog(pod string, log []string) []string {
	if len(log) == 0 {
		return []string{fmt.Sprintf("in pod %s, which has no log to show", pod)}
	}
	lines := []string{fmt.Sprintf("the last lines of its log, in pod %s:", pod)}
	for _, line := range log {
		lines = append(lines, "| "+strings.TrimRight(line[:min(len(line), maxQuoted)], "\r\n"))
	}
	return lines
}

func suspended() *Obstacle {
	return &Obstacle{Reason: "Paused", Cause: "it is suspended", Remedy: "set spec.suspend to false"}
}

// nodeLacks says what each node lacks for a pod, if the user may see the nodes.
func (c *Client) nodeLacks(ctx context.Context, pod *corev1.Pod) (lines []string) {
	nodes, err := c.core.Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	need := podresource.PodRequests(pod, podresource.PodResourcesOptions{})
	need[corev1.ResourcePods] = resource.MustParse("1")
	for i := range nodes.Items[:min(len(nodes.Items), maxListed)] {
		node := &nodes.Items[i]
		var lacks []string
		if fits, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node); !fits {
			lacks = append(lacks, "does not match the pod's nodeSelector or affinity")
		}
		bars := func(t *corev1.Taint) bool { return t.Effect != corev1.TaintEffectPreferNoSchedule }
		taint, barred := scheduling.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, pod.Spec.Tolerations, bars, true)
		if node.Spec.Unschedulable {
			lacks = append(lacks, "is cordoned")
		} else if barred {
			lacks = append(lacks, "has the taint "+taint.ToString())
		}
		onNode := metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName=" + node.Name}
		neighbours, err := c.core.Pods("").List(ctx, onNode)
		if err != nil {
			neighbours = &corev1.PodList{} // a request for more than the whole node can still be reported
		}
		for _, name := range slices.Sorted(maps.Keys(need)) {
			wanted, free := need[name], node.Status.Allocatable[name].DeepCopy()
			for j := range neighbours.Items {
				free.Sub(podresource.PodRequests(&neighbours.Items[j], podresource.PodResourcesOptions{})[name])
				if name == corev1.ResourcePods {
					free.Sub(wanted)
				}
			}
			if !wanted.IsZero() && wanted.Cmp(free) > 0 {
				lacks = append(lacks, fmt.Sprintf("has %s %s free, and the pod needs %s", &free, name, &wanted))
			}
		}
		if len(lacks) > 0 {
			lines = append(lines, node.Name+" "+strings.Join(lacks, "; "))
		}
	}
	if more := len(nodes.Items) - maxListed; more > 0 {
		lines = append(lines, "and "+count(more, "more node"))
	}
	return lines
}

func (c *Client) unboundPVCs(ctx context.Context, pod *corev1.Pod) (lines []string) {
	for _, volume := range pod.Spec.Volumes {
		if source := volume.PersistentVolumeClaim; source != nil {
			claim := ref{builtin("", "PersistentVolumeClaim"), pod.Namespace, source.ClaimName}
			if _, o, err := c.why(ctx, claim); err == nil && o != nil && o.Reason != "Full" {
				lines = append(lines, fmt.Sprintf("%s: %s", claim, o.Cause))
			}
		}
	}
	return lines
}

func (c *Client) whyPVC(ctx context.Context, claim *corev1.PersistentVolumeClaim) (string, *Obstacle, error) {
	if claim.Status.Phase == corev1.ClaimBound {
		return "it is bound to " + claim.Spec.VolumeName, c.whyFull(ctx, claim), nil
	}
	o := &Obstacle{
		Reason: "Unbound",
		Cause:  "it has no volume",
		Remedy: "check that its StorageClass exists and can provision it, and that a pod uses it",
	}
	if class := claim.Spec.StorageClassName; class != nil && *class != "" {
		o.Cause += " from the StorageClass " + *class
	}
	events, err := c.core.Events(claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(claim.UID)})
	if err == nil && len(events.Items) > 0 {
		o.Cause += ": " + events.Items[len(events.Items)-1].Message
	}
	return "it is " + strings.ToLower(string(claim.Status.Phase)), o, nil
}

func controllerRefused(message string) *Obstacle {
	return &Obstacle{
		Reason: "Refused", Cause: "its controller was refused: " + message,
		Remedy: "change the policy, webhook or quota that refuses it", patience: absencePatience,
	}
}
