package compile

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/annotations"
	"github.com/wherry-k8s/wherry/internal/store"
)

// An ingress is one that has been read. It is kept until it, or its Secret of passwords, changes.
type ingress struct {
	*networkingv1.Ingress
	*annotations.Settings
	secret *corev1.Secret
	// set is its filters in full, and key is theirs in the table. That is empty if there are none.
	set *filters.Set
	key string
}

// readIngress adds an Ingress's filters, and the backend that they ask.
func (r *routes) readIngress(state *store.Snapshot, object *networkingv1.Ingress, old *routes) *ingress {
	in, known := old.ingresses[object]
	if !known {
		in = &ingress{Ingress: object, Settings: annotations.Parse(object)}
	}
	var secret *corev1.Secret
	if in.Passwords != nil {
		r.read[kinds.Secrets.Key(in.Namespace, in.Passwords.Secret)] = true
		secret = kinds.Secrets.Get(state, in.Namespace, in.Passwords.Secret)
	}
	var authBackend string
	if svc := in.AuthService; svc != nil {
		protocol := table.Protocol{TLS: in.Filters.External.TLS}
		authBackend = r.addBackend(backend{kinds.Services.Key(svc.Namespace, svc.Name), svc.Backend().Port, protocol})
	}
	if !known || secret != in.secret {
		in.secret = secret
		in.set, in.key = complete(in.Settings, secret, authBackend)
	}
	if in.key != "" {
		r.filters[in.key] = in.set
	}
	r.ingresses[object] = in
	return in
}

// complete returns the filters with what other objects add to them, and a key that is a digest of them.
func complete(s *annotations.Settings, secret *corev1.Secret, authBackend string) (_ *filters.Set, key string) {
	set := new(s.Filters)
	if s.Passwords != nil {
		users, err := s.Passwords.Users(secret) // The Ingress's events give the error.
		set.Basic, set.Refuse = &filters.BasicAuth{Realm: set.Basic.Realm, Users: users}, set.Refuse || err != nil
	}
	if authBackend != "" {
		set.External = new(*set.External)
		set.External.Backend = authBackend
	}
	return set, keyOf(set)
}

// keyOf returns a digest of some filters, which is empty if they do nothing.
func keyOf(set *filters.Set) string {
	text, _ := json.Marshal(set) // It is plain data.
	if string(text) == "{}" {
		return ""
	}
	return fmt.Sprintf("%.16x", sha256.Sum256(text))
}

// requiresHTTPS reports whether an Ingress's annotations redirect HTTP on one of its hosts.
func (r *routes) requiresHTTPS(in *ingress, host string) bool {
	if in.HTTPS < annotations.WithCertificate {
		return false
	}
	covering := []string{host, objects.WildcardOver(host)}
	wide := r.certifiers[objects.WildcardOver(host)]
	certified := r.certifiers[host] != nil || wide != nil && wide.Namespace == in.Namespace
	listed := slices.ContainsFunc(objects.IngressTLS(in.Ingress), func(t networkingv1.IngressTLS) bool {
		return len(t.Hosts) == 0 || slices.ContainsFunc(covering, func(name string) bool { return slices.Contains(t.Hosts, name) })
	})
	return in.HTTPS == annotations.Always || certified || listed && (in.HTTPS == annotations.WithTLS || r.certifiers[""] != nil)
}
