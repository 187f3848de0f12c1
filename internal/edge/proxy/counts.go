package proxy

import (
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// Counts returns the counts since the server was made.
func (s *Server) Counts() []traffic.Counts {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := make([]traffic.Counts, 0, len(s.counts))
	for _, c := range s.counts {
		all = append(all, *c)
	}
	return all
}

// record counts and logs a request that has ended.
func (s *Server) record(x *exchange) {
	var owner table.Owner
	if x.route != nil {
		owner = x.route.Owner
		if x.route.Log {
			s.accessLog.write(x)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.counts[owner]
	if c == nil {
		c = &traffic.Counts{Namespace: owner.Namespace, Name: owner.Name}
		s.counts[owner] = c
	}
	c.Add(x.status, x.latency, x.sent)
	if x.admitted {
		s.served.countLocked(x)
	}
}
