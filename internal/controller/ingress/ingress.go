// Package ingress records events about the Ingresses that are not served as they ask. It writes nothing else.
package ingress

import (
	"cmp"
	"crypto/tls"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxRivals is how many Ingresses are named to the one whose host they share.
const maxRivals = 5

// keyOf returns the key of a namespace's Ingresses. That of no namespace compares the hosts of all.
func keyOf(namespace string) store.Key {
	return store.Key{Resource: "ingresses.wherry", Namespace: namespace, Name: "all"}
}

// New returns the controller.
func New() controller.Controller {
	wakeNamespace := func(w controller.Waker, c *store.Change) {
		for range kinds.Ingresses.List(w, c.Key.Namespace) {
			w.Add(keyOf(c.Key.Namespace))
			return
		}
	}
	return controller.Controller{
		Name:   "ingress",
		Plan:   Plan,
		Effort: 20,
		Watches: []controller.Watch{
			controller.On(kinds.Ingresses, func(w controller.Waker, old, in *networkingv1.Ingress) {
				if in != nil && (old == nil || old.Generation != in.Generation || !maps.Equal(old.Annotations, in.Annotations)) {
					w.Add(keyOf(in.Namespace))
					w.Add(keyOf(metav1.NamespaceAll))
				}
			}),
			{Resource: kinds.IngressClasses.Resource(), Wake: func(w controller.Waker, _ *store.Change) {
				for in := range kinds.Ingresses.List(w, "") {
					w.Add(keyOf(in.Namespace))
					w.Add(keyOf(metav1.NamespaceAll))
				}
			}},
			{Resource: gateway.Gateways, Wake: func(w controller.Waker, _ *store.Change) { w.Add(keyOf(metav1.NamespaceAll)) }},
			{Resource: kinds.Services.Resource(), Wake: wakeNamespace},
			{Resource: kinds.Secrets.Resource(), Wake: wakeNamespace},
		},
	}
}

// Plan returns the warnings that have not been recorded yet.
func Plan(state controller.State, key store.Key) (warnings []controller.Action) {
	if key.Namespace == metav1.NamespaceAll {
		return controller.Unrecorded(state, warnOfHosts(state))
	}
	for in := range kinds.Ingresses.List(state, key.Namespace) {
		warnings = append(warnings, warnOfIngress(state, in)...)
	}
	return controller.Unrecorded(state, warnings)
}

func warnOfIngress(state controller.State, in *networkingv1.Ingress) []controller.Action {
	switch class := lookup.IngressClass(state, in); {
	case objects.ServesIngress(in, class):
		settings := annotations.Parse(in)
		return slices.Concat(warnOfAnnotations(state, in, settings), warnOfServices(state, in, settings), warnOfCertificates(state, in))
	case class == nil && len(in.Status.LoadBalancer.Ingress) == 0: // Some controllers need no IngressClass.
		return []controller.Action{controller.Warning(in, "ClassNotServed",
			"IngressClass %q does not exist. For Wherry to serve this Ingress, create that with the controller %s, or use the class %s",
			objects.IngressClassName(in), names.IngressController, names.IngressClass)}
	}
	return nil
}

func warnOfAnnotations(state controller.State, in *networkingv1.Ingress, s *annotations.Settings) (warnings []controller.Action) {
	refusals := s.Refusals
	if s.Passwords != nil {
		if _, err := s.Passwords.Users(kinds.Secrets.Get(state, in.Namespace, s.Passwords.Secret)); err != nil {
			refusals = append(refusals, err.Error())
		}
	}
	for _, refusal := range refusals {
		warnings = append(warnings, controller.Warning(in, "RoutesRefused", "Every request is answered with 503: %s", refusal))
	}
	for _, fault := range s.Faults {
		warnings = append(warnings, controller.Warning(in, "RouteNotServed", "The %s", fault))
	}
	return warnings
}

func warnOfServices(state controller.State, in *networkingv1.Ingress, s *annotations.Settings) (warnings []controller.Action) {
	type use struct {
		namespace string
		networkingv1.IngressServiceBackend
	}
	var uses []use
	for _, route := range s.AllRoutes() {
		// Charts that only redirect name a Service that is not there.
		if b := route.Backend.Service; b != nil && route.Redirect == nil {
			uses = append(uses, use{in.Namespace, *b})
		}
	}
	if slices.ContainsFunc(objects.IngressBackends(in), func(b networkingv1.IngressBackend) bool { return b.Service == nil }) {
		warnings = append(warnings,
			controller.Warning(in, "UnsupportedBackend", "A backend that is a resource, and not a Service, answers 503"))
	}
	if a := s.AuthService; a != nil {
		uses = append(uses, use{a.Namespace, a.Backend()})
	}
	seen := map[use]bool{}
	for _, u := range uses {
		switch svc := kinds.Services.Get(state, u.namespace, u.Name); {
		case seen[u]:
		case svc == nil:
			warnings = append(warnings, controller.Warning(in, "BackendNotFound", "Service %s/%s does not exist", u.namespace, u.Name))
		case svc.Spec.Type == corev1.ServiceTypeExternalName:
			warnings = append(warnings, controller.Warning(in, "UnsupportedBackend",
				"Service %s is an ExternalName, which the ingress does not follow, so it answers 503", svc.Name))
		case objects.BackendPort(svc, u.Port) == nil:
			warnings = append(warnings, controller.Warning(in, "BackendNotFound",
				"Service %s/%s has no TCP port %s", u.namespace, u.Name, objects.BackendPortName(u.Port)))
		}
		seen[u] = true
	}
	return warnings
}

// warnOfCertificates leaves out those that are to be issued.
func warnOfCertificates(state controller.State, in *networkingv1.Ingress) (warnings []controller.Action) {
	automatic := objects.AutomaticTLS(in)
	for _, t := range in.Spec.TLS {
		awaited := slices.ContainsFunc(automatic, func(a networkingv1.IngressTLS) bool { return a.SecretName == t.SecretName })
		if t.SecretName == "" || awaited {
			continue
		}
		if secret := kinds.Secrets.Get(state, in.Namespace, t.SecretName); secret == nil {
			warnings = append(warnings, controller.Warning(in, "NoCertificate", "Secret %q does not exist", t.SecretName))
		} else if _, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey]); err != nil {
			warnings = append(warnings, controller.Warning(in, "NoCertificate", // The error can quote the Secret.
				"Secret %q needs a PEM certificate in tls.crt and its key in tls.key", t.SecretName))
		}
	}
	return warnings
}

