package workload

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"
	kjson "sigs.k8s.io/json"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
)

// History is the templates that a DaemonSet or StatefulSet has had, as ControllerRevisions.
type History struct {
	Owner    kinds.Object
	Selector labels.Selector
	Template *corev1.PodTemplateSpec
	// HashLabel is the label of a revision that holds its hash.
	HashLabel  string
	Collisions *int32
	// Collide returns the write that sets the owner's collision count.
	Collide func(*int32) controller.Write

	// All is the revisions, oldest first, and Latest the one that holds Template. Load sets them.
	All    []*appsv1.ControllerRevision
	Latest *appsv1.ControllerRevision
}

// Load reads the revisions. If the template is not yet the latest of them, it
// leaves Latest nil and returns the step that makes it so.
func (h *History) Load(s controller.State) []controller.Action {
	all, claims := Claim(s, kinds.ControllerRevisions, h.Owner, h.Selector)
	if len(claims) > 0 {
		return claims
	}
	slices.SortStableFunc(all, func(a, b *appsv1.ControllerRevision) int { return cmp.Compare(a.Revision, b.Revision) })
	h.All = all
	var highest int64
	if len(all) > 0 {
		highest = all[len(all)-1].Revision
	}
	hash, patch := Hash(Digest(h.Template), h.Collisions), patchFor(h.Template)
	for _, rev := range slices.Backward(all) {
		if !bytes.Equal(rev.Data.Raw, patch) && !equality.Semantic.DeepEqual(TemplateOf(rev), h.Template) {
			continue
		}
		if rev.Revision == highest {
			h.Latest = rev
			return nil
		}
		return []controller.Action{controller.Update(rev, func(rev *appsv1.ControllerRevision) { rev.Revision = highest + 1 })}
	}

	rev := &appsv1.ControllerRevision{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: h.Owner.GetNamespace(), Name: HashedName(h.Owner.GetName(), hash),
			Labels: labels.Merge(h.Template.Labels, labels.Set{h.HashLabel: hash}), Annotations: maps.Clone(h.Owner.GetAnnotations()),
			OwnerReferences: []metav1.OwnerReference{Reference(s, h.Owner)},
		},
		Data: runtime.RawExtension{Raw: patch}, Revision: highest + 1,
	}
	delete(rev.Annotations, names.ConfigSeen)
	switch {
	case Leaving(s, h.Owner):
		return nil
	case kinds.ControllerRevisions.Get(s, rev.Namespace, rev.Name) != nil:
		collide := h.Collide(new(ptr.Deref(h.Collisions, 0) + 1))
		collide.BackOff = true // a webhook that edits revisions makes every name collide
		return []controller.Action{collide}
	}
	return []controller.Action{controller.Create(rev)}
}

// Prune deletes the oldest of the revisions that are not in use, down to limit.
func (h *History) Prune(limit *int32, inUse func(*appsv1.ControllerRevision) bool) (actions []controller.Action) {
	unused := slices.DeleteFunc(slices.Clone(h.All), func(rev *appsv1.ControllerRevision) bool {
		return rev == h.Latest || rev.DeletionTimestamp != nil || inUse(rev)
	})
	if keep := int(ptr.Deref(limit, 10)); 0 <= keep && keep < len(unused) {
		for _, rev := range unused[:len(unused)-keep] {
			actions = append(actions, controller.Delete(rev))
		}
	}
	return actions
}

// patchFor returns the patch that restores a template. kubectl rollout undo sends it
// as it is, and compares it byte for byte with one of its own, whose keys are sorted.
func patchFor(template *corev1.PodTemplateSpec) []byte {
	fields, _ := runtime.DefaultUnstructuredConverter.ToUnstructured(template) // a template is plain data
	fields["$patch"] = "replace"
	patch, _ := json.Marshal(map[string]any{"spec": map[string]any{"template": fields}})
	return patch
}

// TemplateOf returns the template that a revision holds, or nil if it cannot be read.
func TemplateOf(rev *appsv1.ControllerRevision) *corev1.PodTemplateSpec {
	var patch struct {
		Spec struct {
			Template *corev1.PodTemplateSpec `json:"template"`
		} `json:"spec"`
	}
	// The API takes the data for mere JSON, and so has not bounded its quantities.
	if weight.CheckQuantities(rev.Data.Raw, &patch) != nil || kjson.UnmarshalCaseSensitivePreserveInts(rev.Data.Raw, &patch) != nil {
		return nil
	}
	return patch.Spec.Template
}
