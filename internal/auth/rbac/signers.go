package rbac

import (
	"context"
	"fmt"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apiserver/pkg/authentication/user"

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
// certificate request or publishes a trust bundle, the right to do so for its signer.
func CheckSigner(_ context.Context, w *registry.Write) error {
	if b, ok := w.New.(*certificatesv1.ClusterTrustBundle); ok && b.Spec.SignerName != "" && !onlyCollection(w) {
		return checkSigner(w, "attest", "for", b.Spec.SignerName)
	}
	r, _ := w.New.(*certificatesv1.CertificateSigningRequest)
	old, _ := w.Old.(*certificatesv1.CertificateSigningRequest)
	switch {
	case r == nil || old == nil:
	case w.Subresource == "approval":
		return checkSigner(w, "approve", "requests with", old.Spec.SignerName)
	case w.Subresource == "status" && !equality.Semantic.DeepEqual(r.Status, old.Status):
		return checkSigner(w, "sign", "requests with", old.Spec.SignerName)
	}
	return nil
}

func checkSigner(w *registry.Write, verb, words, signer string) error {
	domain, _, _ := strings.Cut(signer, "/")
	if May(w, verb, certificatesv1.GroupName, "signers", "", signer) || May(w, verb, certificatesv1.GroupName, "signers", "", domain+"/*") {
		return nil
	}
	return registry.Forbidden(w, fmt.Errorf("user not permitted to %s %s signerName %q", verb, words, signer))
}
