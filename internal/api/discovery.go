package api

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/munnerz/goautoneg"
	discoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
)

// apiGroup is what one group serves, its preferred version first.
type apiGroup struct {
	name     string
	versions []*metav1.APIResourceList
}

// groups describes everything that is served. The core group is first, and
// built-in groups precede custom ones, which is how kubectl settles a short name.
func (s *Server) groups() []*apiGroup {
	groups := []*apiGroup{{}}
	lists := map[schema.GroupVersion]*metav1.APIResourceList{}
	add := func(gv schema.GroupVersion, r metav1.APIResource) {
		if s.hides(gv, r.Name) {
			return
		}
		if lists[gv] == nil {
			i := slices.IndexFunc(groups, func(g *apiGroup) bool { return g.name == gv.Group })
			if i < 0 {
				i, groups = len(groups), append(groups, &apiGroup{name: gv.Group})
			}
			lists[gv] = &metav1.APIResourceList{
				TypeMeta:     metav1.TypeMeta{APIVersion: "v1", Kind: "APIResourceList"},
				GroupVersion: gv.String(),
			}
			groups[i].versions = append(groups[i].versions, lists[gv])
		}
		lists[gv].APIResources = append(lists[gv].APIResources, r)
	}
	for _, k := range s.Registry.Catalog.All() {
		add(k.GroupVersion, metav1.APIResource{
			Name: k.Plural, SingularName: k.Singular, Namespaced: k.Namespaced, Kind: k.Name,
			Verbs: k.Verbs, ShortNames: k.ShortNames, Categories: k.Categories,
		})
		for _, sub := range k.Subresources {
			add(k.GroupVersion, subresourceEndpoint(k, sub.Name, k.GVK(), k.SubresourceVerbs(sub.Name)).APIResource)
		}
		if k.Scale != nil {
			add(k.GroupVersion, subresourceEndpoint(k, "scale", scaleKind(), k.SubresourceVerbs("scale")).APIResource)
		}
	}
	for _, e := range s.Endpoints {
		add(e.GroupVersion, e.APIResource)
	}
	for _, g := range groups {
		slices.SortFunc(g.versions, func(a, b *metav1.APIResourceList) int {
			return version.CompareKubeAwareVersionStrings(versionOf(b), versionOf(a))
		})
		for _, list := range g.versions {
			slices.SortFunc(list.APIResources, func(a, b metav1.APIResource) int { return cmp.Compare(a.Name, b.Name) })
		}
	}
	return groups
}

func versionOf(list *metav1.APIResourceList) string {
	return list.GroupVersion[strings.LastIndex(list.GroupVersion, "/")+1:]
}

// serveDiscovery answers /api, /apis and what lies directly under them.
func (s *Server) serveDiscovery(c *Call, root, rest string) error {
	groups := s.groups()
	if root == "api" {
		groups = groups[:1]
	} else {
		groups = groups[1:]
	}
	if rest == "" && wantsAggregated(c.Request) {
		list := &discoveryv2.APIGroupDiscoveryList{}
		list.SetGroupVersionKind(discoveryv2.SchemeGroupVersion.WithKind("APIGroupDiscoveryList"))
		for _, g := range groups {
			list.Items = append(list.Items, g.aggregated())
		}
		body, err := marshal(mediaJSON, list)
		if err != nil {
			return err
		}
		return c.sendTagged(mediaJSON+";g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList", body)
	}

	c.negotiate()
	if root == "api" && rest == "" {
		return c.Reply(http.StatusOK, &metav1.APIVersions{
			TypeMeta: metav1.TypeMeta{Kind: "APIVersions"}, Versions: []string{"v1"},
			ServerAddressByClientCIDRs: []metav1.ServerAddressByClientCIDR{{ClientCIDR: "0.0.0.0/0", ServerAddress: c.Request.Host}},
		})
	}
	all := &metav1.APIGroupList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "APIGroupList"}}
	for _, g := range groups {
		plain := g.plain()
		if rest != "" && rest == g.name {
			plain.APIVersion, plain.Kind = "v1", "APIGroup"
			return c.Reply(http.StatusOK, &plain)
		}
		for _, list := range g.versions {
			if rest == list.GroupVersion {
				return c.Reply(http.StatusOK, list)
			}
		}
		all.Groups = append(all.Groups, plain)
	}
	if rest != "" {
		return errNoRoute()
	}
	return c.Reply(http.StatusOK, all)
}

func wantsAggregated(r *http.Request) bool {
	return slices.ContainsFunc(goautoneg.ParseAccept(r.Header.Get("Accept")), func(a goautoneg.Accept) bool {
		return a.SubType == "json" && a.Params["g"] == discoveryv2.GroupName && a.Params["v"] == "v2" &&
			a.Params["as"] == "APIGroupDiscoveryList"
	})
}

func (g *apiGroup) plain() metav1.APIGroup {
	group := metav1.APIGroup{Name: g.name}
	for _, list := range g.versions {
		group.Versions = append(group.Versions, metav1.GroupVersionForDiscovery{GroupVersion: list.GroupVersion, Version: versionOf(list)})
	}
	group.PreferredVersion = group.Versions[0]
	return group
}

func (g *apiGroup) aggregated() discoveryv2.APIGroupDiscovery {
	group := discoveryv2.APIGroupDiscovery{ObjectMeta: metav1.ObjectMeta{Name: g.name}}
	for _, list := range g.versions {
		v := discoveryv2.APIVersionDiscovery{Version: versionOf(list), Freshness: discoveryv2.DiscoveryFreshnessCurrent}
		for _, r := range list.APIResources {
			kind := &metav1.GroupVersionKind{Group: r.Group, Version: r.Version, Kind: r.Kind}
			if name, sub, ok := strings.Cut(r.Name, "/"); ok {
				isParent := func(r discoveryv2.APIResourceDiscovery) bool { return r.Resource == name }
				parent := &v.Resources[slices.IndexFunc(v.Resources, isParent)]
				parent.Subresources = append(parent.Subresources, discoveryv2.APISubresourceDiscovery{
					Subresource: sub, ResponseKind: kind, Verbs: r.Verbs,
				})
				continue
			}
			scope := discoveryv2.ScopeCluster
			if r.Namespaced {
				scope = discoveryv2.ScopeNamespace
			}
			v.Resources = append(v.Resources, discoveryv2.APIResourceDiscovery{
				Resource: r.Name, ResponseKind: kind, Scope: scope, SingularResource: r.SingularName,
				Verbs: r.Verbs, ShortNames: r.ShortNames, Categories: r.Categories,
			})
		}
		group.Versions = append(group.Versions, v)
	}
	return group
}
