package gateway

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Step is one of the edge's. A mirror's backend is in MirrorTo, since only a table has keys for backends.
type Step struct {
	filters.Step
	MirrorTo *Backend
}

// Backend is a port of a Service.
type Backend struct {
	Service store.Key
	Port    int32
	HTTP2   bool
}

func (r *ruleReader) addShare(ref gatewayv1.BackendRef, own []gatewayv1.HTTPRouteFilter) {
	share := Share{Weight: int(ptr.Deref(ref.Weight, 1)), Backend: r.backend(ref.BackendObjectReference), Steps: r.readFilters(own)}
	if share.Backend == nil {
		share.Steps = []Step{r.failure()}
	}
	r.rule.Shares = append(r.rule.Shares, share)
}

// backend returns nil for a reference that is bad, and notes why.
func (r *ruleReader) backend(ref gatewayv1.BackendObjectReference) *Backend {
	to := refer(r.route.Packed, schema.GroupKind{Kind: "Service"}, ref.Group, ref.Kind, ref.Namespace, ref.Name)
	port := ptr.Deref(ref.Port, 0)
	if bad := r.checkBackend(to, port); bad != nil {
		r.route.Unresolved = cmp.Or(r.route.Unresolved, bad)
		return nil
	}
	return &Backend{Service: kinds.Services.Key(to.namespace, to.name), Port: port, HTTP2: r.route.Kind == grpcKind}
}

func (r *ruleReader) checkBackend(to reference, number int32) *Fault {
	if to.GroupKind != (schema.GroupKind{Kind: "Service"}) {
		return fault(gatewayv1.RouteReasonInvalidKind, "A backend must be a Service, and not a %s", to.GroupKind)
	}
	if !permitted(r.state, r.route.Packed, to) {
		return notPermitted(r.route.Packed, to)
	}
	svc := r.service(to.namespace, to.name)
	switch {
	case svc == nil:
		return fault(gatewayv1.RouteReasonBackendNotFound, "%s does not exist", to)
	case svc.Spec.Type == corev1.ServiceTypeExternalName:
		return fault(gatewayv1.RouteReasonInvalidKind, "%s is an ExternalName, which Wherry does not follow", to)
	}
	port := objects.BackendPort(svc, networkingv1.ServiceBackendPort{Number: number})
	switch {
	case port == nil:
		return fault(gatewayv1.RouteReasonBackendNotFound, "%s has no TCP port %d", to, number)
	case slices.Contains([]string{"https", "kubernetes.io/wss"}, strings.ToLower(ptr.Deref(port.AppProtocol, ""))):
		return fault(gatewayv1.RouteReasonUnsupportedProtocol, "Port %d of %s needs TLS, which a route does not speak to pods", number, to)
	case r.asksForTLS(to, port.Name):
		return fault(gatewayv1.RouteReasonUnsupportedProtocol, "A BackendTLSPolicy covers %s, and Wherry does not support those", to)
	}
	return nil
}

// asksForTLS reports whether a BackendTLSPolicy forbids plain text to a port of a Service.
func (r *resolver) asksForTLS(service reference, port string) bool {
	type spec struct {
		TargetRefs []gatewayv1.LocalPolicyTargetReferenceWithSectionName `json:"targetRefs"`
	}
	for _, policy := range list[spec, struct{}](r.state, tlsPolicies, service.namespace) {
		for _, t := range policy.Spec.TargetRefs {
			if string(t.Kind) == service.Kind && string(t.Name) == service.name && text(t.SectionName, port) == port {
				return true
			}
		}
	}
	return false
}

func asHTTPFilters(from []gatewayv1.GRPCRouteFilter) (all []gatewayv1.HTTPRouteFilter) {
	for _, f := range from {
		all = append(all, gatewayv1.HTTPRouteFilter{
			Type: gatewayv1.HTTPRouteFilterType(f.Type), RequestMirror: f.RequestMirror, ExtensionRef: f.ExtensionRef,
			RequestHeaderModifier: f.RequestHeaderModifier, ResponseHeaderModifier: f.ResponseHeaderModifier,
		})
	}
	return all
}

