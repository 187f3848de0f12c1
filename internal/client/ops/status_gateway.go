package ops

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"
)

// gatewayKinds returns those of the Gateway API that a status is made from.
func gatewayKinds() []kind {
	return []kind{gatewayKind("Gateway"), gatewayKind("ListenerSet"), gatewayKind("HTTPRoute"), gatewayKind("GRPCRoute")}
}

// leadsTo returns the paths by which a route leads to a Service.
func (r *route) leadsTo(svc *corev1.Service) (paths []string) {
	for _, rule := range r.Spec.Rules {
		if !slices.ContainsFunc(rule.BackendRefs, func(b gatewayv1.HTTPBackendRef) bool {
			return string(b.Name) == svc.Name && r.namespaceOf(b.Namespace) == svc.Namespace
		}) {
			continue
		}
		path := ""
		if m := rule.Matches; len(m) > 0 && m[0].Path != nil && ptr.Deref(m[0].Path.Type, "") != gatewayv1.PathMatchRegularExpression {
			path = strings.TrimSuffix(ptr.Deref(m[0].Path.Value, ""), "/")
		}
		paths = append(paths, path)
	}
	return paths
}

// routeURLs returns the URLs that accepted routes lead to a Service, those with TLS first.
func (in *inventory) routeURLs(svc *corev1.Service) (urls []string) {
	for _, r := range in.routes {
		for _, path := range r.leadsTo(svc) {
			for _, p := range r.Status.Parents {
				if meta.IsStatusConditionTrue(p.Conditions, "Accepted") {
					for _, origin := range in.origins(r, p.ParentRef) {
						urls = append(urls, origin+path)
					}
				}
			}
		}
	}
	plain := slices.DeleteFunc(slices.Clone(urls), func(url string) bool { return strings.HasPrefix(url, "https:") })
	secure := slices.DeleteFunc(urls, func(url string) bool { return !strings.HasPrefix(url, "https:") })
	// One that is also served with TLS need not be shown twice.
	return append(secure, slices.DeleteFunc(plain, func(url string) bool { return slices.Contains(secure, "https"+url[len("http"):]) })...)
}

// origins returns the scheme, host and port of each listener that a reference names. Of a parent
// that is in another namespace than the status is of, only the route's hostnames are known.
func (in *inventory) origins(r *route, to gatewayv1.ParentReference) (all []string) {
	parent := r.parent(to)
	i := slices.IndexFunc(in.gateways, func(g *listening) bool {
		return g.Kind == parent.kind.Kind && g.Namespace == parent.namespace && g.Name == parent.name
	})
	if i < 0 {
		for _, host := range r.Spec.Hostnames {
			all = append(all, string(host))
		}
		return all
	}
	g := in.gateways[i]
	for _, l := range g.Spec.Listeners {
		scheme := strings.ToLower(string(l.Protocol))
		for _, host := range r.hostsOn(to, l) {
			if host == "" && len(g.Status.Addresses) > 0 {
				host = g.Status.Addresses[0].Value
			}
			if host != "" && l.Port != map[string]int32{"http": 80, "https": 443}[scheme] {
				host = joinPort(host, l.Port)
			}
			if host != "" && g.serves(l) {
				all = append(all, scheme+"://"+host)
			}
		}
	}
	return all
}

func (g *listening) serves(l gatewayv1.Listener) bool {
	return slices.ContainsFunc(g.Status.Listeners, func(s gatewayv1.ListenerStatus) bool {
		return s.Name == l.Name && meta.IsStatusConditionTrue(s.Conditions, "Programmed")
	})
}

// gatewayOn names the first Gateway or ListenerSet that serves a port, or else is empty.
func (in *inventory) gatewayOn(port int32) string {
	for _, g := range in.gateways {
		if slices.ContainsFunc(g.Spec.Listeners, func(l gatewayv1.Listener) bool { return l.Port == port && g.serves(l) }) {
			return strings.ToLower(g.Kind) + "/" + g.Name + " in " + g.Namespace
		}
	}
	return ""
}

// certified returns the Ingresses, and one in place of each listener's reference to a Secret.
func (in *inventory) certified() []*networkingv1.Ingress {
	all := slices.Clone(in.ingresses)
	for _, g := range in.gateways {
		for _, l := range g.Spec.Listeners {
			for _, secret := range ptr.Deref(l.TLS, gatewayv1.ListenerTLSConfig{}).CertificateRefs {
				t := networkingv1.IngressTLS{SecretName: string(secret.Name)}
				if l.Hostname != nil {
					t.Hosts = []string{string(*l.Hostname)}
				}
				standIn := &networkingv1.Ingress{Spec: networkingv1.IngressSpec{TLS: []networkingv1.IngressTLS{t}}}
				standIn.Namespace = string(ptr.Deref(secret.Namespace, gatewayv1.Namespace(g.Namespace)))
				all = append(all, standIn)
			}
		}
	}
	return all
}
