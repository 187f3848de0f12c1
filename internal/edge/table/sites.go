package table

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/filters"
)

// The ports on which Hosts are served.
const (
	HTTPPort  = 80
	HTTPSPort = 443
)

// Entrance is a port of the machine, and whether it speaks TLS.
type Entrance struct {
	Port uint16
	TLS  bool
}

// Place is a name on one port.
type Place struct {
	// At has the address that the client dialled, or the unspecified one for every address that has no place of its own.
	At netip.AddrPort
	// Host is empty for any host. A wildcard stands for one label or more.
	Host string
}

// OnNodes returns a port on the nodes' own addresses.
func OnNodes(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.IPv4Unspecified(), port) }

// MarshalText lets a Place be a key in JSON.
func (p Place) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%s/%s", p.At, p.Host), nil }

// UnmarshalText reverses MarshalText.
func (p *Place) UnmarshalText(text []byte) error {
	at, host, _ := strings.Cut(string(text), "/")
	p.Host = host
	return p.At.UnmarshalText([]byte(at))
}

// Site is what is served at a Place. A request that matches none of its rules goes on to the wider places.
type Site struct {
	// Listeners are the owners that listen for just this name. Their rules at wider places do not serve it.
	Listeners []Owner `json:",omitempty"`
	// Certificates are keys of the table's. The first that suits the client is used.
	Certificates []string `json:",omitempty"`
	// The first of Rules that matches a request has it.
	Rules []Rule `json:",omitempty"`
}

// Rule is a Route with more to match, and with Shares in place of a backend.
type Rule struct {
	Route
	Condition filters.Condition `json:",omitzero"`
	// Listener is whose listener it is served by. Sponsor is the namespace that admitted it there.
	Listener Owner
	Sponsor  string
	Shares   []Share `json:",omitempty"`
}

// Share is a backend's part of a rule's requests, which pass its filters after the rule's.
type Share struct {
	Weight  int
	Backend string `json:",omitempty"`
	Filters string `json:",omitempty"`
}
