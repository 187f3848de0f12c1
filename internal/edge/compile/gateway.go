package compile

import (
	"cmp"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A rankedRule is one match of a rule, before it has its place among the others.
type rankedRule struct {
	table.Rule
	rank []int
	age  int // of its route, oldest first
}

// addGateways adds a site for each hostname of each listener and route: on the nodes' addresses, and on its Gateway's own.
func (r *routes) addGateways(state *store.Snapshot, old *routes, log *slog.Logger) {
	if !gateway.InUse(state) {
		return
	}
	result := gateway.Resolve(state)
	r.gateways = true
	for key := range result.Read {
		r.read[key] = true
	}
	compiled := map[*gateway.Route][]rankedRule{}
	for age, route := range result.Routes {
		compiled[route] = r.compileRules(route, age)
	}
	ranked := map[table.Place][]rankedRule{}
	for _, g := range result.Gateways {
		serving := slices.DeleteFunc(g.AllListeners(), func(l *gateway.Listener) bool { return l.Down() != nil })
		for _, l := range serving {
			r.entrances[table.Entrance{Port: uint16(l.Port), TLS: l.Secure()}] = true
			var certificates []string
			for _, secret := range l.Certificates {
				key := secret.Namespace + "/" + secret.Name
				r.certificates[key] = r.readCertificate(state, secret.Namespace, secret.Name, old, log)
				certificates = append(certificates, key)
			}
			for _, at := range addressesOf(l) {
				site := r.site(table.Place{At: at, Host: l.Host()})
				site.Listeners, site.Certificates = append(site.Listeners, listenerOf(l)), append(site.Certificates, certificates...)
				placeRoutes(ranked, compiled, l, serving, at)
			}
		}
	}
	for place, rules := range ranked {
		slices.SortStableFunc(rules, func(a, b rankedRule) int { return cmp.Or(slices.Compare(b.rank, a.rank), a.age-b.age) })
		site := r.site(place)
		for _, rule := range rules {
			site.Rules = append(site.Rules, rule.Rule)
		}
	}
}

func (r *routes) site(place table.Place) *table.Site {
	if r.sites[place] == nil {
		r.sites[place] = &table.Site{}
	}
	return r.sites[place]
}

func listenerOf(l *gateway.Listener) table.Owner {
	return table.Owner{Namespace: l.Gateway.Namespace, Name: l.Gateway.Name}
}

func addressesOf(l *gateway.Listener) []netip.AddrPort {
	all := []netip.AddrPort{table.OnNodes(uint16(l.Port))}
	if own := l.Gateway.Address; own.IsValid() {
		all = append(all, netip.AddrPortFrom(own, uint16(l.Port)))
	}
	return all
}

// placeRoutes adds the rules of a listener's routes at one address. siblings are all that its Gateway serves.
func placeRoutes(ranked map[table.Place][]rankedRule, compiled map[*gateway.Route][]rankedRule,
	l *gateway.Listener, siblings []*gateway.Listener, at netip.AddrPort,
) {
	for _, attached := range l.Routes {
		for _, host := range attached.Hosts {
			shadowed := l.Behind != nil && host == l.Host() && at.Addr().IsUnspecified()
			taken := slices.ContainsFunc(siblings, func(other *gateway.Listener) bool {
				return other != l && other.Port == l.Port && objects.HostCovers(l.Host(), other.Host()) &&
					objects.HostCovers(other.Host(), host)
			})
			if shadowed || taken {
				continue
			}
			place := table.Place{At: at, Host: host}
			upgrade := !l.Secure() && hasAutomaticHTTPS(attached.Route, host, siblings)
			for _, rule := range compiled[attached.Route] {
				rule.Listener, rule.Sponsor, rule.RequireHTTPS = listenerOf(l), l.Owner.Namespace, upgrade
				ranked[place] = append(ranked[place], rule)
			}
		}
	}
}

// hasAutomaticHTTPS reports whether a route is also served for a host on port 443, with a certificate that Wherry issued.
func hasAutomaticHTTPS(route *gateway.Route, host string, listeners []*gateway.Listener) bool {
	return slices.ContainsFunc(listeners, func(l *gateway.Listener) bool {
		return l.Port == table.HTTPSPort && l.Host() == host && objects.IssuedByWherry(l.Certificates[0]) &&
			slices.ContainsFunc(l.Routes, func(a gateway.Attachment) bool { return a.Route == route })
	})
}

func (r *routes) compileRules(route *gateway.Route, age int) (all []rankedRule) {
	for _, from := range route.Rules {
		rule := table.Rule{Route: table.Route{
			// An Ingress's name has no slash, so this is never one.
			Owner:    table.Owner{Namespace: route.Namespace, Name: strings.ToLower(route.Kind) + "/" + route.Name},
			Compress: route.Annotations[names.Compress] == "true",
			Log:      route.Annotations[names.AccessLog] == "true",
			Filters:  r.addSteps(from.Steps, filters.Timeouts{Send: from.Patience, Read: from.Patience}),
		}}
		for _, s := range from.Shares {
			share := table.Share{Weight: s.Weight, Filters: r.addSteps(s.Steps, filters.Timeouts{})}
			if s.Backend != nil {
				share.Backend = r.addRouteBackend(s.Backend)
			}
			rule.Shares = append(rule.Shares, share)
		}
		for _, m := range from.Matches {
			rule.Path, rule.Match, rule.Expression, rule.Condition = m.Path, table.Prefix, "", m.Condition
			if m.Exact {
				rule.Match = table.Exact
			} else if m.Pattern {
				rule.Path, rule.Match, rule.Expression = "", table.Pattern, m.Path
			}
			all = append(all, rankedRule{rule, m.Rank, age})
		}
	}
	return all
}

func (r *routes) addRouteBackend(b *gateway.Backend) string {
	return r.addBackend(backend{b.Service, networkingv1.ServiceBackendPort{Number: b.Port}, table.Protocol{HTTP2: b.HTTP2}})
}

// addSteps returns their key in the table, which is empty if there is nothing to do.
func (r *routes) addSteps(steps []gateway.Step, timeouts filters.Timeouts) string {
	set := &filters.Set{Timeouts: timeouts}
	for _, step := range steps {
		if step.Mirror != nil {
			step.Mirror = &filters.Mirror{Backend: r.addRouteBackend(step.MirrorTo), Share: step.Mirror.Share}
		}
		set.Steps = append(set.Steps, step.Step)
	}
	key := keyOf(set)
	if key != "" {
		r.filters[key] = set
	}
	return key
}
