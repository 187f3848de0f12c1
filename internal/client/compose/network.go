package compose

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	localhost = "127.0.0.1"
	// maxPorts bounds those that one service publishes, since a range becomes an entry for each.
	maxPorts = 100
)

func (c *conversion) checkNetworks() {
	used := map[string]bool{}
	for _, s := range c.Services {
		for name := range s.Networks {
			used[name] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(used)) {
		switch at, network := (path{"networks", name}), c.Networks[name]; {
		case network.Internal:
			c.refuse(at.to("internal"), "is not supported, and without it the services would reach the outside: remove it if they may")
		case network.Driver != "" && network.Driver != "bridge" && network.Driver != "overlay":
			c.warn(at.to("driver"), "%q is not supported, so the services have addresses of the cluster's", network.Driver)
		case len(used) > 1 && name != "default":
			c.warn(at, "is not kept apart: every service can reach every other")
		}
	}
}

func protocolOf(text string) corev1.Protocol {
	return corev1.Protocol(strings.ToUpper(cmp.Or(text, "tcp")))
}

// containerPorts returns those that the file tells of, the most telling first.
func (s *service) containerPorts() (ports []corev1.ContainerPort) {
	add := func(number int32, protocol string) {
		port := corev1.ContainerPort{ContainerPort: number, Protocol: protocolOf(protocol)}
		if number != 0 && !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	add(s.extra.port, "")
	for _, p := range s.config.Ports[:min(len(s.config.Ports), maxPorts)] {
		add(int32(p.Target), p.Protocol)
	}
	for _, text := range s.config.Expose {
		text, protocol, _ := strings.Cut(text, "/")
		first, _, _ := strings.Cut(text, "-") // The others can reach any port, so a range need not be spelled out.
		number, err := strconv.ParseUint(first, 10, 16)
		if err != nil {
			s.refuse(s.at.to("expose", text), "is not a port")
		}
		add(int32(number), protocol)
	}
	return ports
}

// mainPort returns 0 if the service tells of no TCP port.
func (s *service) mainPort() int32 {
	for _, p := range s.container.Ports {
		if p.Protocol == corev1.ProtocolTCP {
			return p.ContainerPort
		}
	}
	return 0
}

func servicePort(number, target int32, protocol corev1.Protocol) corev1.ServicePort {
	name := fmt.Sprint(strings.ToLower(string(protocol)), "-", number)
	return corev1.ServicePort{Name: name, Port: number, TargetPort: intstr.FromInt32(target), Protocol: protocol}
}

func (s *service) expose(all []*service) {
	if s.oneOff() {
		if len(s.config.Ports)+len(s.extra.hosts) > 0 || s.extra.sleepAfter != "" {
			s.warn(s.at, "runs once, so it gets no port, no host and no sleep")
		}
		return
	}
	s.addName(all)
	s.publish(all)
	s.addIngress()
}

// addName adds the Service by which the others reach this one. Its address outlasts a rollout,
// for clients that look a name up only once, as nginx does. Elsewhere only a headless one serves every port.
func (s *service) addName(all []*service) {
	svc := &corev1.Service{ObjectMeta: s.meta(s.name), Spec: corev1.ServiceSpec{Selector: s.labels()}}
	for _, p := range s.container.Ports {
		svc.Spec.Ports = append(svc.Spec.Ports, servicePort(p.ContainerPort, p.ContainerPort, p.Protocol))
	}
	// With one pod at a time there is no better one to choose, and a server may call itself while it starts.
	svc.Spec.PublishNotReadyAddresses = s.exclusive != ""
	aliases := s.aliases(all)
	if s.Foreign {
		svc.Spec.ClusterIP = corev1.ClusterIPNone
		if len(aliases) > 0 {
			s.warn(s.at, "is reached as %s alone on this cluster, and not as %s", s.name, strings.Join(aliases, " or "))
		}
		s.add(s.at, "v1", "Service", svc)
		return
	}
	if len(svc.Spec.Ports) == 0 {
		svc.Spec.Ports = []corev1.ServicePort{servicePort(80, 80, corev1.ProtocolTCP)} // A cluster IP must have some port.
	}
	metav1.SetMetaDataAnnotation(&svc.ObjectMeta, names.AllPorts, "true")
	if len(aliases) > 0 {
		metav1.SetMetaDataAnnotation(&svc.ObjectMeta, names.Aliases, strings.Join(aliases, ","))
	}
	s.add(s.at, "v1", "Service", svc)
}

func (s *service) aliases(all []*service) (aliases []string) {
	given := []string{s.config.Name, s.config.ContainerName, s.config.Hostname}
	for _, network := range s.config.Networks {
		if network != nil {
			given = append(given, network.Aliases...)
		}
	}
	for _, other := range all {
		for _, link := range other.config.Links {
			if name, alias, _ := strings.Cut(link, ":"); name == s.config.Name {
				given = append(given, alias)
			}
		}
	}
	slices.Sort(given)
	for _, name := range given {
		switch name = strings.ToLower(name); {
		case name == "" || name == s.name || slices.Contains(aliases, name):
		case !objects.ValidAlias(name) || len(aliases) == objects.MaxAliases:
			s.warn(s.at, "cannot be reached as %q: a service has up to %d further names, of up to four labels", name, objects.MaxAliases)
		default:
			aliases = append(aliases, name)
		}
	}
	return aliases
}

// publish adds a Service for each address that ports are bound to. A host port would keep a new pod from starting beside the old.
func (s *service) publish(all []*service) {
	if len(s.config.Ports) > maxPorts {
		s.refuse(s.at.to("ports"), "are more than %d: use network_mode: host", maxPorts)
		return
	}
	if s.pod.Spec.HostNetwork {
		if len(s.config.Ports) > 0 {
			s.warn(s.at.to("ports"), "have no effect on the host's network, where every port that the program listens on is open")
		}
		return
	}
	services := map[string]*corev1.Service{}
	for _, p := range s.config.Ports {
		svc, port := s.publication(p, all)
		if svc == nil {
			continue
		}
		svc = cmp.Or(services[svc.Name], svc)
		services[svc.Name] = svc
		if !slices.Contains(svc.Spec.Ports, port) {
			svc.Spec.Ports = append(svc.Spec.Ports, port)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(services)) {
		s.add(s.at.to("ports"), "v1", "Service", services[name])
	}
}

// publication returns the kind of Service that a port needs, or nil if the port is left out.
func (s *service) publication(p types.ServicePortConfig, all []*service) (*corev1.Service, corev1.ServicePort) {
	first, _, _ := strings.Cut(p.Published, "-")
	at := s.at.to("ports", cmp.Or(first, fmt.Sprint(p.Target)))
	number, err := strconv.ParseUint(cmp.Or(first, "0"), 10, 16)
	host, hostErr := netip.ParseAddr(cmp.Or(p.HostIP, "0.0.0.0"))
	port := servicePort(cmp.Or(int32(number), int32(p.Target)), int32(p.Target), protocolOf(p.Protocol))
	if host.IsLoopback() && host.String() != localhost {
		s.warn(at, "is bound to %s in place of %s", localhost, host)
		host = netip.MustParseAddr(localhost)
	}
	svc := &corev1.Service{Spec: corev1.ServiceSpec{Selector: s.labels()}}
	switch {
	case err != nil || hostErr != nil:
		s.refuse(at, "is not a port, or an address and a port")
	case !host.IsUnspecified() && (number == 0 || !host.Is4() || s.Foreign):
		s.warn(at, "is not published: a port that is bound to an address needs a number, IPv4 and Wherry's nodes")
	case number == 0:
		svc.ObjectMeta, svc.Spec.Type = s.meta(s.name+"-node-ports"), corev1.ServiceTypeNodePort
		return svc, port
	case !s.claimPort(at, host, port, all): // It has said why.
	case host.IsUnspecified():
		svc.ObjectMeta, svc.Spec.Type = s.meta(s.name+"-published"), corev1.ServiceTypeLoadBalancer
		if !s.Foreign {
			svc.Spec.AllocateLoadBalancerNodePorts = new(false)
			metav1.SetMetaDataAnnotation(&svc.ObjectMeta, names.HostIP, localhost)
		}
		return svc, port
	default:
		svc.ObjectMeta = s.meta(label(s.name + "-on-" + host.String()))
		metav1.SetMetaDataAnnotation(&svc.ObjectMeta, names.HostIP, host.String())
		return svc, port
	}
	return nil, port
}

// claimPort reports whether a port of the machine is free for this service, as far as can be told.
func (s *service) claimPort(at path, host netip.Addr, port corev1.ServicePort, all []*service) bool {
	if port.Protocol == corev1.ProtocolTCP && (port.Port == 80 || port.Port == 443) && !s.Foreign && !host.IsLoopback() {
		switch {
		case len(s.extra.hosts) > 0:
			s.warn(at, "is left to the ingress, which serves %s there", s.extra.hosts[0])
			return false
		case s.OtherIngress != "" || slices.ContainsFunc(all, func(other *service) bool { return len(other.extra.hosts) > 0 }):
			s.refuse(at, "would be taken from the ingress, which serves %s: give the service a host in %s, or another port",
				cmp.Or(s.OtherIngress, "this project's hosts"), extensionKey)
			return false
		}
	}
	key := port.Name
	if !host.IsUnspecified() && !host.IsLoopback() {
		key += host.String()
	}
	if other := s.published[key]; other != "" && other != s.config.Name {
		s.refuse(at, "is published by %s too", other)
	}
	s.published[key] = s.config.Name
	return true
}

func (s *service) addIngress() {
	if len(s.extra.hosts) == 0 {
		return
	}
	at, port := s.at.to(extensionKey, "host"), s.mainPort()
	if port == 0 {
		s.refuse(at, "needs to know the container's port: add port to %s", extensionKey)
	}
	if s.Foreign {
		s.warn(at, "gets no certificate on this cluster")
	}
	in := &networkingv1.Ingress{ObjectMeta: s.meta(s.name)}
	metav1.SetMetaDataAnnotation(&in.ObjectMeta, names.TLS, names.TLSAuto)
	backend := &networkingv1.IngressServiceBackend{Name: s.name, Port: networkingv1.ServiceBackendPort{Number: port}}
	for _, host := range s.extra.hosts {
		rule := networkingv1.IngressRule{Host: host}
		rule.HTTP = &networkingv1.HTTPIngressRuleValue{Paths: []networkingv1.HTTPIngressPath{
			{Path: "/", PathType: new(networkingv1.PathTypePrefix), Backend: networkingv1.IngressBackend{Service: backend}},
		}}
		in.Spec.Rules = append(in.Spec.Rules, rule)
	}
	s.add(at, "networking.k8s.io/v1", "Ingress", in)
}
