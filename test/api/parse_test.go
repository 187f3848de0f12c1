package api_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/wherry-k8s/wherry/internal/admission/addresses"
	"github.com/wherry-k8s/wherry/internal/controller"
)

// FuzzServiceRanges checks that the API's address is the first of any range that is accepted.
func FuzzServiceRanges(f *testing.F) {
	f.Add(addresses.DefaultCIDR, addresses.DefaultNodePorts)
	f.Add("255.255.255.255/29", "65535-65535")
	f.Fuzz(func(t *testing.T, cidr, ports string) {
		r, err := addresses.ParseRanges(cidr, ports)
		if err != nil {
			return
		}
		again, err := addresses.ParseRanges(r.CIDR.String(), ports)
		if first := r.APIAddress(); err != nil || again.CIDR != r.CIDR || first.Prev() != r.CIDR.Addr() || !r.CIDR.Contains(first.Next()) {
			t.Errorf("%q is %s, with the API at %s: %v", cidr, r.CIDR, first, err)
		}
	})
}

// FuzzControllerSelection checks that a controller runs if it is named, unless it is left out.
func FuzzControllerSelection(f *testing.F) {
	for _, list := range []string{"*", "none", "a,b", "*,-a", "-a,a", "--a"} {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		words := strings.Split(list, ",")
		chosen, err := controller.Select([]controller.Controller{{Name: "a"}, {Name: "b"}}, words)
		runs := slices.ContainsFunc(chosen, func(c controller.Controller) bool { return c.Name == "a" })
		left, named := slices.Contains(words, "-a"), slices.Contains(words, "a") || slices.Contains(words, "*")
		if err == nil && (left && runs || named && !left && !runs) {
			t.Errorf("with %q, a runs: %t", list, runs)
		}
	})
}
