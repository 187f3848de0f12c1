package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
)

// whyIngress returns the first thing that keeps one of an Ingress's rules from being served.
// Only if there is none does a backend that cannot be judged decide the answer.
func (c *Client) whyIngress(ctx context.Context, in *networkingv1.Ingress) (string, *Obstacle, error) {
	settings := annotations.Parse(in)
	notServed, ours := c.whyNotServed(ctx, in, settings)
	if notServed != nil {
		return "it is not served as it asks", notServed, nil
	}
	if auth := settings.AuthService; auth != nil && ours {
		// The user need not be allowed to see that namespace.
		if o, _ := c.whyBackend(ctx, auth.Namespace, new(auth.Backend()), ours); o.known() {
			return "its authentication server cannot answer", o, nil
		}
	}
	backends := backendsOf(in)
	if ours && !slices.ContainsFunc(settings.AllRoutes(), func(r annotations.Route) bool { return r.Redirect == nil }) {
		backends = nil
	}
	var unjudged *Obstacle
	for _, backend := range backends {
		o, err := c.whyBackend(ctx, in.Namespace, backend, ours)
		if o.known() || err != nil {
			return "a backend cannot serve", o, err
		}
		unjudged = cmp.Or(unjudged, o)
	}
	if o := c.whyIsolated(ctx, in); o != nil {
		return "it cannot reach a backend", o, nil
	}
	for _, tls := range in.Spec.TLS {
		if tls.SecretName == "" || isAutomatic(in, tls.SecretName) {
			continue
		}
		if o := c.whyNoCertificate(ctx, in.Namespace, tls.SecretName); o != nil {
			return "it has no certificate", o, nil
		}
	}
	if len(in.Status.LoadBalancer.Ingress) == 0 {
		remedy := "check that its class has a controller, and that a node is Ready"
		if ours {
			remedy = noAddressRemedy
		}
		return "it has no address", c.whyNoAddress(ctx, &in.ObjectMeta, remedy), nil
	}
	if o := c.whyNoHTTPS(ctx, in); o != nil {
		return "a host has no certificate, or cannot renew it", o, nil
	}
	if unjudged != nil {
		return "it has an address", unjudged, nil
	}
	return "it has an address, and " + terminal.Count(len(backends), "backend") + " that can serve", nil, nil
}

// whyIsolated repeats the server's warning about NetworkPolicies, unless one has been written since, or none is left.
func (c *Client) whyIsolated(ctx context.Context, in *networkingv1.Ingress) *Obstacle {
	warning := c.latestEvent(ctx, &in.ObjectMeta, "BackendIsolated")
	if warning == nil {
		return nil
	}
	policies, err := c.api(builtin("networking.k8s.io", "NetworkPolicy"), in.Namespace).List(ctx, metav1.ListOptions{})
	later := func(entry metav1.ManagedFieldsEntry) bool { return warning.LastTimestamp.Before(entry.Time) }
	written := func(policy object) bool { return slices.ContainsFunc(policy.GetManagedFields(), later) }
	if err != nil || len(policies.Items) == 0 || slices.ContainsFunc(policies.Items, written) {
		return nil
	}
	cause, remedy, _ := strings.Cut(warning.Message, ": ")
	return &Obstacle{Reason: "Isolated", Cause: cause + ", as of " + moment(warning.LastTimestamp.Time), Remedy: remedy}
}

// backendsOf returns each backend once, and nil for those that are not Services.
func backendsOf(in *networkingv1.Ingress) (all []*networkingv1.IngressServiceBackend) {
	for _, b := range objects.IngressBackends(in) {
		if !slices.ContainsFunc(all, func(have *networkingv1.IngressServiceBackend) bool { return ptr.Equal(have, b.Service) }) {
			all = append(all, b.Service)
		}
	}
	return all
}

// whyBackend returns what keeps a backend from serving, or nil. b is nil for one that is not a Service.
func (c *Client) whyBackend(ctx context.Context, namespace string, b *networkingv1.IngressServiceBackend, ours bool) (*Obstacle, error) {
	if b == nil {
		return unsupported(ours, "a backend is a resource, which Wherry's ingress does not serve"), nil
	}
	svc, err := c.core.Services(namespace).Get(ctx, b.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return &Obstacle{
			Reason: "Backend", Cause: fmt.Sprintf("Service %q does not exist", b.Name), Remedy: "create it, or correct the name",
		}, nil
	case err != nil:
		return nil, err
	case svc.Spec.Type == corev1.ServiceTypeExternalName:
		return unsupported(ours, fmt.Sprintf("Service %q is an ExternalName, which Wherry's ingress does not follow", b.Name)), nil
	}
	if objects.BackendPort(svc, b.Port) == nil {
		return &Obstacle{
			Reason: "Backend", Cause: fmt.Sprintf("Service %q has no TCP port %s", b.Name, objects.BackendPortName(b.Port)),
			Remedy: "name one of the Service's own ports, and not the pod's",
		}, nil
	}
	_, o, err := c.whyEndpoints(ctx, svc)
	if o != nil {
		o.Cause = fmt.Sprintf("service/%s: %s", svc.Name, o.Cause)
	}
	return o, err
}

// unsupported returns nil for an Ingress of another controller, which may well serve such a backend.
func unsupported(ours bool, cause string) *Obstacle {
	if !ours {
		return nil
	}
	return &Obstacle{
		Reason: "Backend", Cause: cause,
		Remedy: "put the Ingress in the namespace of the pods' own Service, or use a Service with no selector and an EndpointSlice",
	}
}

const noAddressRemedy = "Wherry gives it the addresses of the Ready nodes: check with `kubectl get nodes` that there is one"

// whyNoAddress explains a LoadBalancer or an Ingress that is pending.
func (c *Client) whyNoAddress(ctx context.Context, meta *metav1.ObjectMeta, remedy string) *Obstacle {
	if o := c.portInUse(ctx, meta); o != nil {
		return o
	}
	return &Obstacle{Reason: "NoAddress", Cause: "no controller has given it an address", Remedy: remedy}
}

// portInUse returns the latest refusal of a port, if there is one that the user may see.
func (c *Client) portInUse(ctx context.Context, meta *metav1.ObjectMeta) *Obstacle {
	last := c.latestEvent(ctx, meta, "PortInUse")
	if last == nil {
		return nil
	}
	return &Obstacle{Reason: "PortInUse", Cause: last.Message, Remedy: "choose another port, or free that one"}
}
