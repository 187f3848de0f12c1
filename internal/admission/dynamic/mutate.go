package dynamic

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/registry"
)

type step = func(context.Context, *registry.Write) error

// Mutate returns the step that runs the mutating policies and then asks the mutating webhooks,
// one at a time, unless either sort is switched off. If the object may have changed, the built-in
// steps run again, then each policy that asks to be reinvoked, and then each such webhook that
// has not seen the latest change.
func (a *Admitter) Mutate(builtin []step, withPolicies, withWebhooks bool) step {
	return func(ctx context.Context, w *registry.Write) error {
		config := a.current.Load()
		if len(config.mutating)+len(config.mutators) == 0 || exempt(w) {
			return nil
		}
		m := &mutation{Admitter: a, subject: &subject{Write: w, catalog: a.catalog}}
		if withPolicies && w.Verb != registry.Delete {
			if err := m.runPolicies(ctx, config); err != nil {
				return err
			}
		}
		var hooks []*hook
		if withWebhooks {
			hooks = config.mutating
		}
		for _, h := range hooks {
			if err := m.callWebhook(ctx, h); err != nil {
				return err
			}
		}
		if !m.changed {
			return nil
		}
		return m.reinvoke(ctx, builtin, hooks)
	}
}

// mutation is one write on its way through the mutating policies and webhooks.
type mutation struct {
	*Admitter
	subject *subject
	changed bool
	// again are the policies that have run, and ask to be reinvoked. As upstream, a policy's own run counts as a change.
	again []invocation
	// The webhooks that ask to be reinvoked, by whether the object has changed since they saw it.
	abreast, behind []*hook
}

func (m *mutation) runPolicies(ctx context.Context, config *configuration) error {
	invocations, err := config.invocations(m.subject)
	if err != nil {
		return err
	}
	for _, use := range invocations {
		m.subject.Unpredictable = true
		ran, err := use.run(ctx, m.subject)
		if err != nil {
			return err
		}
		m.changed = m.changed || ran
		if ran && use.Spec.ReinvocationPolicy == registrationv1.IfNeededReinvocationPolicy {
			m.again = append(m.again, use)
		}
	}
	return nil
}

func (m *mutation) reinvoke(ctx context.Context, builtin []step, hooks []*hook) error {
	before := m.subject.New.DeepCopyObject()
	for _, run := range builtin {
		if err := run(ctx, m.subject.Write); err != nil {
			return err
		}
	}
	for _, use := range m.again {
		if _, err := use.run(ctx, m.subject); err != nil {
			return err
		}
	}
	m.note(before)
	for _, h := range hooks {
		if !slices.Contains(m.behind, h) {
			continue
		}
		if err := m.callWebhook(ctx, h); err != nil {
			return err
		}
	}
	return nil
}

func (m *mutation) note(before any) {
	if !equality.Semantic.DeepEqual(before, m.subject.New) {
		m.changed, m.abreast, m.behind = true, nil, append(m.behind, m.abreast...)
	}
}

func (m *mutation) callWebhook(ctx context.Context, h *hook) error {
	c, err := h.prepare(ctx, m.subject)
	if c == nil {
		return err
	}
	m.subject.Unpredictable = true
	patch, err := m.ask(ctx, m.subject, c)
	if err == nil && len(patch) > 0 {
		err = m.apply(ctx, c, patch)
	}
	if h.reinvoked {
		m.abreast = append(m.abreast, h)
	}
	return err
}

func (m *mutation) apply(ctx context.Context, c *call, patch []byte) error {
	operations, err := jsonpatch.DecodePatch(patch)
	shown, before := c.in.Objects.VersionedObject.Object(), m.subject.New
	switch {
	case err != nil:
		return m.failed(ctx, c, fmt.Errorf("received undecodable patch in webhook response: %w", err))
	case len(operations) == 0:
		return nil
	case shown == nil:
		return apierrors.NewInternalError(
			fmt.Errorf("admission webhook %q attempted to modify the object, which is not supported for this operation", c.Name))
	}
	document, err := json.Marshal(shown)
	if err == nil {
		document, err = operations.Apply(document)
	}
	if err == nil {
		err = m.subject.replace(shown, document, c.kind)
	}
	if err != nil {
		return apierrors.NewInternalError(fmt.Errorf("the patch of admission webhook %q cannot be applied: %w", c.Name, err))
	}
	m.note(before)
	return nil
}
