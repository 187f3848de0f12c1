package server

import (
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/admission/webhook"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/server/aggregated"
)

// followExtensions keeps up with the servers of aggregated APIs.
func (p *Plane) followExtensions() *aggregated.Servers {
	cfg := aggregated.Config{
		Store: p.Store, Authority: p.frontProxy, Resolve: p.resolveService, Log: p.cfg.Log,
		Reserved: func(gv schema.GroupVersion) bool {
			builtIn := func(k *kinds.Kind) bool { return !k.Custom() && k.GroupVersion == gv }
			return gv == authenticationv1.SchemeGroupVersion || gv == authorizationv1.SchemeGroupVersion ||
				slices.ContainsFunc(p.Registry.Catalog.All(), builtIn)
		},
	}
	if p.cfg.Metrics {
		cfg.Fallback = metricsv1beta1.SchemeGroupVersion
	}
	return aggregated.Follow(p.life, cfg)
}

// resolveService is for webhooks and extension servers, which nothing calls before the hub is made.
func (p *Plane) resolveService(namespace, name string, port int32) (string, webhook.Dial, error) {
	return p.Hub.ResolveService(namespace, name, port)
}

// authentication returns the ConfigMap for programs that guard their own endpoints with the cluster's credentials.
func (p *Plane) authentication() *corev1.ConfigMap {
	if p.Authority == nil { // Only the controllers' names are wanted.
		return aggregated.Authentication(nil, nil)
	}
	return aggregated.Authentication(p.Authority.Cert, p.frontProxy.Cert)
}
