package networking

import (
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

func networkPolicy() *kinds.Kind {
	type policy = *networkingv1.NetworkPolicy
	return kinds.Declare(kinds.Declaration[policy, *networkingv1.NetworkPolicyList]{
		Info: kinds.Info{
			GroupVersion: networkingv1.SchemeGroupVersion, Name: "NetworkPolicy", Plural: "networkpolicies", ShortNames: []string{"netpol"},
			Namespaced: true, Generation: true, Columns: table.Columns("Pod-Selector", "Age"),
		},
		Default:  defaultPolicy,
		Validate: check.Object(validatePolicy),
		Row: func(p policy, now time.Time) []any {
			return []any{p.Name, metav1.FormatLabelSelector(&p.Spec.PodSelector), table.Age(p, now)}
		},
	})
}

func defaultPolicy(p *networkingv1.NetworkPolicy) {
	s := &p.Spec
	tcp := func(ports []networkingv1.NetworkPolicyPort) {
		for i := range ports {
			fill.Nil(&ports[i].Protocol, corev1.ProtocolTCP)
		}
	}
	for _, rule := range s.Ingress {
		tcp(rule.Ports)
	}
	for _, rule := range s.Egress {
		tcp(rule.Ports)
	}
	if len(s.PolicyTypes) == 0 {
		s.PolicyTypes = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}
		if len(s.Egress) > 0 {
			s.PolicyTypes = append(s.PolicyTypes, networkingv1.PolicyTypeEgress)
		}
	}
}

func validatePolicy(f check.Field, p *networkingv1.NetworkPolicy) {
	f, s := f.At("spec"), &p.Spec
	f.At("podSelector").Selector(&s.PodSelector)
	for f, rule := range check.Each(f.At("ingress"), s.Ingress) {
		validatePolicyPorts(f.At("ports"), rule.Ports)
		validatePeers(f.At("from"), rule.From)
	}
	for f, rule := range check.Each(f.At("egress"), s.Egress) {
		validatePolicyPorts(f.At("ports"), rule.Ports)
		validatePeers(f.At("to"), rule.To)
	}
	if len(s.PolicyTypes) > 2 {
		f.At("policyTypes").Invalid(s.PolicyTypes, "may not specify more than two policyTypes")
		return
	}
	for f, t := range check.Each(f.At("policyTypes"), s.PolicyTypes) {
		check.OneOf(f, *t, networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress)
	}
}

func validatePolicyPorts(f check.Field, ports []networkingv1.NetworkPolicyPort) {
	for f, p := range check.Each(f, ports) {
		check.OptionalOneOf(f.At("protocol"), p.Protocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
		if p.Port != nil {
			f.At("port").PortOrName(*p.Port)
		}
		switch end := f.At("endPort"); {
		case p.EndPort == nil:
		case p.Port == nil:
			end.Invalid(*p.EndPort, "may not be specified when `port` is not specified")
		case p.Port.Type == intstr.String:
			end.Invalid(*p.EndPort, "may not be specified when `port` is non-numeric")
		default:
			if *p.EndPort < p.Port.IntVal {
				end.Invalid(p.Port.IntVal, "must be greater than or equal to `port`")
			}
			end.Port(*p.EndPort)
		}
	}
}

func validatePeers(f check.Field, peers []networkingv1.NetworkPolicyPeer) {
	for f, p := range check.Each(f, peers) {
		f.At("podSelector").Selector(p.PodSelector)
		f.At("namespaceSelector").Selector(p.NamespaceSelector)
		selects := p.PodSelector != nil || p.NamespaceSelector != nil
		if p.IPBlock == nil {
			if !selects {
				f.Required("must specify a peer")
			}
			continue
		}
		validateBlock(f.At("ipBlock"), p.IPBlock)
		if selects {
			f.Forbidden("may not specify both ipBlock and another peer")
		}
	}
}

func validateBlock(f check.Field, b *networkingv1.IPBlock) {
	if !f.At("cidr").Present(b.CIDR) {
		return
	}
	f.At("cidr").CIDR(b.CIDR)
	whole, err := netip.ParsePrefix(b.CIDR)
	if err != nil {
		return
	}
	for f, except := range check.Each(f.At("except"), b.Except) {
		f.CIDR(*except)
		if part, err := netip.ParsePrefix(*except); err == nil && (!whole.Contains(part.Addr()) || part.Bits() <= whole.Bits()) {
			f.Invalid(*except, "must be a strict subset of `cidr`")
		}
	}
}
