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

// The priorities of what the server itself serves. An APIService's group can have up to 20,000.
const builtInPriority, customPriority, ownVersionPriority = 20_001, 1000, 100

// apiGroup is what one group serves, its preferred version first.
type apiGroup struct {
	name     string
	priority int32
	versions []*apiVersion
}

type apiVersion struct {
	schema.GroupVersion
	priority    int32
	resources   []metav1.APIResource
	unavailable error
}

// groups describes everything that is served. The core group is first, and
// built-in groups precede the others, which is how kubectl settles a short name.
func (s *Server) groups() []*apiGroup {
	groups, extensions := []*apiGroup{{}}, s.Extensions()
	versions := map[schema.GroupVersion]*apiVersion{}
	addVersion := func(v *apiVersion, groupPriority int32) {
		i := slices.IndexFunc(groups, func(g *apiGroup) bool { return g.name == v.Group })
		if i < 0 {
			i, groups = len(groups), append(groups, &apiGroup{name: v.Group})
		}
		groups[i].versions, groups[i].priority = append(groups[i].versions, v), max(groups[i].priority, groupPriority)
		versions[v.GroupVersion] = v
	}
	add := func(gv schema.GroupVersion, groupPriority int32, r metav1.APIResource) {
		if s.hides(gv, r.Name) {
			return
		}
		if versions[gv] == nil {
			addVersion(&apiVersion{GroupVersion: gv, priority: ownVersionPriority}, groupPriority)
		}
		versions[gv].resources = append(versions[gv].resources, r)
	}
	for _, k := range s.ownKinds(extensions) {
		priority := int32(builtInPriority)
		if k.Custom() {
			priority = customPriority
		}
		add(k.GroupVersion, priority, metav1.APIResource{
			Name: k.Plural, SingularName: k.Singular, Namespaced: k.Namespaced, Kind: k.Name,
			Verbs: k.Verbs, ShortNames: k.ShortNames, Categories: k.Categories,
		})
		for _, sub := range k.Subresources {
			add(k.GroupVersion, priority, subresourceEndpoint(k, sub.Name, k.GVK(), k.SubresourceVerbs(sub.Name)).APIResource)
		}
		if k.Scale != nil {
			add(k.GroupVersion, priority, subresourceEndpoint(k, "scale", scaleKind(), k.SubresourceVerbs("scale")).APIResource)
		}
	}
	for _, e := range s.Endpoints {
		if find(extensions, e.GroupVersion) == nil {
			add(e.GroupVersion, customPriority, e.APIResource)
		}
	}
	for _, e := range extensions {
		addVersion(&apiVersion{e.GroupVersion, e.VersionPriority, slices.Clone(e.Resources), e.Unavailable}, e.GroupPriority)
	}
	slices.SortStableFunc(groups, func(a, b *apiGroup) int { return cmp.Compare(b.priority, a.priority) })
	for _, g := range groups {
		slices.SortFunc(g.versions, func(a, b *apiVersion) int {
			return cmp.Or(cmp.Compare(b.priority, a.priority), version.CompareKubeAwareVersionStrings(b.Version, a.Version))
		})
		for _, v := range g.versions {
			slices.SortFunc(v.resources, func(a, b metav1.APIResource) int { return cmp.Compare(a.Name, b.Name) })
		}
	}
	return groups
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
		for _, v := range g.versions {
			if rest == v.String() {
				return v.reply(c)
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

func (v *apiVersion) reply(c *Call) error {
	if v.unavailable != nil {
		return v.unavailable
	}
	return c.Reply(http.StatusOK, &metav1.APIResourceList{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "APIResourceList"}, GroupVersion: v.String(), APIResources: v.resources,
	})
}

func (g *apiGroup) plain() metav1.APIGroup {
	group := metav1.APIGroup{Name: g.name}
	for _, v := range g.versions {
		group.Versions = append(group.Versions, metav1.GroupVersionForDiscovery{GroupVersion: v.String(), Version: v.Version})
	}
	group.PreferredVersion = group.Versions[0]
	return group
}

func (g *apiGroup) aggregated() discoveryv2.APIGroupDiscovery {
	group := discoveryv2.APIGroupDiscovery{ObjectMeta: metav1.ObjectMeta{Name: g.name}}
	for _, v := range g.versions {
		group.Versions = append(group.Versions, v.aggregated())
	}
	return group
}

func (v *apiVersion) aggregated() discoveryv2.APIVersionDiscovery {
	if v.unavailable != nil {
		return discoveryv2.APIVersionDiscovery{Version: v.Version, Freshness: discoveryv2.DiscoveryFreshnessStale}
	}
	var resources []discoveryv2.APIResourceDiscovery
	positions := map[string]int{}
	for _, r := range v.resources {
		name, sub, isSub := strings.Cut(r.Name, "/")
		// A subresource follows its resource, but custom metrics have none. Clients skip one that has no kind.
		if _, listed := positions[name]; !listed {
			parent := discoveryv2.APIResourceDiscovery{
				Resource: name, ResponseKind: &metav1.GroupVersionKind{}, Scope: discoveryv2.ScopeCluster,
			}
			if r.Namespaced {
				parent.Scope = discoveryv2.ScopeNamespace
			}
			positions[name], resources = len(resources), append(resources, parent)
		}
		parent, kind := &resources[positions[name]], &metav1.GroupVersionKind{Group: r.Group, Version: r.Version, Kind: r.Kind}
		if isSub {
			parent.Subresources = append(parent.Subresources, discoveryv2.APISubresourceDiscovery{
				Subresource: sub, ResponseKind: kind, Verbs: r.Verbs,
			})
		} else {
			parent.ResponseKind, parent.SingularResource, parent.Verbs = kind, r.SingularName, r.Verbs
			parent.ShortNames, parent.Categories = r.ShortNames, r.Categories
		}
	}
	return discoveryv2.APIVersionDiscovery{Version: v.Version, Freshness: discoveryv2.DiscoveryFreshnessCurrent, Resources: resources}
}
