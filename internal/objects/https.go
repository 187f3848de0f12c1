package objects

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/wherry-k8s/wherry/internal/names"
)

// AutoTLS reports whether an Ingress is marked wherry/tls: auto.
func AutoTLS(in *networkingv1.Ingress) bool { return in.Annotations[names.TLS] == names.TLSAuto }

// asksCertManager reports whether an Ingress asks cert-manager for certificates.
// Wherry stands in for that while it is not installed.
func asksCertManager(in *networkingv1.Ingress) bool {
	a := in.Annotations
	return a["cert-manager.io/cluster-issuer"] != "" || a["cert-manager.io/issuer"] != "" || a["kubernetes.io/tls-acme"] == "true"
}

// AutomaticTLS returns the hosts for which an Ingress asks to be given certificates, and
// the Secrets that are to hold them. Such a Secret is missing until its certificate is issued.
//
// These are the entries of spec.tls that have both. With wherry/tls: auto, each
// host that they leave out has a Secret of its own, HOST-tls.
func AutomaticTLS(in *networkingv1.Ingress) (wanted []networkingv1.IngressTLS) {
	if !AutoTLS(in) && !asksCertManager(in) {
		return nil
	}
	listed := map[string]bool{}
	for _, t := range in.Spec.TLS {
		if t.SecretName != "" && len(t.Hosts) > 0 {
			wanted = append(wanted, t)
			for _, host := range t.Hosts {
				listed[host] = true
			}
		}
	}
	if !AutoTLS(in) {
		return wanted
	}
	for _, host := range IngressHosts(in) {
		if !listed[host] && !listed[WildcardOver(host)] {
			secret := fitName(strings.Replace(host, "*", "wildcard", 1) + "-tls")
			wanted = append(wanted, networkingv1.IngressTLS{Hosts: []string{host}, SecretName: secret})
		}
	}
	return wanted
}

// IngressTLS returns the entries of spec.tls, and those that wherry/tls: auto adds.
func IngressTLS(in *networkingv1.Ingress) []networkingv1.IngressTLS {
	if !AutoTLS(in) {
		return in.Spec.TLS
	}
	others := slices.DeleteFunc(slices.Clone(in.Spec.TLS), func(t networkingv1.IngressTLS) bool {
		return t.SecretName != "" && len(t.Hosts) > 0
	})
	return append(others, AutomaticTLS(in)...)
}

// IngressHosts returns the hosts that an Ingress names in its rules or in spec.tls, sorted and once each.
func IngressHosts(in *networkingv1.Ingress) (hosts []string) {
	for _, rule := range in.Spec.Rules {
		if rule.Host != "" {
			hosts = append(hosts, rule.Host)
		}
	}
	for _, t := range in.Spec.TLS {
		hosts = append(hosts, t.Hosts...)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// WildcardOver returns the wildcard that matches a host.
func WildcardOver(host string) string {
	_, parent, _ := strings.Cut(host, ".")
	return "*." + parent
}

// CertificateDigest returns the value of names.CertificateDigest for a chain.
func CertificateDigest(chain []byte) string { return fmt.Sprintf("%x", sha256.Sum256(chain)) }

// IssuedByWherry reports whether a Secret holds the certificate that Wherry put there.
// Whoever replaces that makes the Secret their own, even if its annotations stay.
func IssuedByWherry(secret *corev1.Secret) bool {
	digest, marked := secret.Annotations[names.CertificateDigest]
	return marked && digest == CertificateDigest(secret.Data[corev1.TLSCertKey])
}

// An order record is a ConfigMap of kube-system, for one host whose certificate is being ordered or has failed.
// Tenants cannot write there, so they can neither answer for a host nor cut its back-off short.
const (
	orderPrefix = "wherry-acme."
	// OrderHost is the key of the host.
	OrderHost = "host"
	// OrderThumbprint is there while nodes are to answer the host's challenges. It is public, and identifies the account.
	OrderThumbprint = "thumbprint"
)

// OrderRecordName returns the name of a host's order record.
func OrderRecordName(host string) string { return fitName(orderPrefix + host) }

// IsOrderRecord reports whether a ConfigMap's name is that of an order record.
func IsOrderRecord(namespace, name string) bool {
	return namespace == metav1.NamespaceSystem && strings.HasPrefix(name, orderPrefix)
}

// The events about an Ingress's certificates come from HTTPSComponent, and begin with a host and a colon.
// A warning goes on with its cause, RemedyMark and what to do. It is repeated for as long as it holds.
const (
	HTTPSComponent = "https-controller"
	RemedyMark     = ". Remedy: "
)

// HostOf names one host of one Ingress.
type HostOf struct {
	Ingress types.UID
	Host    string
}

// CertificateEvents holds the latest event about each host's certificate.
type CertificateEvents map[HostOf]*corev1.Event

// Add considers an event of any kind. Those of one second must come in the order of their names.
func (latest CertificateEvents) Add(e *corev1.Event) {
	if e.Source.Component != HTTPSComponent {
		return
	}
	host, _, _ := strings.Cut(e.Message, ": ")
	key := HostOf{e.InvolvedObject.UID, host}
	if last := latest[key]; last == nil || !e.LastTimestamp.Before(&last.LastTimestamp) {
		latest[key] = e
	}
}

// fitName shortens a name that is too long for an object, and keeps it distinct.
func fitName(name string) string {
	if len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:200], ".-"), sum[:16])
}
