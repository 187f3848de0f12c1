package gateway

import (
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// The Gateway API's resources. Each is also the name of its definition.
const (
	Classes      = "gatewayclasses." + gatewayv1.GroupName
	Gateways     = "gateways." + gatewayv1.GroupName
	ListenerSets = "listenersets." + gatewayv1.GroupName
	HTTPRoutes   = "httproutes." + gatewayv1.GroupName
	GRPCRoutes   = "grpcroutes." + gatewayv1.GroupName
	grants       = "referencegrants." + gatewayv1.GroupName
	tlsPolicies  = "backendtlspolicies." + gatewayv1.GroupName
)

const (
	gatewayKind = "Gateway"
	setKind     = "ListenerSet"
	httpKind    = "HTTPRoute"
	grpcKind    = "GRPCRoute"
)

// Resources returns those of the Gateway API that Resolve reads.
func Resources() []string {
	return []string{Classes, Gateways, ListenerSets, HTTPRoutes, GRPCRoutes, grants, tlsPolicies}
}

// InUse reports whether there is any Gateway.
func InUse(state store.Reader) bool {
	for range state.List(Gateways, "") {
		return true
	}
	return false
}

type body[Spec, Status any] struct {
	Spec   Spec   `json:"spec"`
	Status Status `json:"status"`
}

// Stored is a custom resource with its parts parsed. They must not be edited.
type Stored[Spec, Status any] struct {
	*kinds.Packed
	Spec   *Spec
	Status *Status
}

// list returns a resource's objects, oldest first. It leaves out any that only a definition of another shape would admit.
func list[Spec, Status any](state store.Reader, resource, namespace string) (all []Stored[Spec, Status]) {
	for obj := range state.List(resource, namespace) {
		packed := obj.(*kinds.Packed)
		if b := kinds.Body[body[Spec, Status]](packed); b != nil {
			all = append(all, Stored[Spec, Status]{packed, &b.Spec, &b.Status})
		}
	}
	slices.SortStableFunc(all, func(a, b Stored[Spec, Status]) int { return byAge(a.Packed, b.Packed) })
	return all
}

func byAge(a, b *kinds.Packed) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) }

// A reference names an object, with the defaults filled in.
type reference struct {
	schema.GroupKind
	namespace, name string
}

// refer reads a reference of from's. The kind and the group default to those of usual.
func refer(from *kinds.Packed, usual schema.GroupKind, group *gatewayv1.Group, kind *gatewayv1.Kind,
	namespace *gatewayv1.Namespace, name gatewayv1.ObjectName,
) reference {
	return reference{
		schema.GroupKind{Group: text(group, usual.Group), Kind: text(kind, usual.Kind)}, text(namespace, from.Namespace), string(name),
	}
}

func referenceTo(obj *kinds.Packed) reference {
	return reference{ownKind(obj.Kind), obj.Namespace, obj.Name}
}

func (r reference) String() string { return r.Kind + " " + r.namespace + "/" + r.name }

func ownKind(kind string) schema.GroupKind {
	return schema.GroupKind{Group: gatewayv1.GroupName, Kind: kind}
}

func text[T ~string](value *T, otherwise string) string {
	if value == nil {
		return otherwise
	}
	return string(*value)
}

// permitted reports whether an object may use another: in its own namespace, or as a ReferenceGrant of the other's says.
func permitted(state store.Reader, from *kinds.Packed, to reference) bool {
	if to.namespace == from.Namespace {
		return true
	}
	source := gatewayv1.ReferenceGrantFrom{
		Group: gatewayv1.GroupName, Kind: gatewayv1.Kind(from.Kind), Namespace: gatewayv1.Namespace(from.Namespace),
	}
	covers := func(t gatewayv1.ReferenceGrantTo) bool {
		return string(t.Group) == to.Group && string(t.Kind) == to.Kind && text(t.Name, to.name) == to.name
	}
	for _, grant := range list[gatewayv1.ReferenceGrantSpec, struct{}](state, grants, to.namespace) {
		if slices.Contains(grant.Spec.From, source) && slices.ContainsFunc(grant.Spec.To, covers) {
			return true
		}
	}
	return false
}
