// Package compile turns a cluster's Ingresses, Gateways and Services into the edge's table.
package compile

import (
	"log/slog"
	"reflect"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Resources returns those whose changes a Compiler must be given.
func Resources() []string {
	return append([]string{
		kinds.Ingresses.Resource(), kinds.IngressClasses.Resource(), kinds.Secrets.Resource(), kinds.ConfigMaps.Resource(),
		kinds.Services.Resource(), kinds.EndpointSlices.Resource(), kinds.Namespaces.Resource(),
	}, gateway.Resources()...)
}

// Compiler follows a store's states. It is not safe for concurrent use.
type Compiler struct {
	log    *slog.Logger
	state  *store.Snapshot
	routes *routes
}

// New returns a compiler that is at a state.
func New(state *store.Snapshot, log *slog.Logger) *Compiler {
	return &Compiler{log: log, state: state, routes: compileRoutes(state, &routes{}, log)}
}

// Entrances returns the ports on which there is anything to serve. The map must not be edited.
func (c *Compiler) Entrances() map[table.Entrance]bool { return c.routes.entrances }

// Whole returns the table of the current state.
func (c *Compiler) Whole() *table.Update {
	u := c.routesSince(&routes{})
	u.Whole = true
	for svc := range kinds.Services.List(c.state, "") {
		u.Services[svc.Name+"."+svc.Namespace] = compileService(c.state, kinds.Services.KeyOf(svc))
	}
	for ns := range kinds.Namespaces.List(c.state, "") {
		u.Namespaces[ns.Name] = &struct{}{}
	}
	return u
}

// Advance moves to a later state, and returns what its changes do to the table.
// A change of endpoints compiles that Service alone.
func (c *Compiler) Advance(state *store.Snapshot, changes []*store.Change) *table.Update {
	c.state = state
	u := newUpdate()
	for _, change := range changes {
		if c.routes.dependOn(change) {
			old := c.routes
			c.routes = compileRoutes(state, old, c.log)
			u = c.routesSince(old)
			break
		}
	}
	services := map[store.Key]bool{}
	for _, change := range changes {
		for _, obj := range []store.Object{change.Old, change.New} {
			switch obj := obj.(type) {
			case *corev1.Service:
				services[change.Key] = true
			case *discoveryv1.EndpointSlice:
				services[kinds.Services.Key(obj.Namespace, obj.Labels[discoveryv1.LabelServiceName])] = true
			case *corev1.Namespace:
				u.Namespaces[obj.Name] = nil
				if change.New != nil {
					u.Namespaces[obj.Name] = &struct{}{}
				}
			}
		}
	}
	for service := range services {
		u.Services[service.Name+"."+service.Namespace] = compileService(state, service)
		for key, b := range c.routes.backends[service] {
			u.Backends[key] = b.compile(state)
		}
	}
	return u
}

func (r *routes) dependOn(c *store.Change) bool {
	switch c.Object().(type) {
	case *networkingv1.Ingress, *networkingv1.IngressClass:
		return true
	case *corev1.ConfigMap:
		return objects.IsOrderRecord(c.Key.Namespace, c.Key.Name)
	}
	return r.read[c.Key] || c.Key.Resource == gateway.Gateways || r.gateways && gateway.DependsOn(c)
}

func newUpdate() *table.Update {
	return &table.Update{
		Backends: map[string]*table.Backend{}, Services: map[string]*table.Service{}, Namespaces: map[string]*struct{}{},
	}
}

// routesSince returns the hosts, sites, certificates, filters and backends in which the current routes differ from old.
func (c *Compiler) routesSince(old *routes) *table.Update {
	u := newUpdate()
	u.Hosts, u.Certificates = difference(old.hosts, c.routes.hosts), difference(old.certificates, c.routes.certificates)
	u.Sites, u.Filters = difference(old.sites, c.routes.sites), difference(old.filters, c.routes.filters)
	for service, backends := range old.backends {
		for key := range backends {
			if _, kept := c.routes.backends[service][key]; !kept {
				u.Backends[key] = nil
			}
		}
	}
	for service, backends := range c.routes.backends {
		for key, b := range backends {
			if _, known := old.backends[service][key]; !known {
				u.Backends[key] = b.compile(c.state)
			}
		}
	}
	return u
}

func difference[K comparable, T any](from, to map[K]*T) map[K]*T {
	changed := map[K]*T{}
	for key := range from {
		if to[key] == nil {
			changed[key] = nil
		}
	}
	for key, value := range to {
		if !reflect.DeepEqual(from[key], value) {
			changed[key] = value
		}
	}
	return changed
}
