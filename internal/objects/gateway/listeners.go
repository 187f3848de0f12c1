package gateway

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxPorts bounds the sockets that Gateways make each node open, 80 and 443 among them.
const maxPorts = 64

// Listener is one of a Gateway, or of one of its sets.
type Listener struct {
	gatewayv1.Listener
	Gateway *Gateway
	// Owner is the Gateway or the set.
	Owner *kinds.Packed

	// Refused is why it is not accepted, and Unresolved the first of its references that is bad.
	Refused, Unresolved *Fault
	Kinds               []gatewayv1.RouteGroupKind
	Certificates        []*corev1.Secret
	// Behind is the listener of an older Gateway that has the same port and hostname on the nodes' addresses.
	Behind *Listener
	// Routes are those that are attached, oldest first.
	Routes []Attachment
}

// Host returns the listener's hostname, which is empty for any.
func (l *Listener) Host() string { return text(l.Hostname, "") }

// Secure reports whether it speaks TLS.
func (l *Listener) Secure() bool { return l.Protocol == gatewayv1.HTTPSProtocolType }

// Down returns why it serves nothing, or nil.
func (l *Listener) Down() *Fault {
	switch {
	case l.Refused != nil:
		return l.Refused
	case l.Gateway.Refused != nil:
		return fault(gatewayv1.ListenerReasonInvalid, "%s", l.Gateway.Refused.Message)
	case len(l.Kinds) == 0, l.Secure() && len(l.Certificates) == 0:
		return fault(gatewayv1.ListenerReasonInvalid, "%s", l.Unresolved.Message)
	}
	return nil
}

func (l *Listener) String() string {
	return fmt.Sprintf("listener %s of %s", l.Name, referenceTo(l.Owner))
}

type endpoint struct {
	port int32
	host string
}

func (r *resolver) resolveListeners(g *Gateway) {
	var accepted []*Listener
	for _, l := range g.AllListeners() {
		l.resolveKinds()
		r.resolveCertificates(l)
		l.Refused = cmp.Or(l.conflictWith(accepted), l.unsupported(), r.checkPlace(l))
		if l.Refused != nil || g.Refused != nil {
			continue
		}
		// One that still awaits its certificate keeps its place.
		accepted, r.protocols[l.Port] = append(accepted, l), l.Protocol
		at := endpoint{l.Port, l.Host()}
		l.Behind = r.first[at]
		r.first[at] = cmp.Or(l.Behind, l)
	}
	r.parents[referenceTo(g.Packed)] = parent{g.Refused, g.Listeners}
	for _, set := range g.Sets {
		r.parents[referenceTo(set.Packed)] = parent{set.Refused, set.Listeners}
	}
}

// conflictWith compares a listener with the earlier ones of its Gateway.
func (l *Listener) conflictWith(earlier []*Listener) *Fault {
	for _, other := range earlier {
		switch {
		case other.Port != l.Port, l.Protocol == gatewayv1.UDPProtocolType:
		case other.Protocol != l.Protocol:
			return fault(gatewayv1.ListenerReasonProtocolConflict, "Port %d is %s for %s", l.Port, other.Protocol, other)
		case other.Host() == l.Host():
			return fault(gatewayv1.ListenerReasonHostnameConflict, "The same port and hostname are those of %s", other)
		}
	}
	return nil
}

func (l *Listener) speaksHTTP() bool { return l.Protocol == gatewayv1.HTTPProtocolType || l.Secure() }

func (l *Listener) unsupported() *Fault {
	switch {
	case !l.speaksHTTP():
		return fault(gatewayv1.ListenerReasonUnsupportedProtocol,
			"Wherry serves HTTP and HTTPS, and not %s: publish that with a LoadBalancer Service", l.Protocol)
	case l.Secure() && l.verifiesClients():
		return fault(gatewayv1.ListenerReasonUnsupportedValue, "Wherry cannot check clients' certificates, as spec.tls.frontend asks")
	case l.TLS != nil && len(l.TLS.Options) > 0:
		return fault(gatewayv1.ListenerReasonUnsupportedValue, "Wherry has no tls.options")
	}
	return nil
}

func (l *Listener) verifiesClients() bool {
	frontend := ptr.Deref(l.Gateway.Spec.TLS, gatewayv1.GatewayTLSConfig{}).Frontend
	if frontend == nil {
		return false
	}
	for _, p := range frontend.PerPort {
		if p.Port == l.Port {
			return p.TLS.Validation != nil
		}
	}
	return frontend.Default.Validation != nil
}

// checkPlace compares a listener with all else that wants the machines' ports, or its host.
func (r *resolver) checkPlace(l *Listener) *Fault {
	if err := r.ports.Check(lookup.Port{Protocol: corev1.ProtocolTCP, Number: l.Port}); err != nil {
		return fault(gatewayv1.ListenerReasonPortUnavailable, "%v", err)
	}
	switch protocol, open := r.protocols[l.Port]; {
	case open && protocol != l.Protocol:
		return fault(gatewayv1.ListenerReasonProtocolConflict, "Port %d of the nodes speaks %s", l.Port, protocol)
	case !open && len(r.protocols) >= maxPorts:
		return fault(gatewayv1.ListenerReasonPortUnavailable, "Gateways have %d ports already, which is the most", maxPorts)
	}
	if holder := r.survey.ShutOut(StandIn(l.Owner), l.Host()); holder != nil {
		return fault(gatewayv1.ListenerReasonHostnameConflict, "The %s", holder.Exclusion(l.Host()))
	}
	return nil
}

