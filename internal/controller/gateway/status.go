package gateway

import (
	"cmp"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
)

// Each of these conditions is also the reason that it gives when it is true.
const (
	accepted     = "Accepted"
	programmed   = "Programmed"
	resolvedRefs = "ResolvedRefs"
)

// conditions edits a copy of a list. Those of other writers stay, and so does the time of each that does not change.
type conditions struct {
	all        []metav1.Condition
	generation int64
	now        metav1.Time
}

func (p *planner) conditionsOf(obj metav1.Object, old []metav1.Condition) *conditions {
	return &conditions{slices.Clone(old), obj.GetGeneration(), metav1.NewTime(p.Now).Rfc3339Copy()}
}

func (c *conditions) put(kind string, status metav1.ConditionStatus, why gateway.Fault) {
	meta.SetStatusCondition(&c.all, metav1.Condition{
		Type: kind, Status: status, Reason: why.Reason, Message: why.Message, ObservedGeneration: c.generation, LastTransitionTime: c.now,
	})
}

// set makes a condition true unless there is a fault.
func (c *conditions) set(kind string, fault *gateway.Fault) {
	if fault == nil {
		c.put(kind, metav1.ConditionTrue, gateway.Fault{Reason: kind})
	} else {
		c.put(kind, metav1.ConditionFalse, *fault)
	}
}

// flag has a condition only while there is a fault.
func (c *conditions) flag(kind string, status metav1.ConditionStatus, fault *gateway.Fault) {
	if fault == nil {
		meta.RemoveStatusCondition(&c.all, kind)
	} else {
		c.put(kind, status, *fault)
	}
}

func (p *planner) write(obj *kinds.Packed, old, status any) {
	if len(p.actions) >= controller.MaxBatch || equality.Semantic.DeepEqual(old, status) {
		return
	}
	edited := kinds.Unpack(obj).(*unstructured.Unstructured)
	edited.Object["status"], _ = runtime.DefaultUnstructuredConverter.ToUnstructured(status) // It is plain data.
	p.actions = append(p.actions, controller.Write{Verb: controller.Updates, Subresource: "status", Object: edited})
}

func (p *planner) reportGateway(g *gateway.Gateway, nodes []string) {
	status := gatewayv1.GatewayStatus{Addresses: addressesOf(g, nodes)}
	for _, l := range g.Listeners {
		status.Listeners = append(status.Listeners, p.listenerStatus(l, g.Status.Listeners))
	}
	var sets int32
	for _, set := range g.Sets {
		attached := p.reportSet(set)
		if attached {
			sets++
		}
	}
	if g.Spec.AllowedListeners != nil || len(g.Sets) > 0 {
		status.AttachedListenerSets = &sets
	}

	c := p.conditionsOf(g, g.Status.Conditions)
	refused, count := firstFault(g.Listeners, func(l *gateway.Listener) *gateway.Fault { return l.Refused })
	switch {
	case g.Refused != nil, count == len(g.Listeners) && sets == 0:
		c.set(accepted, cmp.Or(g.Refused, refused))
	case refused != nil:
		c.put(accepted, metav1.ConditionTrue, *refused)
	default:
		c.set(accepted, nil)
	}
	c.set(programmed, notProgrammed(g, status.Addresses))
	status.Conditions = c.all
	p.write(g.Packed, g.Status, &status)
}

// firstFault returns a fault that quotes that of the first listener to have one, and how many do.
func firstFault(listeners []*gateway.Listener, of func(*gateway.Listener) *gateway.Fault) (first *gateway.Fault, count int) {
	for _, l := range listeners {
		if fault := of(l); fault != nil {
			count++
			first = cmp.Or(first, &gateway.Fault{
				Reason: string(gatewayv1.GatewayReasonListenersNotValid), Message: fmt.Sprintf("Listener %s: %s", l.Name, fault.Message),
			})
		}
	}
	return first, count
}

func notProgrammed(g *gateway.Gateway, addresses []gatewayv1.GatewayStatusAddress) *gateway.Fault {
	unassigned := string(gatewayv1.GatewayReasonAddressNotAssigned)
	listeners := g.AllListeners()
	switch down, count := firstFault(listeners, (*gateway.Listener).Down); {
	case count > 0 && count == len(listeners):
		return &gateway.Fault{Reason: string(gatewayv1.GatewayReasonInvalid), Message: cmp.Or(g.Refused, down).Message}
	case isBehind(g) && !g.Address.IsValid():
		return &gateway.Fault{
			Reason: unassigned, Message: "It needs an address of its own, and has no Service " + gateway.ServiceName(g.Name),
		}
	case len(addresses) == 0:
		return &gateway.Fault{Reason: unassigned, Message: "No node is Ready"}
	}
	return nil
}

func isBehind(g *gateway.Gateway) bool {
	return slices.ContainsFunc(g.AllListeners(), func(l *gateway.Listener) bool { return l.Behind != nil })
}

