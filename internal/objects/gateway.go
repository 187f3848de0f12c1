package objects

import (
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

// ListenersAsIngress returns an Ingress of Wherry's that names the same hosts and certificates as some listeners.
func ListenersAsIngress(owner *metav1.ObjectMeta, listeners []gatewayv1.Listener) *networkingv1.Ingress {
	in := &networkingv1.Ingress{ObjectMeta: *owner, Spec: networkingv1.IngressSpec{IngressClassName: new(names.IngressClass)}}
	for _, l := range listeners {
		if l.Hostname == nil {
			continue
		}
		host := string(*l.Hostname)
		in.Spec.Rules = append(in.Spec.Rules, networkingv1.IngressRule{Host: host})
		if l.Protocol != gatewayv1.HTTPSProtocolType || l.TLS == nil || len(l.TLS.CertificateRefs) == 0 {
			continue
		}
		// A ReferenceGrant lets a Secret of another namespace be read, and not written.
		ref := l.TLS.CertificateRefs[0]
		if (ref.Namespace == nil || string(*ref.Namespace) == owner.Namespace) && ptr.Deref(ref.Kind, "Secret") == "Secret" {
			in.Spec.TLS = append(in.Spec.TLS, networkingv1.IngressTLS{Hosts: []string{host}, SecretName: string(ref.Name)})
		}
	}
	return in
}

// NamesListener reports whether a route's reference to a parent takes in one of its listeners.
func NamesListener(ref gatewayv1.ParentReference, l gatewayv1.Listener) bool {
	return ptr.Deref(ref.SectionName, l.Name) == l.Name && ptr.Deref(ref.Port, l.Port) == l.Port
}

// CommonHosts returns the narrower of a listener's hostname and each of a route's that overlaps it.
func CommonHosts(listener string, hostnames []gatewayv1.Hostname) (common []string) {
	if len(hostnames) == 0 {
		return []string{listener}
	}
	for _, name := range hostnames {
		if HostCovers(listener, string(name)) {
			common = append(common, string(name))
		} else if HostCovers(string(name), listener) {
			common = append(common, listener)
		}
	}
	slices.Sort(common)
	return slices.Compact(common)
}

// HostCovers reports whether a hostname of the Gateway API matches all that another does. The empty one matches any.
func HostCovers(wide, narrow string) bool {
	suffix, wild := strings.CutPrefix(wide, "*")
	return wide == "" || wide == narrow || wild && strings.HasSuffix(narrow, suffix)
}
