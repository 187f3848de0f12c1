package proxy

import (
	"cmp"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// A host holds a name's routes so that finding one takes no longer when there are many, patterns apart.
type host struct {
	*table.Host
	exact, prefixes map[string]*route
	longestPrefix   int
	patterns        []*route // longest first
	anyPath         *route
}

type route struct {
	*table.Route
	pattern *regexp.Regexp // nil unless the match is one
	host    *host
	backend *backend

	filters  []filter
	guard    *guard // nil if the route is open to all
	timeouts filters.Timeouts
}

// stem returns what all of the route's paths begin with.
func (r *route) stem() string {
	if r.Match == table.Pattern {
		return r.Stem
	}
	return r.Path
}

func (s *Server) newHost(from *table.Host) *host {
	h := &host{Host: from, exact: map[string]*route{}, prefixes: map[string]*route{}}
	for i := range from.Routes {
		r := &route{Route: &from.Routes[i], host: h, backend: cmp.Or(s.backends[from.Routes[i].Backend], &backend{})}
		switch r.Match {
		case table.Exact:
			h.exact[r.Path] = cmp.Or(h.exact[r.Path], r)
		case table.Prefix:
			path := mergeSlashes(r.Path)
			h.prefixes[path] = cmp.Or(h.prefixes[path], r)
			h.longestPrefix = max(h.longestPrefix, len(path))
		case table.Pattern:
			var err error
			if r.pattern, err = regexp.Compile(r.Expression); err != nil {
				continue // The agent sends only those that it could compile.
			}
			h.patterns = append(h.patterns, r)
		case table.AnyPath:
			h.anyPath = cmp.Or(h.anyPath, r)
		}
		s.setFilters(r)
	}
	slices.SortStableFunc(h.patterns, func(a, b *route) int { return len(b.Path) - len(a.Path) })
	return h
}

func (h *host) find(path string) *route {
	if r := h.exact[path]; r != nil {
		return r
	}
	best := h.findPrefix(path)
	for _, r := range h.patterns {
		if best != nil && len(r.Path) <= len(best.Path) {
			break
		}
		if r.pattern.MatchString(path) {
			return h.guardedWithin(r, path)
		}
	}
	return cmp.Or(best, h.anyPath)
}

func (h *host) findPrefix(path string) (best *route) {
	for end := min(len(path), h.longestPrefix); end >= 0 && best == nil; end-- {
		if end == len(path) || path[end] == '/' {
			best = h.prefixes[path[:end]]
		}
	}
	return best
}

// guardedWithin returns the guarded route that has a path more particularly than a pattern does, or else that
// pattern. /(.*) is longer than /api, and must not lead round its password, nor by /API if it ignores case.
func (h *host) guardedWithin(best *route, path string) *route {
	lower := strings.ToLower(path)
	for _, routes := range [][]*route{{h.findPrefix(path), h.exact[lower], h.findPrefix(lower)}, h.patterns} {
		for _, r := range routes {
			if r != nil && r.guard != nil && len(r.stem()) > len(best.stem()) && (r.pattern == nil || r.pattern.MatchString(path)) {
				best = r
			}
		}
	}
	return best
}

// admits reports whether a route of a wider host may serve this one, which may be nil.
func (h *host) admits(r *route) bool {
	return h == nil || h.Exclusive == nil || h.Exclusive.Namespace == r.Owner.Namespace || slices.Contains(h.Exclusive.Others, r.Owner)
}

// A hostSet has the hosts of a name's hostPatterns, any of which may be nil.
type hostSet [3]*host

func (s *Server) hostsLocked(patterns [3]string) (hosts hostSet) {
	for i, name := range patterns {
		hosts[i] = s.hosts[name]
	}
	return hosts
}

// find returns the route for a path, or nil, and the index of its host.
func (hosts *hostSet) find(path string) (_ *route, breadth int) {
	for i, h := range hosts {
		if h == nil {
			continue
		}
		if r := h.find(path); r != nil {
			if slices.ContainsFunc(hosts[:i], func(narrower *host) bool { return !narrower.admits(r) }) {
				return nil, 0
			}
			return r, i
		}
	}
	return nil, 0
}

// route returns a request's route, or else the status to answer with.
func (s *Server) route(x *exchange) (*route, int) {
	if s.hasSites.Load() || !servesHosts(table.OnNodes(x.entrance.Port)) {
		return s.findAmongSites(x)
	}
	return s.find(x.req.Host, x.path)
}

// find is route for the hosts alone.
func (s *Server) find(hostHeader string, path requestPath) (*route, int) {
	patterns := hostPatterns(hostHeader)
	s.mu.Lock()
	hosts := s.hostsLocked(patterns)
	s.mu.Unlock()
	return agreed(path, func(path string) *route {
		r, _ := hosts.find(path)
		return r
	})
}

// agreed returns the route that is best however a pod may read the path.
func agreed(path requestPath, best func(path string) *route) (*route, int) {
	switch r := best(path.decoded); {
	case path.resolved != path.decoded && best(path.resolved) != r:
		return nil, http.StatusBadRequest
	case r == nil:
		return nil, http.StatusNotFound
	default:
		return r, 0
	}
}

// hostName returns the name in a Host header, as the table has it.
func hostName(header string) string {
	if strings.Contains(header, ":") {
		if name, _, err := net.SplitHostPort(header); err == nil {
			header = name
		}
	}
	return strings.ToLower(strings.TrimSuffix(header, "."))
}

// hostPatterns returns the table's hosts that match a request's, best first. A
// wildcard stands for exactly one label.
func hostPatterns(header string) [3]string {
	name := hostName(header)
	if label, parent, ok := strings.Cut(name, "."); ok && label != "" {
		return [...]string{name, "*." + parent, ""}
	}
	return [...]string{name, "", ""}
}
