package proxy

import (
	"crypto/sha256"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/filters"
)

// A guard decides who may use a route.
type guard struct {
	*filters.Set
	server *Server
	// digest is the same for two guards that decide alike.
	digest [sha256.Size]byte
}

// A denial answers a client who is not let in. Nil means that it is.
type denial func(*exchange)

func denyWith(status int) denial { return func(x *exchange) { x.refuse(status) } }

func (s *Server) newGuard(set *filters.Set) *guard {
	rules, _ := json.Marshal([]any{set.Refuse, set.Deny, set.Allow, set.Basic, set.External, set.AnyAdmits}) // It came as JSON.
	return &guard{Set: set, server: s, digest: sha256.Sum256(rules)}
}

// screen turns away those whom no credentials would help.
func (g *guard) screen(x *exchange) bool {
	hasOtherWayIn := g.AnyAdmits && (g.Basic != nil || g.External != nil)
	switch {
	case g.Refuse:
		x.refuse(http.StatusServiceUnavailable)
	case filters.Contains(g.Deny, x.client), len(g.Allow) > 0 && !hasOtherWayIn && !filters.Contains(g.Allow, x.client):
		x.refuse(http.StatusForbidden)
	default:
		return true
	}
	return false
}

// admit checks the credentials of a client that has passed screen, for the route that has this guard.
func (g *guard) admit(x *exchange, r *route) bool {
	var deny denial
	var identity http.Header
	settled := g.AnyAdmits && filters.Contains(g.Allow, x.client)
	if g.Basic != nil && !settled {
		deny = g.server.passwords.check(x, g.Basic)
		settled = g.AnyAdmits == (deny == nil) // One yes is enough if any admits, and otherwise one no.
	}
	if g.External != nil && !settled {
		identity, deny = g.server.askExternal(x, r, g.External, deny)
	}
	if deny != nil {
		deny(x)
		return false
	}
	if g.Basic != nil {
		delete(x.req.Header, "Authorization")
	}
	if g.External != nil {
		dropHeaders(x.req.Header, g.External.Headers)
		maps.Copy(x.req.Header, identity)
	}
	return true
}

// dropHeaders also drops the spellings with underscores, which CGI and its heirs take for the same.
func dropHeaders(header http.Header, names []string) {
	plain := func(name string) string { return strings.ReplaceAll(name, "_", "-") }
	maps.DeleteFunc(header, func(have string, _ []string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(plain(have), plain(name)) })
	})
}
