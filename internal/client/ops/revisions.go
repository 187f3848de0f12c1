package ops

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const changeCause = "kubernetes.io/change-cause"

// These are the outcomes of a revision. One that is not known is empty.
const (
	completed = "completed"
	failed    = "failed"
)

// A revision is a template that a workload has had: a ReplicaSet or a ControllerRevision.
type revision struct {
	*metav1.ObjectMeta
	kind     kind
	number   int64
	template *corev1.PodTemplateSpec
	outcome  string
	failure  string // why it lost its trial
	pods     []*corev1.Pod
}

func (s *state) readRevisions(sets []*appsv1.ReplicaSet, controllerRevisions []*appsv1.ControllerRevision) {
	if !s.ref.kind.hasRevisions() {
		s.current = &revision{ObjectMeta: &s.ObjectMeta, template: &s.Spec.Template}
		s.revisions = []*revision{s.current}
		return
	}
	for _, set := range sets {
		r := &revision{ObjectMeta: &set.ObjectMeta, kind: builtin("apps", "ReplicaSet"), template: set.Spec.Template.DeepCopy()}
		r.number, _ = strconv.ParseInt(set.Annotations[objects.RevisionAnnotation], 10, 64) // 0 if unreadable
		delete(r.template.Labels, appsv1.DefaultDeploymentUniqueLabelKey)
		if slices.ContainsFunc(set.Status.Conditions, func(c appsv1.ReplicaSetCondition) bool { return c.Type == names.Completed }) {
			r.outcome = completed
		}
		for _, c := range set.Status.Conditions {
			if c.Type == names.Failed {
				r.failure = c.Message
			}
		}
		s.revisions = append(s.revisions, r)
	}
	for _, stored := range controllerRevisions {
		var patch workload // No server has validated it.
		if weight.CheckQuantities(stored.Data.Raw, &patch) == nil && json.Unmarshal(stored.Data.Raw, &patch) == nil {
			s.revisions = append(s.revisions, &revision{
				ObjectMeta: &stored.ObjectMeta,
				kind:       builtin("apps", "ControllerRevision"),
				number:     stored.Revision,
				template:   &patch.Spec.Template,
			})
		}
	}
	s.revisions = slices.DeleteFunc(s.revisions, func(r *revision) bool { return !metav1.IsControlledBy(r, s) })
	slices.SortStableFunc(s.revisions, func(a, b *revision) int { return cmp.Compare(a.number, b.number) })
	for _, r := range s.revisions {
		r.outcome = cmp.Or(r.Labels[names.Outcome], r.outcome)
		if r.failure != "" {
			r.outcome = failed
		}
		if equality.Semantic.DeepEqual(r.template, &s.Spec.Template) {
			s.current = r
		}
	}
	if s.current == nil && s.observed() && !s.Spec.Paused { // a webhook may have edited the copy
		s.current = s.latest(func(r *revision) bool {
			return r.Name == s.Status.UpdateRevision ||
				s.Kind == "Deployment" && r.Annotations[objects.RevisionAnnotation] == s.Annotations[objects.RevisionAnnotation]
		})
	}
}

// belongsTo reports whether a pod belongs to a revision.
func (s *state) belongsTo(r *revision, pod *corev1.Pod) bool {
	if r.kind.Kind != "ControllerRevision" {
		return pod.UID == r.UID || metav1.IsControlledBy(pod, r)
	}
	hash := pod.Labels[appsv1.ControllerRevisionHashLabelKey] // a StatefulSet puts the whole name there
	return metav1.IsControlledBy(pod, s) && (hash == r.Name || hash == r.Labels[appsv1.ControllerRevisionHashLabelKey])
}

func (s *state) latest(qualifies func(*revision) bool) *revision {
	for _, r := range slices.Backward(s.revisions) {
		if r.number > 0 && qualifies(r) {
			return r
		}
	}
	return nil
}

// lastGood returns the latest revision, other than the current one, that is known
// to have completed or is still serving, and was not rolled back from. It returns nil if there is none.
func (s *state) lastGood() *revision {
	return s.latest(func(r *revision) bool {
		n := r.tally()
		return r != s.current && !r.rolledBackFrom() && (r.outcome == completed || r.outcome == "" && n.ready > 0 && n.starting == 0)
	})
}

func (r *revision) rolledBackFrom() bool {
	return r.Labels[names.RolledBackFrom] == strconv.FormatInt(r.number, 10)
}

