//go:build linux

package network

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A frontend is what clients dial. The unspecified address stands for every
// address of this machine, and port 0 for every port of a cluster IP that has no frontend of its own.
type frontend struct {
	protocol uint8
	address  netip.AddrPort
}

// A chain decides where one frontend's new connections go: through the first
// gate that admits them, or else to one of the endpoints.
type chain struct {
	name      string
	protocol  uint8
	gates     []gate
	endpoints []netip.AddrPort // sorted; with none, connections are refused
	weights   []uint32         // one for each endpoint; nil if they are all alike
	affinity  time.Duration    // how long a client keeps its endpoint; zero for no affinity
	silent    bool             // drop what would be refused
	optional  bool             // leave alone what would be refused
	hostOnly  bool             // leave connections alone unless the frontend is an address of this machine
}

// setEndpoints gives the chain a port's serving endpoints, and to those in a trial their revision's share.
func (c *chain) setEndpoints(sets []*discoveryv1.EndpointSlice, port, node string) {
	c.endpoints, c.weights = objects.ServingEndpoints(sets, port, node), nil
	splits := objects.ServingSplits(sets, port, c.endpoints)
	if len(splits) == 0 {
		return
	}
	const usual = 10_000
	weights := map[netip.AddrPort]uint32{}
	for _, e := range c.endpoints {
		weights[e] = usual
	}
	for _, s := range splits {
		whole := float64(usual * (len(s.New) + len(s.Old)))
		for _, e := range s.New {
			weights[e] = uint32(math.Ceil(whole * s.Share / float64(len(s.New))))
		}
		for _, e := range s.Old {
			weights[e] = uint32(math.Ceil(whole * (1 - s.Share) / float64(len(s.Old))))
		}
	}
	c.endpoints = slices.DeleteFunc(c.endpoints, func(e netip.AddrPort) bool { return weights[e] == 0 })
	for _, e := range c.endpoints {
		c.weights = append(c.weights, weights[e])
	}
}

// draws returns, for each endpoint, what matches its share of the connections that those before it have left.
func (c *chain) draws() []fragment {
	draws := make([]fragment, len(c.endpoints))
	var left uint32
	for i := range slices.Backward(c.endpoints) {
		if c.weights == nil {
			draws[i] = oneIn(len(c.endpoints) - i)
			continue
		}
		left += c.weights[i]
		draws[i] = chance(c.weights[i], left)
	}
	return draws
}

// A gate passes connections from some sources to another chain.
type gate struct {
	from netip.Prefix // the zero value stands for this machine
	next string
}

// A ruleset is all that one Service, or one pod's host ports, add to the table.
type ruleset struct {
	created   time.Time // the oldest ruleset wins a frontend that several want
	chains    []chain
	frontends map[frontend]string // to the name of a chain
}

// add records c once, and returns its name.
func (r *ruleset) add(c chain) string {
	if !slices.ContainsFunc(r.chains, func(have chain) bool { return have.name == c.name }) {
		r.chains = append(r.chains, c)
	}
	return c.name
}

func (r *ruleset) expose(protocol uint8, addr netip.Addr, port int32, chain string) {
	if r.frontends == nil {
		r.frontends = map[frontend]string{}
	}
	r.frontends[frontend{protocol, netip.AddrPortFrom(addr, uint16(port))}] = chain
}

// forward sends a port of this machine to one place.
func (r *ruleset) forward(owner string, protocol corev1.Protocol, from, to netip.AddrPort) {
	c := chain{
		name:      fmt.Sprintf("%s/%s/%s/%d", owner, strings.ToLower(string(protocol)), from.Addr(), from.Port()),
		protocol:  protocolNumber(protocol),
		endpoints: []netip.AddrPort{to},
		hostOnly:  !from.Addr().IsUnspecified(),
	}
	r.expose(c.protocol, from.Addr(), int32(from.Port()), r.add(c))
}

