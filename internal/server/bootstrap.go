package server

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/auth/rbac/validation"

	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/volume"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

const manager = "kube-apiserver"

// bootstrap creates whichever of a cluster's standard objects are missing. It
// calls no webhook, since none could answer yet.
func (p *Plane) bootstrap(ctx context.Context, running []controller.Controller) error {
	reg := *p.Registry
	reg.Admission = registry.Admission{Enforce: p.Registry.Admission.Enforce}

	service := p.apiService()
	stored := kinds.Services.Get(p.Store.Pending(), service.Namespace, service.Name)
	if stored != nil && stored.Spec.ClusterIP != service.Spec.ClusterIP {
		move := registry.Request{Verb: registry.Delete, Kind: reg.Catalog.Of(stored), Namespace: stored.Namespace, Name: stored.Name}
		if _, err := reg.Submit(ctx, move); err != nil {
			return err
		}
	}
	endpoints, slice := apiEndpoints(p.Store.Pending(), p.endpoint)
	objects := slices.Concat(p.standardObjects(), rbac.Defaults(), []kinds.Object{service, endpoints, slice, p.serviceCIDR()})
	// The default StorageClass is made once, so that an administrator can remove it.
	fresh := kinds.Namespaces.Get(p.Store.Pending(), "", metav1.NamespaceDefault) == nil
	if fresh && slices.ContainsFunc(running, func(c controller.Controller) bool { return c.Name == volume.New().Name }) {
		objects = slices.Insert(objects, 0, kinds.Object(volume.DefaultClass()))
	}
	for _, obj := range objects {
		k := reg.Catalog.Of(obj)
		req := registry.Request{Verb: registry.Create, Object: obj, Manager: manager}
		if stored := p.Store.Pending().Get(k.KeyOf(obj)); stored != nil {
			req.Verb, req.Object = registry.Update, withNewRules(stored, obj)
			if req.Object == nil {
				continue
			}
		}
		if _, err := reg.Submit(ctx, req); err != nil {
			return fmt.Errorf("creating %s %s: %w", k.Name, obj.GetName(), err)
		}
	}
	return nil
}

// withNewRules returns a default role with the rules that it lacks, or nil if there is nothing to add.
func withNewRules(stored, wanted kinds.Object) kinds.Object {
	role, ok := stored.(*rbacv1.ClusterRole)
	if !ok || role.AggregationRule != nil || role.Annotations[rbacv1.AutoUpdateAnnotationKey] == "false" {
		return nil
	}
	covered, missing := validation.Covers(role.Rules, wanted.(*rbacv1.ClusterRole).Rules)
	if covered {
		return nil
	}
	role = role.DeepCopy()
	role.Rules = append(role.Rules, missing...)
	return role
}

func (p *Plane) standardObjects() (objects []kinds.Object) {
	for _, name := range []string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic, corev1.NamespaceNodeLease} {
		objects = append(objects, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	return append(objects,
		&schedulingv1.PriorityClass{
			ObjectMeta: metav1.ObjectMeta{Name: "system-cluster-critical"}, Value: 2_000_000_000,
			Description: "Pods that the cluster needs.",
		},
		&schedulingv1.PriorityClass{
			ObjectMeta: metav1.ObjectMeta{Name: "system-node-critical"}, Value: 2_000_001_000, Description: "Pods that their node needs.",
		},
		p.authentication(),
	)
}
