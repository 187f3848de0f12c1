package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/objects"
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
		if o, err = c.whyNotDeleted(ctx, r, obj); err == nil {
			c.blameHolder(ctx, r, obj, o)
		}
		return "it is being deleted", o, err
	case r.kind.is("", "Service"):
		return c.whyService(ctx, as[corev1.Service](obj))
	case r.kind.is("networking.k8s.io", "Ingress"):
		return c.whyIngress(ctx, as[networkingv1.Ingress](obj))
	case r.kind.isRoute():
		return c.whyRoute(ctx, asRoute(obj))
	case r.kind.hasListeners():
		return c.whyListening(ctx, as[listening](obj))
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
		if o = s.failingRequests(); o != nil {
			o.Details = c.logTail(ctx, o.pod, o.container)
		}
		return summary + s.shortages() + s.restartNote() + s.canaryNote() + c.autoscalingNote(ctx, r), o, nil
	}
	o = c.explain(ctx, s)
	if o.crashes == 0 {
		summary += s.restartNote()
	}
	return summary + c.autoscalingNote(ctx, r), o, nil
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
	if down := c.whyNodeIsDown(ctx, o.pod); down != nil {
		return down
	}
	if o.Reason == starting && o.pod != nil {
		c.explainWait(ctx, o)
	}
	switch {
	case o.Reason == unschedulable:
		c.explainMisfit(ctx, s, o)
	case o.crashes > 0 || o.showLog:
		o.Details = append(o.Details, c.logTail(ctx, o.pod, o.container)...)
		if o.Reason == crashing && says(o.Details[len(o.Details)-1], "exec format error") {
			o.Remedy = platformRemedy
		}
	case o.Reason == jobFailed:
		c.quoteKeptLog(ctx, o, s.ref, &s.Spec.Template.Spec, s.CreationTimestamp.Time)
	}
	if failure := s.condition("Failed"); s.failedJob() && o.Reason != jobFailed {
		o.Details = append(o.Details, "the Job has given up: "+failure.Message)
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
	return s.underWay()
}

// underWay names what a workload with no fault is waiting for.
func (s *state) underWay() *Obstacle {
	var stopping, ready *corev1.Pod
	for _, r := range s.revisions {
		for _, pod := range r.pods {
			if pod.DeletionTimestamp != nil {
				stopping = pod
			} else if objects.PodReady(pod) && r == s.current {
				ready = pod
			}
		}
	}
	switch {
	case s.Kind == "Job" && ready != nil:
		return waiting("wait, or follow it with `wherry logs "+s.ref.String()+" -f`",
			"pod %s has run since %s", ready.Name, moment(ready.CreationTimestamp.Time))
	case s.Kind == "Job" && ptr.Deref(s.Spec.Parallelism, 1) == 0:
		return &Obstacle{Reason: "Paused", Cause: "its parallelism is 0", Remedy: "raise spec.parallelism"}
	case s.Kind == "Job" && ptr.Deref(s.Spec.ManagedBy, batchv1.JobControllerName) != batchv1.JobControllerName:
		return waiting("if this lasts, check that it runs, or create the Job with no managedBy",
			"it is left to the controller %s", *s.Spec.ManagedBy)
	case stopping != nil:
		o := waiting("wait; a program that ends at SIGTERM need not take its whole terminationGracePeriodSeconds",
			"pod %s has yet to stop, and is %s", stopping.Name, deletionWaitsFor(&stopping.ObjectMeta))
		if len(finalizers(&stopping.ObjectMeta)) > 0 {
			o.Remedy = finalizerRemedy
		}
		o.pod = stopping
		return o
	case ready != nil && s.Spec.MinReadySeconds > 0:
		return waiting("wait, or lower minReadySeconds", "a pod must stay ready for %ds before it counts", s.Spec.MinReadySeconds)
	}
	return waiting("wait", "it is under way, and reports no problem")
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

func controllerRefused(message string) *Obstacle {
	return &Obstacle{
		Reason: "Refused", Cause: "its controller was refused: " + message,
		Remedy: "change the policy, webhook or quota that refuses it", patience: absencePatience,
	}
}
