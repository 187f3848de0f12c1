package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A route is an HTTPRoute, or a GRPCRoute in the fields that the two share.
type route gatewayv1.HTTPRoute

// A listening is a Gateway, or a ListenerSet in the fields that the two share.
type listening gatewayv1.Gateway

func asRoute(obj *object) *route {
	if obj.GetKind() == "GRPCRoute" {
		obj = obj.DeepCopy()
		for _, rule := range itemsAt(obj.Object, "spec", "rules") {
			delete(rule, "matches") // They have another shape.
		}
	}
	return as[route](obj)
}

func gatewayKind(name string) kind {
	k := builtin(gatewayv1.GroupName, name)
	k.Name = strings.ToLower(name) + "s"
	return k
}

func (k kind) isRoute() bool {
	return k.is(gatewayv1.GroupName, "HTTPRoute") || k.is(gatewayv1.GroupName, "GRPCRoute")
}

func (k kind) hasListeners() bool {
	return k.is(gatewayv1.GroupName, "Gateway") || k.is(gatewayv1.GroupName, "ListenerSet")
}

// gatewayRemedies go by the reason of a condition.
var gatewayRemedies = map[string]string{
	"NoMatchingParent":           "correct the route's parentRefs",
	"NotAllowedByListeners":      "widen the listener's allowedRoutes, or move the route to a namespace that may have the host",
	"NoMatchingListenerHostname": "give the route a hostname that the listener's covers",
	"RefNotPermitted":            "create a ReferenceGrant in that namespace",
	"BackendNotFound":            "create the Service, or name one of its own ports, and not the pod's",
	"InvalidCertificateRef":      "create it with `kubectl create secret tls`, or have it issued with the annotation " + names.TLS,
	"PortUnavailable":            "choose another port, or free that one",
	"ProtocolConflict":           "choose another port",
	"HostnameConflict":           "choose another hostname, or attach the routes to the listener that has this one",
	"NotAllowed":                 "widen the Gateway's allowedListeners",
	"AddressNotAssigned":         noAddressRemedy,
	"Pending":                    "check that its gatewayClassName is one of `kubectl get gatewayclasses`, such as " + names.GatewayClass,
}

// unmet returns the first of some conditions that is there and is not true, or nil.
func unmet(prefix string, conditions []metav1.Condition, types ...string) *Obstacle {
	for _, name := range types {
		if c := meta.FindStatusCondition(conditions, name); c != nil && c.Status != metav1.ConditionTrue {
			return obstacleOf(prefix, c)
		}
	}
	return nil
}

func obstacleOf(prefix string, c *metav1.Condition) *Obstacle {
	return &Obstacle{
		Reason: c.Reason, Cause: prefix + cmp.Or(c.Message, c.Reason),
		Remedy: cmp.Or(gatewayRemedies[c.Reason], "change it to what its controller supports"),
	}
}

// whyListening judges a Gateway or a ListenerSet by its status, whichever controller wrote that.
func (c *Client) whyListening(ctx context.Context, g *listening) (string, *Obstacle, error) {
	every := func(gatewayv1.Listener) bool { return true }
	if o := cmp.Or(c.whyListeners(ctx, g, every), unmet("", g.Status.Conditions, "Accepted", "Programmed")); o != nil {
		return "it is not served as it asks", o, nil
	}
	var routes int
	for _, l := range g.Status.Listeners {
		routes += int(l.AttachedRoutes)
	}
	summary := fmt.Sprintf("it has %s, with %s attached",
		terminal.Count(len(g.Status.Listeners), "listener"), terminal.Count(routes, "route"))
	for _, l := range g.Status.Listeners {
		if o := unmet("", l.Conditions, names.Published); o != nil {
			return fmt.Sprintf("%s; listener %s is not wholly published: %s", summary, l.Name, o.Cause), nil, nil
		}
	}
	return summary, nil, nil
}

// whyListeners returns the first fault of some listeners. That of an automatic certificate says more than that its Secret is missing.
func (c *Client) whyListeners(ctx context.Context, g *listening, wanted func(gatewayv1.Listener) bool) *Obstacle {
	listeners := slices.DeleteFunc(slices.Clone(g.Spec.Listeners), func(l gatewayv1.Listener) bool { return !wanted(l) })
	fault := func(types ...string) (first *Obstacle) {
		for _, s := range g.Status.Listeners {
			if slices.ContainsFunc(listeners, func(l gatewayv1.Listener) bool { return l.Name == s.Name }) {
				first = cmp.Or(first, unmet(fmt.Sprintf("listener %s: ", s.Name), s.Conditions, types...))
			}
		}
		return first
	}
	if o := fault("Accepted"); o != nil || !meta.IsStatusConditionTrue(g.Status.Conditions, "Accepted") {
		return cmp.Or(o, fault("ResolvedRefs"))
	}
	in := objects.ListenersAsIngress(&g.ObjectMeta, listeners)
	in.Spec.Rules = nil
	return cmp.Or(c.whyNoHTTPS(ctx, in), fault("ResolvedRefs", "Programmed"))
}

