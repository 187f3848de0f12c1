package dynamic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/google/cel-go/common/types"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/expression"
	"github.com/wherry-k8s/wherry/internal/registry"
)

type policy struct {
	*registrationv1.ValidatingAdmissionPolicy
	filter   filter
	programs func() programs
}

type programs struct{ conditions, validations, messages, annotations expression.Program }

type binding struct {
	*registrationv1.ValidatingAdmissionPolicyBinding
	filter filter
}

func newPolicy(obj *registrationv1.ValidatingAdmissionPolicy) *policy {
	spec := &obj.Spec
	return &policy{obj, newFilter(spec.MatchConstraints), sync.OnceValue(func() (p programs) {
		scope := &expression.Scope{Params: spec.ParamKind != nil}
		p.conditions = compileConditions(scope, spec.MatchConditions)
		for _, v := range spec.Variables {
			_ = scope.Declare(v) // an expression that uses it reports its error
		}
		conditions := each(spec.Validations, func(v registrationv1.Validation) string { return v.Expression })
		p.validations = scope.Compile(expression.Condition, conditions...)
		messages := each(spec.Validations, func(v registrationv1.Validation) string { return v.MessageExpression })
		p.messages = scope.Compile(expression.Message, messages...)
		annotations := each(spec.AuditAnnotations, func(a registrationv1.AuditAnnotation) string { return a.ValueExpression })
		p.annotations = scope.Compile(expression.Annotation, annotations...)
		return p
	})}
}

// violation is one way in which a write fails a policy.
type violation struct {
	message string
	reason  metav1.StatusReason
	// denies is for a fault in the configuration, which no binding can turn into a warning.
	denies bool
}

// fault returns what an error amounts to under the policy's failure policy.
func (p *policy) fault(err error, denies bool) []violation {
	if err == nil || *p.Spec.FailurePolicy == registrationv1.Ignore {
		return nil
	}
	return []violation{{message: err.Error(), denies: denies}}
}

// CheckPolicies is the step that holds a write to the policies that are bound to it,
// and the writer of a policy or a binding to the parameters that they may read.
func (a *Admitter) CheckPolicies(ctx context.Context, w *registry.Write) (refusal error) {
	if w.Kind.GroupVersion.Group == group {
		return a.authorizeParams(w)
	}
	config := a.current.Load()
	if len(config.policies) == 0 || exempt(w) {
		return nil
	}
	s := &subject{Write: w, catalog: a.catalog}
	for _, p := range config.policies {
		k, err := p.filter.match(s)
		if k == nil && err == nil {
			continue
		}
		for _, b := range config.bindings[p.Name] {
			violations := p.fault(err, true)
			if err == nil {
				violations = p.checkBound(ctx, s, k, b)
			}
			for _, found := range violations {
				refusal = cmp.Or(refusal, a.act(w, b, found))
			}
		}
	}
	return refusal
}

func (p *policy) checkBound(ctx context.Context, s *subject, k *kinds.Kind, b *binding) (violations []violation) {
	bound, err := b.filter.match(s)
	if bound == nil {
		return p.fault(err, true)
	}
	params, err := s.params(p.Spec.ParamKind, b.Spec.ParamRef)
	if err != nil {
		return p.fault(fmt.Errorf("failed to configure binding: %w", err), true)
	}
	in, err := s.input(k)
	if err != nil {
		return p.fault(fmt.Errorf("failed to convert object version: %w", err), true)
	}
	for _, in.VersionedParams = range params {
		violations = append(violations, p.check(ctx, in)...)
	}
	return violations
}

func (p *policy) check(ctx context.Context, in expression.Input) (violations []violation) {
	programs := p.programs()
	if wanted, err := holds(ctx, programs.conditions, in); !wanted {
		return p.fault(err, false)
	}
	results, left, err := programs.validations.Run(ctx, in, celconfig.RuntimeCELCostBudget)
	if err != nil {
		return p.fault(err, false)
	}
	messages, _, err := programs.messages.Run(ctx, in, left)
	if err != nil {
		return p.fault(fmt.Errorf("failed messageExpression: %w", err), false)
	}
	for i, r := range results {
		if v := &p.Spec.Validations[i]; r.Error == nil && r.EvalResult != types.True {
			message := cmp.Or(oneLine(messages[i]), strings.TrimSpace(v.Message), "failed expression: "+strings.TrimSpace(v.Expression))
			violations = append(violations, violation{message: message, reason: ptr.Deref(v.Reason, "")})
		}
		violations = append(violations, p.fault(r.Error, false)...)
	}
	// There is no audit log for annotations to go to, but one that fails counts.
	results, _, err = programs.annotations.Run(ctx, in, celconfig.RuntimeCELCostBudget)
	for _, r := range results {
		violations = append(violations, p.fault(r.Error, true)...)
	}
	return append(violations, p.fault(err, false)...)
}

// oneLine returns the message that an expression gave, if it is fit to show.
func oneLine(r expression.Result) string {
	text, _ := r.EvalResult.(types.String)
	message := strings.TrimSpace(string(text))
	if len(message) > celconfig.MaxEvaluatedMessageExpressionSizeBytes || strings.Contains(message, "\n") {
		return ""
	}
	return message
}

// act does what a binding says about a violation, and returns the refusal if that is to deny.
func (a *Admitter) act(w *registry.Write, b *binding, found violation) error {
	actions, who := b.Spec.ValidationActions, fmt.Sprintf("ValidatingAdmissionPolicy '%s' with binding '%s'", b.Spec.PolicyName, b.Name)
	if slices.Contains(actions, registrationv1.Audit) { // the message may quote the object, and so stays out of the log
		a.log.Warn("a write fails an admission policy",
			"policy", b.Spec.PolicyName, "binding", b.Name, "object", w.Key().String(), "user", w.User.GetName())
	}
	if !found.denies && !slices.Contains(actions, registrationv1.Deny) {
		if slices.Contains(actions, registrationv1.Warn) {
			w.AddWarning("Validation failed for " + who + ": " + found.message)
		}
		return nil
	}
	message := who + " denied request: " + found.message
	err := registry.Forbidden(w, errors.New(message))
	status := &err.ErrStatus
	status.Details.Causes = []metav1.StatusCause{{Message: message}}
	status.Reason = cmp.Or(found.reason, metav1.StatusReasonInvalid)
	switch status.Reason {
	case metav1.StatusReasonInvalid:
		status.Code = http.StatusUnprocessableEntity
	case metav1.StatusReasonRequestEntityTooLarge:
		status.Code = http.StatusRequestEntityTooLarge
	}
	return err
}
