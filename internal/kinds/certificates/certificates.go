// Package certificates declares CertificateSigningRequests and ClusterTrustBundles.
package certificates

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

type (
	request   = certificatesv1.CertificateSigningRequest
	condition = certificatesv1.CertificateSigningRequestCondition
)

const approved, denied, failed = certificatesv1.CertificateApproved, certificatesv1.CertificateDenied, certificatesv1.CertificateFailed

// Kinds returns the group's kinds.
func Kinds() []*kinds.Kind { return []*kinds.Kind{signingRequest(), trustBundle()} }

// signingRequest declares requests for certificates. Admission records who made one.
func signingRequest() *kinds.Kind {
	return kinds.Declare(kinds.Declaration[*request, *certificatesv1.CertificateSigningRequestList]{
		Info: kinds.Info{
			Unowned:      []string{"spec"},
			GroupVersion: certificatesv1.SchemeGroupVersion, Name: "CertificateSigningRequest", Plural: "certificatesigningrequests",
			ShortNames: []string{"csr"},
			Columns:    table.Columns("Age", "SignerName", "Requestor", "RequestedDuration", "Condition"),
			ValidName:  check.PathSegmentName,
		},
		PrepareUpdate: func(r, old *request) { r.Spec = old.Spec },
		Validate:      check.Object(validate),
		Status: &kinds.Status[*request]{
			Prepare: prepareStatus, Validate: check.Update(validateSigning), Unowned: []string{"status.conditions"},
		},
		Subresources: []kinds.Subresource[*request]{{
			Name: "approval", Unowned: []string{"spec", "status.certificate"}, Validate: check.Update(validateStatus),
			Prepare: func(r, old *request) {
				r.Spec, r.Status.Certificate = old.Spec, old.Status.Certificate
				stamp(r, old)
			},
		}},
		Row:    row,
		Fields: map[string]func(*request) string{"spec.signerName": func(r *request) string { return r.Spec.SignerName }},
	})
}

func isDecision(c condition) bool { return c.Type == approved || c.Type == denied }

func find(r *request, what certificatesv1.RequestConditionType) *condition {
	if i := slices.IndexFunc(r.Status.Conditions, func(c condition) bool { return c.Type == what }); i >= 0 {
		return &r.Status.Conditions[i]
	}
	return nil
}

// byType is find for every type at once.
func byType(r *request) map[certificatesv1.RequestConditionType]*condition {
	first := map[certificatesv1.RequestConditionType]*condition{}
	for i, c := range slices.Backward(r.Status.Conditions) {
		first[c.Type] = &r.Status.Conditions[i]
	}
	return first
}

// prepareStatus keeps a signer from changing the decision.
func prepareStatus(r, old *request) {
	r.Status.Conditions = slices.Clone(r.Status.Conditions)
	asked := byType(r)
	for _, was := range old.Status.Conditions {
		if c := asked[was.Type]; c != nil && isDecision(was) {
			*c = was
		}
	}
	stamp(r, old)
}

// stamp fills in the times that the client left out of its conditions.
func stamp(r, old *request) {
	now, before := metav1.Now().Rfc3339Copy(), byType(old)
	r.Status.Conditions = slices.Clone(r.Status.Conditions)
	for i := range r.Status.Conditions {
		c := &r.Status.Conditions[i]
		if was := before[c.Type]; was != nil && was.Status == c.Status {
			fill.Zero(&c.LastTransitionTime, was.LastTransitionTime)
		}
		fill.Zero(&c.LastTransitionTime, now)
		fill.Zero(&c.LastUpdateTime, now)
	}
}

func validate(f check.Field, r *request) {
	f, s := f.At("spec"), &r.Spec
	if _, err := ParseRequest(s.Request); err != nil {
		f.At("request").Invalid(s.Request, err.Error())
	}
	if len(s.Usages) == 0 {
		f.At("usages").Required("")
	}
	var usages check.Seen[certificatesv1.KeyUsage]
	for f, usage := range check.Each(f.At("usages"), s.Usages) {
		check.OneOf(f, *usage, "any", "cert sign", "client auth", "code signing", "content commitment",
			"crl sign", "decipher only", "digital signature",
			"email protection", "encipher only", "ipsec end system", "ipsec tunnel", "ipsec user",
			"key agreement", "key encipherment", "data encipherment",
			"microsoft sgc", "netscape sgc", "ocsp signing", "s/mime", "server auth", "signing", "timestamping")
		usages.Unique(f, *usage)
	}
	if s.SignerName == "kubernetes.io/legacy-unknown" {
		f.At("signerName").Invalid(s.SignerName, "the legacy signerName is not allowed via this API version")
	} else {
		f.At("signerName").SignerName(s.SignerName)
	}
	if seconds := ptr.Deref(s.ExpirationSeconds, 600); seconds < 600 {
		f.At("expirationSeconds").Invalid(seconds, "may not specify a duration less than 600 seconds (10 minutes)")
	}
}

