package kinds

import (
	"encoding/binary"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/store"
)

// OwnedBy finds the objects, of any kind and namespace, with an owner reference to uid.
func OwnedBy(uid types.UID) store.Term { return store.Term{Index: "owner", Value: string(uid)} }

// Orphans finds the pods, ReplicaSets, ControllerRevisions and Jobs of a namespace
// that have no controller.
func Orphans(namespace string) store.Term { return store.Term{Index: "orphan", Value: namespace} }

// OnNode finds the pods bound to a node. An empty name finds those that are not bound.
func OnNode(name string) store.Term { return store.Term{Index: "node", Value: name} }

// Repelling finds the bound pods that have a required anti-affinity.
func Repelling() store.Term { return store.Term{Index: "repelling"} }

// Labelled finds the pods and EndpointSlices of a namespace that have a label.
func Labelled(namespace, key, value string) store.Term {
	return store.Term{Index: "label", Value: namespace + " " + key + "=" + value}
}

// Selecting finds the Services of a namespace whose selector's least key has this
// value. Asking for each label of a pod finds every Service that may select it.
func Selecting(namespace, key, value string) store.Term {
	return store.Term{Index: "selector", Value: namespace + " " + key + "=" + value}
}

// WithClusterIP finds the Service that holds an address. Terms sort as addresses do.
func WithClusterIP(ip netip.Addr) store.Term {
	return store.Term{Index: "ip", Value: string(ip.AsSlice())}
}

// WithNodePort finds the Service that holds a node port or health-check port.
// Terms sort as ports do.
func WithNodePort(port uint32) store.Term {
	return store.Term{Index: "port", Value: string(binary.BigEndian.AppendUint32(nil, port))}
}

// Terms returns what an object is indexed under.
func (*Catalog) Terms(key store.Key, obj Object) []store.Term {
	var terms []store.Term
	for _, ref := range obj.GetOwnerReferences() {
		terms = append(terms, OwnedBy(ref.UID))
	}
	switch key.Resource {
	case Pods.Resource(), ReplicaSets.Resource(), ControllerRevisions.Resource(), Jobs.Resource():
		if metav1.GetControllerOfNoCopy(obj) == nil {
			terms = append(terms, Orphans(key.Namespace))
		}
	}
	if key.Resource == Pods.Resource() || key.Resource == EndpointSlices.Resource() {
		for k, v := range obj.GetLabels() {
			terms = append(terms, Labelled(key.Namespace, k, v))
		}
	}
	switch obj := obj.(type) {
	case *corev1.Pod:
		terms = append(terms, OnNode(obj.Spec.NodeName))
		if a := obj.Spec.Affinity; obj.Spec.NodeName != "" && a != nil && a.PodAntiAffinity != nil &&
			len(a.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0 {
			terms = append(terms, Repelling())
		}
	case *corev1.Service:
		terms = appendServiceTerms(terms, obj)
	}
	slices.SortFunc(terms, store.Term.Compare)
	return slices.Compact(terms)
}

func appendServiceTerms(terms []store.Term, svc *corev1.Service) []store.Term {
	least := ""
	for key := range svc.Spec.Selector {
		if least == "" || key < least {
			least = key
		}
	}
	if least != "" {
		terms = append(terms, Selecting(svc.Namespace, least, svc.Spec.Selector[least]))
	}
	if ip, err := netip.ParseAddr(svc.Spec.ClusterIP); err == nil {
		terms = append(terms, WithClusterIP(ip))
	}
	for _, port := range NodePorts(svc) {
		terms = append(terms, WithNodePort(port))
	}
	return terms
}

// NodePorts returns the node ports that a Service holds, that of its health check too.
func NodePorts(svc *corev1.Service) (ports []uint32) {
	for _, p := range svc.Spec.Ports {
		if p.NodePort != 0 {
			ports = append(ports, uint32(p.NodePort))
		}
	}
	if p := svc.Spec.HealthCheckNodePort; p != 0 {
		ports = append(ports, uint32(p))
	}
	return ports
}
