// Package rbac decides what a user may do, from the stored roles and bindings.
package rbac

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// grant is a binding that applies to a user.
type grant struct {
	namespace, binding string // namespace is empty for a ClusterRoleBinding
	role               rbacv1.RoleRef
	subject            rbacv1.Subject
}

func (g grant) String() string {
	kind, binding, subject := "ClusterRoleBinding", g.binding, g.subject.Name
	if g.namespace != "" {
		kind, binding = "RoleBinding", binding+"/"+g.namespace
	}
	if g.subject.Kind == rbacv1.ServiceAccountKind {
		subject += "/" + g.subject.Namespace
	}
	return fmt.Sprintf("%s %q of %s %q to %s %q", kind, binding, g.role.Kind, g.role.Name, g.subject.Kind, subject)
}

// grants yields the bindings that give u rights in a namespace, or in none.
func grants(state store.Reader, u user.Info, namespace string) iter.Seq[grant] {
	return func(yield func(grant) bool) {
		for b := range kinds.ClusterRoleBindings.List(state, "") {
			if subject, ok := subjectFor(u, b.Subjects, ""); ok && !yield(grant{"", b.Name, b.RoleRef, subject}) {
				return
			}
		}
		if namespace == "" {
			return
		}
		for b := range kinds.RoleBindings.List(state, namespace) {
			if subject, ok := subjectFor(u, b.Subjects, namespace); ok && !yield(grant{namespace, b.Name, b.RoleRef, subject}) {
				return
			}
		}
	}
}

func subjectFor(u user.Info, subjects []rbacv1.Subject, namespace string) (rbacv1.Subject, bool) {
	for _, s := range subjects {
		if s.Kind == rbacv1.ServiceAccountKind && s.Namespace == "" {
			s.Namespace = namespace
		}
		if s.Kind == rbacv1.UserKind && s.Name == u.GetName() ||
			s.Kind == rbacv1.GroupKind && slices.Contains(u.GetGroups(), s.Name) ||
			s.Kind == rbacv1.ServiceAccountKind && s.Namespace != "" && serviceaccount.MatchesUsername(s.Namespace, s.Name, u.GetName()) {
			return s, true
		}
	}
	return rbacv1.Subject{}, false
}

func rulesOf(state store.Reader, ref rbacv1.RoleRef, namespace string) (rules []rbacv1.PolicyRule, found bool) {
	if ref.Kind == "ClusterRole" {
		if role := kinds.ClusterRoles.Get(state, "", ref.Name); role != nil {
			return role.Rules, true
		}
	} else if role := kinds.Roles.Get(state, namespace, ref.Name); role != nil {
		return role.Rules, true
	}
	return nil, false
}

// Rules returns every rule that u holds in a namespace, or in none.
func Rules(state store.Reader, u user.Info, namespace string) (rules []rbacv1.PolicyRule) {
	for g := range grants(state, u, namespace) {
		held, _ := rulesOf(state, g.role, g.namespace)
		rules = append(rules, held...)
	}
	return rules
}

// Privileged reports whether u may do anything, whatever the roles say.
func Privileged(u user.Info) bool { return slices.Contains(u.GetGroups(), user.SystemPrivilegedGroup) }

// Authorize reports whether a request is allowed. The reason names the binding
// that allows it, or the missing role that might have.
func Authorize(state store.Reader, a authorizer.Attributes) (allowed bool, reason string) {
	if Privileged(a.GetUser()) {
		return true, ""
	}
	for g := range grants(state, a.GetUser(), a.GetNamespace()) {
		rules, found := rulesOf(state, g.role, g.namespace)
		if !found {
			reason = fmt.Sprintf("RBAC: %s.%s %q not found", strings.ToLower(g.role.Kind), rbacv1.GroupName, g.role.Name)
		}
		if slices.ContainsFunc(rules, func(rule rbacv1.PolicyRule) bool { return allows(rule, a) }) {
			return true, "RBAC: allowed by " + g.String()
		}
	}
	return false, reason
}

func allows(rule rbacv1.PolicyRule, a authorizer.Attributes) bool {
	if !covers(rule.Verbs, a.GetVerb()) {
		return false
	}
	if !a.IsResourceRequest() {
		return slices.ContainsFunc(rule.NonResourceURLs, func(url string) bool {
			return url == a.GetPath() || strings.HasSuffix(url, "*") && strings.HasPrefix(a.GetPath(), strings.TrimRight(url, "*"))
		})
	}
	resource, sub := a.GetResource(), a.GetSubresource()
	if sub != "" {
		resource += "/" + sub
	}
	return covers(rule.APIGroups, a.GetAPIGroup()) &&
		(covers(rule.Resources, resource) || sub != "" && slices.Contains(rule.Resources, "*/"+sub)) &&
		(len(rule.ResourceNames) == 0 || slices.Contains(rule.ResourceNames, a.GetName()))
}

func covers(list []string, value string) bool {
	return slices.Contains(list, value) || slices.Contains(list, "*")
}
