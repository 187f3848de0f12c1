package endpoints

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestMirroringIsLinearInTheSubsets(t *testing.T) {
	allocations := func(n int32) float64 {
		from := &corev1.Endpoints{}
		for port := range 2 * n { // Each port has two subsets, and each subset an address of either family.
			from.Subsets = append(from.Subsets, corev1.EndpointSubset{
				Addresses: []corev1.EndpointAddress{{IP: "192.0.2.1"}, {IP: "2001:db8::1"}}, Ports: []corev1.EndpointPort{{Port: port / 2}},
			})
		}
		return testing.AllocsPerRun(1, func() {
			if groups := mirror(from); len(groups) != int(2*n) || len(groups[0].endpoints) != 2 {
				t.Fatalf("%d ports make %d groups, the first of %d endpoints", n, len(groups), len(groups[0].endpoints))
			}
		})
	}
	if few, many := allocations(50), allocations(200); many > 6*few {
		t.Errorf("50 ports take %.0f allocations, and 200 take %.0f", few, many)
	}
}