// record notes a revision's outcome.
func (c *Client) record(ctx context.Context, r *revision, outcome string) {
	c.labelRevision(ctx, r, names.Outcome, outcome)
}

// recordRollbackFrom keeps later rollbacks from choosing a revision.
func (c *Client) recordRollbackFrom(ctx context.Context, r *revision) {
	if r != nil {
		c.labelRevision(ctx, r, names.RolledBackFrom, strconv.FormatInt(r.number, 10))
	}
}

// labelRevision labels a revision. Without the label a later rollback knows less, and that is all.
func (c *Client) labelRevision(ctx context.Context, r *revision, label, value string) {
	if r == nil || r.number == 0 || r.Labels[label] == value {
		return
	}
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%q}}}`, label, value)
	_, err := c.api(r.kind, r.Namespace).Patch(ctx, r.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	switch {
	case apierrors.IsForbidden(err) && r.kind.Kind == "ControllerRevision": // The roles edit and admin may only read those.
		if label == names.Outcome {
			c.unlabelled.Store(r.UID, value)
		}
	case err != nil && ctx.Err() == nil:
		c.warning("cannot label revision %d with %s=%s: %v", r.number, label, value, err)
	}
}

// stateOf returns the state of a workload now.
func (c *Client) stateOf(ctx context.Context, r ref) (*state, error) {
	v := newView(ctx, false)
	defer v.close()
	trackers, err := c.track(v, r)
	if err != nil {
		return nil, err
	}
	s, err := trackers[0].state()
	if err != nil {
		return nil, err
	}
	for _, r := range s.revisions {
		if outcome, known := c.unlabelled.Load(r.UID); known {
			r.outcome = outcome.(string)
		}
	}
	return s, nil
}

func (c *Client) stateWithRevisions(ctx context.Context, args []string) (*state, error) {
	r, err := c.ref(ctx, args)
	if err != nil {
		return nil, err
	}
	if !r.kind.hasRevisions() {
		return nil, fmt.Errorf("%s has no revisions: only Deployments, StatefulSets and DaemonSets do", r)
	}
	return c.stateOf(ctx, r)
}

// A Revision is a line of a workload's history.
type Revision struct {
	Revision int64       `json:"revision"`
	Current  bool        `json:"current"`
	Outcome  string      `json:"outcome"` // completed, failed, incomplete or unknown
	Created  metav1.Time `json:"created"`
	Images   []string    `json:"images"`
	Cause    string      `json:"cause,omitempty"`
	// Failure is why a canary of it was stopped.
	Failure string `json:"failure,omitempty"`
}

// History returns the revisions of a workload, oldest first.
func (c *Client) History(ctx context.Context, args []string) ([]Revision, error) {
	s, err := c.stateWithRevisions(ctx, args)
	if err != nil {
		return nil, err
	}
	return s.history(), nil
}

func (s *state) history() []Revision {
	history := []Revision{}
	for _, r := range s.revisions {
		line := Revision{
			Revision: r.number, Current: r == s.current, Outcome: cmp.Or(r.outcome, "unknown"),
			Created: r.CreationTimestamp, Images: images(r.template), Cause: r.Annotations[changeCause], Failure: r.failure,
		}
		if line.Current && s.currentWorks() {
			line.Outcome = completed
		} else if line.Current && r.outcome == "" {
			line.Outcome = "incomplete"
		}
		if r.number > 0 {
			history = append(history, line)
		}
	}
	return history
}

// currentWorks reports whether the current revision is seen to work: it is all there, and
// is not one that failed and now happens to be between two crashes.
func (s *state) currentWorks() bool {
	return s.done() && s.current != nil && s.current.tally().ready > 0 && (s.current.outcome != failed || s.restarts() == 0)
}

func images(template *corev1.PodTemplateSpec) (images []string) {
	for _, c := range template.Spec.Containers {
		images = append(images, c.Image)
	}
	return images
}

// restoredAnnotations returns a Deployment's annotations once it is back at a revision.
func restoredAnnotations(present, past map[string]string) map[string]string {
	stays := func(key string) bool {
		return key == corev1.LastAppliedConfigAnnotation || key == appsv1.DeprecatedRollbackTo ||
			strings.HasPrefix(key, "deployment.kubernetes.io/") || strings.HasPrefix(key, names.Prefix)
	}
	restored := maps.Collect(maps.All(past))
	maps.DeleteFunc(restored, func(key, _ string) bool { return stays(key) })
	for key, value := range present {
		if stays(key) {
			restored[key] = value
		}
	}
	return restored
}
