package dynamic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	webhookerrors "k8s.io/apiserver/pkg/admission/plugin/webhook/errors"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/admissionregistration"
	"github.com/wherry-k8s/wherry/internal/kinds/expression"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// hook is a webhook of either sort.
type hook struct {
	*registrationv1.ValidatingWebhook
	configuration      string
	filter             filter
	conditions         func() expression.Program
	mutates, reinvoked bool
}

func newHook(configuration string, spec *registrationv1.ValidatingWebhook) *hook {
	return &hook{
		ValidatingWebhook: spec, configuration: configuration,
		filter: newFilter(&registrationv1.MatchResources{
			NamespaceSelector: spec.NamespaceSelector, ObjectSelector: spec.ObjectSelector, MatchPolicy: spec.MatchPolicy,
			ResourceRules: each(spec.Rules, func(r registrationv1.RuleWithOperations) rule { return rule{RuleWithOperations: r} }),
		}),
		conditions: sync.OnceValue(func() expression.Program { return compileConditions(&expression.Scope{}, spec.MatchConditions) }),
	}
}

func validatingHooks(c *registrationv1.ValidatingWebhookConfiguration) []*hook {
	return each(c.Webhooks, func(spec registrationv1.ValidatingWebhook) *hook { return newHook(c.Name, &spec) })
}

func mutatingHooks(c *registrationv1.MutatingWebhookConfiguration) []*hook {
	return each(c.Webhooks, func(spec registrationv1.MutatingWebhook) *hook {
		h := newHook(c.Name, admissionregistration.CommonPart(&spec))
		h.mutates, h.reinvoked = true, *spec.ReinvocationPolicy == registrationv1.IfNeededReinvocationPolicy
		return h
	})
}

// call is a write that a hook is to be asked about, in the version of kind.
type call struct {
	*hook
	kind *kinds.Kind
	in   expression.Input
}

// prepare returns the call that a write calls for, or nil.
func (h *hook) prepare(ctx context.Context, s *subject) (*call, error) {
	if len(h.Rules) == 0 {
		return nil, nil
	}
	k, err := h.filter.match(s)
	if k == nil {
		return nil, err
	}
	in, err := s.input(k)
	if err != nil {
		return nil, apierrors.NewInternalError(err)
	}
	switch wanted, err := holds(ctx, h.conditions(), in); {
	case wanted:
		return &call{h, k, in}, nil
	case err != nil && *h.FailurePolicy == registrationv1.Fail:
		return nil, registry.Forbidden(s.Write, err)
	}
	return nil, nil
}

// ask returns the patch of a webhook that allows the write, if it has one, or else its refusal.
func (a *Admitter) ask(ctx context.Context, s *subject, c *call) ([]byte, error) {
	if skipped := a.webhooks.Detours.Skipped; slices.Contains(skipped, c.Name) || slices.Contains(skipped, c.configuration) {
		return nil, nil
	}
	response, err := a.exchange(ctx, c)
	if err != nil {
		return nil, a.failed(ctx, c, err)
	}
	for _, text := range response.Warnings {
		s.AddWarning(text)
	}
	if !response.Allowed {
		return nil, webhookerrors.ToStatusErr(c.Name, response.Result)
	}
	return response.Patch, nil
}

// failed applies the failure policy to a call that got no proper answer.
func (a *Admitter) failed(ctx context.Context, c *call, err error) error {
	// A request that has ended must not slip past a webhook that it gave no time.
	if *c.FailurePolicy == registrationv1.Ignore && ctx.Err() == nil {
		a.log.Warn("a webhook failed, and is ignored", "webhook", c.Name, "error", err)
		return nil
	}
	return apierrors.NewInternalError(fmt.Errorf("failed calling webhook %q: %w", c.Name, err))
}

func (a *Admitter) exchange(ctx context.Context, c *call) (*admissionv1.AdmissionResponse, error) {
	// The two versions of a review have the same fields, and validation has seen to it that one is listed.
	known := func(v string) bool { return v == "v1" || v == "v1beta1" }
	version := c.AdmissionReviewVersions[slices.IndexFunc(c.AdmissionReviewVersions, known)]
	request := *c.in.Request
	request.UID = uuid.NewUUID()
	request.Object.Object, request.OldObject.Object = c.in.Objects.VersionedObject.Object(), c.in.Objects.VersionedOldObject.Object()
	review := admissionv1.AdmissionReview{
		TypeMeta: metav1.TypeMeta{APIVersion: admissionv1.GroupName + "/" + version, Kind: "AdmissionReview"},
		Request:  &request,
	}

	var answer admissionv1.AdmissionReview
	if err := a.webhooks.Call(ctx, c.ClientConfig, time.Duration(*c.TimeoutSeconds)*time.Second, &review, &answer); err != nil {
		return nil, fmt.Errorf("failed to call webhook: %w", err)
	}
	var fault error
	switch r := answer.Response; {
	case r == nil:
		fault = errors.New("webhook response was absent")
	case version == "v1beta1": // which asks for nothing more
	case r.UID != request.UID:
		fault = fmt.Errorf("expected response.uid=%q, got %q", request.UID, r.UID)
	case answer.TypeMeta != review.TypeMeta:
		fault = fmt.Errorf("expected webhook response of %s, got %s", review.GroupVersionKind(), answer.GroupVersionKind())
	case !c.mutates && (len(r.Patch) > 0 || r.PatchType != nil):
		fault = errors.New("validating webhook may not return response.patch")
	case (len(r.Patch) > 0) != (ptr.Deref(r.PatchType, "") == admissionv1.PatchTypeJSONPatch):
		fault = errors.New("webhook must return response.patch and a response.patchType of JSONPatch, or neither")
	}
	if fault != nil {
		return nil, fmt.Errorf("received invalid webhook response: %w", fault)
	}
	return answer.Response, nil
}

// Validate is the step that asks the validating webhooks, all at once.
func (a *Admitter) Validate(ctx context.Context, w *registry.Write) error {
	hooks := a.current.Load().validating
	if len(hooks) == 0 || exempt(w) {
		return nil
	}
	s := &subject{Write: w, catalog: a.catalog}
	var calls []*call
	for _, h := range hooks {
		if c, err := h.prepare(ctx, s); err != nil {
			return err
		} else if c != nil {
			calls = append(calls, c)
		}
	}
	refusals := make([]error, len(calls))
	var asking sync.WaitGroup
	for i, c := range calls {
		asking.Go(func() { _, refusals[i] = a.ask(ctx, s, c) })
	}
	asking.Wait()
	return cmp.Or(refusals...)
}
