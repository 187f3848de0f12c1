package controlplane

import (
	"fmt"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/aggregation"
	"github.com/wherry-k8s/wherry/internal/controller/all"
	"github.com/wherry-k8s/wherry/internal/controller/loadbalancer"
	"github.com/wherry-k8s/wherry/internal/controller/nodes"
	"github.com/wherry-k8s/wherry/internal/controller/quota"
	"github.com/wherry-k8s/wherry/internal/controller/volume"
)

// controllers returns every controller that can be switched off. CheckNames calls it on an empty Plane.
func (p *Plane) controllers() []controller.Controller {
	var cfg all.Config
	if p.Authority != nil {
		cfg.RootCA, cfg.Sign = p.Authority.Cert, p.Tokens.ForSecret
	}
	return append(all.Controllers(cfg), aggregation.New(), loadbalancer.New(), nodes.NewLiveness(p.cfg.Clock, p.Hub.IsLocal), quota.New(), volume.New())
}

// CheckNames refuses a selection that names an unknown controller.
func CheckNames(selection []string) error {
	_, err := Select((&Plane{}).controllers(), selection)
	return err
}

// Select returns the controllers that a selection asks for: "*" is all of them,
// "none" is none, a name adds one and "-name" leaves one out. A selection that
// adds nothing starts from all.
func Select(known []controller.Controller, selection []string) ([]controller.Controller, error) {
	var names []string
	for _, c := range known {
		names = append(names, c.Name)
	}
	adds := false
	for _, word := range selection {
		name, removes := strings.CutPrefix(word, "-")
		if word != "*" && word != "none" && !slices.Contains(names, name) {
			slices.Sort(names)
			return nil, fmt.Errorf("there is no controller %q: use *, none, or some of %s", name, strings.Join(slices.Compact(names), ", "))
		}
		adds = adds || !removes
	}
	everything := !adds || slices.Contains(selection, "*")
	return slices.DeleteFunc(known, func(c controller.Controller) bool {
		return slices.Contains(selection, "-"+c.Name) || !everything && !slices.Contains(selection, c.Name)
	}), nil
}
