package proxy

import (
	"net/http"
	"net/netip"
	"slices"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// An endpoint is a pod's port, and how to speak to it.
type endpoint struct {
	address  netip.AddrPort
	protocol table.Protocol
}

// An upstream holds the connections to one endpoint. Server.mu guards its counts.
type upstream struct {
	endpoint
	host      string // the address, as text
	token     string // for cookies
	transport transport
	requests  int
	backends  int // how many have it
	pod       table.Owner
	health    health
	warmth    traffic.Warmth
	meter     meter
}

// A backend is a group of upstreams. Server.mu guards it.
type backend struct {
	upstreams []*upstream
	next      int // whose turn it is
	splits    []*split
	rest      *backend // the upstreams in no split; nil unless there are splits
	service   table.Owner
	meter     meter
}

// setBackendLocked changes a backend in place, since routes point to it.
func (s *Server) setBackendLocked(key string, to *table.Backend) {
	b := s.backends[key]
	if b == nil {
		b = &backend{}
		s.backends[key] = b
	}
	former := b.upstreams
	b.upstreams, b.service = nil, to.Service
	for _, address := range to.Endpoints {
		e := endpoint{address, to.Protocol}
		if s.upstreams[e] == nil {
			s.upstreams[e] = &upstream{endpoint: e, host: address.String(), token: podToken(address), transport: newTransport(e, s.control)}
		}
		s.upstreams[e].backends++
		s.upstreams[e].pod = to.Pods[address]
		b.upstreams = append(b.upstreams, s.upstreams[e])
	}
	s.setSplitsLocked(b, to.Splits)
	s.disownLocked(former)
}

// removeBackendLocked leaves the backend its upstreams, for a request that has found its route already.
func (s *Server) removeBackendLocked(key string) {
	if b := s.backends[key]; b != nil {
		s.setSplitsLocked(b, nil)
		s.disownLocked(b.upstreams)
		delete(s.backends, key)
	}
}

func (s *Server) disownLocked(upstreams []*upstream) {
	for _, u := range upstreams {
		u.backends--
		s.retireLocked(u)
	}
}

func (s *Server) retireLocked(u *upstream) {
	if u.backends > 0 || u.requests > 0 {
		return
	}
	u.transport.closeIdle()
	if s.upstreams[u.endpoint] == u {
		delete(s.upstreams, u.endpoint)
	}
}

// acquire picks an upstream that was not tried yet, or else gives the status to
// answer with. Choosing and counting share the lock with Apply, so Drain
// misses no request.
func (s *Server) acquire(x *exchange, tried []*upstream) (*upstream, int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := x.visit == nil
	u, refusal := x.route.backend.groupLocked(x).takeLocked(x.podTokens, tried)
	if first && x.visit != nil && u != nil {
		s.beginVisitLocked(x.visit, u)
	}
	if len(tried) == 0 { // A Service with no pod has its requests too.
		x.route.backend.meter.note(1, 0)
	}
	if u != nil {
		x.route.backend.meter.note(0, 1)
		u.meter.note(1, 1)
	}
	return u, refusal
}

func (b *backend) takeLocked(preferred []string, tried []*upstream) (*upstream, int) {
	if u := b.preferredLocked(preferred); u != nil && len(tried) == 0 {
		u.requests++
		return u, 0
	}
	for range b.upstreams {
		b.next = (b.next + 1) % len(b.upstreams)
		if u := b.upstreams[b.next]; !slices.Contains(tried, u) {
			u.requests++
			return u, 0
		}
	}
	if len(tried) > 0 {
		return nil, http.StatusBadGateway
	}
	return nil, http.StatusServiceUnavailable
}

// release ends an attempt. The failure is empty unless the pod is to blame for one.
func (s *Server) release(x *exchange, u *upstream, failure string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noteHealthLocked(u, failure)
	x.visit.noteLocked(failure)
	x.route.backend.meter.note(0, -1)
	u.meter.note(0, -1)
	u.requests--
	if u.requests == 0 {
		s.retireLocked(u)
		s.quiet.Broadcast()
	}
}
