package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"math"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// maxHostName is DNS's limit. A longer name matches no wildcard, each of which costs a search.
const maxHostName = 253

// A ruleSet is a site of the table, ready to match.
type ruleSet struct {
	*table.Site
	host  string
	rules []*rule
}

type rule struct {
	*table.Rule
	route          *route
	headers, query []valueMatch
}

type valueMatch struct {
	name    string
	matches func(string) bool
}

func (s *Server) newSite(place table.Place, from *table.Site) *ruleSet {
	out := &ruleSet{Site: from, host: place.Host}
	for i := range from.Rules {
		if r := s.newRule(&from.Rules[i]); r != nil {
			out.rules = append(out.rules, r)
		}
	}
	return out
}

// newRule returns nil for a bad expression, but the agent sends only those that it could compile.
func (s *Server) newRule(from *table.Rule) *rule {
	bad := false
	compile := func(expression string) *regexp.Regexp {
		pattern, err := regexp.Compile(expression)
		bad = bad || err != nil
		return pattern
	}
	prepare := func(values []filters.ValueMatch) (all []valueMatch) {
		for _, v := range values {
			m := valueMatch{v.Name, func(value string) bool { return value == v.Value }}
			if v.Pattern {
				m.matches = compile(v.Value).MatchString
			}
			all = append(all, m)
		}
		return all
	}
	r := &rule{from, &route{Route: &from.Route, backend: &backend{}}, prepare(from.Condition.Headers), prepare(from.Condition.Query)}
	if from.Match == table.Pattern {
		r.route.pattern = compile(from.Expression)
	}
	if bad {
		return nil
	}
	s.setFilters(r.route)
	r.route.filters = append(r.route.filters, s.newShares(r.route, from.Shares))
	return r
}

// newShares returns the filter that gives a request to one of a rule's backends.
func (s *Server) newShares(whole *route, shares []table.Share) filter {
	var routes []*route
	total := 0
	for _, share := range shares {
		own := *whole.Route
		own.Filters, own.RequireHTTPS = share.Filters, false
		r := &route{Route: &own, backend: cmp.Or(s.backends[share.Backend], &backend{})}
		s.setFilters(r)
		r.timeouts = whole.timeouts
		routes, total = append(routes, r), total+share.Weight
	}
	return func(x *exchange) bool {
		drawn := rand.IntN(max(total, 1))
		for i, r := range routes {
			if drawn -= shares[i].Weight; drawn < 0 {
				x.route = r
				return x.passFilters()
			}
		}
		return true
	}
}

func (r *rule) matches(x *exchange, path string) bool {
	switch {
	case r.Condition.Method != "" && r.Condition.Method != x.req.Method:
		return false
	case r.Match == table.Exact && path != r.Path, r.Match == table.Pattern && !r.route.pattern.MatchString(path):
		return false
	case r.Match == table.Prefix && (!strings.HasPrefix(path, r.Path) || len(path) > len(r.Path) && path[len(r.Path)] != '/'):
		return false
	}
	for _, m := range r.headers {
		values := x.req.Header[m.name]
		if m.name == "Host" {
			values = []string{x.req.Host}
		}
		if values == nil || !m.matches(strings.Join(values, ",")) {
			return false
		}
	}
	if len(r.query) > 0 && x.parameters == nil {
		x.parameters, _ = url.ParseQuery(x.query) // What is garbled matches nothing.
	}
	for _, m := range r.query {
		if values := x.parameters[m.name]; values == nil || !m.matches(values[0]) {
			return false
		}
	}
	return true
}

// addressLocked returns where a connection's sites are: at the address that it dialled, or else at the nodes'.
func (s *Server) addressLocked(ctx context.Context, port uint16) netip.AddrPort {
	if dialled := conns.From(ctx).Dialled(); s.addresses[dialled] {
		return netip.AddrPortFrom(dialled, port)
	}
	return table.OnNodes(port)
}

// sitesLocked returns those that match a name, narrowest first.
func (s *Server) sitesLocked(at netip.AddrPort, name string) (found []*ruleSet) {
	add := func(host string) {
		if site := s.sites[table.Place{At: at, Host: host}]; site != nil {
			found = append(found, site)
		}
	}
	if name != "" && len(name) <= maxHostName {
		add(name)
		for i := 1; i < len(name); i++ {
			if name[i] == '.' {
				add("*" + name[i:])
			}
		}
	}
	add("")
	return found
}

