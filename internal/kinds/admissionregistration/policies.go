package admissionregistration

import (
	"cmp"
	"strings"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/expression"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

func validatingPolicy() *kinds.Kind {
	type policy = *admissionv1.ValidatingAdmissionPolicy
	return kinds.Declare(kinds.Declaration[policy, *admissionv1.ValidatingAdmissionPolicyList]{
		Info: info("ValidatingAdmissionPolicy", "validatingadmissionpolicies", "Validations:integer", "ParamKind", "Age"),
		Default: func(p policy) {
			fill.Nil(&p.Spec.FailurePolicy, admissionv1.Fail)
			defaultResources(p.Spec.MatchConstraints)
		},
		Validate: check.Object(validatePolicy),
		Warnings: func(p policy) []string {
			if len(p.Spec.AuditAnnotations) == 0 {
				return nil
			}
			return []string{check.Ignored("spec.auditAnnotations")}
		},
		Status: &kinds.Status[policy]{
			KeepMetadata: true, Unowned: []string{"metadata"},
			Validate: check.Update(func(f check.Field, p, _ policy) {
				f.At("status.conditions").Conditions(p.Status.Conditions)
			}),
		},
		Row: func(p policy, now time.Time) []any {
			return []any{p.Name, int64(len(p.Spec.Validations)), paramKindCell(p.Spec.ParamKind), table.Age(p, now)}
		},
	})
}

func defaultResources(m *admissionv1.MatchResources) {
	if m == nil {
		return
	}
	defaultMatch(&m.MatchPolicy, &m.NamespaceSelector, &m.ObjectSelector)
	for _, rules := range [...][]admissionv1.NamedRuleWithOperations{m.ResourceRules, m.ExcludeResourceRules} {
		for i := range rules {
			fill.Nil(&rules[i].Scope, admissionv1.AllScopes)
		}
	}
}

func validateMatchResources(f check.Field, m *admissionv1.MatchResources) {
	validateMatch(f, m.MatchPolicy, m.NamespaceSelector, m.ObjectSelector)
	named := func(f check.Field, rules []admissionv1.NamedRuleWithOperations) {
		for f, rule := range check.Each(f, rules) {
			var names check.Seen[string]
			for f, name := range check.Each(f.At("resourceNames"), rule.ResourceNames) {
				f.Is(*name, check.PathSegment)
				names.Unique(f, *name)
			}
			validateRule(f, &rule.RuleWithOperations)
		}
	}
	named(f.At("resourceRules"), m.ResourceRules)
	named(f.At("excludeResourceRules"), m.ExcludeResourceRules)
}

func validatePolicy(f check.Field, p *admissionv1.ValidatingAdmissionPolicy) {
	f, s := f.At("spec"), &p.Spec
	scope := validateScope(f, s)
	if len(s.Validations)+len(s.AuditAnnotations) == 0 {
		f.At("validations").Required("validations or auditAnnotations must contain at least one item")
		f.At("auditAnnotations").Required("validations or auditAnnotations must contain at least one item")
	}
	for f, v := range check.Each(f.At("validations"), s.Validations) {
		validateValidation(f, v, scope)
	}
	if len(s.AuditAnnotations) > 20 {
		f.At("auditAnnotations").Invalid(s.AuditAnnotations, "must not have more than 20 auditAnnotations")
	}
	var keys check.Seen[string]
	for f, a := range check.Each(f.At("auditAnnotations"), s.AuditAnnotations) {
		f.At("key").Is(p.Name+"/"+a.Key, check.QualifiedName)
		keys.Unique(f.At("key"), a.Key)
		if len(strings.TrimSpace(a.ValueExpression)) > 5<<10 {
			f.At("valueExpression").Required("must not exceed 5120 bytes in length")
		} else {
			validateExpression(f.At("valueExpression"), scope, expression.Annotation, a.ValueExpression)
		}
	}
}

// validateScope checks what the two kinds of policy share: what they apply to, and
// their variables. It returns the scope of their other expressions.
func validateScope(f check.Field, s *admissionv1.ValidatingAdmissionPolicySpec) *expression.Scope {
	check.OptionalOneOf(f.At("failurePolicy"), s.FailurePolicy, admissionv1.Fail, admissionv1.Ignore)
	if k := s.ParamKind; k != nil {
		f.At("paramKind.apiVersion").Require(k.APIVersion, groupVersion)
		f.At("paramKind.kind").Require(strings.ToLower(k.Kind), validation.IsDNS1035Label)
	}
	if s.MatchConstraints == nil {
		f.At("matchConstraints").Required("")
	} else {
		validateMatchResources(f.At("matchConstraints"), s.MatchConstraints)
		if len(s.MatchConstraints.ResourceRules) == 0 {
			f.At("matchConstraints.resourceRules").Required("")
		}
	}
	scope := &expression.Scope{Params: s.ParamKind != nil}
	validateMatchConditions(f.At("matchConditions"), s.MatchConditions, scope)
	for f, v := range check.Each(f.At("variables"), s.Variables) {
		f.At("name").Require(v.Name, content.IsCIdentifier)
		if f := f.At("expression"); f.Present(strings.TrimSpace(v.Expression)) {
			if err := scope.Declare(*v); err != nil {
				f.Invalid(v.Expression, err.Error())
			}
		}
	}
	return scope
}

func groupVersion(s string) []string {
	gv, err := schema.ParseGroupVersion(s)
	if err != nil {
		return []string{err.Error()}
	}
	msgs := validation.IsDNS1035Label(gv.Version)
	if gv.Group != "" {
		msgs = append(msgs, check.DNSSubdomain(gv.Group)...)
	}
	return msgs
}

func validateValidation(f check.Field, v *admissionv1.Validation, scope *expression.Scope) {
	if strings.TrimSpace(v.Expression) == "" {
		f.At("expression").Required("expression is not specified")
	} else {
		validateExpression(f.At("expression"), scope, expression.Condition, v.Expression)
	}
	if v.MessageExpression != "" && strings.TrimSpace(v.MessageExpression) == "" {
		f.At("messageExpression").Invalid(v.MessageExpression, "must be non-empty if specified")
	} else if v.MessageExpression != "" {
		validateExpression(f.At("messageExpression"), scope, expression.Message, v.MessageExpression)
	}
	if message := strings.TrimSpace(v.Message); v.Message != "" && message == "" {
		f.At("message").Invalid(v.Message, "message must be non-empty if specified")
	} else if strings.ContainsAny(message, "\r\n") {
		f.At("message").Invalid(v.Message, "message must not contain line breaks")
	}
	check.OptionalOneOf(f.At("reason"), v.Reason,
		metav1.StatusReasonForbidden, metav1.StatusReasonInvalid, metav1.StatusReasonRequestEntityTooLarge)
}

func policyBinding() *kinds.Kind {
	type binding = *admissionv1.ValidatingAdmissionPolicyBinding
	return kinds.Declare(kinds.Declaration[binding, *admissionv1.ValidatingAdmissionPolicyBindingList]{
		Info:     info("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", "PolicyName", "ParamRef", "Age"),
		Default:  func(b binding) { defaultResources(b.Spec.MatchResources) },
		Validate: check.Object(validateBinding),
		Row: func(b binding, now time.Time) []any {
			return []any{b.Name, b.Spec.PolicyName, paramRefCell(b.Spec.ParamRef), table.Age(b, now)}
		},
	})
}

func validateBinding(f check.Field, b *admissionv1.ValidatingAdmissionPolicyBinding) {
	f, s := f.At("spec"), &b.Spec
	validateBound(f, s)
	f = f.At("validationActions")
	var actions check.Seen[admissionv1.ValidationAction]
	for f, action := range check.Each(f, s.ValidationActions) {
		check.OneOf(f, *action, admissionv1.Audit, admissionv1.Deny, admissionv1.Warn)
		actions.Unique(f, *action)
	}
	if len(s.ValidationActions) == 0 {
		f.Required("at least one validation action is required")
	} else if actions.Has(admissionv1.Deny) && actions.Has(admissionv1.Warn) {
		f.Invalid(s.ValidationActions, "must not contain both Deny and Warn "+
			"(repeating the same validation failure information in the API response and headers serves no purpose)")
	}
}

// validateBound checks what the two kinds of binding share.
func validateBound(f check.Field, s *admissionv1.ValidatingAdmissionPolicyBindingSpec) {
	f.At("policyName").Require(s.PolicyName, check.DNSSubdomain)
	if ref := s.ParamRef; ref != nil {
		f := f.At("paramRef")
		f.At("name").Optional(ref.Name, check.PathSegment)
		f.At("selector").Selector(ref.Selector)
		both := ref.Name != "" && ref.Selector != nil
		f.ForbidIf("name", both, "name and selector are mutually exclusive")
		f.ForbidIf("selector", both, "name and selector are mutually exclusive")
		if ref.Name == "" && ref.Selector == nil {
			f.Required("one of name or selector must be specified")
		}
		check.RequiredOneOf(f.At("parameterNotFoundAction"), ptr.Deref(ref.ParameterNotFoundAction, ""),
			admissionv1.DenyAction, admissionv1.AllowAction)
	}
	if s.MatchResources != nil {
		validateMatchResources(f.At("matchResources"), s.MatchResources)
	}
}

func paramKindCell(k *admissionv1.ParamKind) string {
	if k == nil {
		return "<unset>"
	}
	return k.APIVersion + "/" + k.Kind
}

func paramRefCell(ref *admissionv1.ParamRef) string {
	switch {
	case ref == nil:
		return "<unset>"
	case ref.Name == "":
		return ref.Selector.String()
	}
	return cmp.Or(ref.Namespace, "*") + "/" + ref.Name
}
