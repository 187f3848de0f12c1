package rbac

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/component-helpers/auth/rbac/validation"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// PreventEscalation is the admission step that keeps users from granting rights
// that they do not hold, unless they may "escalate" or "bind" the role.
func PreventEscalation(_ context.Context, w *registry.Write) error {
	if w.Kind.GroupVersion.Group != rbacv1.GroupName || w.New == nil || Privileged(w.User) || onlyCollection(w) {
		return nil
	}
	switch obj := w.New.(type) {
	case *rbacv1.Role:
		return checkRole(w, obj.Rules)
	case *rbacv1.ClusterRole:
		old, _ := w.Old.(*rbacv1.ClusterRole)
		aggregates := obj.AggregationRule != nil || old != nil && old.AggregationRule != nil
		if aggregates && checkRole(w, everything()) != nil {
			return registry.Forbidden(w, errors.New("must have cluster-admin privileges to use the aggregationRule"))
		}
		return checkRole(w, obj.Rules)
	case *rbacv1.RoleBinding:
		return checkBinding(w, obj.RoleRef)
	case *rbacv1.ClusterRoleBinding:
		return checkBinding(w, obj.RoleRef)
	}
	return nil
}

// onlyCollection reports whether an update touches nothing but owners and
// finalizers, as the garbage collector's do.
func onlyCollection(w *registry.Write) bool {
	if w.Old == nil {
		return false
	}
	obj := kinds.Shallow(w.New)
	obj.SetOwnerReferences(w.Old.GetOwnerReferences())
	obj.SetFinalizers(w.Old.GetFinalizers())
	obj.SetManagedFields(w.Old.GetManagedFields())
	return equality.Semantic.DeepEqual(obj, w.Old)
}

// May reports whether the user who makes a write may also do verb to an object. Its resource may name a subresource.
func May(w *registry.Write, verb, group, resource, namespace, name string) bool {
	resource, subresource, _ := strings.Cut(resource, "/")
	allowed, _ := Authorize(w.State, authorizer.AttributesRecord{
		User: w.User, Verb: verb, ResourceRequest: true,
		APIGroup: group, Resource: resource, Subresource: subresource, Namespace: namespace, Name: name,
	})
	return allowed
}

func checkRole(w *registry.Write, rules []rbacv1.PolicyRule) error {
	if May(w, "escalate", rbacv1.GroupName, w.Kind.Plural, w.Namespace, w.Name) {
		return nil
	}
	return checkHeld(w, rules)
}

func checkBinding(w *registry.Write, ref rbacv1.RoleRef) error {
	resource := strings.ToLower(ref.Kind) + "s"
	if May(w, "bind", rbacv1.GroupName, resource, w.Namespace, ref.Name) {
		return nil
	}
	rules, found := rulesOf(w.State, ref, w.Namespace)
	if !found {
		return apierrors.NewNotFound(rbacv1.Resource(resource), ref.Name)
	}
	return checkHeld(w, rules)
}

// maxGrants bounds the work of a check, which looks at each combination of a
// rule's verbs, groups, resources and names.
const maxGrants = 100_000

func checkHeld(w *registry.Write, rules []rbacv1.PolicyRule) error {
	var combinations float64
	for _, r := range rules {
		objects := float64(len(r.APIGroups)) * float64(len(r.Resources)) * float64(max(1, len(r.ResourceNames)))
		combinations += float64(len(r.Verbs)) * (objects + float64(len(r.NonResourceURLs)))
	}
	if combinations > maxGrants {
		return registry.Forbidden(w, fmt.Errorf("the role grants over %d distinct permissions, too many to check against those of user %q",
			maxGrants, w.User.GetName()))
	}
	covered, missing := validation.Covers(Rules(w.State, w.User, w.Namespace), rules)
	if covered {
		return nil
	}
	var lines []string
	for _, rule := range missing {
		lines = append(lines, describe(rule))
	}
	slices.Sort(lines)
	return registry.Forbidden(w, fmt.Errorf("user %q (groups=%q) is attempting to grant RBAC permissions not currently held:\n%s",
		w.User.GetName(), w.User.GetGroups(), strings.Join(slices.Compact(lines), "\n")))
}

func describe(rule rbacv1.PolicyRule) string {
	var parts []string
	add := func(name string, values []string) {
		if len(values) > 0 {
			parts = append(parts, fmt.Sprintf("%s:%q", name, values))
		}
	}
	add("APIGroups", rule.APIGroups)
	add("Resources", rule.Resources)
	add("NonResourceURLs", rule.NonResourceURLs)
	add("ResourceNames", rule.ResourceNames)
	add("Verbs", rule.Verbs)
	return "{" + strings.Join(parts, ", ") + "}"
}
