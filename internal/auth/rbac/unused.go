package rbac

import (
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/component-helpers/auth/rbac/validation"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Unused returns the rights that are bound to a user by name, and that allow none of some
// requests. Each is a verb and a resource or a path, as in "delete deployments.apps".
func Unused(state store.Reader, u user.Info, requests []authorizer.AttributesRecord) []string {
	used := map[string]bool{}
	namespaces := []string{""}
	for ns := range kinds.Namespaces.List(state, "") {
		namespaces = append(namespaces, ns.Name)
	}
	for _, namespace := range namespaces {
		for g := range grants(state, &user.DefaultInfo{Name: u.GetName()}, namespace) {
			if g.namespace != namespace {
				continue
			}
			rules, _ := rulesOf(state, g.role, g.namespace)
			for _, rule := range rules {
				for _, right := range validation.BreakdownRule(rule) {
					needs := func(a authorizer.AttributesRecord) bool {
						return (namespace == "" || a.Namespace == namespace) && allows(right, a)
					}
					used[describeRight(right)] = used[describeRight(right)] || slices.ContainsFunc(requests, needs)
				}
			}
		}
	}
	var unused []string
	for right, isUsed := range used {
		if !isUsed {
			unused = append(unused, right)
		}
	}
	slices.Sort(unused)
	return unused
}

// describeRight names a rule that has one of everything.
func describeRight(rule rbacv1.PolicyRule) string {
	if len(rule.NonResourceURLs) > 0 {
		return rule.Verbs[0] + " " + rule.NonResourceURLs[0]
	}
	resource, subresource, _ := strings.Cut(rule.Resources[0], "/")
	return strings.Join(append([]string{Describe(rule.Verbs[0], rule.APIGroups[0], resource, subresource)}, rule.ResourceNames...), " ")
}

// Describe names a right, as in "update deployments.apps/status".
func Describe(verb, group, resource, subresource string) string {
	return verb + " " + strings.TrimSuffix(strings.TrimSuffix(resource+"."+group, ".")+"/"+subresource, "/")
}
