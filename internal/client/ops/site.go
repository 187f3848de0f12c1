package ops

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/base/version"
)

// addressWait is how long a deploy waits in all to learn whether its ports are free.
const addressWait = time.Second

// A Site is what the client's namespace already has, and what kind of cluster it is in.
type Site struct {
	Foreign bool
	// Exists is also true of a namespace that the user may not look at, and so could not create either.
	Exists bool
	Claims map[string]resource.Quantity
	// OtherIngress names one that is served for another namespace, if the user may see any.
	OtherIngress string
}

// Survey describes the client's namespace.
func (c *Client) Survey(ctx context.Context) (site Site, err error) {
	if err := c.discover(ctx); err != nil {
		return site, err
	}
	server, err := c.discovery.ServerVersionWithContext(ctx)
	if err != nil {
		return site, err
	}
	site.Foreign = !version.IsWherry(server.GitVersion)
	_, err = c.core.Namespaces().Get(ctx, c.namespace, metav1.GetOptions{})
	site.Exists = !apierrors.IsNotFound(err)
	claims, err := c.core.PersistentVolumeClaims(c.namespace).List(ctx, metav1.ListOptions{})
	if apierrors.IsForbidden(err) {
		return site, fmt.Errorf("%w\nIf the project belongs in another namespace than %s, give that with -n.", err, c.namespace)
	} else if err != nil {
		return site, err
	}
	site.Claims = map[string]resource.Quantity{}
	for _, claim := range claims.Items {
		site.Claims[claim.Name] = claim.Spec.Resources.Requests[corev1.ResourceStorage]
	}
	if list, err := c.api(builtin("networking.k8s.io", "Ingress"), "").List(ctx, metav1.ListOptions{Limit: 100}); err == nil {
		for i := range list.Items {
			if in := as[networkingv1.Ingress](&list.Items[i]); in.Namespace != c.namespace && len(in.Status.LoadBalancer.Ingress) > 0 {
				site.OtherIngress = "ingress/" + in.Name + " in " + in.Namespace
			}
		}
	}
	return site, nil
}

// addressed reads a Service or an Ingress, which say alike where they are.
type addressed struct {
	Status corev1.ServiceStatus `json:"status"`
}

// warnOfTakenPorts tells of the LoadBalancers and Ingresses that have been refused a port of the nodes.
func (c *Client) warnOfTakenPorts(ctx context.Context, items []*item) {
	patience, cancel := context.WithTimeout(ctx, addressWait)
	defer cancel()
	for _, it := range items {
		balanced := it.kind.is("", "Service") && as[corev1.Service](it.Unstructured).Spec.Type == corev1.ServiceTypeLoadBalancer
		if !balanced && !it.kind.is("networking.k8s.io", "Ingress") {
			continue
		}
		hasAddress := func(obj *addressed) (bool, error) { return obj == nil || len(obj.Status.LoadBalancer.Ingress) > 0, nil }
		if until(patience, c.at(it.ref), it.name, hasAddress) == nil {
			continue
		}
		if obj, err := c.get(ctx, it.ref); err == nil && len(itemsAt(obj.Object, "status", "loadBalancer", "ingress")) == 0 {
			if o := c.portInUse(ctx, &as[anyObject](obj).ObjectMeta); o != nil {
				c.warning("%s: %s: %s: %s", it.Position("spec.ports"), it.ref, o.Cause, o.Remedy)
			}
		}
	}
}

func (c *Client) isWherry(ctx context.Context) bool {
	server, err := c.discovery.ServerVersionWithContext(ctx)
	return err == nil && version.IsWherry(server.GitVersion)
}
