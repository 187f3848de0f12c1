// Package aggregated carries out APIServices. It passes requests on to extension
// servers, and has the controller that checks on them and sets their Available condition.
//
// An extension server learns who is calling from X-Remote-* headers. It believes those
// only on a connection with a certificate of the front-proxy authority, which signs
// nothing else, and which the API itself does not trust.
package aggregated

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/apiregistration"
	"github.com/wherry-k8s/wherry/internal/store"
)

type (
	apiService = registrationv1.APIService
	dial       = func(context.Context) (net.Conn, error)
)

// Config configures Servers.
type Config struct {
	Store *store.Store
	// Authority is the front proxy's.
	Authority *pki.Authority
	// Resolve chooses an endpoint for a port of a Service.
	Resolve func(namespace, name string, port int32) (address string, _ dial, _ error)
	// Reserved reports whether a group version is the server's own, which no APIService can take over.
	Reserved func(schema.GroupVersion) bool
	// Fallback has a built-in implementation, which answers whenever its extension server is not available.
	Fallback schema.GroupVersion
	Log      *slog.Logger
}

// Servers is a cluster's extension servers.
type Servers struct {
	cfg     Config
	life    context.Context
	closing sync.WaitGroup

	mu        sync.Mutex
	backends  map[string]*backend // by the name of the APIService
	published atomic.Pointer[[]*api.Extension]
}

// Follow returns the servers that the stored APIServices name, from now until ctx ends. Writes must not have begun.
func Follow(ctx context.Context, cfg Config) *Servers {
	s := &Servers{cfg: cfg, life: ctx}
	start, _ := cfg.Store.Observe(func(state *store.Snapshot, changes []*store.Change) {
		if slices.ContainsFunc(changes, func(c *store.Change) bool { return c.Key.Resource == kinds.APIServices.Resource() }) {
			s.follow(state)
		}
	})
	s.follow(start)
	return s
}

// Extensions returns what the API is to pass on and to list.
func (s *Servers) Extensions() []*api.Extension { return *s.published.Load() }

// Close ends the connections that are left once the context has ended.
func (s *Servers) Close() {
	s.mu.Lock()
	for _, b := range s.backends {
		b.close()
	}
	s.mu.Unlock()
	s.closing.Wait()
}

// follow gives each APIService a backend. One whose spec has changed gets a new one, which ends its watches.
func (s *Servers) follow(state store.Reader) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := map[string]*backend{}
	for service := range kinds.APIServices.List(state, "") {
		if service.Spec.Service == nil || s.reserved(service) {
			continue
		}
		b := s.backends[service.Name]
		if b == nil || !sameServer(b.service, service) {
			old := b
			b = s.newBackend(service)
			if old != nil && old.service.UID == service.UID {
				b.offer = old.offer // so that a new caBundle causes no outage
			}
		}
		b.condition = apiregistration.Availability(service)
		next[service.Name] = b
	}
	for name, b := range s.backends {
		if next[name] != b {
			b.close()
		}
	}
	s.backends = next
	s.publishLocked()
}

func (s *Servers) reserved(service *apiService) bool { return s.cfg.Reserved(groupVersion(service)) }

func groupVersion(service *apiService) schema.GroupVersion {
	return schema.GroupVersion{Group: service.Spec.Group, Version: service.Spec.Version}
}

func sameServer(a, b *apiService) bool {
	return a.UID == b.UID && equality.Semantic.DeepEqual(&a.Spec, &b.Spec)
}

func (s *Servers) publishLocked() {
	var all []*api.Extension
	for _, name := range slices.Sorted(maps.Keys(s.backends)) {
		b := s.backends[name]
		spec := &b.service.Spec
		e := &api.Extension{
			GroupVersion: groupVersion(b.service), GroupPriority: spec.GroupPriorityMinimum, VersionPriority: spec.VersionPriority,
		}
		switch {
		case b.condition.Status == registrationv1.ConditionTrue && b.offer != nil:
			e.Resources, e.V2, e.HasV3, e.Serve = b.offer.resources, b.offer.v2, b.offer.hasV3, b.serve
		case e.GroupVersion == s.cfg.Fallback:
			continue
		default:
			e.Unavailable = unavailable(b.service.Name)
		}
		all = append(all, e)
	}
	s.published.Store(&all)
}

// unavailable leaves the reason to the condition, since anybody may read discovery.
func unavailable(name string) error {
	return apierrors.NewServiceUnavailable(fmt.Sprintf("the APIService %s is not available", name))
}

func (s *Servers) backend(name string) (*backend, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.backends[name]; b != nil {
		return b, nil
	}
	return nil, unavailable(name)
}
