// Package dynamic is the admission that users configure: mutating and validating
// webhooks and policies.
//
// A configuration holds from the moment that its write returns. The steps run
// outside the write lock, so a slow webhook holds up only the writes that it matches.
package dynamic

import (
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/admission/webhook"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

const group = registrationv1.GroupName

const (
	mutatingConfigurations   store.Table[*registrationv1.MutatingWebhookConfiguration]     = "mutatingwebhookconfigurations." + group
	validatingConfigurations store.Table[*registrationv1.ValidatingWebhookConfiguration]   = "validatingwebhookconfigurations." + group
	policies                 store.Table[*registrationv1.ValidatingAdmissionPolicy]        = "validatingadmissionpolicies." + group
	bindings                 store.Table[*registrationv1.ValidatingAdmissionPolicyBinding] = "validatingadmissionpolicybindings." + group
	mutators                 store.Table[*registrationv1.MutatingAdmissionPolicy]          = "mutatingadmissionpolicies." + group
	mutatorBindings          store.Table[*registrationv1.MutatingAdmissionPolicyBinding]   = "mutatingadmissionpolicybindings." + group
)

// Admitter holds the steps of one cluster.
type Admitter struct {
	catalog  *kinds.Catalog
	webhooks *webhook.Client
	log      *slog.Logger
	current  atomic.Pointer[configuration]
}

// configuration is what is stored, each list in the order of names. Expressions are compiled at first use.
type configuration struct {
	mutating, validating []*hook
	policies             []*policy
	bindings             map[string][]*binding // by policy
	mutators             []*mutator
	mutatorBindings      map[string][]*mutatorBinding

	// What was made of each stored object, so that a change to one compiles no other again.
	hooksOf   map[kinds.Object][]*hook
	policyOf  map[kinds.Object]*policy
	mutatorOf map[kinds.Object]*mutator
}

// Follow returns an admitter that keeps to the stored configuration. Writes must not have begun.
func Follow(reg *registry.Registry, webhooks *webhook.Client, log *slog.Logger) *Admitter {
	a := &Admitter{catalog: reg.Catalog, webhooks: webhooks, log: log}
	start, _ := reg.Store.Observe(func(state *store.Snapshot, changes []*store.Change) {
		if slices.ContainsFunc(changes, configures) {
			a.current.Store(a.current.Load().next(state))
		}
	})
	a.current.Store(new(configuration).next(start))
	return a
}

func configures(c *store.Change) bool { return strings.HasSuffix(c.Key.Resource, "."+group) }

func (c *configuration) next(state store.Reader) *configuration {
	n := &configuration{
		bindings: map[string][]*binding{}, mutatorBindings: map[string][]*mutatorBinding{},
		hooksOf: map[kinds.Object][]*hook{}, policyOf: map[kinds.Object]*policy{}, mutatorOf: map[kinds.Object]*mutator{},
	}
	for obj := range mutatingConfigurations.List(state, "") {
		n.mutating = append(n.mutating, reuseOrBuild(c.hooksOf, n.hooksOf, obj, mutatingHooks)...)
	}
	for obj := range validatingConfigurations.List(state, "") {
		n.validating = append(n.validating, reuseOrBuild(c.hooksOf, n.hooksOf, obj, validatingHooks)...)
	}
	for obj := range bindings.List(state, "") {
		n.bindings[obj.Spec.PolicyName] = append(n.bindings[obj.Spec.PolicyName], &binding{obj, newFilter(obj.Spec.MatchResources)})
	}
	for obj := range policies.List(state, "") {
		if n.bindings[obj.Name] != nil {
			n.policies = append(n.policies, reuseOrBuild(c.policyOf, n.policyOf, obj, newPolicy))
		}
	}
	for obj := range mutatorBindings.List(state, "") {
		name := obj.Spec.PolicyName
		n.mutatorBindings[name] = append(n.mutatorBindings[name], &mutatorBinding{obj, newFilter(obj.Spec.MatchResources)})
	}
	for obj := range mutators.List(state, "") {
		if n.mutatorBindings[obj.Name] != nil {
			n.mutators = append(n.mutators, reuseOrBuild(c.mutatorOf, n.mutatorOf, obj, newMutator))
		}
	}
	return n
}

// reuseOrBuild returns what was built from obj before, or else builds it, and keeps it for next time.
func reuseOrBuild[O kinds.Object, T any](before, now map[kinds.Object]T, obj O, build func(O) T) T {
	built, ok := before[obj]
	if !ok {
		built = build(obj)
	}
	now[obj] = built
	return built
}

// exempt reports whether a write is beyond users' rules: one to the rules
// themselves, which must stay open to repair, or the emptying of a deleted definition.
func exempt(w *registry.Write) bool {
	return w.Starting || w.Kind.GroupVersion.Group == registrationv1.GroupName ||
		w.Verb == registry.Delete && w.Kind.Custom() && w.User.GetName() == user.APIServerUser
}
