package https

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"iter"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/objects/hosts"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A want is a Secret, with all that Ingresses ask it to hold.
type want struct {
	key   store.Key
	hosts []string // sorted
	asks  []ask
	// addressed says that a node serves one of those Ingresses, and so could answer a challenge.
	addressed bool

	secret *corev1.Secret    // nil if there is none
	leaf   *x509.Certificate // nil unless it holds a certificate and its key
	// undecided is set by the plan while it waits to hear whether that is due for renewal.
	undecided bool
}

// An ask is one host of one Ingress, Gateway or ListenerSet.
type ask struct {
	by   kinds.Object
	host string
}

// askers yields each object that may ask for certificates, with the Ingress that it is or that stands in for it.
func askers(state store.Reader) iter.Seq2[kinds.Object, *networkingv1.Ingress] {
	return func(yield func(kinds.Object, *networkingv1.Ingress) bool) {
		for in := range kinds.Ingresses.List(state, "") {
			if !yield(in, in) {
				return
			}
		}
		for owner, in := range gateway.StandIns(state) {
			in.Spec.Rules = nil // A host that has no HTTPS listener needs no certificate.
			if !yield(owner, in) {
				return
			}
		}
	}
}

// wantsIn returns the wants in the order of their first Ingresses.
func wantsIn(state store.Reader) (wants []*want) {
	byKey := map[store.Key]*want{}
	for asker, in := range askers(state) {
		entries := objects.AutomaticTLS(in)
		if len(entries) == 0 || !isOurs(state, in) {
			continue
		}
		for _, t := range entries {
			key := kinds.Secrets.Key(in.Namespace, t.SecretName)
			w := byKey[key]
			if w == nil {
				w = &want{key: key, secret: kinds.Secrets.Get(state, key.Namespace, key.Name)}
				w.leaf = leafIn(w.secret)
				byKey[key], wants = w, append(wants, w)
			}
			w.hosts = append(w.hosts, t.Hosts...)
			w.addressed = w.addressed || len(in.Status.LoadBalancer.Ingress) > 0
			for _, host := range t.Hosts {
				w.asks = append(w.asks, ask{asker, host})
			}
		}
	}
	for _, w := range wants {
		slices.Sort(w.hosts)
		w.hosts = slices.Compact(w.hosts)
	}
	return wants
}

// isOurs reports whether it falls to Wherry to get the certificates that an Ingress asks for.
func isOurs(state store.Reader, in *networkingv1.Ingress) bool {
	// A namespace that is going may lose its Secrets before its Ingresses.
	if ns := kinds.Namespaces.Get(state, "", in.Namespace); ns == nil || ns.DeletionTimestamp != nil || in.DeletionTimestamp != nil {
		return false
	}
	return lookup.ServesIngress(state, in) && (objects.AutoTLS(in) || state.Get(certManager) == nil)
}

func leafIn(secret *corev1.Secret) *x509.Certificate {
	if secret == nil {
		return nil
	}
	pair, _ := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	return pair.Leaf
}

// foreign reports whether the Secret is somebody else's.
func (w *want) foreign() bool { return w.secret != nil && !objects.IssuedByWherry(w.secret) }

func (w *want) covers(host string) bool { return w.leaf != nil && w.leaf.VerifyHostname(host) == nil }

// holders has, for each host as written, the first Ingress to name it.
type holders map[string]holder

type holder struct {
	namespace string
	place     uint32 // in the host's queue, which an old Ingress that is given the host joins at the end
	age       int    // the Ingress's rank among all, oldest first
}

func (h holder) before(other holder) bool {
	return cmp.Or(cmp.Compare(h.place, other.place), cmp.Compare(h.age, other.age)) < 0
}

// holdersIn counts Ingresses of every class, since a key is good for a host whoever serves that.
func holdersIn(state store.Reader) holders {
	all := slices.SortedStableFunc(slices.Values(gateway.Claimants(state)), func(a, b *networkingv1.Ingress) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
	h := holders{}
	for age, in := range all {
		order := hosts.OrderOf(in)
		for _, host := range objects.IngressHosts(in) {
			candidate := holder{in.Namespace, order[host], age}
			if first, taken := h[host]; !taken || candidate.before(first) {
				h[host] = candidate
			}
		}
	}
	return h
}

// denies reports whether a host belongs to another namespace, by its name or by a wildcard.
func (h holders) denies(namespace, host string) bool {
	first, held := h[host]
	if wildcard, ok := h[objects.WildcardOver(host)]; ok && (!held || wildcard.before(first)) {
		first, held = wildcard, true
	}
	return held && first.namespace != namespace
}

func isWildcard(host string) bool { return strings.HasPrefix(host, "*") }
