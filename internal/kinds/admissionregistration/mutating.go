package admissionregistration

import (
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/expression"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

func mutatingPolicy() *kinds.Kind {
	type policy = *admissionv1.MutatingAdmissionPolicy
	return kinds.Declare(kinds.Declaration[policy, *admissionv1.MutatingAdmissionPolicyList]{
		Info: info("MutatingAdmissionPolicy", "mutatingadmissionpolicies", "Mutations:integer", "ParamKind", "Age"),
		Default: func(p policy) {
			fill.Nil(&p.Spec.FailurePolicy, admissionv1.Fail)
			defaultResources(p.Spec.MatchConstraints)
		},
		Validate: check.Object(validateMutatingPolicy),
		Row: func(p policy, now time.Time) []any {
			return []any{p.Name, int64(len(p.Spec.Mutations)), paramKindCell(p.Spec.ParamKind), table.Age(p, now)}
		},
	})
}

func validateMutatingPolicy(f check.Field, p *admissionv1.MutatingAdmissionPolicy) {
	f, s := f.At("spec"), &p.Spec
	scope := validateScope(f, &admissionv1.ValidatingAdmissionPolicySpec{
		ParamKind: s.ParamKind, MatchConstraints: s.MatchConstraints, FailurePolicy: s.FailurePolicy,
		MatchConditions: s.MatchConditions, Variables: s.Variables,
	})
	scope.Patches = true
	validateMutable(f.At("matchConstraints"), s.MatchConstraints)
	check.RequiredOneOf(f.At("reinvocationPolicy"), s.ReinvocationPolicy,
		admissionv1.IfNeededReinvocationPolicy, admissionv1.NeverReinvocationPolicy)
	if len(s.Mutations) == 0 {
		f.At("mutations").Required("mutations must contain at least one item")
	}
	for f, m := range check.Each(f.At("mutations"), s.Mutations) {
		switch m.PatchType {
		case admissionv1.PatchTypeApplyConfiguration:
			source := ptr.Deref(m.ApplyConfiguration, admissionv1.ApplyConfiguration{}).Expression
			validateExpression(f.At("applyConfiguration.expression"), scope, expression.ApplyConfiguration, source)
			f.ForbidIf("jsonPatch", m.JSONPatch != nil, "must not be specified when patchType is ApplyConfiguration")
		case admissionv1.PatchTypeJSONPatch:
			source := ptr.Deref(m.JSONPatch, admissionv1.JSONPatch{}).Expression
			validateExpression(f.At("jsonPatch.expression"), scope, expression.JSONPatch, source)
			f.ForbidIf("applyConfiguration", m.ApplyConfiguration != nil, "must not be specified when patchType is JSONPatch")
		default:
			check.RequiredOneOf(f.At("patchType"), m.PatchType, admissionv1.PatchTypeApplyConfiguration, admissionv1.PatchTypeJSONPatch)
		}
	}
}

// validateMutable refuses a rule for deletions, which have no object to mutate.
func validateMutable(f check.Field, m *admissionv1.MatchResources) {
	for _, rule := range ptr.Deref(m, admissionv1.MatchResources{}).ResourceRules {
		for _, op := range rule.Operations {
			check.OneOf(f.At("resourceRules.operations"), op, "*", "CONNECT", "CREATE", "UPDATE")
		}
	}
}

func mutatingBinding() *kinds.Kind {
	type binding = *admissionv1.MutatingAdmissionPolicyBinding
	return kinds.Declare(kinds.Declaration[binding, *admissionv1.MutatingAdmissionPolicyBindingList]{
		Info:    info("MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings", "PolicyName", "ParamRef", "Age"),
		Default: func(b binding) { defaultResources(b.Spec.MatchResources) },
		Validate: check.Object(func(f check.Field, b binding) {
			s := &b.Spec
			validateBound(f.At("spec"), &admissionv1.ValidatingAdmissionPolicyBindingSpec{
				PolicyName: s.PolicyName, ParamRef: s.ParamRef, MatchResources: s.MatchResources,
			})
			validateMutable(f.At("spec.matchResources"), s.MatchResources)
		}),
		Row: func(b binding, now time.Time) []any {
			return []any{b.Name, b.Spec.PolicyName, paramRefCell(b.Spec.ParamRef), table.Age(b, now)}
		},
	})
}
