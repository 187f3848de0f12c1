package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// An inventory is one listing of all that a status is made from, so that a healthy application costs no request of its own.
type inventory struct {
	version   string
	namespace string // empty for all

	workloads           []*workload // of every kind, those that others control too
	kinds               map[string]kind
	pods                []*corev1.Pod
	sets                []*appsv1.ReplicaSet
	controllerRevisions []*appsv1.ControllerRevision
	services            []*corev1.Service
	ingresses           []*networkingv1.Ingress
	gateways            []*listening
	routes              []*route
	claims              []*corev1.PersistentVolumeClaim
	autoscalers         []*metav1.PartialObjectMetadata
	nodes               []*corev1.Node
	// listening is what the nodes say of their machines' ports.
	listening []history.Port

	omitted []string
}

func nodeKind() kind {
	k := builtin("", "Node")
	k.Namespaced = false
	return k
}

// takeInventory fails if it cannot list the pods. It does without anything else.
func (c *Client) takeInventory(ctx context.Context, namespace string) (*inventory, error) {
	if err := c.discover(ctx); err != nil {
		return nil, err
	}
	version, err := c.discovery.ServerVersionWithContext(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the cluster: %w", err)
	}
	in := &inventory{version: version.GitVersion, namespace: namespace, kinds: map[string]kind{}}
	wanted := []kind{
		builtin("", "Pod"), builtin("apps", "Deployment"), builtin("apps", "StatefulSet"), builtin("apps", "DaemonSet"),
		builtin("apps", "ReplicaSet"), builtin("", "ReplicationController"), builtin("batch", "CronJob"), builtin("batch", "Job"),
		builtin("apps", "ControllerRevision"), builtin("", "Service"), builtin("networking.k8s.io", "Ingress"),
		builtin("", "PersistentVolumeClaim"), autoscalerKind(),
	}
	wanted = append(wanted, gatewayKinds()...)
	if namespace == "" {
		wanted = append(wanted, nodeKind())
	}
	lists, failures := make([][]object, len(wanted)), make([]error, len(wanted))
	var listing sync.WaitGroup
	for i, k := range wanted {
		listing.Go(func() {
			list, err := c.quietly(k, namespace).List(ctx, metav1.ListOptions{})
			if err == nil {
				lists[i] = list.Items
			}
			failures[i] = err
		})
	}
	listing.Wait()
	if failures[0] != nil {
		return nil, failures[0]
	}
	items := map[string][]object{}
	for i, k := range wanted {
		// Roles refuse a kind even where it does not exist.
		if k.Group != gatewayv1.GroupName || !apierrors.IsForbidden(failures[i]) {
			in.omit(k.Name, failures[i])
		}
		items[k.Kind], in.kinds[k.Kind] = lists[i], k
		if k.runsPods() || k.Kind == "CronJob" {
			in.workloads = append(in.workloads, allAs[workload](lists[i])...)
		}
	}
	in.pods, in.sets = allAs[corev1.Pod](items["Pod"]), allAs[appsv1.ReplicaSet](items["ReplicaSet"])
	in.controllerRevisions = allAs[appsv1.ControllerRevision](items["ControllerRevision"])
	in.services, in.ingresses = allAs[corev1.Service](items["Service"]), allAs[networkingv1.Ingress](items["Ingress"])
	in.gateways = allAs[listening](slices.Concat(items["Gateway"], items["ListenerSet"]))
	for _, obj := range slices.Concat(items["HTTPRoute"], items["GRPCRoute"]) {
		in.routes = append(in.routes, asRoute(&obj))
	}
	in.claims, in.nodes = allAs[corev1.PersistentVolumeClaim](items["PersistentVolumeClaim"]), allAs[corev1.Node](items["Node"])
	in.autoscalers = allAs[metav1.PartialObjectMetadata](items["HorizontalPodAutoscaler"])
	return in, nil
}

// omit notes a failure to read something, unless the cluster does not have it.
func (in *inventory) omit(what string, err error) {
	note := what + ", which you may not read"
	if !apierrors.IsForbidden(err) {
		note = fmt.Sprintf("%s: %v", what, err)
	}
	if err != nil && !apierrors.IsNotFound(err) && !slices.Contains(in.omitted, note) {
		in.omitted = append(in.omitted, note)
	}
}