// ParseRequest reads a spec.request, and checks that its key signed it.
func ParseRequest(text []byte) (*x509.CertificateRequest, error) {
	block, _ := pem.Decode(text)
	if block == nil || block.Type != "CERTIFICATE REQUEST" {
		return nil, errors.New("PEM block type must be CERTIFICATE REQUEST")
	}
	r, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, err
	}
	return r, r.CheckSignature()
}

// AwaitsSigner reports whether a request is approved, and neither signed nor failed.
func AwaitsSigner(r *request) bool {
	return find(r, approved) != nil && find(r, denied) == nil && find(r, failed) == nil && len(r.Status.Certificate) == 0
}

func validateStatus(f check.Field, r, old *request) {
	conditions := f.At("status.conditions")
	var seen check.Seen[certificatesv1.RequestConditionType]
	for f, c := range check.Each(conditions, r.Status.Conditions) {
		f.At("type").Present(string(c.Type))
		if isDecision(*c) || c.Type == failed {
			check.RequiredOneOf(f.At("status"), c.Status, corev1.ConditionTrue)
		} else {
			check.RequiredOneOf(f.At("status"), c.Status, corev1.ConditionFalse, corev1.ConditionTrue, corev1.ConditionUnknown)
		}
		seen.Unique(f.At("type"), c.Type)
		if isDecision(*c) && seen.Has(approved) && seen.Has(denied) {
			f.At("type").Invalid(c.Type, "Approved and Denied conditions are mutually exclusive")
		}
	}
	for _, final := range [...]certificatesv1.RequestConditionType{approved, denied, failed} {
		if find(old, final) != nil && !seen.Has(final) {
			conditions.Forbiddenf("updates may not remove a condition of type %q", final)
		}
	}
	switch certificate := r.Status.Certificate; {
	case bytes.Equal(certificate, old.Status.Certificate):
	case len(old.Status.Certificate) > 0:
		f.At("status.certificate").Forbidden("updates may not modify existing certificate content")
	default:
		if _, err := parseCertificates(certificate); err != nil {
			f.At("status.certificate").Invalid("<certificate data>", err.Error())
		}
	}
}

// validateSigning is validateStatus for a signer, which may not decide.
func validateSigning(f check.Field, r, old *request) {
	validateStatus(f, r, old)
	for _, c := range r.Status.Conditions {
		if isDecision(c) && find(old, c.Type) == nil {
			f.At("status.conditions").Forbiddenf("updates may not add a condition of type %q", c.Type)
		}
	}
}

func parseCertificates(text []byte) (all []*x509.Certificate, err error) {
	block, rest := pem.Decode(text)
	if block == nil {
		return nil, errors.New("must contain at least one CERTIFICATE PEM block")
	}
	for ; block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			return nil, fmt.Errorf("only CERTIFICATE PEM blocks are allowed, found %q", block.Type)
		}
		if len(block.Headers) > 0 {
			return nil, errors.New("no PEM block headers are permitted")
		}
		found, err := x509.ParseCertificates(block.Bytes)
		if err != nil {
			return nil, err
		}
		all = append(all, found...)
	}
	return all, nil
}

func row(r *request, now time.Time) []any {
	state := "Pending"
	if find(r, denied) != nil {
		state = "Denied"
	} else if find(r, approved) != nil {
		state = "Approved"
	}
	if find(r, failed) != nil {
		state += ",Failed"
	}
	if len(r.Status.Certificate) > 0 {
		state += ",Issued"
	}
	lifetime := "<none>"
	if seconds := r.Spec.ExpirationSeconds; seconds != nil {
		lifetime = duration.HumanDuration(time.Duration(*seconds) * time.Second)
	}
	return []any{r.Name, table.Age(r, now), r.Spec.SignerName, r.Spec.Username, lifetime, state}
}
