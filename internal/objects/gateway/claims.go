package gateway

import (
	"iter"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/store"
)

// StandIn returns an Ingress that names the same hosts and certificates as a Gateway or a ListenerSet, and has its
// metadata and kind. So the rules for whose a host is, and for automatic HTTPS, are written for Ingresses alone.
func StandIn(owner *kinds.Packed) *networkingv1.Ingress {
	in := objects.ListenersAsIngress(&owner.ObjectMeta, listenersOf(owner))
	in.TypeMeta = owner.TypeMeta
	return in
}

// StandsFor returns the kind that an Ingress stands in for, which is empty for a real one.
func StandsFor(in *networkingv1.Ingress) string {
	if in.Kind == gatewayKind || in.Kind == setKind {
		return in.Kind
	}
	return ""
}

func listenersOf(owner *kinds.Packed) (all []gatewayv1.Listener) {
	if owner.Kind == gatewayKind {
		if b := kinds.Body[body[gatewayv1.GatewaySpec, gatewayv1.GatewayStatus]](owner); b != nil {
			all = b.Spec.Listeners
		}
	} else if b := kinds.Body[body[gatewayv1.ListenerSetSpec, gatewayv1.ListenerSetStatus]](owner); b != nil {
		for _, l := range b.Spec.Listeners {
			all = append(all, gatewayv1.Listener(l))
		}
	}
	return all
}

// StandIns yields each of Wherry's Gateways, and each set that one admits, with its stand-in.
func StandIns(state store.Reader) iter.Seq2[*kinds.Packed, *networkingv1.Ingress] {
	return func(yield func(*kinds.Packed, *networkingv1.Ingress) bool) {
		if !InUse(state) {
			return
		}
		for _, g := range read(state).Gateways {
			owners := []*kinds.Packed{g.Packed}
			for _, set := range g.Sets {
				if set.Refused == nil {
					owners = append(owners, set.Packed)
				}
			}
			for _, owner := range owners {
				in := StandIn(owner)
				for _, a := range g.Status.Addresses {
					in.Status.LoadBalancer.Ingress = append(in.Status.LoadBalancer.Ingress,
						networkingv1.IngressLoadBalancerIngress{IP: a.Value})
				}
				if !yield(owner, in) {
					return
				}
			}
		}
	}
}

// Claimants returns all that can claim a host: the Ingresses, and then the stand-ins.
func Claimants(state store.Reader) []*networkingv1.Ingress {
	all := slices.Collect(kinds.Ingresses.List(state, ""))
	for _, in := range StandIns(state) {
		all = append(all, in)
	}
	return all
}

// SurveyExclusive surveys the claimants. It is empty unless some host is exclusive.
func SurveyExclusive(state store.Reader) *hosts.Survey {
	all := Claimants(state)
	if !slices.ContainsFunc(all, hosts.Exclusive) {
		all = nil
	}
	return hosts.New(slices.Values(all), slices.Collect(kinds.IngressClasses.List(state, "")))
}

// Serves reports whether a Gateway or a ListenerSet, which need not be stored, is for one of Wherry's classes.
func Serves(state store.Reader, owner *kinds.Packed) bool {
	r := read(state)
	if owner.Kind == gatewayKind {
		b := kinds.Body[body[gatewayv1.GatewaySpec, gatewayv1.GatewayStatus]](owner)
		return b != nil && slices.ContainsFunc(r.Classes, func(c *Class) bool { return c.Name == string(b.Spec.GatewayClassName) })
	}
	b := kinds.Body[body[gatewayv1.ListenerSetSpec, gatewayv1.ListenerSetStatus]](owner)
	return b != nil && slices.ContainsFunc(r.Gateways, func(g *Gateway) bool {
		return g.Name == string(b.Spec.ParentRef.Name) && g.Namespace == text(b.Spec.ParentRef.Namespace, owner.Namespace)
	})
}
