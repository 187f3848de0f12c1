// Package filters describes, as plain data, what a route does to its requests.
// It is part of the edge's table, so fields may be added, but never change their meaning.
package filters

import (
	"net/netip"
	"slices"
	"time"
)

// Set is the filters that several routes share.
type Set struct {
	// Refuse answers every request with 503.
	Refuse bool `json:",omitempty"`

	// A client in Deny is always turned away. Allow, unless it is empty, Basic and
	// External must each admit it, or with AnyAdmits one of them.
	Deny      []netip.Prefix `json:",omitempty"`
	Allow     []netip.Prefix `json:",omitempty"`
	Basic     *BasicAuth     `json:",omitempty"`
	External  *ExternalAuth  `json:",omitempty"`
	AnyAdmits bool           `json:",omitempty"`

	Limits *Limits `json:",omitempty"`
	// MaxBody is in bytes. Zero means no limit.
	MaxBody  int64     `json:",omitempty"`
	Timeouts Timeouts  `json:",omitzero"`
	CORS     *CORS     `json:",omitempty"`
	Affinity *Affinity `json:",omitempty"`
	// Headers replace those of the request.
	Headers map[string]string `json:",omitempty"`

	// Steps come last, in order.
	Steps []Step `json:",omitempty"`
}

// Guards reports whether the set keeps anybody out.
func (s *Set) Guards() bool {
	return s.Refuse || len(s.Deny)+len(s.Allow) > 0 || s.Basic != nil || s.External != nil
}

// BasicAuth asks for a password.
type BasicAuth struct {
	Realm string
	// Users has each one's hash, as in a password file.
	Users map[string]string
}

// ExternalAuth asks another server about each request.
type ExternalAuth struct {
	Method string
	TLS    bool
	// Host is that of the question, which goes to Backend if there is one. With
	// neither, it goes to whichever route of the request's own host has Target.
	Host    string
	Backend string
	// Target is a path and a query.
	Target Template
	// SignIn is where a client is sent in place of a 401.
	SignIn Template
	// ReturnTo is given to the server as X-Auth-Request-Redirect.
	ReturnTo Template
	// Headers are copied from the server's answer to the request. The client's own are dropped.
	Headers []string
	// AlwaysSetCookie passes on the server's cookies with errors too.
	AlwaysSetCookie bool
}

// Limits hold for each client, over all the routes of one owner.
type Limits struct {
	// Concurrent is the most requests in progress. Zero means no limit.
	Concurrent int
	Rates      []Rate
	Exempt     []netip.Prefix
}

// Rate allows Requests in each Period, and Burst at once.
type Rate struct {
	Requests, Burst int
	Period          time.Duration
}

// Timeouts say how long a pod may take no byte of a request, and send none of its answer. Zero means the default.
type Timeouts struct{ Send, Read time.Duration }

// CORS says what the pages of other origins may do.
type CORS struct {
	// Origins are in lower case. "*" is any, and in "https://*.a.test" it is one label.
	Origins []string
	// Methods, Headers and Expose are the values of their headers.
	Methods, Headers, Expose string
	Credentials              bool
	MaxAge                   time.Duration
}

// Affinity keeps a client to one pod with a cookie.
type Affinity struct {
	// An empty Path is the route's.
	Name, Path, Domain, SameSite string
	// Secure marks the cookie so even if it was set without TLS.
	Secure bool
	MaxAge time.Duration
}

// Redirect answers in place of a pod.
type Redirect struct {
	Status   int
	Location Template
}

// A Template is a URL, or a part of one, in which ${NAME} stands for a variable,
// and ${1} to ${9} for the groups of the route's pattern.
type Template string

// The variables of a Template.
const (
	Scheme   = "scheme"
	Host     = "host"     // as the client sent it
	HostName = "hostname" // without the port
	Path     = "path"
	Query    = "query"
	// QueryMark is "?" if there is a query.
	QueryMark = "querymark"
	// URI is the path and the query. EscapedURI is that, escaped for a query.
	URI        = "uri"
	EscapedURI = "escapeduri"
	Method     = "method"
	Client     = "client"
)

// offLimits holds the clouds' metadata services that are not link-local, and the ranges that could stand for any address.
var offLimits = []netip.Prefix{
	netip.MustParsePrefix("100.100.100.200/32"), netip.MustParsePrefix("168.63.129.16/32"), netip.MustParsePrefix("192.0.0.0/24"),
	netip.MustParsePrefix("fd00:ec2::/32"), netip.MustParsePrefix("fd20:ce::254/128"), netip.MustParsePrefix("fd00:c1::a9fe:a9fe/128"),
	netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("::/96"), netip.MustParsePrefix("64:ff9b::/32"),
}

// MayCall reports whether a filter may connect to an address. It may not reach what a node keeps to itself.
func MayCall(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	return addr.IsGlobalUnicast() && !Contains(offLimits, addr)
}

// Contains reports whether addr is in one of the ranges.
func Contains(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}
