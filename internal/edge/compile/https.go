package compile

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/client-go/util/cert"

	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// addChallenges has the edge answer for the hosts that are being ordered.
func (r *routes) addChallenges(state *store.Snapshot) {
	for record := range lookup.Challenges(state) {
		r.host(record.Data[objects.OrderHost]).Thumbprint = record.Data[objects.OrderThumbprint]
		r.entrances[table.Entrance{Port: table.HTTPPort}] = true // A Gateway may have no listener there.
	}
}

// withoutFailedHosts takes from an entry the hosts that Wherry had to leave out of its
// certificate, so that nothing redirects to it for them. It reports false if that was all of them.
func withoutFailedHosts(state *store.Snapshot, in *networkingv1.Ingress, t networkingv1.IngressTLS) (networkingv1.IngressTLS, bool) {
	secret := kinds.Secrets.Get(state, in.Namespace, t.SecretName)
	if len(t.Hosts) == 0 || secret == nil || !objects.IssuedByWherry(secret) {
		return t, true
	}
	chain, err := cert.ParseCertsPEM(secret.Data[corev1.TLSCertKey])
	t.Hosts = slices.DeleteFunc(slices.Clone(t.Hosts), func(host string) bool { return err != nil || chain[0].VerifyHostname(host) != nil })
	return t, len(t.Hosts) > 0
}

// redirectToHTTPS marks an Ingress's routes for each host whose automatic certificate has come.
// Those of cert-manager itself are left alone.
func (r *routes) redirectToHTTPS(state *store.Snapshot, in *networkingv1.Ingress) {
	for _, t := range objects.AutomaticTLS(in) {
		secret := kinds.Secrets.Get(state, in.Namespace, t.SecretName)
		if r.parsed[secret] == nil || !objects.AutoTLS(in) && !objects.IssuedByWherry(secret) {
			continue
		}
		chain, err := cert.ParseCertsPEM(r.parsed[secret].Chain)
		if err != nil {
			continue
		}
		for _, rule := range in.Spec.Rules {
			listed := slices.Contains(t.Hosts, rule.Host) || slices.Contains(t.Hosts, objects.WildcardOver(rule.Host))
			if h := r.hosts[rule.Host]; h != nil && listed && chain[0].VerifyHostname(rule.Host) == nil {
				requireHTTPS(h, ownerOf(in))
			}
		}
	}
}

func requireHTTPS(h *table.Host, owner table.Owner) {
	for i := range h.Routes {
		if h.Routes[i].Owner == owner {
			h.Routes[i].RequireHTTPS = true
		}
	}
}
