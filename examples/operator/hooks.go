package main

import (
	"context"
	"errors"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// hooks are the mutating and the validating webhook.
type hooks struct{}

func (hooks) Default(_ context.Context, site *Site) error {
	if site.Spec.Host == "" {
		site.Spec.Host = site.Name + ".example.com"
	}
	return nil
}

func (hooks) ValidateCreate(_ context.Context, site *Site) (admission.Warnings, error) {
	if strings.HasSuffix(site.Spec.Image, ":latest") {
		return nil, errors.New("pin the image to a version")
	}
	return nil, nil
}

func (h hooks) ValidateUpdate(ctx context.Context, _, site *Site) (admission.Warnings, error) {
	return h.ValidateCreate(ctx, site)
}

func (hooks) ValidateDelete(context.Context, *Site) (admission.Warnings, error) { return nil, nil }