// heldPorts returns the reserved ports, and those that LoadBalancer Services have been given.
func heldPorts(state store.Reader) lookup.PortHolders {
	holders := lookup.ReservedPorts(state)
	for svc := range kinds.Services.List(state, "") {
		if !holdsPorts(svc) {
			continue
		}
		for _, p := range svc.Spec.Ports {
			holders[lookup.Port{Protocol: p.Protocol, Number: p.Port}] = fmt.Sprintf("Service %s/%s", svc.Namespace, svc.Name)
		}
	}
	return holders
}

func holdsPorts(svc *corev1.Service) bool {
	return svc != nil && svc.Spec.LoadBalancerClass == nil && len(svc.Status.LoadBalancer.Ingress) > 0
}

func (l *Listener) resolveKinds() {
	asked := ptr.Deref(l.AllowedRoutes, gatewayv1.AllowedRoutes{}).Kinds
	if len(asked) == 0 && l.speaksHTTP() {
		asked = []gatewayv1.RouteGroupKind{{Kind: httpKind}, {Kind: grpcKind}}
	}
	for _, k := range asked {
		known := text(k.Group, gatewayv1.GroupName) == gatewayv1.GroupName && (k.Kind == httpKind || k.Kind == grpcKind)
		if !known || !l.speaksHTTP() {
			l.Unresolved = fault(gatewayv1.ListenerReasonInvalidRouteKinds, "Wherry does not serve %s over %s", k.Kind, l.Protocol)
		} else if !l.takes(string(k.Kind)) {
			l.Kinds = append(l.Kinds, gatewayv1.RouteGroupKind{Group: new(gatewayv1.Group(gatewayv1.GroupName)), Kind: k.Kind})
		}
	}
}

func (l *Listener) takes(kind string) bool {
	return slices.ContainsFunc(l.Kinds, func(k gatewayv1.RouteGroupKind) bool { return string(k.Kind) == kind })
}

// secrets returns the Secrets that a listener names and may use, and what is wrong with the first of its other references.
func (l *Listener) secrets(state store.Reader) (keys []store.Key, bad *Fault) {
	if !l.Secure() {
		return nil, nil
	}
	if l.TLS == nil || len(l.TLS.CertificateRefs) == 0 {
		return nil, fault(gatewayv1.ListenerReasonInvalidCertificateRef, "An HTTPS listener needs a Secret in tls.certificateRefs")
	}
	secret := schema.GroupKind{Kind: "Secret"}
	for _, ref := range l.TLS.CertificateRefs {
		switch to := refer(l.Owner, secret, ref.Group, ref.Kind, ref.Namespace, ref.Name); {
		case !permitted(state, l.Owner, to):
			bad = cmp.Or(bad, notPermitted(l.Owner, to))
		case to.GroupKind != secret:
			bad = cmp.Or(bad, fault(gatewayv1.ListenerReasonInvalidCertificateRef, "A certificate must be a Secret, and not a %s",
				to.GroupKind))
		default:
			keys = append(keys, kinds.Secrets.Key(to.namespace, to.name))
		}
	}
	return keys, bad
}

func notPermitted(from *kinds.Packed, to reference) *Fault {
	return fault(gatewayv1.RouteReasonRefNotPermitted, "No ReferenceGrant in namespace %s lets the %ss of namespace %s use %s",
		to.namespace, from.Kind, from.Namespace, to)
}

func (r *resolver) resolveCertificates(l *Listener) {
	keys, bad := l.secrets(r.state)
	for _, key := range keys {
		r.Read[key] = true
		if secret := kinds.Secrets.Get(r.state, key.Namespace, key.Name); secret == nil {
			bad = cmp.Or(bad, fault(gatewayv1.ListenerReasonInvalidCertificateRef, "Secret %s/%s does not exist", key.Namespace, key.Name))
		} else if _, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey]); err != nil {
			bad = cmp.Or(bad, fault(gatewayv1.ListenerReasonInvalidCertificateRef, // The error can quote the Secret.
				"Secret %s/%s needs a PEM certificate in tls.crt and its key in tls.key", key.Namespace, key.Name))
		} else {
			l.Certificates = append(l.Certificates, secret)
		}
	}
	l.Unresolved = cmp.Or(bad, l.Unresolved)
}

// Secrets returns those that the listeners of Wherry's Gateways name, and may use.
func Secrets(state store.Reader) (all []store.Key) {
	for _, g := range read(state).Gateways {
		for _, l := range g.AllListeners() {
			keys, _ := l.secrets(state)
			all = append(all, keys...)
		}
	}
	return all
}
