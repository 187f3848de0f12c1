// Package gateway decides what the Gateway API's objects come to: which are accepted, which routes
// attach to which listeners, and what their references resolve to. It is pure. The controller writes
// statuses from its result, and each node compiles its table from the same, so the two cannot disagree.
//
// All Gateways share the nodes' addresses. Each also has an address of its own, that of a
// Service, because two with the same port and hostname cannot be told apart otherwise.
package gateway

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A Fault is why a condition does not hold. Its reason is one that the Gateway API specifies.
type Fault struct{ Reason, Message string }

func fault[Reason ~string](reason Reason, format string, args ...any) *Fault {
	return &Fault{string(reason), fmt.Sprintf(format, args...)}
}

// Result has the classes and Gateways that are Wherry's, and every route, each oldest first.
type Result struct {
	Classes  []*Class
	Gateways []*Gateway
	Routes   []*Route
	// Read has the Secrets and Services that were looked for.
	Read map[store.Key]bool
}

// Class is a GatewayClass that names Wherry's controller.
type Class struct {
	Stored[gatewayv1.GatewayClassSpec, gatewayv1.GatewayClassStatus]
	Refused *Fault
}

// Gateway is one of such a class.
type Gateway struct {
	Stored[gatewayv1.GatewaySpec, gatewayv1.GatewayStatus]
	Refused   *Fault
	Listeners []*Listener
	Sets      []*Set
	// Address is its own, once it has its Service.
	Address netip.Addr
}

// Set is a ListenerSet that names such a Gateway.
type Set struct {
	Stored[gatewayv1.ListenerSetSpec, gatewayv1.ListenerSetStatus]
	Refused   *Fault
	Listeners []*Listener
}

// AllListeners returns the Gateway's own, and then those of the sets that it admits.
func (g *Gateway) AllListeners() []*Listener {
	all := slices.Clone(g.Listeners)
	for _, set := range g.Sets {
		if set.Refused == nil {
			all = append(all, set.Listeners...)
		}
	}
	return all
}

// ServiceName returns the name of the Service that gives a Gateway its own address.
func ServiceName(gateway string) string {
	if name := gateway + "-wherry"; validation.IsDNS1035Label(name) == nil {
		return name
	}
	return fmt.Sprintf("gateway-%.8x", sha256.Sum256([]byte(gateway)))
}

type resolver struct {
	*Result
	state  store.Reader
	survey *hosts.Survey
	ports  lookup.PortHolders
	// protocols has that of each port in use, and first has the listener that came first to each port and hostname.
	protocols map[int32]gatewayv1.ProtocolType
	first     map[endpoint]*Listener
	parents   map[reference]parent
}

// Resolve reads a state.
func Resolve(state store.Reader) *Result {
	r := &resolver{Result: read(state), state: state, parents: map[reference]parent{}}
	if len(r.Gateways) > 0 {
		r.survey, r.ports = SurveyExclusive(state), heldPorts(state)
		r.protocols = map[int32]gatewayv1.ProtocolType{80: gatewayv1.HTTPProtocolType, 443: gatewayv1.HTTPSProtocolType}
		r.first = map[endpoint]*Listener{}
	}
	for _, g := range r.Gateways {
		r.resolveListeners(g)
		if svc := r.service(g.Namespace, ServiceName(g.Name)); svc != nil && metav1.IsControlledBy(svc, g) {
			g.Address, _ = netip.ParseAddr(svc.Spec.ClusterIP) // It was made with one.
		}
	}
	r.resolveRoutes()
	return r.Result
}

func (r *resolver) service(namespace, name string) *corev1.Service {
	r.Read[kinds.Services.Key(namespace, name)] = true
	return kinds.Services.Get(r.state, namespace, name)
}

