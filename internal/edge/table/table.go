// Package table is what the edge serves, as plain data that knows no Kubernetes kind.
//
// An agent may send it to an edge of another version, which is finishing its
// requests. So fields may be added, but never change their meaning.
package table

import (
	"net/netip"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
)

// Update changes an edge's table. In each map, a nil value removes the entry.
type Update struct {
	// Whole says that every entry that the update leaves out is gone.
	Whole bool `json:",omitempty"`

	// Hosts are keyed as written, wildcards too. The empty key stands for any host.
	Hosts map[string]*Host `json:",omitempty"`
	// Sites are apart from Hosts, so that an edge that does not know their matches and ports serves none of them.
	Sites        map[Place]*Site         `json:",omitempty"`
	Backends     map[string]*Backend     `json:",omitempty"`
	Certificates map[string]*Certificate `json:",omitempty"`
	// Filters never change under one key.
	Filters map[string]*filters.Set `json:",omitempty"`

	// Services and Namespaces are for DNS. A Service's key is NAME.NAMESPACE.
	Services   map[string]*Service  `json:",omitempty"`
	Namespaces map[string]*struct{} `json:",omitempty"`
}

// Empty reports whether the update changes nothing.
func (u *Update) Empty() bool {
	forProxy := len(u.Hosts) + len(u.Sites) + len(u.Backends) + len(u.Certificates) + len(u.Filters)
	return !u.Whole && forProxy+len(u.Services)+len(u.Namespaces) == 0
}

// Host is what is served under one name.
type Host struct {
	// Of two Routes that match a request equally well, the first has it.
	Routes []Route `json:",omitempty"`
	// Certificate is a key of Certificates, or empty.
	Certificate string `json:",omitempty"`
	// Thumbprint, if set, has the host's ACME challenges answered for that account, ahead of every route.
	Thumbprint string `json:",omitempty"`
	// Exclusive, if set, limits whose routes under a wildcard or any host may serve this one. It has only its own Certificate.
	Exclusive *Exclusive `json:",omitempty"`
}

// Exclusive admits the routes of one namespace, and those of some other owners.
type Exclusive struct {
	Namespace string
	Others    []Owner `json:",omitempty"`
}

// Match says how a route's path is compared with a request's.
type Match string

// An Exact route is preferred, then the Prefix or Pattern with the longest path, and then AnyPath.
// But a Pattern yields to a route that guards, if that has a longer stem.
const (
	Exact Match = "exact"
	// Prefix matches whole segments. Its path does not end in a slash.
	Prefix Match = "prefix"
	// Pattern goes by the route's Expression.
	Pattern Match = "pattern"
	AnyPath Match = "any"
)

// Route leads some of a host's requests to a backend.
type Route struct {
	Path  string `json:",omitempty"`
	Match Match
	// Expression is a regular expression in Go's syntax, and Stem what all of its paths begin with.
	Expression string `json:",omitempty"`
	Stem       string `json:",omitempty"`
	// Owner is what the route's requests are counted and logged under.
	Owner Owner
	// Backend is a key of Backends.
	Backend string

	// RequireHTTPS redirects a request that came without TLS.
	RequireHTTPS bool `json:",omitempty"`
	Compress     bool `json:",omitempty"`
	Log          bool `json:",omitempty"`

	// Filters is a key of Filters, or empty. After those comes Redirect, or else Rewrite, which is a path and a query.
	Filters  string            `json:",omitempty"`
	Redirect *filters.Redirect `json:",omitempty"`
	Rewrite  filters.Template  `json:",omitempty"`
}

// Owner names an object, such as the one that asked for a route.
type Owner struct{ Namespace, Name string }

// Protocol is how a backend is spoken to.
type Protocol struct {
	HTTP2 bool `json:",omitempty"`
	// TLS does not verify the pod, which has no name that could be checked.
	TLS bool `json:",omitempty"`
	// A timeout of zero is the default. IdleTimeout is how long an unused connection is kept.
	ConnectTimeout time.Duration `json:",omitempty"`
	IdleTimeout    time.Duration `json:",omitempty"`
}

// Backend is a group of pods that take requests in turn.
type Backend struct {
	Protocol  Protocol         `json:",omitzero"`
	Endpoints []netip.AddrPort `json:",omitempty"`
	// Service and Pods name the backend and its endpoints, for reports.
	Service Owner                    `json:",omitzero"`
	Pods    map[netip.AddrPort]Owner `json:",omitempty"`
	Splits  []Split                  `json:",omitempty"`
}

// Split shares between two revisions what would go to the endpoints of either. Each has some.
type Split struct {
	Trial traffic.Trial
	Step  int
	// Share is the new revision's, from 0 to 1.
	Share    float64
	New, Old []netip.AddrPort
}

// Certificate is a chain and its key, in PEM.
type Certificate struct{ Chain, Key []byte }

// Service is what DNS says of a Service.
type Service struct {
	// Alias is set for a Service that is only another name, and Address for one that has a cluster IP.
	Alias   string     `json:",omitempty"`
	Address netip.Addr `json:",omitzero"`
	Ports   []Port     `json:",omitempty"`
	Members []Member   `json:",omitempty"`
	// Others are further names for it in its namespace. They yield to every real name, and may be shared.
	Others []string `json:",omitempty"`
}

// Port is a Service's port. Its protocol is in lower case.
type Port struct {
	Name, Protocol string
	Number         uint16
}

// Member is a ready endpoint of a Service.
type Member struct {
	// Label is the first of its name.
	Label   string
	Address netip.Addr
	// Ports is set only in a Service with no address.
	Ports []Port `json:",omitempty"`
}

// Complete makes the removals of a whole update explicit in one of its maps, given the entries that there are.
func Complete[K comparable, T, Held any](changes map[K]*T, held map[K]Held) map[K]*T {
	if changes == nil {
		changes = map[K]*T{}
	}
	for key := range held {
		if _, mentioned := changes[key]; !mentioned {
			changes[key] = nil
		}
	}
	return changes
}

// Change applies one of an update's maps to the entries that there are.
func Change[K comparable, T any](held, changes map[K]*T) {
	for key, value := range changes {
		if value == nil {
			delete(held, key)
		} else {
			held[key] = value
		}
	}
}