// serviceRules translates a Service into this node's rules.
func (c *Config) serviceRules(svc *corev1.Service, sets []*discoveryv1.EndpointSlice) ruleset {
	clusterIP, ok := parseIPv4(svc.Spec.ClusterIP)
	if _, foreign := svc.Labels[labelProxyName]; !ok || foreign {
		return ruleset{}
	}
	r := ruleset{created: svc.CreationTimestamp.Time}
	for i, port := range svc.Spec.Ports {
		all := chain{
			name:     fmt.Sprintf("service/%s/%s/%s/%d", svc.Namespace, svc.Name, strings.ToLower(string(port.Protocol)), port.Port),
			protocol: protocolNumber(port.Protocol),
			affinity: affinity(svc),
		}
		local := all
		local.name += "/local"
		all.setEndpoints(sets, port.Name, "")
		if svc.Namespace == "default" && svc.Name == "kubernetes" && c.API.IsValid() {
			all.endpoints, all.weights = []netip.AddrPort{c.API}, nil
		}

		internal := all
		if ptr.Deref(svc.Spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal {
			internal = local
			internal.setEndpoints(sets, port.Name, c.Node)
		}
		if svc.Labels[names.GatewayService] == "true" { // The edge listens on every address, and asks which was dialled.
			internal = chain{name: all.name + "/edge", protocol: all.protocol}
			internal.endpoints = []netip.AddrPort{netip.AddrPortFrom(c.gateway(), uint16(port.Port))}
		}
		r.expose(all.protocol, clusterIP, port.Port, r.add(internal))

		if i == 0 && svc.Annotations[names.AllPorts] == "true" {
			r.exposeOtherPorts(clusterIP, internal)
		}
		if host, ok := parseIPv4(svc.Annotations[names.HostIP]); ok && !c.assigns(host) && !host.IsUnspecified() {
			onHost := all
			onHost.name, onHost.hostOnly = all.name+"/host", true
			r.expose(all.protocol, host, port.Port, r.add(onHost))
		}

		externalIPs, balancerIPs := c.outsideAddresses(svc)
		if port.NodePort == 0 && len(externalIPs)+len(balancerIPs) == 0 {
			continue
		}
		external := r.add(all)
		if svc.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
			// The policy binds outside clients only.
			local.name = all.name + "/external"
			local.gates = []gate{{from: c.ClusterRange, next: all.name}, {next: all.name}}
			local.setEndpoints(sets, port.Name, c.Node)
			external = r.add(local)
		}
		if port.NodePort != 0 {
			r.expose(all.protocol, netip.IPv4Unspecified(), port.NodePort, external)
		}
		for _, addr := range externalIPs {
			r.expose(all.protocol, addr, port.Port, external)
		}
		if ranges := sourceRanges(svc); len(ranges) > 0 && len(balancerIPs) > 0 {
			external = r.add(chain{name: all.name + "/sources", protocol: all.protocol, gates: admit(ranges, external), silent: true})
		}
		for _, addr := range balancerIPs {
			r.expose(all.protocol, addr, port.Port, external)
		}
	}
	return r
}

// exposeOtherPorts sends the rest of a cluster IP's ports to the pods of one of its chains, each to the same port.
func (r *ruleset) exposeOtherPorts(clusterIP netip.Addr, like chain) {
	owner := strings.Join(strings.Split(like.name, "/")[:3], "/")
	like.endpoints = slices.Clone(like.endpoints)
	for i, e := range like.endpoints {
		like.endpoints[i] = netip.AddrPortFrom(e.Addr(), 0)
	}
	for _, protocol := range []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP} {
		like.name, like.protocol = owner+"/"+strings.ToLower(string(protocol))+"/other", protocolNumber(protocol)
		r.expose(like.protocol, clusterIP, 0, r.add(like))
	}
}

// labelProxyName hands a Service to another proxy.
const labelProxyName = "service.kubernetes.io/service-proxy-name"

// outsideAddresses returns a Service's external and load balancer addresses,
// but for any that would capture another Service's or a pod's traffic.
func (c *Config) outsideAddresses(svc *corev1.Service) (external, balancer []netip.Addr) {
	usable := func(s string) (netip.Addr, bool) {
		addr, ok := parseIPv4(s)
		return addr, ok && !c.assigns(addr) && !addr.IsLoopback() && !addr.IsUnspecified()
	}
	for _, ip := range svc.Spec.ExternalIPs {
		if addr, ok := usable(ip); ok {
			external = append(external, addr)
		}
	}
	for _, in := range svc.Status.LoadBalancer.Ingress {
		if addr, ok := usable(in.IP); ok && ptr.Deref(in.IPMode, "") != corev1.LoadBalancerIPModeProxy {
			balancer = append(balancer, addr)
		}
	}
	return external, balancer
}

// assigns reports whether addr is one that the cluster gives to a Service or a pod.
func (c *Config) assigns(addr netip.Addr) bool {
	return c.ServiceRange.Contains(addr) || c.ClusterRange.Contains(addr) && addr != c.gateway()
}

func sourceRanges(svc *corev1.Service) []string {
	if len(svc.Spec.LoadBalancerSourceRanges) > 0 {
		return svc.Spec.LoadBalancerSourceRanges
	}
	if list := strings.TrimSpace(svc.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]); list != "" {
		return strings.Split(list, ",")
	}
	return nil
}

// admit makes a gate of each IPv4 range. Any other admits nobody.
func admit(ranges []string, next string) []gate {
	var gates []gate
	for _, s := range ranges {
		if p, err := netip.ParsePrefix(strings.TrimSpace(s)); err == nil && p.Addr().Is4() {
			gates = append(gates, gate{from: p, next: next})
		}
	}
	return gates
}

func affinity(svc *corev1.Service) time.Duration {
	if svc.Spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if c := svc.Spec.SessionAffinityConfig; c != nil && c.ClientIP != nil {
		seconds = ptr.Deref(c.ClientIP.TimeoutSeconds, seconds)
	}
	return time.Duration(seconds) * time.Second
}

func protocolNumber(p corev1.Protocol) uint8 {
	switch p {
	case corev1.ProtocolUDP:
		return unix.IPPROTO_UDP
	case corev1.ProtocolSCTP:
		return unix.IPPROTO_SCTP
	default:
		return unix.IPPROTO_TCP
	}
}

func parseIPv4(s string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(s)
	return addr, err == nil && addr.Is4()
}
