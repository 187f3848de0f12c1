package proxy

import (
	"net/http"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
)

// served is what the cluster's history is made of. Server.mu guards it.
type served struct {
	since   time.Time
	answers map[traffic.Target]*traffic.Answers
}

// countLocked counts a request that was for a backend to answer.
func (s *served) countLocked(x *exchange) {
	service := x.route.backend.service
	target := traffic.Target{Namespace: service.Namespace, Service: service.Name}
	if x.pod != nil {
		target.Pod = x.pod.pod.Name
	}
	answers := s.answers[target]
	if answers == nil {
		if len(s.answers) >= traffic.MaxTargets {
			return
		}
		answers = &traffic.Answers{Target: target}
		s.answers[target] = answers
	}
	answers.Latencies.Add(x.latency)
	if x.status >= http.StatusInternalServerError {
		answers.Failures++
	}
}

// TakeServed returns the requests that have ended since the last call.
func (s *Server) TakeServed() traffic.Served {
	s.mu.Lock()
	taken, now := s.served, time.Now()
	s.served = served{now, map[traffic.Target]*traffic.Answers{}}
	s.mu.Unlock()
	all := traffic.Served{Length: now.Sub(taken.since)}
	for _, answers := range taken.answers {
		all.Targets = append(all.Targets, *answers)
	}
	return all
}
