// Package podsecurity holds pods to the Pod Security Standards that their
// namespace's labels ask for.
package podsecurity

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// maxExisting is how many pods are checked when their namespace's level changes.
const maxExisting = 3000

var standards = sync.OnceValue(func() policy.Evaluator {
	evaluator, err := policy.NewEvaluator(policy.DefaultChecks(), nil)
	if err != nil {
		panic(err) // the library's own checks are well formed
	}
	return evaluator
})

// Check is a validating step. It refuses pods, and only warns of workloads, whose pods are refused in turn.
func Check(_ context.Context, w *registry.Write) error {
	svc, isService := w.New.(*corev1.Service)
	if w.Subresource != "" && w.Subresource != "ephemeralcontainers" && !isService {
		return nil
	}
	if ns, ok := w.New.(*corev1.Namespace); ok {
		return checkNamespace(w, ns)
	}
	ns := kinds.Namespaces.Get(w.State, "", w.Namespace)
	if ns == nil {
		return nil
	}
	asked, _ := policyOf(ns) // a label that cannot be read asks for the strictest level
	if asked.FullyPrivileged() {
		return nil
	}
	if isService {
		return checkService(w, svc, asked.Enforce)
	}
	template := templateOf(w.New)
	if template == nil {
		return nil
	}
	if pod, ok := w.New.(*corev1.Pod); ok {
		if old, ok := w.Old.(*corev1.Pod); ok && slices.Equal(images(pod), images(old)) {
			return nil // nothing else that the standards look at can change
		}
		if result := evaluate(asked.Enforce, template); !result.Allowed {
			why := fmt.Errorf("violates PodSecurity %q: %s", asked.Enforce.String(), result.ForbiddenDetail())
			return registry.RefuseUntil(w, kinds.Namespaces.KeyOf(ns), registry.Forbidden(w, why))
		}
	}
	if result := evaluate(asked.Warn, template); !result.Allowed {
		w.AddWarning(fmt.Sprintf("would violate PodSecurity %q: %s", asked.Warn.String(), result.ForbiddenDetail()))
	}
	return nil
}

// checkService treats a Service that asks for a node's own address as the standards treat a host port.
func checkService(w *registry.Write, svc *corev1.Service, level api.LevelVersion) error {
	address := svc.Annotations[names.HostIP]
	if address == "" || level.Level == api.LevelPrivileged {
		return nil
	}
	// One that was there before the label can still get its status and lose its finalizers, and can claim nothing more that way.
	if old, ok := w.Old.(*corev1.Service); ok && old.Annotations[names.HostIP] == address {
		if w.Subresource != "" || svc.DeletionTimestamp != nil && check.Equal(&svc.Spec, &old.Spec) {
			return nil
		}
	}
	return registry.Forbidden(w, fmt.Errorf("violates PodSecurity %q: the annotation %s claims host ports", level.String(), names.HostIP))
}

func policyOf(ns *corev1.Namespace) (api.Policy, field.ErrorList) {
	open := api.LevelVersion{Level: api.LevelPrivileged, Version: api.LatestVersion()}
	return api.PolicyToEvaluate(ns.Labels, api.Policy{Enforce: open, Audit: open, Warn: open})
}

func evaluate(level api.LevelVersion, t *corev1.PodTemplateSpec) policy.AggregateCheckResult {
	if level.Level == api.LevelPrivileged {
		return policy.AggregateCheckResult{Allowed: true}
	}
	return policy.AggregateCheckResults(standards().EvaluatePod(level, &t.ObjectMeta, &t.Spec))
}

func templateOf(obj kinds.Object) *corev1.PodTemplateSpec {
	if pod, ok := obj.(*corev1.Pod); ok {
		return &corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
	}
	return objects.PodTemplate(obj)
}

func images(pod *corev1.Pod) (names []string) {
	for c := range podspec.Containers(&pod.Spec) {
		names = append(names, c.Image)
	}
	return names
}

// checkNamespace refuses labels that cannot be read, and warns of the pods that a new level would refuse.
func checkNamespace(w *registry.Write, ns *corev1.Namespace) error {
	asked, errs := policyOf(ns)
	if len(errs) > 0 {
		return apierrors.NewInvalid(w.Kind.GVK().GroupKind(), ns.Name, errs)
	}
	old, ok := w.Old.(*corev1.Namespace)
	if !ok {
		return nil
	}
	if before, _ := policyOf(old); before.Enforce == asked.Enforce {
		return nil
	}
	byReason, seen := map[string][]string{}, 0
	for pod := range kinds.Pods.List(w.State, ns.Name) {
		seen++
		if seen > maxExisting {
			w.AddWarning(fmt.Sprintf("new PodSecurity enforce level only checked against the first %d existing pods", maxExisting))
			break
		}
		if result := evaluate(asked.Enforce, templateOf(pod)); !result.Allowed {
			byReason[result.ForbiddenReason()] = append(byReason[result.ForbiddenReason()], pod.Name)
		}
	}
	if len(byReason) > 0 {
		w.AddWarning(fmt.Sprintf("existing pods in namespace %q violate the new PodSecurity enforce level %q",
			ns.Name, asked.Enforce.String()))
	}
	for _, reason := range slices.Sorted(maps.Keys(byReason)) {
		pods, others := byReason[reason], ""
		if len(pods) == 2 {
			others = " (and 1 other pod)"
		} else if len(pods) > 2 {
			others = fmt.Sprintf(" (and %d other pods)", len(pods)-1)
		}
		w.AddWarning(pods[0] + others + ": " + reason)
	}
	return nil
}
