package parity

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"testing"

	discoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

const (
	apiServices  = "/apis/apiregistration.k8s.io/v1/apiservices"
	fleet        = "/apis/fleet.example.com"
	asAggregated = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
)

// serveFleet is an extension server that answers most requests with what it was asked.
func serveFleet(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", plainJSON)
	switch {
	case r.URL.Path == fleet+"/v1":
		_, _ = io.WriteString(w, `{"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "fleet.example.com/v1", "resources": [
			{"name": "ships", "singularName": "ship", "shortNames": ["sh"], "kind": "Ship", "namespaced": true, "verbs": ["get", "list"]},
			{"name": "ships/status", "kind": "Ship", "namespaced": true, "verbs": ["get"]},
			{"name": "tides/height", "kind": "Height", "verbs": ["get"]}]}`)
	case !strings.HasPrefix(r.URL.Path, fleet+"/v1/"), path.Base(r.URL.Path) == "missing":
		http.NotFound(w, r)
	case path.Base(r.URL.Path) == "moved":
		http.Redirect(w, r, "/api", http.StatusFound)
	default:
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, "%s %s %s by %s in %s, credentials %q", r.Method, r.RequestURI, body,
			r.Header["X-Remote-User"], r.Header["X-Remote-Group"], r.Header["Authorization"])
	}
}

func TestAggregatedAPIs(t *testing.T) {
	extension := httptest.NewTLSServer(http.HandlerFunc(serveFleet))
	t.Cleanup(extension.Close)
	c := start(t)
	golden := openGolden(t, "aggregated/verdicts")
	setUp := func(r request) { c.try(t, golden, []trial{{request: r}}) }
	// compare holds what summarize makes of an answer to upstream's, once neither is "".
	compare := func(id string, r request, summarize func(code int, body []byte) string) {
		ask := func(s *server) (summary string) {
			objectstest.Eventually(t, func() error {
				code, body, err := s.send(t.Context(), r)
				if summary = summarize(code, body); err == nil && summary == "" {
					err = fmt.Errorf("%s: still %d %s", id, code, body)
				}
				return err
			})
			return summary
		}
		if ours := ask(c.ours); !*live {
			golden.check(t, id, ours, nil)
		} else {
			golden.record(id, ours, ask(c.theirs))
		}
	}
	get := func(path, accept string) request { return request{method: http.MethodGet, path: path, accept: accept} }

	const services = "/api/v1/namespaces/default/services"
	setUp(post(services, "outside", nil, fields{"spec": fields{"type": "ExternalName", "externalName": "127.0.0.1"}}))
	setUp(post(services, "empty", nil, fields{"spec": fields{"ports": []any{fields{"port": 443}}}}))
	port := extension.Listener.Addr().(*net.TCPAddr).Port
	for i, service := range []fields{
		{"name": "outside", "port": port}, {"name": "absent"}, {"name": "empty", "port": 444}, {"name": "empty"}, nil,
	} {
		version, group := fmt.Sprint("v", i+1), "fleet.example.com"
		spec := fields{"version": version, "groupPriorityMinimum": 100, "versionPriority": 100 - i}
		if service == nil {
			group = "local.example.com"
		} else {
			service["namespace"], spec["service"], spec["insecureSkipTLSVerify"] = "default", service, true
		}
		spec["group"] = group
		name := version + "." + group
		setUp(post(apiServices, name, nil, fields{"spec": spec}))
		compare(name+" condition", get(apiServices+"/"+name, plainJSON), conditionIn)
		c.try(t, golden, []trial{{id: name + " table", request: get(apiServices+"/"+name, asTable), golden: true}})
	}

	compare("group", get(fleet, plainJSON), func(_ int, body []byte) string {
		var group metav1.APIGroup
		_ = json.Unmarshal(body, &group) // an error has no versions
		return fmt.Sprint(group.PreferredVersion.Version, group.Versions)
	})
	compare("aggregated discovery", get("/apis", asAggregated), fleetIn)
	passed := func(code int, body []byte) string {
		if code != http.StatusOK {
			return fmt.Sprint(code)
		}
		return string(body)
	}
	for _, target := range []string{
		"/v1/ships?limit=1&watch=0", "/v1/ships?watch=1", "/v1/namespaces/none/ships/a%2Fb/status", "/v1/unlisted",
		"/v1/ships/missing", "/v1/ships/moved", "/v2", "/v2/ships", "/v9/ships",
	} {
		compare("GET "+target, get(fleet+target, plainJSON), passed)
	}
	compare("POST", post(fleet+"/v1/ships", "albion", nil, nil), passed)
}

func conditionIn(_ int, body []byte) string {
	var service registrationv1.APIService
	if json.Unmarshal(body, &service) != nil || len(service.Status.Conditions) == 0 {
		return ""
	}
	c := service.Status.Conditions[0]
	return fmt.Sprintf("%s=%s %s: %s", c.Type, c.Status, c.Reason, c.Message)
}

// fleetIn describes that group in aggregated discovery, once all its versions are there and the first has been read.
func fleetIn(_ int, body []byte) (summary string) {
	var list discoveryv2.APIGroupDiscoveryList
	_ = json.Unmarshal(body, &list) // an error has no groups
	i := slices.IndexFunc(list.Items, func(g discoveryv2.APIGroupDiscovery) bool { return g.Name == path.Base(fleet) })
	if i < 0 || len(list.Items[i].Versions) < 4 || list.Items[i].Versions[0].Resources == nil {
		return ""
	}
	for _, v := range list.Items[i].Versions {
		summary += fmt.Sprintf("[%s %s]", v.Version, v.Freshness)
		for _, r := range v.Resources {
			summary += fmt.Sprintf("[%s %q %q %s %s %s]",
				r.Resource, r.SingularResource, r.ResponseKind.Kind, r.Scope, r.Verbs, r.ShortNames)
			for _, sub := range r.Subresources {
				summary += fmt.Sprintf("[%s %s %s]", sub.Subresource, sub.ResponseKind.Kind, sub.Verbs)
			}
		}
	}
	return summary
}
