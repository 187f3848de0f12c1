package server

import (
	"crypto/x509"
	"maps"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/controller/disruption"
	"github.com/wherry-k8s/wherry/internal/registry"
)

func (p *Plane) newAPI() *api.Server {
	trusted := x509.NewCertPool()
	trusted.AddCert(p.Authority.Certificate())
	for _, ca := range p.cfg.ClientCAs {
		trusted.AddCert(ca)
	}
	routes := p.Images.Routes()
	maps.Copy(routes, p.Hub.Routes())
	maps.Copy(routes, p.backupRoutes())
	if p.recorder != nil {
		maps.Copy(routes, p.recorder.Routes())
	}
	return api.New(api.Config{
		Registry: p.Registry, Tokens: p.Tokens, ClientCAs: trusted, Authorize: nodeauth.Authorize,
		Endpoints: p.endpoints(), Routes: routes, Divert: p.Hub.Kubelet, Collector: p.Hub.Traffic(), Log: p.cfg.Log,
		Intercept: p.cfg.Intercept, Unserved: p.cfg.Unserved, Extensions: p.extensions.Extensions,
	})
}

// endpoints returns the acting subresources, and the metrics API if that is on.
func (p *Plane) endpoints() []api.Endpoint {
	catalog := p.Registry.Catalog
	bindings := api.ActingEndpoint(catalog, registry.Binding())
	bindings.Name, bindings.SingularName = "bindings", "binding" // the older path to pods/binding
	endpoints := []api.Endpoint{
		bindings,
		api.ActingEndpoint(catalog, registry.Binding()),
		api.ActingEndpoint(catalog, disruption.Eviction()),
		api.ActingEndpoint(catalog, p.Tokens.TokenRequest()),
	}
	endpoints = append(endpoints, p.Hub.Streams()...)
	endpoints = append(endpoints, p.Hub.Proxies()...)
	if p.cfg.Metrics {
		endpoints = append(endpoints, p.Hub.Metrics()...)
	}
	return endpoints
}
