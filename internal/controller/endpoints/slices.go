package endpoints

import (
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	sliceManager  = "endpointslice-controller.k8s.io"
	mirrorManager = "endpointslicemirroring-controller.k8s.io"
	sliceSize     = 100
)

// NewSlices returns the EndpointSlice controller.
func NewSlices() controller.Controller {
	return controller.Controller{
		Name:      "endpointslice",
		Component: "endpoint-slice-controller",
		Effort:    effort,
		Watches: []controller.Watch{
			controller.Self(kinds.Services),
			controller.On(kinds.Pods, podChanged),
			controller.On(kinds.Deployments, trialChanged),
			controller.OnEither(kinds.Endpoints, wakeService),
			controller.OnEither(kinds.EndpointSlices, func(w controller.Waker, slice *discoveryv1.EndpointSlice) {
				w.Add(kinds.Services.Key(slice.Namespace, slice.Labels[discoveryv1.LabelServiceName]))
			}),
			controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
				if node != nil && zoneOf(old) != zoneOf(node) {
					for pod := range kinds.Pods.Find(w, kinds.OnNode(node.Name)) {
						wakeServices(w, pod)
					}
				}
			}),
		},
		Plan: PlanSlices,
	}
}

// PlanSlices publishes a Service's pods or, if it has no selector, mirrors the Endpoints that a user wrote.
func PlanSlices(s controller.State, key store.Key) []controller.Action {
	svc, manual := kinds.Services.Get(s, key.Namespace, key.Name), kinds.Endpoints.Get(s, key.Namespace, key.Name)
	var meta metav1.ObjectMeta
	var groups []*group
	noted := &notes{trials: sides{state: s}}
	switch {
	case svc == nil:
	case svc.DeletionTimestamp != nil:
		return nil // its slices are the garbage collector's now
	case selects(svc):
		meta = sliceMeta(s, svc, svc, sliceManager)
		groups = backends(s, svc, math.MaxInt, noted.add)
		if len(groups) == 0 {
			groups = []*group{{family: familyOf(svc)}} // an empty slice tells readers that there is nothing
		}
	case manual != nil && manual.DeletionTimestamp == nil && manual.Labels[discoveryv1.LabelSkipMirror] != "true" &&
		len(svc.Spec.Selector) == 0:
		meta, groups = sliceMeta(s, svc, manual, mirrorManager), mirror(manual)
	}

	existing := map[string][]*discoveryv1.EndpointSlice{}
	keep := func(slice *discoveryv1.EndpointSlice) {
		signature := (&group{family: slice.AddressType, ports: slice.Ports}).signature()
		existing[signature] = append(existing[signature], slice)
	}
	var obsolete []*discoveryv1.EndpointSlice
	for slice := range kinds.EndpointSlices.Find(s, kinds.Labelled(key.Namespace, discoveryv1.LabelServiceName, key.Name)) {
		switch manager := slice.Labels[discoveryv1.LabelManagedBy]; {
		case manager != sliceManager && manager != mirrorManager, slice.DeletionTimestamp != nil:
		case len(groups) > 0 && hasOwner(slice, meta.OwnerReferences[0].UID):
			keep(slice)
		default:
			obsolete = append(obsolete, slice)
		}
	}
	if len(groups) > 0 { // If a webhook drops the labels, making another slice would only do the same again.
		for slice := range kinds.EndpointSlices.Find(s, kinds.OwnedBy(meta.OwnerReferences[0].UID)) {
			unlabelled := slice.Labels[discoveryv1.LabelServiceName] == "" && slice.Labels[discoveryv1.LabelManagedBy] == ""
			if unlabelled && slice.GenerateName == meta.GenerateName && slice.Namespace == key.Namespace && slice.DeletionTimestamp == nil {
				keep(slice)
			}
		}
	}

	var wanted []rewrite
	for _, g := range groups {
		signature := g.signature()
		wanted = append(wanted, pack(g, existing[signature])...)
		delete(existing, signature)
	}
	for _, signature := range slices.Sorted(maps.Keys(existing)) {
		for _, slice := range existing[signature] {
			wanted = append(wanted, rewrite{slice: slice})
		}
	}
	actions := write(meta, wanted, noted)
	for _, slice := range obsolete {
		actions = append(actions, controller.Delete(slice))
	}
	if svc != nil {
		failure := controller.Warning(svc, "FailedToUpdateEndpointSlices", "Error updating Endpoint Slices: ")
		for i, action := range actions {
			actions[i] = action.(controller.Write).Else(failure)
		}
	}
	return actions
}

func sliceMeta(s controller.State, svc *corev1.Service, owner kinds.Object, manager string) metav1.ObjectMeta {
	labels := labelsFor(svc, owner.GetLabels())
	labels[discoveryv1.LabelServiceName], labels[discoveryv1.LabelManagedBy] = svc.Name, manager
	return metav1.ObjectMeta{
		Namespace: svc.Namespace, GenerateName: svc.Name + "-", Labels: labels,
		OwnerReferences: []metav1.OwnerReference{workload.Reference(s, owner)},
	}
}

