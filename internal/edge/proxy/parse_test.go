package proxy

import (
	"bufio"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wherry-k8s/wherry/internal/edge/compile"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

// Whatever a client claims ahead of the entry that a trusted proxy adds, it is known by that entry.
func FuzzForwardedFor(f *testing.F) {
	for _, seed := range []string{"", "10.0.0.1", "192.0.2.9, 10.0.0.2:80", "[::ffff:10.0.0.1]:1,,unknown"} {
		f.Add(seed)
	}
	s, proxy, client := New(Config{}), netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("192.0.2.1")
	s.TrustProxies([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")})
	f.Fuzz(func(t *testing.T, claim string) {
		if got := s.behindProxies(proxy, []string{claim + ", " + client.String(), "10.0.0.2"}); got != client {
			t.Errorf("the claim %q made the client %s", claim, got)
		}
		if got := s.behindProxies(proxy, []string{claim}); !got.IsValid() || got.Is4In6() || got.Zone() != "" {
			t.Errorf("%q is read as %s, which no range would match", claim, got)
		}
	})
}

// A visitor's path cannot lead a rewrite out of its target, add a parameter to it, or redirect to another host.
func FuzzRewrite(f *testing.F) {
	for _, seed := range []string{"/app/a", "/app../b", "/app/%2e%2e%2Fb", "/app/a%3Fb=c%26d", "/app/%0d%0a%20", "/app/%5Ca.test"} {
		f.Add(seed)
	}
	s := New(Config{})
	r := &route{Route: &table.Route{Rewrite: "/public/${1}?from=${1}?"}, pattern: regexp.MustCompile(`(?s)^/app(.*)`)}
	f.Fuzz(func(t *testing.T, target string) {
		req, err := http.ReadRequest(bufio.NewReader(strings.NewReader("GET " + target + " HTTP/1.1\r\nHost: a\r\n\r\n")))
		if err != nil {
			return
		}
		x := &exchange{w: httptest.NewRecorder(), req: req, port: t.Context(), path: pathOf(req.URL), route: r}
		if to, err := url.Parse(strings.ReplaceAll(x.location("/${1}"), `\`, "/")); err != nil || to.Host != "" {
			t.Errorf("%q redirects to %q", target, x.location("/${1}"))
		}
		if !s.rewrite(x) {
			return
		}
		sent, err := url.ParseRequestURI(x.requestURI())
		if err != nil || !strings.HasPrefix(pathOf(sent).resolved, "/public/") || len(sent.Query()) != 1 {
			t.Errorf("%q became %q", target, x.requestURI())
		}
	})
}

// Whatever an HTTPRoute says, the edge serves every match that the agent sends it, and gives each rule a share.
func FuzzHTTPRoute(f *testing.F) {
	for _, seed := range []string{
		`{}`, `{"matches": [{"path": {"type": "RegularExpression", "value": "a)|(b"}}, {"path": {"value": "/%2F"}}]}`,
		`{"matches": [{"headers": [{"name": "a", "type": "RegularExpression", "value": "\\Qa"}]}], "timeouts": {"request": "-1s"}}`,
		`{"filters": [{"requestRedirect": {"path": {}}}, {"cors": {}}, {}], "backendRefs": [{"name": "web", "weight": -1}]}`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rule string) {
		var parsed map[string]any
		if json.Unmarshal([]byte(rule), &parsed) != nil {
			return
		}
		st := objectstest.NewStore(t)
		for kind, spec := range map[string]map[string]any{
			"GatewayClass": {"controllerName": names.GatewayController},
			"Gateway":      {"gatewayClassName": "a", "listeners": []any{map[string]any{"name": "a", "port": 80.0, "protocol": "HTTP"}}},
			"HTTPRoute":    {"parentRefs": []any{map[string]any{"name": "a"}}, "rules": []any{parsed}},
		} {
			packed, err := kinds.Pack(&unstructured.Unstructured{Object: map[string]any{
				"apiVersion": "gateway.networking.k8s.io/v1", "kind": kind, "metadata": map[string]any{"name": "a"}, "spec": spec,
			}})
			if err != nil {
				t.Fatal(err)
			}
			st.Put(packed)
		}
		s := New(Config{})
		s.Apply(compile.New(st.Durable(), nil).Whole())
		site := s.sites[table.Place{At: table.OnNodes(80)}]
		if len(site.rules) != len(site.Rules) || slices.ContainsFunc(site.Rules, func(r table.Rule) bool { return len(r.Shares) == 0 }) {
			t.Errorf("the edge serves %d of %+v", len(site.rules), site.Rules)
		}
	})
}
