// Package namespace gives new namespaces their default objects, and empties those that are deleted.
package namespace

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxNamed bounds how many objects a condition names.
const maxNamed = 50

// New returns the controller that finishes the deletion of namespaces.
func New(empty Emptier) controller.Controller {
	contents := controller.Watch{Wake: func(w controller.Waker, c *store.Change) {
		if ns := kinds.Namespaces.Get(w, "", c.Key.Namespace); ns != nil && ns.DeletionTimestamp != nil {
			w.Add(kinds.Namespaces.KeyOf(ns))
		}
	}}
	return controller.Controller{
		Name: "namespace", Watches: []controller.Watch{controller.Self(kinds.Namespaces), contents},
		Plan: func(s controller.State, key store.Key) []controller.Action { return plan(s, key, empty) },
	}
}

// plan returns the next step in deleting a namespace. Pods stop first, while what
// they depend on and what confines them is still there.
func plan(s controller.State, key store.Key, empty Emptier) []controller.Action {
	ns := kinds.Namespaces.Get(s, "", key.Name)
	if ns == nil || ns.DeletionTimestamp == nil || !slices.Contains(ns.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return []controller.Action{controller.Forget(emptyTask)}
	}
	var left remains
	resources := []string{kinds.Pods.Resource()}
	if !podsRunning(s, ns.Name) {
		resources = slices.Collect(s.Resources())
	}
	var deletes []controller.Action
	for _, resource := range resources {
		if s.Catalog.ByResource(resource) == nil {
			continue // left by a definition whose cleanup finalizer was removed
		}
		for obj := range s.List(resource, ns.Name) {
			left.add(resource, obj)
			if obj.GetDeletionTimestamp() == nil && len(deletes) < controller.MaxBatch+len(s.Refusals) {
				deletes = append(deletes, controller.Delete(obj))
			}
		}
	}
	switch {
	case len(left.resources) == 0:
		if steps, done := emptyExtensions(s, ns, empty); !done {
			return steps
		}
		return []controller.Action{finalize(ns)}
	case len(deletes) > len(s.Refusals):
		return deletes // there is nothing to explain while it is going well
	}
	return append(deletes, report(s, ns, &left)...)
}

func podsRunning(s controller.State, namespace string) bool {
	for pod := range kinds.Pods.List(s, namespace) {
		if pod.DeletionTimestamp == nil || ptr.Deref(pod.DeletionGracePeriodSeconds, 0) > 0 {
			return true
		}
	}
	return false
}

// finalize lets the namespace go. Admission lets nothing new into it, so it stays empty.
func finalize(ns *corev1.Namespace) controller.Write {
	w := controller.Update(ns, func(ns *corev1.Namespace) {
		ns.Spec.Finalizers = slices.DeleteFunc(ns.Spec.Finalizers, func(f corev1.FinalizerName) bool {
			return f == corev1.FinalizerKubernetes
		})
	})
	w.Subresource = "finalize"
	return w
}

// remains is what still holds a namespace.
type remains struct {
	resources, finalizers map[string]int
	objects, held         []string
}

func (r *remains) add(resource string, obj kinds.Object) {
	if r.resources == nil {
		r.resources, r.finalizers = map[string]int{}, map[string]int{}
	}
	r.resources[resource]++
	if len(r.objects) <= maxNamed {
		r.objects = append(r.objects, resource+"/"+obj.GetName())
	}
	for _, finalizer := range obj.GetFinalizers() {
		r.finalizers[finalizer]++
		if len(r.held) <= maxNamed {
			r.held = append(r.held, fmt.Sprintf("%s holds %s/%s", finalizer, resource, obj.GetName()))
		}
	}
}

func report(s controller.State, ns *corev1.Namespace, left *remains) []controller.Action {
	tally := func(counts map[string]int, phrase func(string) string, names []string) string {
		var parts []string
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			parts = append(parts, fmt.Sprintf("%s %d resource instances", phrase(name), counts[name]))
		}
		if len(names) > maxNamed {
			names[maxNamed] = "and more"
		}
		return strings.Join(parts, ", ") + " (" + strings.Join(names, ", ") + ")"
	}
	var conditions []corev1.NamespaceCondition
	add := func(t corev1.NamespaceConditionType, status corev1.ConditionStatus, reason, message string) {
		c := corev1.NamespaceCondition{Type: t, Status: status, Reason: reason, Message: message, LastTransitionTime: workload.Stamp(s.Now)}
		for _, old := range ns.Status.Conditions {
			if old.Type == t && old.Status == status {
				c.LastTransitionTime = old.LastTransitionTime
			}
		}
		conditions = append(conditions, c)
	}

	add(corev1.NamespaceDeletionDiscoveryFailure, corev1.ConditionFalse, "ResourcesDiscovered", "All resources successfully discovered")
	add(corev1.NamespaceDeletionGVParsingFailure, corev1.ConditionFalse, "ParsedGroupVersions", "All legacy kube types successfully parsed")
	if len(s.Refusals) > 0 {
		refusal := s.Refusals[0]
		add(corev1.NamespaceDeletionContentFailure, corev1.ConditionTrue, "ContentDeletionFailed",
			fmt.Sprintf("Failed to delete %s/%s: %v", refusal.Key.Resource, refusal.Key.Name, refusal.Err))
	} else {
		add(corev1.NamespaceDeletionContentFailure, corev1.ConditionFalse,
			"ContentDeleted", "All content successfully deleted, may be waiting on finalization")
	}
	add(corev1.NamespaceContentRemaining, corev1.ConditionTrue, "SomeResourcesRemain", "Some resources are remaining: "+
		tally(left.resources, func(resource string) string {
			plural, group, _ := strings.Cut(resource, ".")
			return plural + "." + group + " has"
		}, left.objects))
	if len(left.finalizers) > 0 {
		add(corev1.NamespaceFinalizersRemaining, corev1.ConditionTrue, "SomeFinalizersRemain",
			"Some content in the namespace has finalizers remaining: "+
				tally(left.finalizers, func(finalizer string) string { return finalizer + " in" }, left.held))
	} else {
		add(corev1.NamespaceFinalizersRemaining, corev1.ConditionFalse,
			"ContentHasNoFinalizers", "All content-preserving finalizers finished")
	}
	if slices.Equal(conditions, ns.Status.Conditions) {
		return nil
	}
	return []controller.Action{controller.UpdateStatus(ns, func(ns *corev1.Namespace) { ns.Status.Conditions = conditions })}
}