// breadth returns the place of a site's host among the hostPatterns of a name that it matches.
func (site *ruleSet) breadth(patterns [3]string) int {
	if i := slices.Index(patterns[:], site.host); i >= 0 && site.host != "" {
		return i
	}
	return len(patterns) - 1
}

// findRule returns the best rule of some sites for a path, and its site.
func findRule(x *exchange, sites []*ruleSet, path string) (*rule, *ruleSet) {
	for i, candidate := range sites {
		for _, r := range candidate.rules {
			hides := func(narrower *ruleSet) bool { return slices.Contains(narrower.Listeners, r.Listener) }
			if r.matches(x, path) && !slices.ContainsFunc(sites[:i], hides) {
				return r, candidate
			}
		}
	}
	return nil, nil
}

// findAmongSites is find for a table that has sites. Of a host's route and a site's rule, the one with the
// narrower name has the request, then the one with the more particular path, and then the host's.
func (s *Server) findAmongSites(x *exchange) (*route, int) {
	patterns := hostPatterns(x.req.Host)
	var hosts hostSet
	s.mu.Lock()
	at := s.addressLocked(x.req.Context(), x.entrance.Port)
	sites := s.sitesLocked(at, patterns[0])
	if servesHosts(at) {
		hosts = s.hostsLocked(patterns)
	}
	misdirected := x.req.TLS != nil && listenerOf(sites) != nil &&
		listenerOf(sites) != listenerOf(s.sitesLocked(at, hostName(x.req.TLS.ServerName)))
	s.mu.Unlock()

	found, status := agreed(x.path, func(path string) *route {
		route, breadth := hosts.find(path)
		r, site := findRule(x, sites, path)
		if r == nil {
			return route
		}
		own := site.breadth(patterns)
		sealed := slices.ContainsFunc(hosts[:own], func(h *host) bool { return !h.admits(r.route) && h.Exclusive.Namespace != r.Sponsor })
		if sealed || route != nil && cmp.Or(own-breadth, route.precision()-r.route.precision()) >= 0 {
			return route
		}
		return r.route
	})
	if misdirected && (found == nil || found.host == nil) {
		return nil, http.StatusMisdirectedRequest // The client then opens a connection for this name.
	}
	return found, status
}

// precision orders the routes of one name that match a path.
func (r *route) precision() int {
	switch r.Match {
	case table.Exact:
		return math.MaxInt32
	case table.AnyPath:
		return -1
	default:
		return len(r.stem())
	}
}

func servesHosts(at netip.AddrPort) bool {
	return at == table.OnNodes(table.HTTPPort) || at == table.OnNodes(table.HTTPSPort)
}

// listenerOf returns the narrowest of some sites that is listened for, or nil.
func listenerOf(sites []*ruleSet) *ruleSet {
	for _, site := range sites {
		if len(site.Listeners) > 0 {
			return site
		}
	}
	return nil
}

// certificate takes that of the narrowest name that has one, and a host's before a site's.
func (s *Server) certificate(hello *tls.ClientHelloInfo, port uint16) *tls.Certificate {
	s.mu.Lock()
	defer s.mu.Unlock()
	patterns, at := hostPatterns(hello.ServerName), table.OnNodes(port)
	if len(s.sites) > 0 {
		at = s.addressLocked(hello.Context(), port)
	}
	var hosts hostSet
	if servesHosts(at) {
		hosts = s.hostsLocked(patterns)
	}
	site := listenerOf(s.sitesLocked(at, patterns[0]))
	for i, h := range hosts {
		switch {
		case h != nil && h.Certificate != "":
			return s.certificates[h.Certificate]
		case site != nil && site.breadth(patterns) == i:
			return s.suitableLocked(site.Certificates, hello)
		case h != nil && h.Exclusive != nil:
			return nil
		}
	}
	return nil
}

func (s *Server) suitableLocked(keys []string, hello *tls.ClientHelloInfo) (first *tls.Certificate) {
	for _, key := range keys {
		c := s.certificates[key]
		if c != nil && hello.SupportsCertificate(c) == nil {
			return c
		}
		first = cmp.Or(first, c)
	}
	return first
}
