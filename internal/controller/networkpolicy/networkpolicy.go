// Package networkpolicy warns where NetworkPolicies do less or more than their authors would expect.
// It writes nothing else: nodes enforce them.
package networkpolicy

import (
	"context"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// settling lets the rest of a manifest arrive, in which one policy often opens what another has closed.
	settling = 5 * time.Second
	// recheck is when a warning that still holds is recorded again, if its event has expired.
	recheck = 10 * time.Minute
)

// Warn is the step of admission that tells a policy's writer.
func Warn(_ context.Context, w *registry.Write) error {
	if p, ok := w.New.(*networkingv1.NetworkPolicy); ok {
		for _, message := range policy.Shortfalls(w.State, p) {
			w.AddWarning(message)
		}
	}
	return nil
}

// New returns the controller. Its keys are the namespaces that have a policy.
func New() controller.Controller {
	wake := func(w controller.Waker, namespace string) {
		for p := range kinds.NetworkPolicies.List(w, namespace) {
			w.AddAfter(kinds.Namespaces.Key("", p.Namespace), settling)
			if namespace != metav1.NamespaceAll {
				return
			}
		}
	}
	wakeNamespace := func(w controller.Waker, c *store.Change) { wake(w, c.Key.Namespace) }
	return controller.Controller{
		Name:   "networkpolicy",
		Plan:   Plan,
		Effort: 5,
		Watches: []controller.Watch{
			{Resource: kinds.NetworkPolicies.Resource(), Wake: wakeNamespace},
			{Resource: kinds.Ingresses.Resource(), Wake: wakeNamespace},
			{Resource: kinds.Services.Resource(), Wake: wakeNamespace},
			controller.On(kinds.Pods, func(w controller.Waker, old, pod *corev1.Pod) {
				if pod != nil && (old == nil || !maps.Equal(old.Labels, pod.Labels)) {
					wake(w, pod.Namespace)
				}
			}),
			controller.On(kinds.Nodes, func(w controller.Waker, old, n *corev1.Node) {
				if n != nil && (old == nil || !maps.Equal(old.Annotations, n.Annotations)) {
					wake(w, metav1.NamespaceAll)
				}
			}),
		},
	}
}

// Plan returns a namespace's warnings that have not been recorded yet.
func Plan(state controller.State, key store.Key) []controller.Action {
	var warnings []controller.Action
	for p := range kinds.NetworkPolicies.List(state, key.Name) {
		for _, message := range policy.Shortfalls(state, p) {
			warnings = append(warnings, controller.Warning(p, "PolicyNotHonoured", "%s", message))
		}
	}
	for in := range kinds.Ingresses.List(state, key.Name) {
		if service := closedBackend(state, in); service != "" {
			warnings = append(warnings, controller.Warning(in, "BackendIsolated",
				"NetworkPolicies keep the ingress from pods of Service %s: admit the pods of kube-system with the label k8s-app=%s",
				service, names.Edge))
		}
	}
	if len(warnings) == 0 {
		return nil
	}
	return append(controller.Unrecorded(state, warnings), controller.WakeAt(state.Now.Add(recheck)))
}

// closedBackend names one of a served Ingress's Services that has a pod which the edge cannot reach.
func closedBackend(state controller.State, in *networkingv1.Ingress) string {
	if !lookup.ServesIngress(state, in) {
		return ""
	}
	seen := map[string]bool{}
	for _, backend := range objects.IngressBackends(in) {
		if backend.Service == nil || seen[backend.Service.Name] {
			continue
		}
		seen[backend.Service.Name] = true
		svc := kinds.Services.Get(state, in.Namespace, backend.Service.Name)
		if svc == nil || len(svc.Spec.Selector) == 0 {
			continue
		}
		for pod := range workload.Matching(state, in.Namespace, labels.SelectorFromValidatedSet(svc.Spec.Selector)) {
			if policy.ShutsOutEdge(state, pod) {
				return svc.Name
			}
		}
	}
	return ""
}