// applications returns the workloads that no other controls, each as if nothing were in its way.
func (in *inventory) applications() []*Application {
	byUID := map[types.UID]*workload{}
	for _, w := range in.workloads {
		byUID[w.UID] = w
	}
	// topOf follows an object's controllers, for the two steps from a pod to a Deployment or a CronJob.
	topOf := func(obj metav1.Object) types.UID {
		for range 2 {
			if owner := metav1.GetControllerOfNoCopy(obj); owner != nil && byUID[owner.UID] != nil {
				obj = byUID[owner.UID]
			}
		}
		return obj.GetUID()
	}
	pods, sets, revisions := groupBy(in.pods, topOf), groupBy(in.sets, topOf), groupBy(in.controllerRevisions, topOf)
	applications := []*Application{}
	for _, w := range in.workloads {
		if topOf(w) != w.UID {
			continue
		}
		t := &tracker{
			ref: ref{in.kinds[w.Kind], w.Namespace, w.Name}, self: fixedCache([]*workload{w}), pods: fixedCache(pods[w.UID]),
			sets: fixedCache(sets[w.UID]), controllerRevisions: fixedCache(revisions[w.UID]), namespaceCaches: &namespaceCaches{},
		}
		s, _ := t.state() // It fails only for a workload that has gone.
		applications = append(applications, in.describe(s, pods[w.UID]))
	}
	slices.SortFunc(applications, func(a, b *Application) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Kind, b.Kind))
	})
	return applications
}

func groupBy[T metav1.Object](items []T, keyOf func(metav1.Object) types.UID) map[types.UID][]T {
	groups := map[types.UID][]T{}
	for _, item := range items {
		groups[keyOf(item)] = append(groups[keyOf(item)], item)
	}
	return groups
}

func fixedCache[T any, PT interface {
	*T
	metav1.Object
}](items []PT) *cache[T] {
	fixed := &cache[T]{items: map[string]*T{}}
	for _, item := range items {
		fixed.items[key(item)] = item
	}
	return fixed
}

func (in *inventory) describe(s *state, pods []*corev1.Pod) *Application {
	app := &Application{Series: history.Series{Subject: s.ref.subject()}, state: s, pods: pods}
	if s.ref.kind.keepsPods() || s.Kind == "Pod" && !objects.PodFinished(pods[0]) {
		app.Pods, app.Addresses = &PodCount{Desired: s.desired()}, in.addresses(app)
		for _, r := range s.revisions {
			app.Pods.Ready += r.tally().ready
		}
	}
	if s.current != nil {
		app.Revision = s.current.number
	}
	app.State = app.stateFor(nil)
	if app.inDoubt() {
		app.State = app.stateFor(&Obstacle{Reason: unknown}) // until `why` has spoken
	}
	if s.Kind != "CronJob" {
		app.Summary = s.summary()
	}
	return app
}

// others returns the objects besides workloads that `why` may find fault with.
func (in *inventory) others() (refs []ref) {
	add := func(kind string, obj metav1.Object) {
		refs = append(refs, ref{in.kinds[kind], obj.GetNamespace(), obj.GetName()})
	}
	for _, node := range in.nodes {
		troubled := func(c corev1.NodeCondition) bool {
			return (c.Type == corev1.NodeReady) != (c.Status == corev1.ConditionTrue)
		}
		if node.Spec.Unschedulable || slices.ContainsFunc(node.Status.Conditions, troubled) {
			add("Node", node)
		}
	}
	for _, svc := range in.services {
		if svc.Spec.Type == corev1.ServiceTypeLoadBalancer || svc.Spec.Type == corev1.ServiceTypeNodePort {
			add("Service", svc)
		}
	}
	for _, ingress := range in.ingresses {
		add("Ingress", ingress)
	}
	for _, g := range in.gateways {
		add(g.Kind, g)
	}
	for _, r := range in.routes {
		add(r.Kind, r)
	}
	for _, claim := range in.claims {
		add("PersistentVolumeClaim", claim)
	}
	for _, autoscaler := range in.autoscalers {
		add("HorizontalPodAutoscaler", autoscaler)
	}
	return refs
}
