package core

import (
	"net"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

func endpoints() *kinds.Kind {
	return kinds.Declare(kinds.Declaration[*corev1.Endpoints, *corev1.EndpointsList]{
		Info: kinds.Info{
			GroupVersion: corev1.SchemeGroupVersion, Name: "Endpoints", Plural: "endpoints", ShortNames: []string{"ep"},
			Namespaced: true, CreateOnUpdate: true,
			Columns: table.Columns("Endpoints", "Age"),
		},
		Default: func(e *corev1.Endpoints) {
			for _, subset := range e.Subsets {
				for i := range subset.Ports {
					fill.Zero(&subset.Ports[i].Protocol, corev1.ProtocolTCP)
				}
			}
		},
		Validate: check.Object(validateEndpoints),
		Row:      endpointsRow,
	})
}

func validateEndpoints(f check.Field, e *corev1.Endpoints) {
	for f, subset := range check.Each(f.At("subsets"), e.Subsets) {
		if len(subset.Addresses)+len(subset.NotReadyAddresses) == 0 {
			f.Required("must specify `addresses` or `notReadyAddresses`")
		}
		validateEndpointAddresses(f.At("addresses"), subset.Addresses)
		validateEndpointAddresses(f.At("notReadyAddresses"), subset.NotReadyAddresses)
		for f, p := range check.Each(f.At("ports"), subset.Ports) {
			if p.Name != "" || len(subset.Ports) > 1 {
				f.At("name").Require(p.Name, check.DNSLabel)
			}
			f.At("port").Port(p.Port)
			f.At("protocol").Protocol(p.Protocol)
			f.At("appProtocol").IfSet(p.AppProtocol, check.QualifiedName)
		}
	}
}

func validateEndpointAddresses(f check.Field, addresses []corev1.EndpointAddress) {
	for f, a := range check.Each(f, addresses) {
		f.At("ip").EndpointIP(a.IP)
		f.At("hostname").Optional(a.Hostname, check.DNSLabel)
		f.At("nodeName").IfSet(a.NodeName, check.DNSSubdomain)
	}
}

func endpointsRow(e *corev1.Endpoints, now time.Time) []any {
	var all []string
	for _, subset := range e.Subsets {
		for _, p := range subset.Ports {
			for _, a := range subset.Addresses {
				all = append(all, net.JoinHostPort(a.IP, strconv.Itoa(int(p.Port))))
			}
		}
		for i := 0; len(subset.Ports) == 0 && i < len(subset.Addresses); i++ {
			all = append(all, subset.Addresses[i].IP)
		}
	}
	if len(e.Subsets) == 0 {
		all = []string{"<none>"}
	}
	return []any{e.Name, table.Few(all), table.Age(e, now)}
}
