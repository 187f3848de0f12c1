package ops

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// requestsWait is how long deploy listens, after a rollout behind an Ingress, for pods that fail their requests.
const requestsWait = time.Second

// askForCanary marks the Deployments among items, for this rollout alone.
func (c *Client) askForCanary(ctx context.Context, items []*item) error {
	server, err := c.discovery.ServerVersionWithContext(ctx)
	if err != nil {
		return err
	}
	if !version.IsWherry(server.GitVersion) {
		return fmt.Errorf("--canary needs Wherry's own proxy and controller, which share the traffic and judge it, "+
			"and this cluster is Kubernetes %s", server.GitVersion)
	}
	marked := false
	for _, it := range items {
		if it.kind.is("apps", "Deployment") {
			it.SetAnnotations(labels.Merge(it.GetAnnotations(), labels.Set{names.CanaryOnce: "true"}))
			marked = true
		}
	}
	if !marked {
		return errors.New("--canary is for Deployments, and the manifests hold none")
	}
	return nil
}

func (w *workload) trial() *objects.Trial { return objects.TrialOf(w.Annotations) }

// onTrial reports whether the present template is being judged, or has lost and is about to be undone.
func (w *workload) onTrial() bool {
	t := w.trial()
	return t != nil && !t.Undone
}

// lostTrial returns the ID of the trial that has failed, or "".
func (w *workload) lostTrial() string {
	if t := w.trial(); t != nil && t.Phase == objects.TrialFailed {
		return t.ID()
	}
	return ""
}

// trialObstacle says why the candidate has lost, or else how its trial stands.
func (s *state) trialObstacle() *Obstacle {
	t := s.trial()
	if t.Phase != objects.TrialFailed {
		o := &Obstacle{Reason: "Canary", Cause: s.condition(names.CanaryCondition).Message}
		o.Remedy = "wait, or wherry promote " + s.ref.String()
		if s.Spec.Paused {
			o.Cause, o.Remedy = "it is paused at "+o.Cause, fmt.Sprintf("kubectl rollout resume %s, or wherry promote %[1]s", s.ref)
		}
		return o
	}
	o := &Obstacle{Reason: "Worse", Cause: t.Outcome, Remedy: "mend the new revision, and deploy it again", fatal: true}
	for _, r := range s.revisions {
		if r.Name != t.Candidate {
			continue
		}
		for _, pod := range r.pods {
			if o.pod == nil || strings.Contains(t.Outcome, pod.Name) {
				o.blame(pod)
			}
		}
	}
	return o
}

// blame has the obstacle show the log of a pod's container: one that has ended, or else the first of its spec.
func (o *Obstacle) blame(pod *corev1.Pod) {
	o.pod, o.container = pod, &corev1.ContainerStatus{Name: pod.Spec.Containers[0].Name}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if c.LastTerminationState.Terminated != nil || c.State.Terminated != nil && c.State.Terminated.ExitCode != 0 {
			o.container = &c
		}
	}
	o.showLog = true
}

// failingRequests returns an obstacle if pods of the current revision are failing the ingress's requests.
func (s *state) failingRequests() (o *Obstacle) {
	if s.current == nil {
		return nil
	}
	failing := 0
	for _, pod := range s.current.pods {
		c := podCondition(pod, names.FailingRequests)
		if c.Status != corev1.ConditionTrue || pod.DeletionTimestamp != nil {
			continue
		}
		failing++
		o = &Obstacle{
			Reason: "FailingRequests",
			Cause:  fmt.Sprintf("requests are failing in %s; in pod %s, %s", terminal.Count(failing, "pod"), pod.Name, c.Message),
			Remedy: "mend the application or what it depends on",
		}
		o.blame(pod)
	}
	if o != nil && s.lastGood() != nil {
		o.Remedy += "; if the release is at fault, wherry rollback " + s.ref.String()
	}
	return o
}

// passedNote returns what a summary says of a trial that the current revision has passed.
func (s *state) passedNote() string {
	if c := s.condition(names.CanaryCondition); c.Status == "True" {
		return "; " + c.Message
	}
	return ""
}

// canaryNote returns what a summary says of the last trial.
func (s *state) canaryNote() string {
	if c := s.condition(names.CanaryCondition); c.Status == "False" {
		return "; it was rolled back, because " + c.Message
	}
	return s.passedNote()
}

// trialLines returns the step of a trial under way, and then its figures.
func (s *state) trialLines() []string {
	if c := s.condition(names.CanaryCondition); c.Status == "Unknown" {
		return strings.Split(c.Message, "; ")
	}
	return nil
}

// warnOfFailingRequests gives new pods that visitors can reach a moment to show that they fail.
func (d *deployRun) warnOfFailingRequests(ctx context.Context) {
	published := slices.DeleteFunc(slices.Clone(d.workloads), func(r ref) bool {
		if !d.rolled[r.id()] || !r.kind.keepsPods() {
			return true
		}
		ways := []kind{builtin("networking.k8s.io", "Ingress"), gatewayKind("HTTPRoute"), gatewayKind("GRPCRoute")}
		return !slices.ContainsFunc(ways, func(k kind) bool {
			list, err := d.api(k, r.namespace).List(ctx, metav1.ListOptions{Limit: 1})
			return err == nil && len(list.Items) > 0
		})
	})
	if len(published) > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(requestsWait):
		}
	}
	for _, r := range d.workloads {
		if !r.kind.keepsPods() {
			continue
		}
		s, err := d.stateOf(ctx, r)
		if err != nil {
			continue // The rollout is over, and this is only a warning.
		}
		if o := s.failingRequests(); o != nil {
			o.Details = d.logTail(ctx, o.pod, o.container)
			d.warning("%s is ready, but is failing its requests", r)
			for _, line := range o.Lines() {
				d.warn.Say("%s", line)
			}
		}
	}
}

// Promote skips the remaining steps of a Deployment's canary, and follows the rest of its rollout.
func (c *Client) Promote(ctx context.Context, args []string, timeout time.Duration, dry bool) error {
	s, err := c.stateWithRevisions(ctx, args)
	if err != nil {
		return err
	}
	t := s.trial()
	switch {
	case t == nil:
		return fmt.Errorf("%s has no canary under way", s.ref)
	case t.Phase == objects.TrialFailed:
		return fmt.Errorf("%s has no canary under way: the last was stopped, because %s", s.ref, t.Outcome)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"%d"}},"spec":{"paused":null}}`, names.Promoted, t.Revision)
	if _, err := c.at(s.ref).Patch(ctx, s.Name, types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun(dry)}); err != nil {
		return err
	}
	c.reportWrite(dry, "%s: revision %d promoted", s.ref, t.Revision)
	if dry {
		return nil
	}
	_, err = c.follow(ctx, followOptions{timeout: timeout, lostBefore: map[string]string{}}, s.ref)
	return err
}
