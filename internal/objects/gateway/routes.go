package gateway

import (
	"cmp"
	"slices"

	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// Route is an HTTPRoute or a GRPCRoute.
type Route struct {
	*kinds.Packed
	Status *gatewayv1.RouteStatus
	// Parents are those of its references that name what is Wherry's. Without any, the rest is empty.
	Parents []Parent
	Rules   []*Rule
	// Unresolved is the first of its references that is bad, and Invalid the first rule that cannot be served.
	Unresolved, Invalid *Fault

	refs      []gatewayv1.ParentReference
	hostnames []gatewayv1.Hostname
	readRules func(*Route) []*Rule
}

// Parent is what a route asks to attach to.
type Parent struct {
	Ref     gatewayv1.ParentReference
	Refused *Fault
}

// Attachment is a route on a listener.
type Attachment struct {
	*Route
	// Hosts are the names that the two have in common.
	Hosts []string
}

// A parent is a Gateway or a set.
type parent struct {
	refused   *Fault
	listeners []*Listener
}

func (r *resolver) resolveRoutes() {
	for _, s := range list[gatewayv1.HTTPRouteSpec, gatewayv1.RouteStatus](r.state, HTTPRoutes, "") {
		r.Routes = append(r.Routes, &Route{
			Packed: s.Packed, Status: s.Status, refs: s.Spec.ParentRefs, hostnames: s.Spec.Hostnames,
			readRules: func(route *Route) []*Rule { return readRules(r, route, s.Spec.Rules, (*ruleReader).readHTTP) },
		})
	}
	for _, s := range list[gatewayv1.GRPCRouteSpec, gatewayv1.RouteStatus](r.state, GRPCRoutes, "") {
		r.Routes = append(r.Routes, &Route{
			Packed: s.Packed, Status: s.Status, refs: s.Spec.ParentRefs, hostnames: s.Spec.Hostnames,
			readRules: func(route *Route) []*Rule { return readRules(r, route, s.Spec.Rules, (*ruleReader).readGRPC) },
		})
	}
	slices.SortStableFunc(r.Routes, func(a, b *Route) int { return byAge(a.Packed, b.Packed) })
	for _, route := range r.Routes {
		for _, ref := range route.refs {
			to := refer(route.Packed, ownKind(gatewayKind), ref.Group, ref.Kind, ref.Namespace, ref.Name)
			if p, ours := r.parents[to]; ours {
				route.Parents = append(route.Parents, Parent{ref, r.attach(route, ref, to, p)})
			}
		}
		if len(route.Parents) > 0 {
			route.Rules = route.readRules(route)
		}
	}
}

// WhollyInvalid reports whether no rule of the route can be served. Its requests are still matched, and fail.
func (route *Route) WhollyInvalid() bool {
	return route.Invalid != nil && !slices.ContainsFunc(route.Rules, func(rule *Rule) bool { return !rule.invalid })
}

// attach adds a route to the listeners that a reference names and that take it. With none, it returns the fault of the nearest miss.
func (r *resolver) attach(route *Route, ref gatewayv1.ParentReference, to reference, p parent) *Fault {
	if p.refused != nil {
		return fault(gatewayv1.RouteReasonNoMatchingParent, "%s is not accepted: %s", to, p.refused.Message)
	}
	named := slices.DeleteFunc(slices.Clone(p.listeners), func(l *Listener) bool { return !objects.NamesListener(ref, l.Listener) })
	if len(named) == 0 {
		return fault(gatewayv1.RouteReasonNoMatchingParent, "%s has no listener with the sectionName and port that the route names", to)
	}
	allowing := slices.DeleteFunc(named, func(l *Listener) bool {
		allowed := ptr.Deref(ptr.Deref(l.AllowedRoutes, gatewayv1.AllowedRoutes{}).Namespaces, gatewayv1.RouteNamespaces{})
		from := text(allowed.From, string(gatewayv1.NamespacesFromSame))
		return !l.takes(route.Kind) || !admits(r.state, from, allowed.Selector, l.Owner.Namespace, route.Namespace)
	})
	if len(allowing) == 0 {
		return fault(gatewayv1.RouteReasonNotAllowedByListeners, "The allowedRoutes of %s admit no %s of namespace %s",
			to, route.Kind, route.Namespace)
	}
	attached := false
	miss := fault(gatewayv1.RouteReasonNoMatchingListenerHostname, "No listener of %s has a hostname that matches the route's", to)
	for _, l := range allowing {
		hosts := slices.DeleteFunc(objects.CommonHosts(l.Host(), route.hostnames), func(host string) bool {
			kept := r.keptFrom(route, l, host)
			miss = cmp.Or(kept, miss)
			return kept != nil
		})
		attached = attached || len(hosts) > 0
		if again := len(l.Routes) > 0 && l.Routes[len(l.Routes)-1].Route == route; len(hosts) > 0 && !again {
			l.Routes = append(l.Routes, Attachment{route, hosts})
		}
	}
	if attached {
		return nil
	}
	return miss
}

// keptFrom says if a host is exclusive to a namespace that is neither the route's nor its listener's.
// A route has no place in a host's queue, so only one that was never edited can show that it came first.
func (r *resolver) keptFrom(route *Route, l *Listener, host string) *Fault {
	holder := r.survey.Holder(host)
	switch {
	case holder == nil, host == l.Host(), holder.Namespace == route.Namespace, holder.Namespace == l.Owner.Namespace:
		return nil
	case route.Generation <= 1 && route.CreationTimestamp.Before(&holder.CreationTimestamp):
		return nil
	}
	return fault(gatewayv1.RouteReasonNotAllowedByListeners, "The %s", holder.Exclusion(host))
}