// readFilters puts a redirect last, so that its answer has the headers that the others add.
func (r *ruleReader) readFilters(from []gatewayv1.HTTPRouteFilter) []Step {
	var steps, redirects []Step
	for _, f := range from {
		var step Step
		switch {
		case f.RequestHeaderModifier != nil:
			step.RequestHeaders = r.readHeaders(f.RequestHeaderModifier)
		case f.ResponseHeaderModifier != nil:
			step.ResponseHeaders = r.readHeaders(f.ResponseHeaderModifier)
		case f.URLRewrite != nil:
			step.Rewrite = relocation(f.URLRewrite.Hostname, f.URLRewrite.Path)
		case f.CORS != nil:
			step.CORS = readCORS(f.CORS)
		case f.RequestRedirect != nil:
			to := f.RequestRedirect
			step.Redirect = relocation(to.Hostname, to.Path)
			step.Redirect.Status, step.Redirect.Scheme = ptr.Deref(to.StatusCode, http.StatusFound), ptr.Deref(to.Scheme, "")
			step.Redirect.Port = uint16(ptr.Deref(to.Port, 0))
			redirects = append(redirects, step)
			continue
		case f.RequestMirror != nil:
			if step.MirrorTo = r.backend(f.RequestMirror.BackendRef); step.MirrorTo == nil {
				continue // The request itself is served all the same.
			}
			step.Mirror = &filters.Mirror{Share: mirroredShare(f.RequestMirror)}
		case f.ExtensionRef != nil:
			r.route.Unresolved = cmp.Or(r.route.Unresolved, fault(gatewayv1.RouteReasonInvalidKind,
				"Wherry has no filter of kind %s, so rule %d fails its requests", f.ExtensionRef.Kind, r.index))
			return []Step{r.failure()}
		default:
			r.refuse("the filter %s is not supported", f.Type)
		}
		steps = append(steps, step)
	}
	return append(steps, redirects...)
}

func (r *ruleReader) readHeaders(from *gatewayv1.HTTPHeaderFilter) *filters.HeaderEdit {
	read := func(written []gatewayv1.HTTPHeader) (all []filters.Header) {
		for _, h := range written {
			name := http.CanonicalHeaderKey(string(h.Name))
			switch {
			case name == "Content-Length", name == "Transfer-Encoding", name == "Connection", name == "Upgrade":
				r.refuse("the header %s cannot be set, since it says where a message ends", name)
			case name == "Host":
				r.refuse("the header Host is changed with a URLRewrite filter")
			case !httpguts.ValidHeaderFieldValue(h.Value):
				r.refuse("the value of the header %s has a control character", name)
			}
			all = append(all, filters.Header{Name: name, Value: h.Value})
		}
		return all
	}
	return &filters.HeaderEdit{Set: read(from.Set), Add: read(from.Add), Remove: from.Remove}
}

func relocation(host *gatewayv1.PreciseHostname, path *gatewayv1.HTTPPathModifier) *filters.Relocation {
	to := &filters.Relocation{Host: text(host, "")}
	if path != nil {
		to.Path = "/" + strings.TrimPrefix(text(cmp.Or(path.ReplaceFullPath, path.ReplacePrefixMatch), ""), "/")
		to.OfPrefix = path.Type == gatewayv1.PrefixMatchHTTPPathModifier
	}
	return to
}

func mirroredShare(m *gatewayv1.HTTPRequestMirrorFilter) float64 {
	if f := m.Fraction; f != nil {
		return float64(f.Numerator) / float64(max(ptr.Deref(f.Denominator, 100), 1))
	}
	return float64(ptr.Deref(m.Percent, 100)) / 100
}

func readCORS(from *gatewayv1.HTTPCORSFilter) *filters.CORS {
	c := &filters.CORS{
		Methods: joined(from.AllowMethods), Headers: joined(from.AllowHeaders), Expose: joined(from.ExposeHeaders),
		Credentials: ptr.Deref(from.AllowCredentials, false), MaxAge: time.Duration(from.MaxAge) * time.Second,
	}
	for _, origin := range from.AllowOrigins {
		// A browser leaves the scheme's own port out of an origin.
		plain := strings.ToLower(string(origin))
		if strings.HasPrefix(plain, "https:") {
			plain = strings.TrimSuffix(plain, ":443")
		} else {
			plain = strings.TrimSuffix(plain, ":80")
		}
		c.Origins = append(c.Origins, plain)
	}
	return c
}

func joined[T ~string](values []T) string {
	var all []string
	for _, v := range values {
		all = append(all, string(v))
	}
	return strings.Join(all, ", ")
}
