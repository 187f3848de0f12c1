package check

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/util/validation"
	netutils "k8s.io/utils/net"
)

// IP checks an address, refusing the forms that parsers disagree on.
func (f Field) IP(value string) {
	f.Add(validation.IsValidIPForLegacyField(f.path, value, true, nil)...)
}

// CIDR checks an address range, refusing the forms that parsers disagree on.
func (f Field) CIDR(value string) {
	f.Add(validation.IsValidCIDRForLegacyField(f.path, value, true, nil)...)
}

// EndpointIP checks an address that traffic may be sent to from anywhere in the cluster.
func (f Field) EndpointIP(value string) {
	before := f.Faults()
	f.IP(value)
	switch ip, err := netip.ParseAddr(value); {
	case err != nil || f.Faults() > before:
	case ip.IsUnspecified():
		f.Invalidf(value, "may not be unspecified (%v)", value)
	case ip.IsLoopback():
		f.Invalid(value, "may not be in the loopback range (127.0.0.0/8, ::1/128)")
	case ip.IsLinkLocalUnicast():
		f.Invalid(value, "may not be in the link-local range (169.254.0.0/16, fe80::/10)")
	case ip.IsLinkLocalMulticast():
		f.Invalid(value, "may not be in the link-local multicast range (224.0.0.0/24, ff02::/10)")
	}
}

// NotIP is the rule for a host that must be given by name.
func NotIP(s string) []string {
	if netutils.ParseIPSloppy(s) != nil {
		return []string{"must be a DNS name, not an IP address"}
	}
	return nil
}

// LoadBalancerAddress checks the ip and the hostname under f, both optional.
func (f Field) LoadBalancerAddress(ip, hostname string) {
	if ip != "" {
		f.At("ip").IP(ip)
	}
	f.At("hostname").Optional(hostname, DNSSubdomain)
	f.At("hostname").Optional(hostname, NotIP)
}
