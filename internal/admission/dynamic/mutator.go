package dynamic

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/expression"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/registry/ownership"
)

// mutator is a MutatingAdmissionPolicy.
type mutator struct {
	*registrationv1.MutatingAdmissionPolicy
	filter   filter
	compiled func() (conditions expression.Program, mutations []expression.Mutation)
}

type mutatorBinding struct {
	*registrationv1.MutatingAdmissionPolicyBinding
	filter filter
}

func newMutator(obj *registrationv1.MutatingAdmissionPolicy) *mutator {
	spec := &obj.Spec
	return &mutator{obj, newFilter(spec.MatchConstraints), sync.OnceValues(func() (expression.Program, []expression.Mutation) {
		scope := &expression.Scope{Params: spec.ParamKind != nil}
		conditions := compileConditions(scope, spec.MatchConditions)
		scope.Patches = true // for variables too, which an earlier release let use those types
		for _, v := range spec.Variables {
			_ = scope.Declare(v) // an expression that uses it reports its error
		}
		return conditions, each(spec.Mutations, scope.CompileMutation)
	})}
}

// invocation is one use of a policy on a write: through one binding, with one parameter, in the version of kind.
type invocation struct {
	*mutator
	binding string
	kind    *kinds.Kind
	param   runtime.Object
}

// invocations matches every policy against the write before any has changed it, so a label that one adds selects no other.
func (c *configuration) invocations(s *subject) (all []invocation, refusal error) {
	for _, p := range c.mutators {
		k, unmatched := p.filter.match(s)
		if k == nil && unmatched == nil {
			continue
		}
		for _, b := range c.mutatorBindings[p.Name] {
			use := invocation{mutator: p, binding: b.Name, kind: k}
			bound, err := b.filter.match(s)
			var params []runtime.Object
			if err = cmp.Or(unmatched, err); err == nil && bound != nil {
				params, err = s.params(p.Spec.ParamKind, b.Spec.ParamRef)
			}
			if err != nil {
				err = fmt.Errorf("failed to configure binding: %w", err)
				refusal = cmp.Or(refusal, use.failed(s, err, metav1.StatusReasonForbidden))
			}
			for _, use.param = range params {
				all = append(all, use)
			}
		}
	}
	return all, refusal
}

// run carries out the policy's mutations in order, and reports whether its conditions held.
func (use invocation) run(ctx context.Context, s *subject) (ran bool, refusal error) {
	conditions, mutations := use.compiled()
	in, err := use.input(s)
	if err == nil {
		ran, err = holds(ctx, conditions, in)
	}
	if !ran {
		return false, use.failed(s, err, metav1.StatusReasonInvalid)
	}
	for _, mutation := range mutations {
		err := use.mutate(ctx, s, mutation)
		if errors.As(err, new(*apierrors.StatusError)) { // the result is no such object, which no failure policy excuses
			return true, err
		}
		if err := use.failed(s, err, metav1.StatusReasonInvalid); err != nil {
			return true, err
		}
	}
	return true, nil
}

func (use invocation) input(s *subject) (expression.Input, error) {
	in, err := s.input(use.kind)
	in.VersionedParams = use.param
	return in, err
}

func (use invocation) mutate(ctx context.Context, s *subject, mutation expression.Mutation) error {
	in, err := use.input(s)
	if err != nil {
		return err
	}
	patched, err := mutation.Apply(ctx, in, ownership.Types(use.kind))
	if err != nil {
		return err
	}
	document, err := json.Marshal(patched)
	if err != nil {
		return err
	}
	return s.replace(in.Objects.VersionedObject.Object(), document, use.kind)
}

// failed applies the failure policy to err, which may be nil.
func (use invocation) failed(s *subject, err error, reason metav1.StatusReason) error {
	if err == nil || *use.Spec.FailurePolicy == registrationv1.Ignore {
		return nil
	}
	refusal := registry.Forbidden(s.Write, err)
	status := &refusal.ErrStatus
	status.Reason, status.Message = reason, fmt.Sprintf("policy '%s' with binding '%s' denied request: %v", use.Name, use.binding, err)
	status.Details.Causes = []metav1.StatusCause{{Message: status.Message}}
	return refusal
}