// warnOfHosts tells the first Ingress on each host of the other namespaces there, and those that are shut out that they are.
func warnOfHosts(state controller.State) (warnings []controller.Action) {
	survey := hosts.New(slices.Values(gateway.Claimants(state)), slices.Collect(kinds.IngressClasses.List(state, "")))
	for _, host := range survey.Hosts() {
		claims, named := survey.Claims(host), 0
		for _, c := range claims {
			switch holder := survey.ShutOut(c.Ingress, host); {
			case holder != nil && gateway.StandsFor(c.Ingress) != "", holder == nil && gateway.StandsFor(claims[0].Ingress) != "":
				// A Gateway has its status for this.
			case holder != nil && c.Host == host:
				warnings = append(warnings, controller.Warning(c.Ingress, "HostRefused", "Not served: %s", holder.Exclusion(host)))
			case holder == nil && c.Namespace != claims[0].Namespace && named < maxRivals && (c.Host == host || claims[0].Host == host):
				named++
				warnings = append(warnings, controller.Warning(claims[0].Ingress, "HostShared",
					"%s %s/%s also has host %s. To keep other namespaces from it, annotate this Ingress with %s=true",
					cmp.Or(gateway.StandsFor(c.Ingress), "Ingress"), c.Namespace, c.Name, host, names.ExclusiveHost))
			}
		}
	}
	return warnings
}
