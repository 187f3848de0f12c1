// Package https gives Ingresses and Gateways their certificates, in ordinary TLS Secrets.
//
// The plan decides what to order and when, and tasks talk to the authority. An order
// begins by writing a record for each of its hosts, which has two uses. It tells the nodes to
// answer the host's challenges. And it holds the time of the next attempt, as if this one had
// failed, so that no crash or change of leader makes attempts come faster. Success removes it.
//
// Namespaces compete for hosts, and orders for the authority's patience, so one key plans them all.
package https

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
)

// LetsEncrypt is the directory that `wherry up` uses unless it is given another.
const LetsEncrypt = "https://acme-v02.api.letsencrypt.org/directory"

// ACME says where certificates for public names come from. Without an Email, none is ordered.
type ACME struct {
	Email, Directory string
	// Roots verify the directory's own certificate. Nil means the system's.
	Roots *x509.CertPool
}

// Config configures the controller. Only its tasks use Store and AwaitNodes.
type Config struct {
	ACME
	Store *store.Store
	// AwaitNodes returns once the nodes serve what is now durable, or ctx ends.
	AwaitNodes func(ctx context.Context)
}

// certManager is there while cert-manager is installed.
var certManager = store.Key{Resource: "customresourcedefinitions.apiextensions.k8s.io", Name: "certificates.cert-manager.io"}

// New returns the controller.
func New(cfg Config) controller.Controller {
	all := store.Key{Resource: "certificates.wherry", Name: "all"}
	when := func(resource string, matters func(*store.Change) bool) controller.Watch {
		return controller.Watch{Resource: resource, Wake: func(w controller.Waker, c *store.Change) {
			if matters(c) {
				w.Add(all)
			}
		}}
	}
	always := func(*store.Change) bool { return true }
	return controller.Controller{
		Name:      "https",
		Component: objects.HTTPSComponent,
		Plan:      func(state controller.State, _ store.Key) []controller.Action { return plan(&cfg, state) },
		Watches: []controller.Watch{
			when(kinds.Ingresses.Resource(), always), // One that asks for nothing may still hold a host.
			when(kinds.IngressClasses.Resource(), always),
			when(gateway.Classes, always),
			when(gateway.Gateways, always),
			when(gateway.ListenerSets, always),
			when(certManager.Resource, func(c *store.Change) bool { return c.Key == certManager }),
			when(kinds.ConfigMaps.Resource(), func(c *store.Change) bool { return objects.IsOrderRecord(c.Key.Namespace, c.Key.Name) }),
			controller.On(kinds.Events, func(w controller.Waker, old, event *corev1.Event) {
				if event == nil && old.Source.Component == objects.HTTPSComponent { // `wherry why` may still need it.
					w.Add(all)
				}
			}),
			controller.On(kinds.Secrets, func(w controller.Waker, old, secret *corev1.Secret) {
				// Every Secret is new at a start, and most are not worth a search.
				if (old != nil || secret.Data[corev1.TLSCertKey] != nil) && isWanted(w, cmp.Or(old, secret)) {
					w.Add(all)
				}
			}),
		},
	}
}

func isWanted(state store.Reader, secret *corev1.Secret) bool {
	all := slices.Collect(kinds.Ingresses.List(state, secret.Namespace))
	for _, in := range gateway.StandIns(state) {
		all = append(all, in)
	}
	for _, in := range all {
		for _, t := range objects.AutomaticTLS(in) {
			if t.SecretName == secret.Name && in.Namespace == secret.Namespace {
				return true
			}
		}
	}
	return false
}
