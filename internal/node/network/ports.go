//go:build linux

package network

import (
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

// reservePorts tells the table which ports are the machines' own, and where the servers are.
func (n *Network) reservePorts() {
	ports, servers := map[string]bool{}, map[string]bool{}
	for p := range lookup.ReservedPorts(n.state) {
		ports[portKey(protocolNumber(p.Protocol), uint16(p.Number))] = true
	}
	delete(ports, portKey(protocolNumber(corev1.ProtocolTCP), objects.KubeletPort)) // setKubelets translates it, ahead of any other claim
	if n.cfg.API.IsValid() {
		servers[addressKey(n.cfg.API.Addr())] = true
	}
	for _, set := range lookup.EndpointSlices(n.state, metav1.NamespaceDefault, lookup.APIService) {
		for i := range set.Endpoints {
			if addr, ok := objects.EndpointAddress(&set.Endpoints[i]); ok && !n.cfg.assigns(addr) {
				servers[addressKey(addr)] = true
			}
		}
	}
	n.table.setMembers(n.table.reserved, ports)
	n.table.setMembers(n.table.servers, servers)
}

// checkHostPorts refuses a pod with a host port that the table would not serve.
func (n *Network) checkHostPorts(pod *corev1.Pod) error {
	for _, port := range containerPorts(pod) {
		if port.HostPort == 0 {
			continue
		}
		wanted := lookup.Port{Protocol: port.Protocol, Number: port.HostPort}
		if err := lookup.ReservedPorts(n.cfg.Store.Durable()).Check(wanted); err != nil {
			return fmt.Errorf("%w: choose another hostPort", err)
		}
		if host, ok := parseIPv4(port.HostIP); ok && (n.cfg.assigns(host) || host.IsLoopback() && host != localhost()) {
			return fmt.Errorf("hostIP %s cannot be served: choose 127.0.0.1, or an address by which other machines reach the node", host)
		}
	}
	return nil
}

// hostPortRules sends the pod's host ports to its address.
func (c *Config) hostPortRules(pod *corev1.Pod, addr netip.Addr) ruleset {
	var r ruleset
	for _, port := range containerPorts(pod) {
		host, ok := netip.IPv4Unspecified(), true
		if port.HostIP != "" {
			host, ok = parseIPv4(port.HostIP)
		}
		if ok && port.HostPort != 0 && !c.assigns(host) {
			r.created = pod.CreationTimestamp.Time
			r.forward(podKey(pod.UID), port.Protocol,
				netip.AddrPortFrom(host, uint16(port.HostPort)), netip.AddrPortFrom(addr, uint16(port.ContainerPort)))
		}
	}
	return r
}

func containerPorts(pod *corev1.Pod) []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			ports = append(ports, containers[i].Ports...)
		}
	}
	return ports
}
