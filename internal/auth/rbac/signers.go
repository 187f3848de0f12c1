package rbac

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/wherry-k8s/wherry/internal/kinds/certificates"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// ErrMasters refuses a certificate that RBAC could not confine.
var ErrMasters = fmt.Errorf("use of %s signer with %s group is not allowed",
	certificatesv1.KubeAPIServerClientSignerName, user.SystemPrivilegedGroup)

// CheckSubject is the admission step that refuses a request for a certificate in system:masters.
func CheckSubject(_ context.Context, w *registry.Write) error {
	r, ok := w.New.(*certificatesv1.CertificateSigningRequest)
	if !ok || w.Verb != registry.Create || r.Spec.SignerName != certificatesv1.KubeAPIServerClientSignerName {
		return nil
	}
	asked, err := certificates.ParseRequest(r.Spec.Request)
	if err == nil && slices.Contains(asked.Subject.Organization, user.SystemPrivilegedGroup) {
		return registry.Forbidden(w, ErrMasters)
	}
	return err
}

// CheckSigner is the admission step that asks, of whoever approves or signs a
// certificate request, the right to do so for its signer.
func CheckSigner(_ context.Context, w *registry.Write) error {
	old, ok := w.Old.(*certificatesv1.CertificateSigningRequest)
	if !ok || w.New == nil {
		return nil
	}
	var verb string
	switch status := w.New.(*certificatesv1.CertificateSigningRequest).Status; {
	case w.Subresource == "approval":
		verb = "approve"
	case w.Subresource == "status" &&
		(!bytes.Equal(status.Certificate, old.Status.Certificate) || len(status.Conditions) != len(old.Status.Conditions)):
		verb = "sign"
	default:
		return nil
	}
	signer := old.Spec.SignerName
	domain, _, _ := strings.Cut(signer, "/")
	if slices.ContainsFunc([]string{signer, domain + "/*"}, func(name string) bool {
		allowed, _ := Authorize(w.State, authorizer.AttributesRecord{
			User: w.User, Verb: verb, ResourceRequest: true, APIGroup: certificatesv1.GroupName, Resource: "signers", Name: name,
		})
		return allowed
	}) {
		return nil
	}
	return registry.Forbidden(w, fmt.Errorf("user not permitted to %s requests with signerName %q", verb, signer))
}
