// Package endpoints publishes where each Service's pods are, both as
// EndpointSlices and as the older Endpoints.
package endpoints

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// group is the endpoints that serve the same ports, and so can share a slice or a subset.
type group struct {
	family    discoveryv1.AddressType
	ports     []discoveryv1.EndpointPort
	endpoints []*discoveryv1.Endpoint
}

func (g *group) signature() string {
	parts := make([]string, len(g.ports))
	for i, p := range g.ports {
		parts[i] = fmt.Sprintf("%s/%s/%d/%s",
			ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, ""), ptr.Deref(p.Port, 0), ptr.Deref(p.AppProtocol, ""))
	}
	slices.Sort(parts)
	return fmt.Sprint(g.family, parts)
}

// serves reports whether a group has any of a Service's ports, or need not.
func (g *group) serves(svc *corev1.Service) bool { return len(g.ports) > 0 || len(svc.Spec.Ports) == 0 }

// selects reports whether a Service's endpoints come from pods.
func selects(svc *corev1.Service) bool {
	return svc != nil && len(svc.Spec.Selector) > 0 && svc.Spec.Type != corev1.ServiceTypeExternalName
}

// backends returns the endpoints of a Service's pods, in order of their names. It
// stops once it has enough that are ready to serve.
// Each pod is passed to found, unless that is nil.
func backends(s controller.State, svc *corev1.Service, enough int, found func(*corev1.Pod)) []*group {
	var groups []*group
	var numbers [][]int32 // the target ports of each group
	family, zones := familyOf(svc), map[string]string{}
	targets := make([]int32, len(svc.Spec.Ports))
	for pod := range workload.Matching(s, svc.Namespace, labels.SelectorFromValidatedSet(svc.Spec.Selector)) {
		address := addressOf(pod, family)
		if address == "" {
			continue
		}
		if found != nil {
			found(pod)
		}
		for i := range targets {
			targets[i] = targetPort(pod, &svc.Spec.Ports[i])
		}
		i := slices.IndexFunc(numbers, func(n []int32) bool { return slices.Equal(n, targets) })
		if i < 0 {
			i, numbers, groups = len(groups), append(numbers, slices.Clone(targets)), append(groups, &group{family: family})
			for j, p := range svc.Spec.Ports {
				if targets[j] != 0 {
					groups[i].ports = append(groups[i].ports, discoveryv1.EndpointPort{
						Name: &p.Name, Protocol: &p.Protocol, Port: new(targets[j]), AppProtocol: p.AppProtocol,
					})
				}
			}
		}
		zone, known := zones[pod.Spec.NodeName]
		if !known {
			zone = zoneOf(kinds.Nodes.Get(s, "", pod.Spec.NodeName))
			zones[pod.Spec.NodeName] = zone
		}
		e := endpointOf(svc, pod, address, zone)
		groups[i].endpoints = append(groups[i].endpoints, e)
		if *e.Conditions.Ready && groups[i].serves(svc) {
			enough--
			if enough == 0 {
				break
			}
		}
	}
	return groups
}

func familyOf(svc *corev1.Service) discoveryv1.AddressType {
	if len(svc.Spec.IPFamilies) > 0 {
		return discoveryv1.AddressType(svc.Spec.IPFamilies[0])
	}
	return discoveryv1.AddressTypeIPv4
}

func familyOfAddress(address string) discoveryv1.AddressType {
	if strings.Contains(address, ":") {
		return discoveryv1.AddressTypeIPv6
	}
	return discoveryv1.AddressTypeIPv4
}

// addressOf returns the address at which a pod may be serving, if there is one.
func addressOf(pod *corev1.Pod, family discoveryv1.AddressType) string {
	if objects.PodFinished(pod) {
		return ""
	}
	for _, ip := range pod.Status.PodIPs {
		if familyOfAddress(ip.IP) == family {
			return ip.IP
		}
	}
	if familyOfAddress(pod.Status.PodIP) == family {
		return pod.Status.PodIP
	}
	return ""
}

