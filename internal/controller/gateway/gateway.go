// Package gateway keeps the statuses of the Gateway API's objects, the GatewayClass wherry, and each Gateway's Service.
//
// Gateways compete for ports and hosts, and routes cross namespaces, so one key plans them all.
package gateway

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/loadbalancer"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
)

const definitions = "customresourcedefinitions.apiextensions.k8s.io"

// New returns the controller.
func New() controller.Controller {
	all := store.Key{Resource: "gateways.wherry", Name: "all"}
	c := controller.Controller{Name: "gateway", Plan: Plan, Effort: 20}
	when := func(resource string, matters func(controller.Waker, *store.Change) bool) {
		c.Watches = append(c.Watches, controller.Watch{Resource: resource, Wake: func(w controller.Waker, change *store.Change) {
			if matters(w, change) {
				w.Add(all)
			}
		}})
	}
	when(definitions, func(_ controller.Waker, c *store.Change) bool { return c.Key.Name == gateway.Classes })
	for _, resource := range gateway.Resources() {
		when(resource, func(controller.Waker, *store.Change) bool { return true })
	}
	for _, resource := range []string{kinds.Services.Resource(), kinds.Secrets.Resource()} {
		when(resource, func(w controller.Waker, _ *store.Change) bool { return gateway.InUse(w) })
	}
	for _, resource := range []string{
		kinds.Ingresses.Resource(), kinds.IngressClasses.Resource(), kinds.Namespaces.Resource(), kinds.EndpointSlices.Resource(),
	} {
		when(resource, func(w controller.Waker, c *store.Change) bool { return gateway.DependsOn(c) && gateway.InUse(w) })
	}
	c.Watches = append(c.Watches, controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
		if loadbalancer.AddressOf(old) != loadbalancer.AddressOf(node) && gateway.InUse(w) {
			w.Add(all)
		}
	}))
	return c
}

type planner struct {
	controller.State
	actions []controller.Action
}

// Plan writes the statuses that are not true.
func Plan(state controller.State, _ store.Key) []controller.Action {
	p, result := &planner{State: state}, gateway.Resolve(state)
	if definition := state.Get(store.Key{Resource: definitions, Name: gateway.Classes}); definition != nil {
		p.keepClass(definition)
		for _, class := range result.Classes {
			p.reportClass(class, definition.GetAnnotations()["gateway.networking.k8s.io/bundle-version"])
		}
	}
	p.keepServices(result.Gateways)
	nodes := loadbalancer.Addresses(state)
	for _, g := range result.Gateways {
		p.reportGateway(g, nodes)
	}
	for _, route := range result.Routes {
		p.reportRoute(route)
	}
	return p.actions
}

func (p *planner) keepClass(definition store.Object) {
	version := gatewayv1.SchemeGroupVersion.WithKind("GatewayClass")
	exists := p.Get(store.Key{Resource: gateway.Classes, Name: names.GatewayClass}) != nil
	if exists || definition.GetDeletionTimestamp() != nil || p.Catalog.ByGVK(version) == nil {
		return
	}
	class := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"controllerName": names.GatewayController}}}
	class.SetGroupVersionKind(version)
	class.SetName(names.GatewayClass)
	p.actions = append(p.actions, controller.Create(class))
}

// features are those whose conformance tests pass, sorted as the Gateway API asks.
const features = `GRPCRoute GRPCRouteNamedRouteRule Gateway GatewayAddressEmpty GatewayHTTPListenerIsolation
	GatewayHTTPSListenerDetectMisdirectedRequests GatewayInfrastructure GatewayPort8080 HTTPRoute
	HTTPRoute303RedirectStatusCode HTTPRoute307RedirectStatusCode HTTPRoute308RedirectStatusCode
	HTTPRouteBackendProtocolH2C HTTPRouteBackendProtocolWebSocket HTTPRouteBackendRequestHeaderModification
	HTTPRouteBackendTimeout HTTPRouteCORS HTTPRouteDestinationPortMatching HTTPRouteHostRewrite HTTPRouteMethodMatching
	HTTPRouteNamedRouteRule HTTPRouteParentRefPort HTTPRoutePathRedirect HTTPRoutePathRewrite HTTPRoutePortRedirect
	HTTPRouteQueryParamMatching HTTPRouteRequestMirror HTTPRouteRequestMultipleMirrors HTTPRouteRequestPercentageMirror
	HTTPRouteRequestTimeout HTTPRouteResponseHeaderModification HTTPRouteSchemeRedirect ListenerSet ReferenceGrant`

func (p *planner) reportClass(class *gateway.Class, bundle string) {
	var unknown *gateway.Fault
	if !strings.HasPrefix(bundle, "v1.6.") {
		unknown = &gateway.Fault{
			Reason:  string(gatewayv1.GatewayClassReasonUnsupportedVersion),
			Message: "The definitions are of version " + bundle + ". Wherry is tested with v1.6, and serves what it knows of these",
		}
	}
	c := p.conditionsOf(class, class.Status.Conditions)
	c.set(accepted, class.Refused)
	c.set(string(gatewayv1.GatewayClassConditionStatusSupportedVersion), unknown)
	status := gatewayv1.GatewayClassStatus{Conditions: c.all}
	for name := range strings.FieldsSeq(features) {
		status.SupportedFeatures = append(status.SupportedFeatures, gatewayv1.SupportedFeature{Name: gatewayv1.FeatureName(name)})
	}
	p.write(class.Packed, class.Status, &status)
}
