package compile

import (
	"net/http"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/store"
)

// addTwins redirects the twin of each of an Ingress's hosts, with or without "www.", unless that has routes of its own.
func (r *routes) addTwins(in *ingress, survey *hosts.Survey) {
	for _, rule := range in.Spec.Rules {
		twin, hadPrefix := strings.CutPrefix(rule.Host, "www.")
		if !hadPrefix {
			twin = "www." + rule.Host
		}
		if isWide(rule.Host) || survey.ShutOut(in.Ingress, rule.Host) != nil || r.hosts[twin] != nil && len(r.hosts[twin].Routes) > 0 {
			continue
		}
		to := filters.Template("${" + filters.Scheme + "}://" + rule.Host + "${" + filters.URI + "}")
		r.addRoute(in, survey, annotations.Route{
			Place:    annotations.Place{Host: twin, Rest: true},
			Redirect: &filters.Redirect{Status: http.StatusPermanentRedirect, Location: to},
		})
	}
}

// isWide reports whether a host's routes also take what those of other hosts leave.
func isWide(host string) bool { return host == "" || host[0] == '*' }

// sealHosts keeps other namespaces from reaching an exclusive host by a wildcard, or by a rule or a certificate for any host.
func (r *routes) sealHosts(state *store.Snapshot, survey *hosts.Survey) {
	owners := map[string][]*networkingv1.Ingress{} // of each wide host's routes
	for name, h := range r.hosts {
		for i, route := range h.Routes {
			if owner := route.Owner; isWide(name) && (i == 0 || owner != h.Routes[i-1].Owner) {
				owners[name] = append(owners[name], kinds.Ingresses.Get(state, owner.Namespace, owner.Name))
			}
		}
	}
	for _, name := range survey.Hosts() {
		holder := survey.Holder(name)
		if holder == nil {
			continue
		}
		h := r.host(name)
		h.Exclusive = &table.Exclusive{Namespace: holder.Namespace}
		for _, wide := range []string{objects.WildcardOver(name), ""} {
			for _, in := range owners[wide] {
				if in.Namespace != holder.Namespace && survey.Predates(in, wide, holder) {
					h.Exclusive.Others = append(h.Exclusive.Others, ownerOf(in))
				}
			}
			in := r.certifiers[wide]
			if h.Certificate == "" && in != nil && (in.Namespace == holder.Namespace || survey.Predates(in, wide, holder)) {
				h.Certificate = r.hosts[wide].Certificate
			}
		}
	}
}