// targetPort returns the pod's port behind a Service's, or 0 if it has none by that name.
func targetPort(pod *corev1.Pod, port *corev1.ServicePort) int32 {
	if port.TargetPort.Type == intstr.Int {
		return cmp.Or(port.TargetPort.IntVal, port.Port)
	}
	for p := range objects.ServedPorts(pod) {
		if p.Name == port.TargetPort.StrVal && p.Protocol == port.Protocol {
			return p.ContainerPort
		}
	}
	return 0
}

// endpointOf returns an endpoint that points into pod, so what is stored must be a copy.
func endpointOf(svc *corev1.Service, pod *corev1.Pod, address, zone string) *discoveryv1.Endpoint {
	// A plan makes one for every pod, so all its parts are one allocation.
	e := &struct {
		discoveryv1.Endpoint
		addresses                   [1]string
		zone                        string
		target                      corev1.ObjectReference
		ready, serving, terminating bool
	}{
		addresses: [1]string{address}, zone: zone, serving: objects.PodReady(pod), terminating: pod.DeletionTimestamp != nil,
		target: corev1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
	}
	e.ready = svc.Spec.PublishNotReadyAddresses || e.serving && !e.terminating
	e.Addresses, e.TargetRef = e.addresses[:], &e.target
	e.Conditions = discoveryv1.EndpointConditions{Ready: &e.ready, Serving: &e.serving, Terminating: &e.terminating}
	if pod.Spec.Hostname != "" && pod.Spec.Subdomain == svc.Name {
		e.Hostname = &pod.Spec.Hostname
	}
	if pod.Spec.NodeName != "" {
		e.NodeName = &pod.Spec.NodeName
	}
	if zone != "" {
		e.Zone = &e.zone
	}
	if preference := ptr.Deref(svc.Spec.TrafficDistribution, ""); preference != "" && *e.Conditions.Ready {
		var hints discoveryv1.EndpointHints
		if e.Zone != nil {
			hints.ForZones, e.Hints = []discoveryv1.ForZone{{Name: *e.Zone}}, &hints
		}
		if e.NodeName != nil && preference == corev1.ServiceTrafficDistributionPreferSameNode {
			hints.ForNodes, e.Hints = []discoveryv1.ForNode{{Name: *e.NodeName}}, &hints
		}
	}
	return &e.Endpoint
}

func zoneOf(node *corev1.Node) string {
	if node == nil {
		return ""
	}
	return node.Labels[corev1.LabelTopologyZone]
}

// labelsFor returns the labels that a Service passes on to what is published for it.
func labelsFor(svc *corev1.Service, from map[string]string) map[string]string {
	labels := maps.Collect(maps.All(from))
	delete(labels, corev1.IsHeadlessService)
	if svc.Spec.ClusterIP == corev1.ClusterIPNone {
		labels[corev1.IsHeadlessService] = ""
	}
	return labels
}

// podChanged wakes the Services that select a pod, if they would now publish it differently.
func podChanged(w controller.Waker, old, pod *corev1.Pod) {
	if old != nil && pod != nil && old.Status.PodIP == pod.Status.PodIP && slices.Equal(old.Status.PodIPs, pod.Status.PodIPs) &&
		objects.PodReady(old) == objects.PodReady(pod) && workload.Active(old) == workload.Active(pod) &&
		objects.PodFinished(old) == objects.PodFinished(pod) && maps.Equal(old.Labels, pod.Labels) &&
		old.Annotations[names.SleepAfter] == pod.Annotations[names.SleepAfter] {
		return
	}
	wakeServices(w, old)
	wakeServices(w, pod)
}

func wakeServices(w controller.Waker, pod *corev1.Pod) {
	if pod == nil || pod.Status.PodIP == "" && len(pod.Status.PodIPs) == 0 {
		return
	}
	for label, value := range pod.Labels {
		for svc := range kinds.Services.Find(w, kinds.Selecting(pod.Namespace, label, value)) {
			if labels.ValidatedSetSelector(svc.Spec.Selector).Matches(labels.Set(pod.Labels)) {
				w.Add(kinds.Services.KeyOf(svc))
			}
		}
	}
}
