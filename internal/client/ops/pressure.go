package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

// evictionBackOff is what a container waits for on a Wherry node that has just evicted another pod of its workload.
const evictionBackOff = "EvictionBackOff"

// evictionObstacle explains a node's words for why it failed a pod.
func evictionObstacle(message string) *Obstacle {
	return &Obstacle{
		Reason: "Evicted", Cause: "the node failed a pod: " + strings.TrimSpace(message),
		Remedy: failedPodAdvice.on(message), patience: absencePatience,
	}
}

// evictions returns the current revision's evicted pods, oldest first.
func (s *state) evictions() []*corev1.Pod {
	if s.current == nil {
		return nil
	}
	pods := slices.DeleteFunc(slices.Clone(s.current.pods), func(pod *corev1.Pod) bool { return pod.Status.Reason != "Evicted" })
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return pods
}

// blameShortage corrects an obstacle whose root is that the node has run out of something.
func (s *state) blameShortage(o *Obstacle) {
	underPressure := o.Reason == unschedulable && strings.Contains(o.Cause, "-pressure")
	switch evicted := s.evictions(); {
	case strings.Contains(o.Cause, "no space left on device"):
		o.Reason, o.Cause, o.Remedy = "Disk", "the node's disk is full: "+o.Cause, diskRemedy
	case underPressure && len(evicted) > 0:
		why := evictionObstacle(evicted[len(evicted)-1].Status.Message)
		o.Reason, o.Cause, o.Details, o.Remedy = why.Reason, why.Cause, []string{o.Cause}, why.Remedy
	}
	if why := s.processLimit(o.pod); why != "" {
		o.Details = append(o.Details, why+": start fewer, or raise the node's --pod-max-pids")
	}
}

func (s *state) processLimit(pod *corev1.Pod) string {
	if pod == nil {
		return ""
	}
	return s.warningAbout(pod.UID, func(e *corev1.Event) bool { return e.Reason == "ProcessLimitReached" })
}

// shortages ends the summary of a workload that is ready, with what it has been through.
func (s *state) shortages() (text string) {
	if n := len(s.evictions()); n > 0 {
		text = ", after " + terminal.Count(n, "eviction")
	}
	if slices.ContainsFunc(s.current.pods, func(pod *corev1.Pod) bool { return s.processLimit(pod) != "" }) {
		text += ", though a pod has met its limit on processes"
	}
	return text
}

// whyFull returns what a node has said of a bound PVC at its present size, or nil.
func (c *Client) whyFull(ctx context.Context, claim *corev1.PersistentVolumeClaim) *Obstacle {
	warnings := slices.DeleteFunc(c.eventsAbout(ctx, &claim.ObjectMeta), func(e corev1.Event) bool {
		full := e.Reason == "VolumeNearlyFull" || e.Reason == "VolumeOverSize"
		return !full || !strings.HasSuffix(e.Message, " "+claim.Status.Capacity.Storage().String())
	})
	if len(warnings) == 0 {
		return nil
	}
	last := slices.MaxFunc(warnings, func(a, b corev1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
	return &Obstacle{
		Reason: "Full", Cause: fmt.Sprintf("%s, as of %s", last.Message, last.LastTimestamp.Format(time.TimeOnly)),
		Remedy: "remove data, or raise spec.resources.requests.storage if the node's disk has room",
	}
}