// read finds what is Wherry's, with its listeners as they are written.
func read(state store.Reader) *Result {
	r := &Result{Read: map[store.Key]bool{}}
	classes := map[gatewayv1.ObjectName]*Class{}
	for _, stored := range list[gatewayv1.GatewayClassSpec, gatewayv1.GatewayClassStatus](state, Classes, "") {
		if stored.Spec.ControllerName != names.GatewayController {
			continue
		}
		class := &Class{Stored: stored}
		if stored.Spec.ParametersRef != nil {
			class.Refused = fault(gatewayv1.GatewayClassReasonInvalidParameters, "Wherry takes no parameters: remove spec.parametersRef")
		}
		r.Classes, classes[gatewayv1.ObjectName(class.Name)] = append(r.Classes, class), class
	}
	gateways := map[reference]*Gateway{}
	for _, stored := range list[gatewayv1.GatewaySpec, gatewayv1.GatewayStatus](state, Gateways, "") {
		if class := classes[stored.Spec.GatewayClassName]; class != nil {
			g := &Gateway{Stored: stored, Refused: checkGateway(stored.Spec, class)}
			for _, l := range g.Spec.Listeners {
				g.Listeners = append(g.Listeners, &Listener{Listener: l, Gateway: g, Owner: g.Packed})
			}
			r.Gateways, gateways[referenceTo(g.Packed)] = append(r.Gateways, g), g
		}
	}
	for _, stored := range list[gatewayv1.ListenerSetSpec, gatewayv1.ListenerSetStatus](state, ListenerSets, "") {
		to := stored.Spec.ParentRef
		if g := gateways[refer(stored.Packed, ownKind(gatewayKind), to.Group, to.Kind, to.Namespace, to.Name)]; g != nil {
			set := &Set{Stored: stored, Refused: checkSet(state, g, stored.Namespace)}
			for _, l := range set.Spec.Listeners {
				set.Listeners = append(set.Listeners, &Listener{Listener: gatewayv1.Listener(l), Gateway: g, Owner: set.Packed})
			}
			g.Sets = append(g.Sets, set)
		}
	}
	return r
}

func checkGateway(spec *gatewayv1.GatewaySpec, class *Class) *Fault {
	isFixed := func(a gatewayv1.GatewaySpecAddress) bool {
		return a.Value != "" || text(a.Type, string(gatewayv1.IPAddressType)) != string(gatewayv1.IPAddressType)
	}
	switch {
	case class.Refused != nil:
		return fault(gatewayv1.GatewayReasonInvalidParameters, "GatewayClass %s is not accepted: %s", class.Name, class.Refused.Message)
	case spec.Infrastructure != nil && spec.Infrastructure.ParametersRef != nil:
		return fault(gatewayv1.GatewayReasonInvalidParameters, "Wherry takes no parameters: remove spec.infrastructure.parametersRef")
	case slices.ContainsFunc(spec.Addresses, isFixed):
		return fault(gatewayv1.GatewayReasonUnsupportedAddress,
			"A Gateway has the nodes' addresses, and cannot choose: remove spec.addresses")
	}
	return nil
}

func checkSet(state store.Reader, g *Gateway, namespace string) *Fault {
	var allowed gatewayv1.ListenerNamespaces
	if a := g.Spec.AllowedListeners; a != nil && a.Namespaces != nil {
		allowed = *a.Namespaces
	}
	switch {
	case !admits(state, text(allowed.From, string(gatewayv1.NamespacesFromNone)), allowed.Selector, g.Namespace, namespace):
		return fault(gatewayv1.ListenerSetReasonNotAllowed, "The allowedListeners of %s do not admit namespace %s",
			referenceTo(g.Packed), namespace)
	case g.Refused != nil:
		return fault(gatewayv1.ListenerSetReasonParentNotAccepted, "%s is not accepted: %s", referenceTo(g.Packed), g.Refused.Message)
	}
	return nil
}

// admits reports whether an object of the namespace own takes what comes from another.
func admits(state store.Reader, from string, selector *metav1.LabelSelector, own, other string) bool {
	switch gatewayv1.FromNamespaces(from) {
	case gatewayv1.NamespacesFromAll:
		return true
	case gatewayv1.NamespacesFromSame:
		return own == other
	case gatewayv1.NamespacesFromSelector:
		parsed, err := metav1.LabelSelectorAsSelector(selector)
		ns := kinds.Namespaces.Get(state, "", other)
		return err == nil && ns != nil && parsed.Matches(labels.Set(ns.Labels))
	default:
		return false
	}
}

// DependsOn reports whether a change may give another result, unless it is to an object in Read.
func DependsOn(c *store.Change) bool {
	switch c.Key.Resource {
	case kinds.Ingresses.Resource(), kinds.IngressClasses.Resource(), kinds.Namespaces.Resource():
		return true
	case kinds.Services.Resource():
		old, _ := c.Old.(*corev1.Service)
		svc, _ := c.New.(*corev1.Service)
		return holdsPorts(old) || holdsPorts(svc) || c.Key.Name == lookup.APIService
	case kinds.EndpointSlices.Resource():
		return c.Key.Namespace == metav1.NamespaceDefault && c.Object().GetLabels()[discoveryv1.LabelServiceName] == lookup.APIService
	}
	return slices.Contains(Resources(), c.Key.Resource)
}
