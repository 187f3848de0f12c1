package objects

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

func FuzzServiceAliases(f *testing.F) {
	for _, seed := range []string{"", "db, My_Cache", "a..b,a.b.c.d.e", strings.Repeat("a,", 40), "\u212a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		aliases, _ := ServiceAliases(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{names.Aliases: text}}})
		for i, alias := range aliases {
			if _, ok := dns.IsDomainName(alias + "." + strings.Repeat("n", 63) + ".svc.cluster.local."); !ok || i >= MaxAliases {
				t.Errorf("alias %d is %q", i, alias)
			}
		}
	})
}

// Whatever a slice says, a share is a fraction, both groups have endpoints, and none is in two.
func FuzzServingSplits(f *testing.F) {
	f.Add(`[{"deployment": "d", "share": 10, "new": ["a"], "old": ["b", "c"]}]`)
	f.Add(`[{"share": -1, "finishing": true, "new": ["a", "a"], "old": ["a", "b"]}, {"deployment": "e", "new": ["c"], "old": ["b"]}]`)
	f.Fuzz(func(t *testing.T, text string) {
		set := &discoveryv1.EndpointSlice{Ports: []discoveryv1.EndpointPort{{Port: new(int32(80))}}}
		set.Annotations = map[string]string{names.Splits: text}
		for i, pod := range []string{"a", "b", "c", "d"} {
			set.Endpoints = append(set.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{fmt.Sprint("10.244.0.", i+2)}, TargetRef: &corev1.ObjectReference{Kind: "Pod", Name: pod},
			})
		}
		sets, seen := []*discoveryv1.EndpointSlice{set}, map[netip.AddrPort]bool{}
		for _, s := range ServingSplits(sets, "", ServingEndpoints(sets, "", "")) {
			if s.Share < 0 || s.Share > 1 || len(s.New) == 0 || len(s.Old) == 0 {
				t.Errorf("a split is %+v", s)
			}
			for _, address := range slices.Concat(s.New, s.Old) {
				if seen[address] {
					t.Errorf("%s is in two groups", address)
				}
				seen[address] = true
			}
		}
	})
}

// Users can edit the annotation, and a trial that is read must still have a step and a share in range.
func FuzzTrialOf(f *testing.F) {
	for _, seed := range []string{"null", `{"step": -1}`, `{"phase": "Judging", "share": 10, "began": "2026-01-02T03:04:05+01:00"}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		trial := TrialOf(map[string]string{names.Trial: text})
		if trial != nil && (trial.Step < 0 || trial.Share < 0 || trial.Share > 100) {
			t.Errorf("%q is read as %+v", text, *trial)
		}
	})
}