// addressesOf lists a Gateway's own address only if the nodes' do not serve all of it, since it is no use outside the cluster.
func addressesOf(g *gateway.Gateway, nodes []string) (all []gatewayv1.GatewayStatusAddress) {
	switch {
	case g.Refused != nil, isBehind(g) && !g.Address.IsValid():
		return nil
	case len(nodes) == 0: // A restart takes no address away.
		return g.Status.Addresses
	case isBehind(g):
		nodes = slices.Concat([]string{g.Address.String()}, nodes)
	}
	const most = 16 // as the definition has it
	for _, address := range nodes[:min(len(nodes), most)] {
		all = append(all, gatewayv1.GatewayStatusAddress{Type: new(gatewayv1.IPAddressType), Value: address})
	}
	return all
}

func (p *planner) listenerStatus(l *gateway.Listener, old []gatewayv1.ListenerStatus) gatewayv1.ListenerStatus {
	c := p.conditionsOf(l.Owner, nil)
	if i := slices.IndexFunc(old, func(s gatewayv1.ListenerStatus) bool { return s.Name == l.Name }); i >= 0 {
		c = p.conditionsOf(l.Owner, old[i].Conditions)
	}
	c.set(accepted, l.Refused)
	c.set(resolvedRefs, l.Unresolved)
	c.set(programmed, l.Down())

	conflicted, hostnames := string(gatewayv1.ListenerConditionConflicted), string(gatewayv1.ListenerReasonHostnameConflict)
	if f := l.Refused; f != nil && (f.Reason == hostnames || f.Reason == string(gatewayv1.ListenerReasonProtocolConflict)) {
		c.put(conflicted, metav1.ConditionTrue, *f)
	} else {
		c.put(conflicted, metav1.ConditionFalse, gateway.Fault{Reason: string(gatewayv1.ListenerReasonNoConflicts)})
	}
	var behind *gateway.Fault
	if l.Behind != nil {
		behind = &gateway.Fault{Reason: hostnames, Message: fmt.Sprintf("The same port and hostname are those of %s, which is older. "+
			"The nodes' addresses serve only routes with a narrower hostname, and the Gateway's own address serves all", l.Behind)}
	}
	c.flag(names.Published, metav1.ConditionFalse, behind)

	status := gatewayv1.ListenerStatus{Name: l.Name, SupportedKinds: append([]gatewayv1.RouteGroupKind{}, l.Kinds...), Conditions: c.all}
	for _, route := range l.Routes {
		if !route.WhollyInvalid() {
			status.AttachedRoutes++
		}
	}
	return status
}

// reportSet returns whether the set is attached to its Gateway.
func (p *planner) reportSet(set *gateway.Set) bool {
	var old []gatewayv1.ListenerStatus
	for _, s := range set.Status.Listeners {
		old = append(old, gatewayv1.ListenerStatus(s))
	}
	var status gatewayv1.ListenerSetStatus
	refused := set.Refused
	if refused == nil {
		for _, l := range set.Listeners {
			status.Listeners = append(status.Listeners, gatewayv1.ListenerEntryStatus(p.listenerStatus(l, old)))
		}
		if down, count := firstFault(set.Listeners, (*gateway.Listener).Down); count == len(set.Listeners) {
			refused = down
		}
	}
	c := p.conditionsOf(set, set.Status.Conditions)
	c.set(accepted, refused)
	c.set(programmed, refused)
	status.Conditions = c.all
	p.write(set.Packed, set.Status, &status)
	return refused == nil
}

// reportRoute replaces Wherry's entries among a route's parents, each in its place, and leaves those of other controllers.
func (p *planner) reportRoute(route *gateway.Route) {
	status := gatewayv1.RouteStatus{Parents: []gatewayv1.RouteParentStatus{}}
	left := slices.Clone(route.Parents)
	for _, old := range route.Status.Parents {
		i := slices.IndexFunc(left, func(parent gateway.Parent) bool { return equality.Semantic.DeepEqual(parent.Ref, old.ParentRef) })
		if old.ControllerName != names.GatewayController {
			status.Parents = append(status.Parents, old)
		} else if i >= 0 {
			status.Parents = append(status.Parents, p.parentStatus(route, left[i], old.Conditions))
			left = slices.Delete(left, i, i+1)
		}
	}
	for _, parent := range left {
		status.Parents = append(status.Parents, p.parentStatus(route, parent, nil))
	}
	p.write(route.Packed, route.Status, &status)
}

func (p *planner) parentStatus(route *gateway.Route, parent gateway.Parent, old []metav1.Condition) gatewayv1.RouteParentStatus {
	refused, partly := parent.Refused, route.Invalid
	if route.WhollyInvalid() {
		refused = cmp.Or(refused, route.Invalid)
	}
	if refused != nil {
		partly = nil
	}
	c := p.conditionsOf(route, old)
	c.set(accepted, refused)
	c.set(resolvedRefs, route.Unresolved)
	c.flag(string(gatewayv1.RouteConditionPartiallyInvalid), metav1.ConditionTrue, partly)
	return gatewayv1.RouteParentStatus{ParentRef: parent.Ref, ControllerName: names.GatewayController, Conditions: c.all}
}
