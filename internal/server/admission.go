package server

import (
	"context"
	"slices"

	"github.com/wherry-k8s/wherry/internal/admission/accounts"
	"github.com/wherry-k8s/wherry/internal/admission/defaults"
	"github.com/wherry-k8s/wherry/internal/admission/dynamic"
	"github.com/wherry-k8s/wherry/internal/admission/ingress"
	"github.com/wherry-k8s/wherry/internal/admission/limitrange"
	"github.com/wherry-k8s/wherry/internal/admission/namespaces"
	"github.com/wherry-k8s/wherry/internal/admission/owners"
	"github.com/wherry-k8s/wherry/internal/admission/podsecurity"
	"github.com/wherry-k8s/wherry/internal/admission/quota"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/controller/cronjob"
	"github.com/wherry-k8s/wherry/internal/controller/networkpolicy"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/server/custom"
	"github.com/wherry-k8s/wherry/internal/server/images"
	"github.com/wherry-k8s/wherry/internal/store"
)

type (
	step      = func(context.Context, *registry.Write) error
	invariant = func(*store.Tx, *registry.Write) error
)

// admission returns the steps that every write passes, in order.
func (p *Plane) admission() registry.Admission {
	steps := func(name string, s step) []step { return unless(p.cfg.Without, name, s) }
	invariants := func(name string, i invariant) []invariant { return unless(p.cfg.Without, name, i) }
	with := func(name string) bool { return !slices.Contains(p.cfg.Without, name) }
	defined := custom.Follow(p.Registry, p.webhooks)
	configured := dynamic.Follow(p.Registry, p.webhooks, p.cfg.Log)
	builtin := slices.Concat(
		steps("NamespaceLifecycle", namespaces.Admit),
		steps("LimitRanger", limitrange.Default),
		steps("ServiceAccount", accounts.Admit),
		[]step{defaults.Admit, cronjob.NoteEdits(p.Registry.Clock)},
	)
	var optional []step
	if slices.Contains(p.cfg.With, owners.Name) {
		optional = append(optional, owners.Check(p.Registry.Catalog))
	}
	return registry.Admission{
		// A node is judged first, so that it does not answer for what a webhook adds.
		Mutate: slices.Concat(
			steps("NodeRestriction", nodeauth.Restrict), builtin,
			[]step{configured.Mutate(builtin, with("MutatingAdmissionPolicy"), with("MutatingAdmissionWebhook")), ingress.Queue},
		),
		Validate: slices.Concat(
			[]step{rbac.PreventEscalation, rbac.CheckSigner, ingress.Check, images.Warn, networkpolicy.Warn},
			steps("CertificateSubjectRestriction", rbac.CheckSubject),
			steps("LimitRanger", limitrange.Check),
			optional,
			steps("PodSecurity", podsecurity.Check),
			steps("ValidatingAdmissionPolicy", configured.CheckPolicies),
			steps("ValidatingAdmissionWebhook", configured.Validate),
		),
		// Quota is last, since it counts the node ports that were just assigned.
		Enforce: slices.Concat(
			invariants("NamespaceLifecycle", namespaces.Enforce),
			[]invariant{defined.Enforce, p.ranges.Enforce},
			invariants("ResourceQuota", quota.NewLedger(p.cfg.Clock).Enforce),
		),
	}
}

func unless[T any](without []string, name string, step T) []T {
	if slices.Contains(without, name) {
		return nil
	}
	return []T{step}
}
