package compile

import (
	"crypto/tls"
	"log/slog"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// routes is what the Ingresses and Gateways of one state ask for. Where two ask for
// the same thing, the older has it. It does not depend on endpoints.
type routes struct {
	hosts        map[string]*table.Host
	sites        map[table.Place]*table.Site
	entrances    map[table.Entrance]bool
	certificates map[string]*table.Certificate
	filters      map[string]*filters.Set
	backends     map[store.Key]map[string]backend // by Service, and then by their keys in the table

	gateways   bool // there are some
	ingresses  map[*networkingv1.Ingress]*ingress
	certifiers map[string]*networkingv1.Ingress      // the one that gave each host its certificate
	read       map[store.Key]bool                    // the Secrets looked for, and the Services of Gateways and their routes
	parsed     map[*corev1.Secret]*table.Certificate // nil for a Secret that holds none
}

// refusal is the key of the filters that refuse one route of an Ingress.
const refusal = "refuse"

func compileRoutes(state *store.Snapshot, old *routes, log *slog.Logger) *routes {
	served := slices.DeleteFunc(slices.Collect(kinds.Ingresses.List(state, "")), func(in *networkingv1.Ingress) bool {
		return !lookup.ServesIngress(state, in)
	})
	slices.SortStableFunc(served, func(a, b *networkingv1.Ingress) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	r := &routes{
		hosts:        map[string]*table.Host{},
		sites:        map[table.Place]*table.Site{},
		entrances:    map[table.Entrance]bool{},
		certificates: map[string]*table.Certificate{},
		filters:      map[string]*filters.Set{},
		backends:     map[store.Key]map[string]backend{},
		ingresses:    map[*networkingv1.Ingress]*ingress{},
		certifiers:   map[string]*networkingv1.Ingress{},
		read:         map[store.Key]bool{},
		parsed:       map[*corev1.Secret]*table.Certificate{},
	}
	survey := gateway.SurveyExclusive(state)
	var all []*ingress
	for _, in := range served {
		all = append(all, r.readIngress(state, in, old))
		for _, t := range objects.IngressTLS(in) {
			certificate := r.readCertificate(state, in.Namespace, t.SecretName, old, log)
			if t, left := withoutFailedHosts(state, in, t); left && certificate != nil {
				r.addCertificate(in, t, certificate, survey)
			}
		}
	}
	for _, in := range all {
		for _, route := range in.Routes {
			r.addRoute(in, survey, route)
		}
		if in.HTTPS != annotations.Never {
			r.redirectToHTTPS(state, in.Ingress)
		}
	}
	for _, in := range all {
		if in.WWW {
			r.addTwins(in, survey)
		}
	}
	r.addChallenges(state)
	// A default backend also takes what no rule matches, after those of Ingresses that have a rule for any host.
	if i := slices.IndexFunc(all, func(in *ingress) bool { return in.Default != nil }); i >= 0 {
		r.addRoute(all[i], survey, *all[i].Default)
	}
	r.sealHosts(state, survey)
	if len(r.ingresses) > 0 {
		r.entrances[table.Entrance{Port: table.HTTPPort}] = true
	}
	if len(r.certificates) > 0 {
		r.entrances[table.Entrance{Port: table.HTTPSPort, TLS: true}] = true
	}
	r.addGateways(state, old, log)
	return r
}

func (r *routes) host(name string) *table.Host {
	if r.hosts[name] == nil {
		r.hosts[name] = &table.Host{}
	}
	return r.hosts[name]
}

func ownerOf(in *networkingv1.Ingress) table.Owner {
	return table.Owner{Namespace: in.Namespace, Name: in.Name}
}

// addRoute leaves out a route on another namespace's exclusive host. A backend that is no Service is given one that cannot exist.
func (r *routes) addRoute(in *ingress, survey *hosts.Survey, from annotations.Route) {
	if survey.ShutOut(in.Ingress, from.Host) != nil {
		return
	}
	to := ptr.Deref(from.Backend.Service, networkingv1.IngressServiceBackend{})
	protocol := table.Protocol{HTTP2: in.HTTP2, TLS: in.TLS, ConnectTimeout: in.ConnectTimeout}
	route := table.Route{
		Path: from.Path, Match: matchOf(from.Place), Expression: from.Expression, Stem: from.Stem,
		Owner:        ownerOf(in.Ingress),
		Backend:      r.addBackend(backend{kinds.Services.Key(in.Namespace, to.Name), to.Port, protocol}),
		RequireHTTPS: r.requiresHTTPS(in, from.Host),
		Compress:     in.Annotations[names.Compress] == "true",
		Log:          in.Annotations[names.AccessLog] == "true",
		Filters:      in.key, Redirect: from.Redirect, Rewrite: from.Rewrite,
	}
	if from.Refuse {
		route.Filters, r.filters[refusal] = refusal, &filters.Set{Refuse: true}
	}
	h := r.host(from.Host)
	h.Routes = append(h.Routes, route)
}

func matchOf(p annotations.Place) table.Match {
	switch {
	case p.Rest:
		return table.AnyPath
	case p.Expression != "":
		return table.Pattern
	case p.Exact:
		return table.Exact
	}
	return table.Prefix
}

// addBackend returns a backend's key in the table.
func (r *routes) addBackend(b backend) string {
	if r.backends[b.service] == nil {
		r.backends[b.service] = map[string]backend{}
	}
	key := b.key()
	r.backends[b.service][key] = b
	return key
}

// readCertificate returns nil if the Secret is missing or holds none.
func (r *routes) readCertificate(state *store.Snapshot, namespace, name string, old *routes, log *slog.Logger) *table.Certificate {
	r.read[kinds.Secrets.Key(namespace, name)] = true
	secret := kinds.Secrets.Get(state, namespace, name)
	if secret == nil {
		return nil
	}
	certificate, known := r.parsed[secret]
	if !known {
		certificate, known = old.parsed[secret]
	}
	if !known {
		certificate = certificateOf(secret, log)
	}
	r.parsed[secret] = certificate
	return certificate
}

func (r *routes) addCertificate(in *networkingv1.Ingress, t networkingv1.IngressTLS, c *table.Certificate, survey *hosts.Survey) {
	key := in.Namespace + "/" + t.SecretName
	r.certificates[key] = c
	covered := t.Hosts
	if len(covered) == 0 {
		covered = []string{""}
	}
	for _, name := range covered {
		if r.certifiers[name] == nil && survey.ShutOut(in, name) == nil {
			r.host(name).Certificate, r.certifiers[name] = key, in
		}
	}
}

func certificateOf(secret *corev1.Secret, log *slog.Logger) *table.Certificate {
	c := &table.Certificate{Chain: secret.Data[corev1.TLSCertKey], Key: secret.Data[corev1.TLSPrivateKeyKey]}
	// The parser's errors can quote the Secret, so they are not logged.
	if _, err := tls.X509KeyPair(c.Chain, c.Key); err != nil {
		log.Warn("an Ingress's Secret needs a PEM certificate in tls.crt and its key in tls.key",
			"namespace", secret.Namespace, "secret", secret.Name)
		return nil
	}
	return c
}
