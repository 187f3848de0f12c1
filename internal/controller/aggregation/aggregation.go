// Package aggregation fills in the rules of the ClusterRoles that gather those of others.
package aggregation

import (
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// New returns the controller. It has one key, since a role can feed any other.
func New() controller.Controller {
	return controller.Controller{
		Name: "clusterrole-aggregation",
		Watches: []controller.Watch{controller.OnEither(kinds.ClusterRoles, func(w controller.Waker, _ *rbacv1.ClusterRole) {
			w.Add(kinds.ClusterRoles.Key("", ""))
		})},
		Plan: Plan,
	}
}

// Plan updates each aggregated role whose rules are out of date.
func Plan(state controller.State, _ store.Key) (actions []controller.Action) {
	roles := slices.Collect(kinds.ClusterRoles.List(state, ""))
	for _, role := range roles {
		if role.AggregationRule == nil {
			continue
		}
		if rules := gather(roles, role, map[string]bool{}, nil); !sameRules(rules, role.Rules) {
			actions = append(actions, controller.Update(role, func(r *rbacv1.ClusterRole) { r.Rules = rules }))
		}
	}
	return actions
}

// gather looks through aggregated roles to those that they select, and not at
// what they hold now, so that roles in a cycle cannot keep a withdrawn rule alive.
func gather(roles []*rbacv1.ClusterRole, role *rbacv1.ClusterRole, seen map[string]bool, rules []rbacv1.PolicyRule) []rbacv1.PolicyRule {
	seen[role.Name] = true
	if role.AggregationRule == nil {
		for _, rule := range role.Rules {
			if !contains(rules, rule) {
				rules = append(rules, *rule.DeepCopy())
			}
		}
		return rules
	}
	for _, s := range role.AggregationRule.ClusterRoleSelectors {
		selector := workload.Selector(&s)
		for _, other := range roles {
			if !seen[other.Name] && selector.Matches(labels.Set(other.Labels)) {
				rules = gather(roles, other, seen, rules)
			}
		}
	}
	return rules
}

func contains(rules []rbacv1.PolicyRule, rule rbacv1.PolicyRule) bool {
	return slices.ContainsFunc(rules, func(r rbacv1.PolicyRule) bool {
		return slices.Equal(r.Resources, rule.Resources) && equality.Semantic.DeepEqual(r, rule)
	})
}

// sameRules ignores order, which means nothing in a role. The rules in want are distinct.
func sameRules(want, have []rbacv1.PolicyRule) bool {
	return len(want) == len(have) && !slices.ContainsFunc(want, func(rule rbacv1.PolicyRule) bool { return !contains(have, rule) })
}
