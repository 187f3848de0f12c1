// Package objectstest builds the store that the tests of a node's network, DNS and
// ingress read from.
package objectstest

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Store is a memory store whose writes are durable when they return.
type Store struct {
	*store.Store
	t testing.TB
}

// NewStore returns a store that is closed when the test ends.
func NewStore(t testing.TB) Store {
	st, err := store.Open(t.Context(), store.Config{Codec: kinds.NewCatalog(builtin.All())})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = st.Close() })
	return Store{st, t}
}

// Put stores copies of the objects in one transaction.
func (s Store) Put(objects ...store.Object) {
	s.each(objects, (*store.Tx).Put)
}

// Delete removes the objects in one transaction.
func (s Store) Delete(objects ...store.Object) {
	s.each(objects, (*store.Tx).Delete)
}

func (s Store) each(objects []store.Object, write func(*store.Tx, store.Key, store.Object)) {
	state, err := s.Update(func(tx *store.Tx) error {
		for _, obj := range objects {
			key := store.Key{Resource: resource(obj), Namespace: obj.GetNamespace(), Name: obj.GetName()}
			write(tx, key, obj.DeepCopyObject().(store.Object))
		}
		return nil
	})
	if err == nil {
		err = state.Wait(s.t.Context())
	}
	if err != nil {
		s.t.Fatal(err)
	}
}

func resource(obj store.Object) string {
	switch obj := obj.(type) {
	case *kinds.Packed:
		plural := strings.NewReplacer("class", "classe", "policy", "policie").Replace(strings.ToLower(obj.Kind)) + "s"
		return plural + "." + obj.GroupVersionKind().Group
	case *corev1.Namespace:
		return kinds.Namespaces.Resource()
	case *corev1.Node:
		return kinds.Nodes.Resource()
	case *corev1.Pod:
		return kinds.Pods.Resource()
	case *corev1.Secret:
		return kinds.Secrets.Resource()
	case *corev1.Service:
		return kinds.Services.Resource()
	case *discoveryv1.EndpointSlice:
		return kinds.EndpointSlices.Resource()
	case *networkingv1.Ingress:
		return kinds.Ingresses.Resource()
	case *networkingv1.NetworkPolicy:
		return kinds.NetworkPolicies.Resource()
	case *networkingv1.IngressClass:
		return kinds.IngressClasses.Resource()
	}
	panic("objectstest: unknown kind")
}

// Meta names an object of the default namespace, whose UID is its name.
func Meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name)}
}

// Service returns a Service with TCP port 80, named http, and UDP port 80, named echo.
func Service(name, clusterIP string) *corev1.Service {
	return &corev1.Service{ObjectMeta: Meta(name), Spec: corev1.ServiceSpec{ClusterIP: clusterIP, Ports: []corev1.ServicePort{
		{Name: "http", Protocol: corev1.ProtocolTCP, Port: 80},
		{Name: "echo", Protocol: corev1.ProtocolUDP, Port: 80},
	}}}
}

// Slice returns the EndpointSlice of such a Service, with both ports at 8080.
func Slice(service string, endpoints ...discoveryv1.Endpoint) *discoveryv1.EndpointSlice {
	set := &discoveryv1.EndpointSlice{ObjectMeta: Meta(service), AddressType: discoveryv1.AddressTypeIPv4, Endpoints: endpoints}
	set.Labels = map[string]string{discoveryv1.LabelServiceName: service}
	for _, p := range Service(service, "").Spec.Ports {
		set.Ports = append(set.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: new(int32(8080))})
	}
	return set
}

// Endpoint returns a ready endpoint for the named pod.
func Endpoint(pod string, addr netip.Addr) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{Addresses: []string{addr.String()}, TargetRef: &corev1.ObjectReference{Name: pod, UID: types.UID(pod)}}
}

// Terminating returns e as it is once its pod is deleted, and still serves.
func Terminating(e discoveryv1.Endpoint) discoveryv1.Endpoint {
	e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
	return e
}

// Ingress returns an Ingress that sends a host's paths to port 80 of a Service.
func Ingress(name, host string, kind networkingv1.PathType, path, service string) *networkingv1.Ingress {
	backend := networkingv1.IngressBackend{
		Service: &networkingv1.IngressServiceBackend{Name: service, Port: networkingv1.ServiceBackendPort{Number: 80}},
	}
	rule := networkingv1.IngressRule{Host: host}
	rule.HTTP = &networkingv1.HTTPIngressRuleValue{Paths: []networkingv1.HTTPIngressPath{{Path: path, PathType: &kind, Backend: backend}}}
	return &networkingv1.Ingress{ObjectMeta: Meta(name), Spec: networkingv1.IngressSpec{Rules: []networkingv1.IngressRule{rule}}}
}

// Eventually fails the test unless check returns nil within a minute.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
		time.Sleep(pause)
	}
}
