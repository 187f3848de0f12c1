package ops

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
)

// listNetworking returns the objects of a resource of networking.k8s.io, in every namespace.
func listNetworking[T any](ctx context.Context, c *Client, resource string) ([]*T, error) {
	k := kind{APIResource: metav1.APIResource{Group: networkingv1.GroupName, Version: "v1", Name: resource}}
	list, err := c.api(k, "").List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return allAs[T](list.Items), nil
}

// whyNotServed returns what keeps Wherry's ingress from serving an Ingress, whatever its backends. ours is false
// for one of another cluster or controller. A user who may not list what it takes is told the latest event.
func (c *Client) whyNotServed(ctx context.Context, in *networkingv1.Ingress, s *annotations.Settings) (o *Obstacle, ours bool) {
	if !c.isWherry(ctx) {
		return nil, false
	}
	addressed := len(in.Status.LoadBalancer.Ingress) > 0
	classes, err := listNetworking[networkingv1.IngressClass](ctx, c, "ingressclasses")
	class := objects.IngressClassOf(in, slices.Values(classes))
	switch {
	case objects.ServesIngress(in, class):
	case addressed && (err == nil || c.latestEvent(ctx, &in.ObjectMeta, "RoutesRefused") == nil):
		return nil, false
	case addressed:
	case class != nil:
		return &Obstacle{
			Reason: "Class",
			Cause:  fmt.Sprintf("its class %q belongs to the controller %s, which has not taken it up", class.Name, class.Spec.Controller),
			Remedy: "check that this controller runs, or set ingressClassName to " + names.IngressClass,
		}, false
	case err == nil || c.latestEvent(ctx, &in.ObjectMeta, "ClassNotServed") != nil:
		return missingClass(objects.IngressClassName(in)), false
	default:
		return nil, false
	}
	if o := c.whyShutOut(ctx, in, classes); o != nil {
		return o, true
	}
	return c.whyRefused(ctx, in, s), true
}

func missingClass(name string) *Obstacle {
	return &Obstacle{
		Reason: "Class", Cause: fmt.Sprintf("IngressClass %q does not exist", name),
		Details: []string{
			"Wherry serves that class, and honours ingress-nginx's annotations, once you apply this:",
			"| apiVersion: networking.k8s.io/v1", "| kind: IngressClass",
			fmt.Sprintf("| metadata: {name: %q}", name), "| spec: {controller: " + names.IngressController + "}",
		},
		Remedy: fmt.Sprintf("create the IngressClass with the controller %s, or set ingressClassName to %s",
			names.IngressController, names.IngressClass),
	}
}

func (c *Client) whyShutOut(ctx context.Context, in *networkingv1.Ingress, classes []*networkingv1.IngressClass) *Obstacle {
	const remedy = "use another host, or put the Ingress in that namespace"
	all, err := listNetworking[networkingv1.Ingress](ctx, c, "ingresses")
	if err != nil {
		if e := c.latestEvent(ctx, &in.ObjectMeta, "HostRefused"); e != nil {
			return &Obstacle{Reason: "Host", Cause: "its latest event about a host says: " + e.Message, Remedy: remedy}
		}
		return nil
	}
	all = append(slices.DeleteFunc(all, func(other *networkingv1.Ingress) bool { return other.UID == in.UID }), in)
	survey := hosts.New(slices.Values(all), classes)
	for _, host := range objects.IngressHosts(in) {
		if holder := survey.ShutOut(in, host); holder != nil {
			return &Obstacle{Reason: "Host", Cause: holder.Exclusion(host), Remedy: remedy}
		}
	}
	return nil
}

func (c *Client) whyRefused(ctx context.Context, in *networkingv1.Ingress, s *annotations.Settings) *Obstacle {
	if len(s.Refusals) > 0 {
		return &Obstacle{
			Reason: "Annotation", Cause: s.Refusals[0], Details: s.Refusals[1:min(len(s.Refusals), maxListed)],
			Remedy: "correct the annotation, or remove it once something else gives that protection",
		}
	}
	if s.Passwords != nil {
		secret, err := c.core.Secrets(in.Namespace).Get(ctx, s.Passwords.Secret, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			secret, err = nil, nil
		}
		if _, fault := s.Passwords.Users(secret); fault != nil && err == nil {
			return &Obstacle{
				Reason: "Secret", Cause: fault.Error(),
				Remedy: "make a file with `htpasswd -cB auth USER`, and the Secret with `kubectl create secret generic --from-file auth`",
			}
		}
	}
	if len(s.Faults) > 0 {
		return &Obstacle{Reason: "Annotation", Cause: s.Faults[0], Remedy: "change the Ingress so that it does without that"}
	}
	return nil
}

// whyNoCertificate returns what is wrong with a Secret of spec.tls, if the user may read it.
func (c *Client) whyNoCertificate(ctx context.Context, namespace, name string) *Obstacle {
	o := &Obstacle{Reason: "Secret", Remedy: "create it with `kubectl create secret tls`"}
	secret, err := c.core.Secrets(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		o.Cause = fmt.Sprintf("Secret %q does not exist", name)
		return o
	}
	if err != nil {
		return nil
	}
	if _, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey]); err != nil {
		o.Cause = fmt.Sprintf("Secret %q needs a PEM certificate in tls.crt and its key in tls.key", name)
		return o
	}
	return nil
}
