package deployment

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	revisionNumber  = objects.RevisionAnnotation
	revisionHistory = "deployment.kubernetes.io/revision-history"
	desiredReplicas = "deployment.kubernetes.io/desired-replicas"
	maxReplicas     = "deployment.kubernetes.io/max-replicas"

	hashLabel = appsv1.DefaultDeploymentUniqueLabelKey

	maxHistoryLength = 2000
)

// travels reports whether an annotation is copied between a Deployment and its sets.
func travels(key string) bool {
	switch key {
	case corev1.LastAppliedConfigAnnotation, revisionNumber, revisionHistory, desiredReplicas, maxReplicas,
		appsv1.DeprecatedRollbackTo, names.RolledBackTo, names.ConfigSeen, names.Trial, names.CanaryOnce, names.Promoted:
		return false
	}
	return true
}

// number reads an annotation that should hold a count.
func number(text string) (int64, bool) {
	n, err := strconv.ParseInt(text, 10, 64)
	return n, err == nil && n >= 0
}

// revision returns an object's revision, or 0 if it cannot be read or has no successor.
func revision(obj metav1.Object) int64 {
	if n, ok := number(obj.GetAnnotations()[revisionNumber]); ok && n < math.MaxInt64 {
		return n
	}
	return 0
}

// revision returns the revision that the current set is to have.
func (r *rollout) revision() int64 {
	own, highest := revision(r.current), int64(0)
	for _, s := range r.old {
		highest = max(highest, revision(s))
	}
	// The Deployment remembers the highest even if its set is gone, but one that is
	// new can only have brought the number from another cluster.
	if r.d.Status.ObservedGeneration > 0 && revision(r.d) != own {
		highest = max(highest, revision(r.d))
	}
	return max(own, highest+1)
}

func sameTemplate(a, b corev1.PodTemplateSpec) bool {
	a.Labels, b.Labels = without(a.Labels, hashLabel), without(b.Labels, hashLabel)
	return equality.Semantic.DeepEqual(&a, &b)
}

func without(m map[string]string, key string) map[string]string {
	m = maps.Clone(m)
	delete(m, key)
	return m
}

// ensureCurrent makes an empty set for the template, if there is none.
func (r *rollout) ensureCurrent() {
	if r.current != nil {
		return
	}
	hash := workload.Hash(r.digest, r.d.Status.CollisionCount)
	rs := &appsv1.ReplicaSet{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: r.d.Namespace, Name: workload.HashedName(r.d.Name, hash),
			OwnerReferences: []metav1.OwnerReference{workload.Reference(r.State, r.d)},
		},
		Spec: appsv1.ReplicaSetSpec{Replicas: new(int32), Selector: r.d.Spec.Selector.DeepCopy(), Template: *r.d.Spec.Template.DeepCopy()},
	}
	metav1.SetMetaDataLabel(&rs.Spec.Template.ObjectMeta, hashLabel, hash)
	rs.Spec.Selector = metav1.AddLabelToSelector(rs.Spec.Selector, hashLabel, hash)
	rs.Labels = maps.Clone(rs.Spec.Template.Labels)
	rs.Labels[names.TemplateDigest] = r.digest
	r.current = &set{ReplicaSet: rs}
}

// collide has the next plan try another name for the current set.
func (r *rollout) collide() []controller.Action {
	return []controller.Action{controller.UpdateStatus(r.d, func(d *appsv1.Deployment) {
		d.Status.CollisionCount = new(ptr.Deref(d.Status.CollisionCount, 0) + 1)
	})}
}

// writeSets makes the sets what the plan has decided. Those in use change together,
// since a proportion that was half applied could not be worked out again.
func (r *rollout) writeSets() []controller.Action {
	var writes controller.Atomic
	for _, s := range r.all() {
		annotations, minReady, was := r.annotations(s), s.Spec.MinReadySeconds, int64(*s.Spec.Replicas)
		if s == r.current {
			minReady = r.d.Spec.MinReadySeconds
		}
		if s.size == was && minReady == s.Spec.MinReadySeconds && maps.Equal(annotations, s.Annotations) {
			continue
		}
		w := controller.Update(s.ReplicaSet, func(rs *appsv1.ReplicaSet) {
			rs.Annotations, rs.Spec.Replicas, rs.Spec.MinReadySeconds = annotations, new(int32(s.size)), minReady
		})
		if s.UID == "" {
			w = controller.Create(w.Object).Else(controller.Warning(r.d, createError, "Failed to create new replica set: "))
		}
		if s.size != was {
			direction := "up"
			if s.size < was {
				direction = "down"
			}
			w = w.Then(controller.Normal(r.d, "ScalingReplicaSet", "Scaled %s replica set %s from %d to %d",
				direction, s.Name, was, s.size))
		}
		writes = append(writes, w)
	}
	slices.Reverse(writes) // a refusal is reported against the first: let that be the current set
	var actions []controller.Action
	for group := range slices.Chunk(writes, 16) {
		actions = append(actions, group)
	}
	return actions
}

// annotations returns what a set's annotations should be.
func (r *rollout) annotations(s *set) map[string]string {
	annotations := maps.Collect(maps.All(s.Annotations))
	if s.size > 0 || *s.Spec.Replicas > 0 || s.UID == "" {
		annotations[desiredReplicas] = strconv.FormatInt(r.replicas, 10)
		annotations[maxReplicas] = strconv.FormatInt(r.replicas+r.surge, 10)
	}
	if s != r.current {
		return annotations
	}
	for key, value := range r.d.Annotations {
		if travels(key) {
			annotations[key] = value
		}
	}
	if was, now := revision(s), r.revision(); was != now {
		annotations[revisionNumber] = strconv.FormatInt(now, 10)
		if was > 0 {
			history := strings.TrimPrefix(annotations[revisionHistory]+","+strconv.FormatInt(was, 10), ",")
			for len(history) > maxHistoryLength {
				_, history, _ = strings.Cut(history, ",")
			}
			annotations[revisionHistory] = history
		}
	}
	return annotations
}

// prune deletes the empty sets that are past the history limit, once none can be needed.
func (r *rollout) prune() []controller.Action {
	limit := int(ptr.Deref(r.d.Spec.RevisionHistoryLimit, math.MaxInt32))
	history := slices.DeleteFunc(slices.Clone(r.old), func(s *set) bool { return s.DeletionTimestamp != nil })
	if len(history) <= limit || !r.d.Spec.Paused && !r.complete() {
		return nil
	}
	slices.SortStableFunc(history, func(a, b *set) int { return cmp.Compare(revision(a), revision(b)) })
	var actions []controller.Action
	for _, s := range history[:len(history)-limit] {
		if s.occupied() == 0 && *s.Spec.Replicas == 0 {
			actions = append(actions, controller.Delete(s.ReplicaSet).IfUnchanged())
		}
	}
	return actions
}
