// Package hosts says whose a host is, when Ingresses of several namespaces name it.
//
// They are ranked by when they came to it. The first that is marked exclusive holds
// the host: other namespaces that came before it keep their rules, and the rest are shut out.
//
// An Ingress's age cannot say when it came, since an old one can be given a new
// host. So admission writes its place in the queue in names.HostOrder.
package hosts

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// Exclusive reports whether an Ingress keeps its hosts to its namespace. A garbled mark does.
func Exclusive(in *networkingv1.Ingress) bool {
	value, marked := in.Annotations[names.ExclusiveHost]
	return marked && value != "false" || objects.AutoTLS(in)
}

// Order is an Ingress's place in the queue for each host. It is zero for a host that no other namespace had named.
type Order map[string]uint32

// OrderOf reads an Ingress's annotation.
func OrderOf(in *networkingv1.Ingress) Order {
	order := Order{}
	for entry := range strings.SplitSeq(in.Annotations[names.HostOrder], ",") {
		if host, number, ok := strings.Cut(entry, "="); ok {
			place, _ := strconv.ParseUint(number, 10, 31) // Admission wrote it.
			order[host] = uint32(place)
		}
	}
	return order
}

func (o Order) String() string {
	var entries []string
	for _, host := range slices.Sorted(maps.Keys(o)) {
		if o[host] > 0 {
			entries = append(entries, fmt.Sprintf("%s=%d", host, o[host]))
		}
	}
	return strings.Join(entries, ",")
}

// Claim is an Ingress's naming of a host, in a rule or in spec.tls.
type Claim struct {
	*networkingv1.Ingress
	Host  string
	Place uint32
	// served is when the Ingress and its class both existed.
	served time.Time
}

func compare(a, b *Claim) int {
	return cmp.Or(cmp.Compare(a.Place, b.Place), a.served.Compare(b.served), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
}

// Survey has the claims of the Ingresses that Wherry serves.
type Survey struct {
	classes []*networkingv1.IngressClass
	claims  map[string][]*Claim // by the host as written, earliest first
	holders map[string]*Claim   // the first of those that is exclusive
	own     map[ownClaim]*Claim
}

// An ownClaim goes by name, since the Ingress that stands in for a Gateway is made anew for each survey.
type ownClaim struct{ kind, namespace, name, host string }

func claimOf(in *networkingv1.Ingress, host string) ownClaim {
	return ownClaim{in.Kind, in.Namespace, in.Name, host}
}

// New surveys some Ingresses. The answers about a host need all that name it, or a wildcard over it.
func New(ingresses iter.Seq[*networkingv1.Ingress], classes []*networkingv1.IngressClass) *Survey {
	s := &Survey{classes: classes, claims: map[string][]*Claim{}, holders: map[string]*Claim{}, own: map[ownClaim]*Claim{}}
	for in := range ingresses {
		if !objects.ServesIngress(in, objects.IngressClassOf(in, slices.Values(classes))) {
			continue
		}
		order, served := OrderOf(in), s.servedSince(in)
		for _, host := range objects.IngressHosts(in) {
			c := &Claim{Ingress: in, Host: host, Place: order[host], served: served}
			s.claims[host], s.own[claimOf(in, host)] = append(s.claims[host], c), c
		}
	}
	for host, claims := range s.claims {
		slices.SortStableFunc(claims, compare)
		if i := slices.IndexFunc(claims, func(c *Claim) bool { return Exclusive(c.Ingress) }); i >= 0 {
			s.holders[host] = claims[i]
		}
	}
	return s
}

func (s *Survey) servedSince(in *networkingv1.Ingress) time.Time {
	class := objects.IngressClassOf(in, slices.Values(s.classes))
	if class != nil && in.CreationTimestamp.Before(&class.CreationTimestamp) {
		return class.CreationTimestamp.Time
	}
	return in.CreationTimestamp.Time
}

// Hosts returns every host, sorted.
func (s *Survey) Hosts() []string { return slices.Sorted(maps.Keys(s.claims)) }

// Claims returns those on a host and on the wildcard over it, earliest first.
func (s *Survey) Claims(host string) []*Claim {
	over := objects.WildcardOver(host)
	if over == host || s.claims[over] == nil {
		return s.claims[host]
	}
	both := slices.Concat(s.claims[host], s.claims[over])
	slices.SortStableFunc(both, compare)
	return both
}

// Rivals yields each of an Ingress's hosts with the claims of other namespaces that overlap it.
func (s *Survey) Rivals(in *networkingv1.Ingress) iter.Seq2[string, []*Claim] {
	under := map[string][]*Claim{}
	for _, host := range s.Hosts() {
		if over := objects.WildcardOver(host); over != host {
			under[over] = append(under[over], s.claims[host]...)
		}
	}
	return func(yield func(string, []*Claim) bool) {
		for _, host := range objects.IngressHosts(in) {
			all := slices.Concat(s.Claims(host), under[host])
			if !yield(host, slices.DeleteFunc(all, func(c *Claim) bool { return c.Namespace == in.Namespace })) {
				return
			}
		}
	}
}

// Before reports whether a claim came before an Ingress came to a host.
func (s *Survey) Before(c *Claim, in *networkingv1.Ingress, host string) bool {
	own := s.own[claimOf(in, host)]
	return own == nil || compare(c, own) <= 0
}

// Holder returns the claim that makes a host exclusive, or nil.
func (s *Survey) Holder(host string) *Claim {
	if len(s.holders) == 0 {
		return nil
	}
	named, over := s.holders[host], s.holders[objects.WildcardOver(host)]
	if named == nil || over != nil && compare(over, named) < 0 {
		return over
	}
	return named
}

// ShutOut returns the holder that keeps an Ingress from a host, or nil.
func (s *Survey) ShutOut(in *networkingv1.Ingress, host string) *Claim {
	if holder := s.Holder(host); holder != nil && holder.Namespace != in.Namespace && s.Before(holder, in, host) {
		return holder
	}
	return nil
}

// Predates reports whether an Ingress's rules for a wildcard, or for any host, were there before a holder.
// Admission lets anybody add such rules, so only an Ingress that was never edited can show that.
func (s *Survey) Predates(in *networkingv1.Ingress, wider string, holder *Claim) bool {
	if in.Generation > 1 {
		return false
	}
	if c := s.own[claimOf(in, wider)]; c != nil {
		return compare(c, holder) < 0
	}
	return s.servedSince(in).Before(holder.CreationTimestamp.Time)
}

// Exclusion says that a holder keeps other namespaces from a host.
func (c *Claim) Exclusion(host string) string {
	return fmt.Sprintf("host %s is exclusive to namespace %s", host, c.Namespace)
}