// rewrite is what a slice should hold. With no slice it is a new one, and with no group the slice is spare.
type rewrite struct {
	slice *discoveryv1.EndpointSlice
	*group
}

// pack shares a group's endpoints among slices. Each stays in the slice that has
// it, so one pod's change rewrites one slice.
func pack(g *group, existing []*discoveryv1.EndpointSlice) []rewrite {
	type identity struct{ address, name string }
	identify := func(e *discoveryv1.Endpoint) (id identity) {
		if len(e.Addresses) > 0 {
			id.address = e.Addresses[0]
		}
		if e.TargetRef != nil {
			id.name = e.TargetRef.Name
		}
		return id
	}
	unplaced := make(map[identity]*discoveryv1.Endpoint, len(g.endpoints))
	for _, e := range g.endpoints {
		unplaced[identify(e)] = e
	}
	var packed []rewrite
	place := func(into *group, e *discoveryv1.Endpoint) {
		id := identify(e)
		if e := unplaced[id]; e != nil {
			into.endpoints = append(into.endpoints, e)
			delete(unplaced, id)
		}
	}
	begin := func(slice *discoveryv1.EndpointSlice) *group {
		packed = append(packed, rewrite{slice, &group{family: g.family, ports: g.ports}})
		return packed[len(packed)-1].group
	}
	for _, slice := range existing {
		into := begin(slice)
		for i := range slice.Endpoints {
			place(into, &slice.Endpoints[i])
		}
	}
	if len(packed) == 0 {
		begin(nil)
	}
	for i, next := 0, 0; len(unplaced) > 0; i++ {
		if unplaced[identify(g.endpoints[i])] == nil {
			continue
		}
		for len(packed[next].endpoints) >= sliceSize {
			next++
			if next == len(packed) {
				begin(nil)
			}
		}
		place(packed[next].group, g.endpoints[i])
	}
	for i := range packed {
		if len(packed[i].endpoints) == 0 && (i > 0 || len(g.endpoints) > 0) {
			packed[i].group = nil
		}
	}
	return packed
}

// write turns rewrites into actions. A spare slice is reused before a new one is made.
func write(meta metav1.ObjectMeta, wanted []rewrite, noted *notes) []controller.Action {
	var spare []*discoveryv1.EndpointSlice
	for _, r := range wanted {
		if r.group == nil {
			spare = append(spare, r.slice)
		}
	}
	var actions []controller.Action
	var endpoints []discoveryv1.Endpoint // of the slice in hand
	for _, r := range wanted {
		if r.group == nil {
			continue
		}
		if r.slice == nil && len(spare) > 0 && spare[0].AddressType == r.family {
			r.slice, spare = spare[0], spare[1:]
		}
		next := discoveryv1.EndpointSlice{ObjectMeta: meta, AddressType: r.family, Ports: r.ports}
		endpoints = endpoints[:0]
		for _, e := range r.endpoints {
			endpoints = append(endpoints, *e)
			next.Endpoints = endpoints
		}
		if r.slice == nil {
			next.Annotations = noted.annotate(nil, next.Endpoints)
			actions = append(actions, controller.Create(next.DeepCopy()))
			continue
		}
		next.ObjectMeta = r.slice.ObjectMeta
		next.Labels, next.Annotations = meta.Labels, noted.annotate(r.slice.Annotations, next.Endpoints)
		if !kinds.Equal(&next, r.slice) {
			actions = append(actions, controller.Write{Verb: controller.Updates, Object: next.DeepCopy()})
		}
	}
	for _, slice := range spare {
		actions = append(actions, controller.Delete(slice))
	}
	return actions
}

// mirror returns the endpoints that an Endpoints object lists.
func mirror(from *corev1.Endpoints) []*group {
	var groups []*group
	bySignature := map[string]*group{}
	for _, subset := range from.Subsets {
		var ports []discoveryv1.EndpointPort
		for _, p := range subset.Ports {
			ports = append(ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &p.Port, AppProtocol: p.AppProtocol})
		}
		byFamily := map[discoveryv1.AddressType]*group{} // A signature costs as much as there are ports.
		for i, a := range slices.Concat(subset.Addresses, subset.NotReadyAddresses) {
			family := familyOfAddress(a.IP)
			if byFamily[family] == nil {
				fresh := &group{family: family, ports: ports}
				signature := fresh.signature()
				if bySignature[signature] == nil {
					bySignature[signature], groups = fresh, append(groups, fresh)
				}
				byFamily[family] = bySignature[signature]
			}
			e := &discoveryv1.Endpoint{
				Addresses: []string{a.IP}, NodeName: a.NodeName, TargetRef: a.TargetRef,
				Conditions: discoveryv1.EndpointConditions{Ready: new(i < len(subset.Addresses))},
			}
			if a.Hostname != "" {
				e.Hostname = &a.Hostname
			}
			byFamily[family].endpoints = append(byFamily[family].endpoints, e)
		}
	}
	return groups
}

func hasOwner(slice *discoveryv1.EndpointSlice, uid types.UID) bool {
	return slices.ContainsFunc(slice.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.UID == uid })
}