// whyRoute returns the first thing that keeps a route from being served by one of its parents.
func (c *Client) whyRoute(ctx context.Context, r *route) (string, *Obstacle, error) {
	if len(r.Spec.ParentRefs) == 0 {
		return "it is not attached", &Obstacle{Reason: "NoParent", Cause: "it names no Gateway", Remedy: "add one to spec.parentRefs"}, nil
	}
	ours := false
	for _, to := range r.Spec.ParentRefs {
		i := slices.IndexFunc(r.Status.Parents, func(p gatewayv1.RouteParentStatus) bool { return sameParent(p.ParentRef, to) })
		if i < 0 {
			return "it is not attached", c.whyNoParentStatus(ctx, r.parent(to)), nil
		}
		status := r.Status.Parents[i]
		ours = ours || status.ControllerName == names.GatewayController
		if o := unmet("", status.Conditions, "Accepted"); o != nil {
			return "it is not attached to " + r.parent(to).String(), o, nil
		}
		if o := unmet("", status.Conditions, "ResolvedRefs"); o != nil {
			return "a reference is not resolved", o, nil
		}
		if partly := meta.FindStatusCondition(status.Conditions, "PartiallyInvalid"); partly != nil {
			return "a rule is not served", obstacleOf("", partly), nil
		}
		// The user need not be allowed to see the parent.
		if obj, err := c.get(ctx, r.parent(to)); err == nil {
			g := as[listening](obj)
			if o := c.whyListeners(ctx, g, func(l gatewayv1.Listener) bool { return len(r.hostsOn(to, l)) > 0 }); o != nil {
				o.Cause = fmt.Sprintf("%s: %s", r.parent(to), o.Cause)
				return "a listener cannot serve it", o, nil
			}
		}
	}
	var unjudged *Obstacle
	backends := r.backends()
	for _, b := range backends {
		port := networkingv1.ServiceBackendPort{Number: ptr.Deref(b.Port, 0)}
		o, err := c.whyBackend(ctx, r.namespaceOf(b.Namespace), &networkingv1.IngressServiceBackend{Name: string(b.Name), Port: port}, ours)
		if o.known() || err != nil && !apierrors.IsForbidden(err) {
			return "a backend cannot serve", o, err
		}
		unjudged = cmp.Or(unjudged, o)
	}
	return "it is attached, and has " + terminal.Count(len(backends), "backend"), unjudged, nil
}

// whyNoParentStatus explains a reference that no controller has answered.
func (c *Client) whyNoParentStatus(ctx context.Context, parent ref) *Obstacle {
	obj, err := c.get(ctx, parent)
	if apierrors.IsNotFound(err) {
		return &Obstacle{
			Reason: "NoParent", Cause: fmt.Sprintf("%s does not exist in namespace %s", parent, parent.namespace),
			Remedy: "create it, or correct the name or the namespace in parentRefs",
		}
	}
	o := &Obstacle{
		Reason: "NoController", Cause: "no controller has taken it up for " + parent.String(), Remedy: gatewayRemedies["Pending"],
	}
	if err == nil && parent.kind.Kind == "Gateway" {
		o.Cause += fmt.Sprintf(", whose class is %q", as[listening](obj).Spec.GatewayClassName)
	}
	return o
}

func sameParent(a, b gatewayv1.ParentReference) bool {
	// Some controllers fill in the route's own namespace.
	sameNamespace := a.Namespace == nil || b.Namespace == nil || *a.Namespace == *b.Namespace
	sameListeners := ptr.Equal(a.SectionName, b.SectionName) && ptr.Equal(a.Port, b.Port)
	return a.Name == b.Name && ptr.Equal(a.Kind, b.Kind) && sameNamespace && sameListeners
}

func (r *route) namespaceOf(named *gatewayv1.Namespace) string {
	return cmp.Or(string(ptr.Deref(named, "")), r.Namespace)
}

func (r *route) parent(to gatewayv1.ParentReference) ref {
	return ref{gatewayKind(string(ptr.Deref(to.Kind, "Gateway"))), r.namespaceOf(to.Namespace), string(to.Name)}
}

// hostsOn returns the names for which a reference asks a listener to serve the route.
func (r *route) hostsOn(to gatewayv1.ParentReference, l gatewayv1.Listener) []string {
	if !objects.NamesListener(to, l) {
		return nil
	}
	return objects.CommonHosts(string(ptr.Deref(l.Hostname, "")), r.Spec.Hostnames)
}

// backends returns each port of a Service that has a share of some rule's requests.
func (r *route) backends() (all []gatewayv1.BackendObjectReference) {
	for _, rule := range r.Spec.Rules {
		for _, b := range rule.BackendRefs {
			same := func(have gatewayv1.BackendObjectReference) bool {
				return have.Name == b.Name && ptr.Equal(have.Namespace, b.Namespace) && ptr.Equal(have.Port, b.Port)
			}
			if ptr.Deref(b.Kind, "Service") == "Service" && ptr.Deref(b.Weight, 1) > 0 && !slices.ContainsFunc(all, same) {
				all = append(all, b.BackendObjectReference)
			}
		}
	}
	return all
}
