// Package ingress tells the writer of an Ingress what will not be honoured, and keeps it from other namespaces' exclusive hosts.
//
// It takes no lock. Two writes that cross may both be admitted, and the edge then serves only the one that it should.
package ingress

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Queue is the last mutating step. It puts an Ingress or a Gateway behind the other namespaces
// on each host that is new to it, whatever its writer says of that.
func Queue(_ context.Context, w *registry.Write) error {
	in := claimant(w, w.New)
	if in == nil {
		return nil
	}
	old := claimant(w, w.Old)
	if old == nil && w.Subresource != "" {
		return nil
	}
	stored := *in
	if w.Subresource != "" {
		stored.Spec = old.Spec // A write to the status can change annotations, and its spec is ignored.
	}
	if text := orderOf(w.State, old, &stored).String(); text != in.Annotations[names.HostOrder] {
		in.Annotations = maps.Clone(in.Annotations) // A controller's write shares them with the stored object.
		delete(in.Annotations, names.HostOrder)
		if text != "" {
			metav1.SetMetaDataAnnotation(&in.ObjectMeta, names.HostOrder, text)
		}
		w.New.SetAnnotations(in.Annotations)
	}
	return nil
}

// claimant returns an Ingress itself, the stand-in for a Gateway or a ListenerSet of Wherry's, and otherwise nil.
func claimant(w *registry.Write, obj kinds.Object) *networkingv1.Ingress {
	if in, ok := obj.(*networkingv1.Ingress); ok {
		return in
	}
	if obj == nil || w.Kind.Resource != gateway.Gateways && w.Kind.Resource != gateway.ListenerSets {
		return nil
	}
	packed, _ := kinds.Pack(obj) // Validation refuses what cannot be packed.
	if owner, ok := packed.(*kinds.Packed); ok && gateway.Serves(w.State, owner) {
		return gateway.StandIn(owner)
	}
	return nil
}

// orderOf keeps an Ingress's place on the hosts that it had. old is nil for a new one.
func orderOf(state store.Reader, old, in *networkingv1.Ingress) hosts.Order {
	var had []string
	var kept hosts.Order
	if old != nil && !takenUp(state, old, in) {
		had, kept = objects.IngressHosts(old), hosts.OrderOf(old)
	}
	if slices.Equal(objects.IngressHosts(in), had) {
		return kept
	}
	order := hosts.Order{}
	for host, rivals := range surveyAround(state, in).Rivals(in) {
		if _, found := slices.BinarySearch(had, host); found {
			order[host] = kept[host]
			continue
		}
		for _, c := range rivals {
			order[host] = max(order[host], c.Place+1)
		}
	}
	return order
}

// takenUp reports whether a change of class gives an Ingress to the built-in ingress.
func takenUp(state store.Reader, old, in *networkingv1.Ingress) bool {
	return !lookup.ServesIngress(state, old) && lookup.ServesIngress(state, in)
}

// surveyAround surveys an Ingress as it would be, with the others whose hosts overlap its own.
func surveyAround(state store.Reader, in *networkingv1.Ingress) *hosts.Survey {
	own := sets.New(objects.IngressHosts(in)...)
	parents, wild := sets.New[string](), sets.New[string]() // of all its hosts, and of its wildcards
	for host := range own {
		label, parent, _ := strings.Cut(host, ".")
		parents.Insert(parent)
		if label == "*" {
			wild.Insert(parent)
		}
	}
	overlaps := func(host string) bool {
		label, parent, _ := strings.Cut(host, ".")
		return own.Has(host) || wild.Has(parent) || label == "*" && parents.Has(parent)
	}
	inRule := func(rule networkingv1.IngressRule) bool { return overlaps(rule.Host) }
	inTLS := func(t networkingv1.IngressTLS) bool { return slices.ContainsFunc(t.Hosts, overlaps) }
	near := []*networkingv1.Ingress{in}
	for _, other := range gateway.Claimants(state) {
		itself := other.Namespace == in.Namespace && other.Name == in.Name && gateway.StandsFor(other) == gateway.StandsFor(in)
		if !itself && (slices.ContainsFunc(other.Spec.Rules, inRule) || slices.ContainsFunc(other.Spec.TLS, inTLS)) {
			near = append(near, other)
		}
	}
	return hosts.New(slices.Values(near), slices.Collect(kinds.IngressClasses.List(state, "")))
}

// Check is a validating step.
func Check(_ context.Context, w *registry.Write) error {
	in, ok := w.New.(*networkingv1.Ingress)
	old, _ := w.Old.(*networkingv1.Ingress)
	if !ok || w.Subresource != "" && maps.Equal(in.Annotations, old.Annotations) {
		return nil
	}
	settings, survey := annotations.Parse(in), surveyAround(w.State, in)
	gained := placesOf(in, settings)
	if old != nil && !takenUp(w.State, old, in) {
		gained = gained.Difference(placesOf(old, annotations.Parse(old)))
	}
	grown := sets.New[string]()
	for place := range gained {
		grown.Insert(place.Host)
	}
	for _, host := range sets.List(grown) {
		if holder := survey.Holder(host); host != "" && holder != nil && holder.Namespace != in.Namespace {
			return registry.Forbidden(w, errors.New(holder.Exclusion(host)))
		}
	}

	// An Ingress whose class does not exist yet may come to be Wherry's.
	if class := lookup.IngressClass(w.State, in); class == nil || objects.ServesIngress(in, class) {
		for _, warning := range slices.Concat(settings.Warnings(), markWarnings(in), sharingWarnings(survey, in)) {
			w.AddWarning(warning)
		}
	}
	return nil
}

// placesOf returns what an Ingress takes of its hosts. The naming of one, and its certificate, count as paths.
func placesOf(in *networkingv1.Ingress, s *annotations.Settings) sets.Set[annotations.Place] {
	places := sets.New[annotations.Place]()
	for _, route := range s.Routes {
		places.Insert(route.Place)
	}
	for _, host := range objects.IngressHosts(in) {
		places.Insert(annotations.Place{Host: host, Path: "named"})
	}
	for _, t := range in.Spec.TLS {
		for _, host := range t.Hosts {
			places.Insert(annotations.Place{Host: host, Path: "certified"})
		}
	}
	return places
}

func markWarnings(in *networkingv1.Ingress) []string {
	if value, marked := in.Annotations[names.ExclusiveHost]; marked && value != "true" && hosts.Exclusive(in) {
		return []string{fmt.Sprintf(`annotation %s is taken as "true", unless it is "false" and %s is not %s`,
			names.ExclusiveHost, names.TLS, names.TLSAuto)}
	}
	return nil
}

// sharingWarnings has one for each host that another namespace named first.
func sharingWarnings(survey *hosts.Survey, in *networkingv1.Ingress) (warnings []string) {
	for host, rivals := range survey.Rivals(in) {
		if holder := survey.ShutOut(in, host); holder != nil {
			warnings = append(warnings, holder.Exclusion(host)+", so it is not served for this Ingress")
			continue
		}
		i := slices.IndexFunc(rivals, func(c *hosts.Claim) bool { return survey.Before(c, in, host) })
		switch {
		case i < 0:
		case rivals[i].Host == host:
			warnings = append(warnings, fmt.Sprintf("host %s is shared with namespace %s, which had it first", host, rivals[i].Namespace))
		default:
			warnings = append(warnings,
				fmt.Sprintf("host %s overlaps %s, which namespace %s had first", host, rivals[i].Host, rivals[i].Namespace))
		}
	}
	return warnings
}
