// Package signer issues the certificates of approved requests to Kubernetes' three
// built-in signers, from the cluster's authority. It approves nothing.
package signer

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/certificates"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

type request = certificatesv1.CertificateSigningRequest

const (
	requests store.Table[*request] = "certificatesigningrequests.certificates.k8s.io"

	client        = certificatesv1.KubeAPIServerClientSignerName
	kubeletClient = certificatesv1.KubeAPIServerClientKubeletSignerName
	kubeletServer = certificatesv1.KubeletServingSignerName

	// skew is how far behind a verifier's clock may be.
	skew = 5 * time.Minute
)

// New returns the controller.
func New(authority *pki.Authority) controller.Controller {
	return controller.Controller{
		Name: "csrsigning", User: controller.Account("certificate-controller"),
		Watches: []controller.Watch{controller.Self(requests)},
		Plan:    func(s controller.State, key store.Key) []controller.Action { return plan(s, key, authority) },
	}
}

func plan(s controller.State, key store.Key, authority *pki.Authority) []controller.Action {
	r := requests.Get(s, "", key.Name)
	if r == nil || !certificates.AwaitsSigner(r) || !slices.Contains([]string{client, kubeletClient, kubeletServer}, r.Spec.SignerName) {
		return nil
	}
	asked, err := certificates.ParseRequest(r.Spec.Request)
	if err == nil {
		err = check(s, &r.Spec, asked)
	}
	var issued []byte
	if err == nil {
		issued, err = authority.Sign(template(&r.Spec, asked, s.Now), asked.PublicKey)
	}
	return []controller.Action{controller.UpdateStatus(r, func(r *request) {
		if err == nil {
			r.Status.Certificate = issued
			return
		}
		r.Status.Conditions = append(slices.Clone(r.Status.Conditions), certificatesv1.CertificateSigningRequestCondition{
			Type: certificatesv1.CertificateFailed, Status: corev1.ConditionTrue, Reason: "SignerValidationFailure", Message: err.Error(),
		})
	})}
}

// template takes the subject and the names from a request, and no other extension, so the certificate is never an authority's.
// Clients renew at a share of the time from NotBefore to NotAfter, so it does not start in 1970 as the cluster's own do.
func template(spec *certificatesv1.CertificateSigningRequestSpec, asked *x509.CertificateRequest, now time.Time) x509.Certificate {
	lifetime := pki.Lifetime
	if seconds := spec.ExpirationSeconds; seconds != nil {
		lifetime = min(lifetime, time.Duration(*seconds)*time.Second)
	}
	c := x509.Certificate{
		Subject: asked.Subject, NotBefore: now.Add(-skew), NotAfter: now.Add(lifetime), BasicConstraintsValid: true,
		DNSNames: asked.DNSNames, IPAddresses: asked.IPAddresses, EmailAddresses: asked.EmailAddresses, URIs: asked.URIs,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	if spec.SignerName == kubeletServer {
		c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	}
	if slices.Contains(spec.Usages, certificatesv1.UsageKeyEncipherment) {
		c.KeyUsage = x509.KeyUsageKeyEncipherment
	}
	return c
}

// check returns why a request's signer does not issue what it asks for.
func check(state store.Reader, spec *certificatesv1.CertificateSigningRequestSpec, asked *x509.CertificateRequest) error {
	groups, hosts := asked.Subject.Organization, len(asked.DNSNames)+len(asked.IPAddresses)
	switch signer := spec.SignerName; {
	case signer == client && slices.Contains(groups, user.SystemPrivilegedGroup): // admission may be off, or newer than the request
		return rbac.ErrMasters
	case signer == client && slices.ContainsFunc(groups, nodeauth.IsKeyGroup):
		return errors.New("only joining gives the certificate of a joined node: use `wherry token` and `wherry join`")
	case signer == client:
		return checkUsages(spec.Usages, certificatesv1.UsageClientAuth)
	case !slices.Equal(groups, []string{user.NodesGroup}):
		return errors.New("subject organization is not system:nodes")
	case !strings.HasPrefix(asked.Subject.CommonName, "system:node:"):
		return errors.New("subject common name does not begin with system:node:")
	case len(asked.EmailAddresses)+len(asked.URIs) > 0:
		return errors.New("email and URI subjectAltNames are not allowed")
	case signer == kubeletClient && hosts > 0:
		return errors.New("DNS and IP subjectAltNames are not allowed")
	case signer == kubeletClient:
		return checkUsages(spec.Usages, certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth)
	case hosts == 0:
		return errors.New("DNS or IP subjectAltName is required")
	case namesTheAPI(state, asked):
		return errors.New("a subjectAltName is one by which nodes and pods know the API server")
	}
	return checkUsages(spec.Usages, certificatesv1.UsageDigitalSignature, certificatesv1.UsageServerAuth)
}

func checkUsages(usages []certificatesv1.KeyUsage, required ...certificatesv1.KeyUsage) error {
	for _, usage := range required {
		if !slices.Contains(usages, usage) {
			return fmt.Errorf("the usage %q is required", usage)
		}
	}
	for _, usage := range usages {
		harmless := usage == certificatesv1.UsageDigitalSignature || usage == certificatesv1.UsageKeyEncipherment
		if !harmless && !slices.Contains(required, usage) {
			return fmt.Errorf("the usage %q is not allowed", usage)
		}
	}
	return nil
}

// namesTheAPI reports whether the certificate would let its holder pose as a server, since one authority signs both.
func namesTheAPI(state store.Reader, asked *x509.CertificateRequest) bool {
	hosts := []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"}
	if service := kinds.Services.Get(state, metav1.NamespaceDefault, lookup.APIService); service != nil {
		hosts = append(hosts, service.Spec.ClusterIP)
	}
	would := &x509.Certificate{DNSNames: asked.DNSNames, IPAddresses: asked.IPAddresses}
	return slices.ContainsFunc(hosts, func(host string) bool { return would.VerifyHostname(host) == nil })
}
