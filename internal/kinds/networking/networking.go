// Package networking declares the kinds of the networking.k8s.io API group.
package networking

import (
	"path"
	"strings"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	netutils "k8s.io/utils/net"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

// Kinds returns the group's kinds.
func Kinds() []*kinds.Kind {
	return []*kinds.Kind{ingressClass(), ingress(), ipAddress(), networkPolicy(), serviceCIDR()}
}

func ipAddress() *kinds.Kind {
	type address = *networkingv1.IPAddress
	return kinds.Declare(kinds.Declaration[address, *networkingv1.IPAddressList]{
		Info: kinds.Info{
			GroupVersion: networkingv1.SchemeGroupVersion, Name: "IPAddress", Plural: "ipaddresses", ShortNames: []string{"ip"},
			ValidName: canonicalIP, Columns: table.Columns("ParentRef"),
		},
		Validate: check.Object(validateIPAddress),
		ValidateUpdate: check.Update(func(f check.Field, a, old address) {
			validateIPAddress(f, a)
			check.Immutable(f.At("spec.parentRef"), a.Spec.ParentRef, old.Spec.ParentRef)
		}),
		Warnings: check.IgnoredKind[address]("IPAddress"),
		Row: func(a address, _ time.Time) []any {
			p := a.Spec.ParentRef
			resource := schema.GroupResource{Group: p.Group, Resource: p.Resource}
			return []any{a.Name, path.Join(strings.ToLower(resource.String()), p.Namespace, p.Name)}
		},
	})
}

func canonicalIP(name string, _ bool) (msgs []string) {
	for _, err := range validation.IsValidIP(nil, name) {
		msgs = append(msgs, err.Detail)
	}
	return msgs
}

func validateIPAddress(f check.Field, a *networkingv1.IPAddress) {
	f, p := f.At("spec.parentRef"), a.Spec.ParentRef
	if p == nil {
		f.Required("")
		return
	}
	f.At("group").Optional(p.Group, check.DNSSubdomain)
	f.At("resource").Require(p.Resource, check.PathSegment)
	f.At("name").Require(p.Name, check.PathSegment)
	f.At("namespace").Optional(p.Namespace, check.PathSegment)
}

// DefaultServiceCIDR names the ServiceCIDR that shows the range of cluster IPs.
const DefaultServiceCIDR = "kubernetes"

func serviceCIDR() *kinds.Kind {
	type ranges = *networkingv1.ServiceCIDR
	return kinds.Declare(kinds.Declaration[ranges, *networkingv1.ServiceCIDRList]{
		Info: kinds.Info{
			GroupVersion: networkingv1.SchemeGroupVersion, Name: "ServiceCIDR", Plural: "servicecidrs",
			Columns: table.Columns("CIDRs", "Age"),
		},
		Validate: check.Object(validateServiceCIDR),
		ValidateUpdate: check.Update(func(f check.Field, c, old ranges) {
			cidrs, was := c.Spec.CIDRs, old.Spec.CIDRs
			if len(cidrs) != len(was) && len(cidrs) != 2 { // only the second family may be added
				f.At("spec.cidrs").Invalid(cidrs, "field is immutable")
				return
			}
			for i := range was {
				check.Immutable(f.At("spec.cidrs").Index(i), cidrs[i], was[i])
			}
			if f.Faults() == 0 {
				validateServiceCIDR(f, c)
			}
		}),
		Warnings: func(c ranges) []string {
			if c.Name == DefaultServiceCIDR {
				return nil
			}
			return []string{check.Ignored("A further ServiceCIDR") + ": cluster IPs come from --service-cidr alone"}
		},
		Status: &kinds.Status[ranges]{},
		Row: func(c ranges, now time.Time) []any {
			return []any{c.Name, strings.Join(c.Spec.CIDRs, ","), table.Age(c, now)}
		},
	})
}

func validateServiceCIDR(f check.Field, c *networkingv1.ServiceCIDR) {
	f, cidrs := f.At("spec.cidrs"), c.Spec.CIDRs
	switch {
	case len(cidrs) == 0:
		f.Required("at least one CIDR required")
	case len(cidrs) > 2:
		f.Invalid(cidrs, "may only hold up to 2 values")
	default:
		for f, cidr := range check.Each(f, cidrs) {
			f.Add(validation.IsValidCIDR(f.Path(), *cidr)...)
		}
		if dual, err := netutils.IsDualStackCIDRStrings(cidrs); len(cidrs) == 2 && err == nil && !dual {
			f.Invalid(cidrs, "may specify no more than one IP for each IP family, i.e 192.168.0.0/24 and 2001:db8::/64")
		}
	}
}
