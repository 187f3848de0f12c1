package ops

import (
	"context"
	"fmt"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/client/logs"
)

const jobFailed = "JobFailed"

// failedJobObstacle explains a Job's Failed condition.
func failedJobObstacle(failure condition) *Obstacle {
	o := &Obstacle{Reason: jobFailed, Cause: failure.Message, Remedy: "fix the cause, then delete the Job and create it again"}
	if failure.Reason == batchv1.JobReasonDeadlineExceeded {
		o.Remedy = "find what it waits for, or raise activeDeadlineSeconds; then delete the Job and create it again"
	}
	return o
}

// quoteKeptLog adds to a failed Job's obstacle what a node has kept of pods that are gone: how one ended, and its last lines.
func (c *Client) quoteKeptLog(ctx context.Context, o *Obstacle, r ref, template *corev1.PodSpec, after time.Time) {
	run, lines := logs.LastFailure(ctx, c.core, logs.Query{Namespace: r.namespace, Kind: r.kind.Kind, Name: r.name, Tail: logLines}, after)
	if run == nil {
		return
	}
	if run.ExitCode != 0 && !says(o.Cause, "deadline") { // at which the cluster itself stops the container
		spec := containerOf(&corev1.Pod{Spec: *template}, run.Container)
		crash := crashObstacle(spec, &corev1.ContainerStateTerminated{ExitCode: run.ExitCode, Reason: run.Reason})
		o.Details = append(o.Details, strings.TrimSuffix(crash.Cause, ": "))
		if run.Reason == oomKilled {
			o.Remedy = crash.Remedy
		}
	}
	var texts []string
	for _, line := range lines {
		texts = append(texts, line.Text)
	}
	o.Details = append(o.Details, quoteLog(run.Pod.Name, texts)...)
}

// whyCronJob answers for the latest Job, even if that is gone.
func (c *Client) whyCronJob(ctx context.Context, r ref, cron *batchv1.CronJob) (string, *Obstacle, error) {
	if cron.Spec.Suspend != nil && *cron.Spec.Suspend {
		return "", suspended(), nil
	}
	jobs := builtin("batch", "Job")
	list, err := c.api(jobs, cron.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return "", nil, err
	}
	var last *object
	for i := range list.Items {
		job := &list.Items[i]
		if metav1.IsControlledBy(job, cron) && (last == nil || job.GetCreationTimestamp().After(last.GetCreationTimestamp().Time)) {
			last = job
		}
	}
	scheduled, succeeded := cron.Status.LastScheduleTime, cron.Status.LastSuccessfulTime
	trouble := c.latestEvent(ctx, &cron.ObjectMeta, "FailedCreate", "MissSchedule", "UnparseableSchedule", "SuccessfulCreate")
	if trouble != nil && last != nil && last.GetCreationTimestamp().After(trouble.LastTimestamp.Time) {
		trouble = nil
	}
	switch {
	case trouble != nil && trouble.Reason == "FailedCreate":
		return "it cannot start a Job", controllerRefused(trouble.Message), nil
	case trouble != nil && trouble.Reason != "SuccessfulCreate":
		o := &Obstacle{Reason: "Schedule", Cause: trouble.Message, Remedy: "correct its schedule or its timeZone"}
		if trouble.Reason == "MissSchedule" {
			o.Remedy = "raise startingDeadlineSeconds or remove it, so that a Job may start late"
		}
		return "it has not started its latest Job", o, nil
	case last != nil && (scheduled == nil || !last.GetCreationTimestamp().Time.Before(scheduled.Time)):
		summary, o, err := c.why(ctx, ref{jobs, cron.Namespace, last.GetName()})
		return strings.Replace(summary, "it", kindAndName(last), 1), o, err
	case scheduled == nil:
		return "it has no Job yet", &Obstacle{
			Reason: unknown, Cause: "a CronJob is judged by its latest Job", Remedy: "ask again once it has run",
		}, nil
	case succeeded != nil && !succeeded.Before(scheduled):
		return "its latest Job completed at " + moment(succeeded.Time), nil, nil
	}
	o := &Obstacle{
		Reason: jobFailed, Cause: "the Job of " + moment(scheduled.Time) + " was removed, and had not completed",
		Remedy: fmt.Sprintf("fix the cause; to try at once: kubectl create job --from %s NAME", r),
	}
	ctx, cancel := context.WithTimeout(ctx, detailTimeout)
	defer cancel()
	c.quoteKeptLog(ctx, o, r, &cron.Spec.JobTemplate.Spec.Template.Spec, scheduled.Time)
	return "its latest Job is gone", o, nil
}
