package proxy

import (
	"crypto/tls"
	"maps"
	"net/netip"
	"reflect"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// Apply changes the table for every request from now on. Calls must not overlap.
// A request sees the update's hosts all at once, and never a route without its backend.
func (s *Server) Apply(u *table.Update) {
	if u.Whole {
		u.Hosts = table.Complete(u.Hosts, s.hosts)
		u.Sites = table.Complete(u.Sites, s.sites)
		u.Backends = table.Complete(u.Backends, s.backends)
		u.Certificates = table.Complete(u.Certificates, s.certificates)
		u.Filters = table.Complete(u.Filters, s.chains)
	}
	for key, set := range u.Filters {
		delete(s.chains, key) // Routes keep what they have.
		if set != nil {
			s.chains[key] = s.newChain(set)
		}
	}
	s.mu.Lock()
	for key, b := range u.Backends {
		if b != nil {
			s.setBackendLocked(key, b)
		}
	}
	s.mu.Unlock()

	hosts, certificates := s.prepareHosts(u.Hosts), parseCertificates(u.Certificates)
	sites := map[table.Place]*ruleSet{}
	for place, from := range u.Sites {
		sites[place] = nil
		if from != nil {
			sites[place] = s.newSite(place, from)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	table.Change(s.hosts, hosts)
	table.Change(s.certificates, certificates)
	if len(sites) > 0 {
		table.Change(s.sites, sites)
		s.addresses = map[netip.Addr]bool{}
		for place := range s.sites {
			s.addresses[place.At.Addr()] = true
		}
		s.hasSites.Store(len(s.sites) > 0)
	}
	for key, b := range u.Backends {
		if b == nil {
			s.removeBackendLocked(key)
		}
	}
	if len(hosts)+len(sites) > 0 {
		s.keepCountsLocked()
	}
}

// prepareHosts leaves out those that have not changed.
func (s *Server) prepareHosts(changes map[string]*table.Host) map[string]*host {
	prepared := map[string]*host{}
	for name, h := range changes {
		switch old := s.hosts[name]; {
		case h == nil:
			prepared[name] = nil
		case old == nil || !reflect.DeepEqual(old.Host, h):
			prepared[name] = s.newHost(h)
		}
	}
	return prepared
}

func parseCertificates(changes map[string]*table.Certificate) map[string]*tls.Certificate {
	parsed := map[string]*tls.Certificate{}
	for key, c := range changes {
		parsed[key] = nil
		if c == nil {
			continue
		}
		if pair, err := tls.X509KeyPair(c.Chain, c.Key); err == nil { // The agent sends only those that it could parse.
			parsed[key] = &pair
		}
	}
	return parsed
}

// keepCountsLocked forgets the counts of owners that have no route left.
func (s *Server) keepCountsLocked() {
	if len(s.counts) == 0 {
		return
	}
	routed := map[table.Owner]bool{{}: true}
	for _, h := range s.hosts {
		for i := range h.Routes {
			if owner := h.Routes[i].Owner; s.counts[owner] != nil {
				routed[owner] = true
			}
		}
	}
	for _, site := range s.sites {
		for i := range site.Rules {
			routed[site.Rules[i].Owner] = true
		}
	}
	maps.DeleteFunc(s.counts, func(owner table.Owner, _ *traffic.Counts) bool { return !routed[owner] })
}
