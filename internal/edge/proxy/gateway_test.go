package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

// object stores one of the Gateway API, without its definition's defaults.
func (s *site) object(kind, name, spec string) kinds.Object {
	s.Helper()
	meta, u := s.meta(name), &unstructured.Unstructured{}
	s.must(yaml.Unmarshal(fmt.Appendf(nil, "{apiVersion: gateway.networking.k8s.io/v1, kind: %s, spec: {%s}}", kind, spec), u))
	u.SetNamespace(meta.Namespace)
	u.SetName(meta.Name)
	u.SetCreationTimestamp(meta.CreationTimestamp)
	packed, err := kinds.Pack(u)
	s.must(err)
	s.Put(packed)
	return packed
}

const (
	toWeb   = "backendRefs: [{name: web, port: 80}]"
	toOther = "backendRefs: [{name: other, port: 80}]"
)

// newGatewaySite has the Gateway main, on port 80 for any host and namespace.
func newGatewaySite(t *testing.T) *site {
	s := newSite(t)
	s.object("GatewayClass", "/wherry", "controllerName: wherry/gateway")
	s.object("Gateway", "main",
		"gatewayClassName: wherry, listeners: [{name: http, port: 80, protocol: HTTP, allowedRoutes: {namespaces: {from: All}}}]")
	return s
}

func (s *site) route(name, host string, rules ...string) kinds.Object {
	return s.object("HTTPRoute", name,
		fmt.Sprintf("parentRefs: [{name: main, namespace: default}], hostnames: [%s], rules: [{%s}]", host, strings.Join(rules, "}, {")))
}

func TestRulesMatchInOrder(t *testing.T) {
	s := newGatewaySite(t)
	r := s.route("a", "a.test", "matches: [{path: {value: /}}], "+toWeb,
		"matches: [{method: POST}, {headers: [{name: x-v, value: '2'}]}, {queryParams: [{name: v, type: RegularExpression, value: 'b+'}]},"+
			"{path: {value: /api/}}, {path: {type: RegularExpression, value: '/[0-9]+'}}], "+toOther,
		"matches: [{path: {type: Exact, value: /api/x}}], "+toWeb)
	for _, request := range []string{"a.test/", "a.test/apis", "a.test/api/x", "a.test/?v=abb", "a.test/1x", "a.test/\nX-V: 22"} {
		s.want(request, "web /")
	}
	for _, request := range []string{"POST a.test/", "a.test/\nX-V: 2", "a.test/?v=bb", "a.test/api", "a.test//api/y", "a.test/12"} {
		s.want(request, "other /")
	}
	s.want("a.test/x/..%2Fapi/y", "status 400")
	s.want("b.test/", "status 404")
	if u := s.compiler.Whole(); len(u.Hosts) != 0 {
		t.Errorf("an edge that knows only hosts would serve %v", u.Hosts)
	}
	s.Delete(r)
	s.want("a.test/", "status 404")
}

func TestWhatCannotBeServedFailsClosed(t *testing.T) {
	s := newGatewaySite(t)
	s.service("team/web", s.pod(echo("team")))
	s.route("a", "a.test", toWeb,
		"matches: [{path: {value: /ext}}], filters: [{type: ExtensionRef, extensionRef: {group: x, kind: Auth, name: a}}], "+toWeb,
		"matches: [{path: {value: /auth}}], filters: [{type: ExternalAuth, externalAuth: {}}], "+toWeb,
		"matches: [{path: {value: /team}}], backendRefs: [{name: web, namespace: team, port: 80}]",
		"matches: [{path: {value: /zero}}], backendRefs: [{name: web, port: 80, weight: 0}]")
	for _, path := range []string{"ext", "auth", "team", "zero"} {
		s.want("a.test/"+path, "status 500")
	}
	grant := s.object("ReferenceGrant", "team/all",
		"from: [{group: gateway.networking.k8s.io, kind: HTTPRoute, namespace: default}], to: [{group: '', kind: Service}]")
	s.want("a.test/team", "team /team")
	s.Delete(grant)
	s.want("a.test/team", "status 500")
	s.want("a.test/", "web /")
	s.object("BackendTLSPolicy", "web", "targetRefs: [{group: '', kind: Service, name: web}]")
	s.want("a.test/", "status 500")
}

func TestARegularExpressionHasABoundedSize(t *testing.T) {
	s := newGatewaySite(t)
	s.route("a", "a.test", toWeb,
		"matches: [{headers: [{name: x-small, type: RegularExpression, value: 'a{0,400}'}]}], "+toOther,
		"matches: [{headers: [{name: x-large, type: RegularExpression, value: 'a{0,400}b{0,400}'}]}], "+toOther)
	s.want("a.test/\nX-Small: a", "other /")
	s.want("a.test/\nX-Large: a", "web /")
}

func TestARoutesRegularExpressionsHaveABoundTogether(t *testing.T) {
	s := newGatewaySite(t)
	rules := []string{toWeb}
	for rule := range 15 {
		var matches []string
		for match := range 8 {
			matches = append(matches, fmt.Sprintf("{headers: [{name: x-%d-%d, type: RegularExpression, value: 'a{0,490}'}]}", rule, match))
		}
		rules = append(rules, "matches: ["+strings.Join(matches, ", ")+"], "+toOther)
	}
	s.route("a", "a.test", rules...)
	s.want("a.test/\nX-11-7: a", "other /")
	s.want("a.test/\nX-14-7: a", "web /")
}

func TestSteps(t *testing.T) {
	s := newGatewaySite(t)
	copies := make(chan string, 1)
	s.service("mirror", s.pod(func(_ http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		copies <- req.RequestURI + " " + string(body)
	}))
	s.service("hung", s.pod(func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() }))
	s.route("a", "a.test",
		"matches: [{path: {value: /old}}], filters: [{urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /new}}},"+
			"{requestHeaderModifier: {set: [{name: x-in, value: '1'}], remove: [x-gone]}},"+
			"{responseHeaderModifier: {add: [{name: x-out, value: '2'}]}}], "+toWeb,
		"matches: [{path: {value: /moved}}], filters: [{requestRedirect: {scheme: https, port: 8443, statusCode: 301}}]",
		"matches: [{path: {value: /copy}}], filters: [{requestMirror: {backendRef: {name: mirror, port: 80}}}], "+toWeb,
		"matches: [{path: {value: /hung}}], timeouts: {request: 50ms}, backendRefs: [{name: hung, port: 80}]",
		"matches: [{path: {value: /cors}}], filters: [{cors: {allowOrigins: ['https://*.b.test'], allowMethods: ['*']}}], "+toWeb)
	s.want("a.test/old/a%2Fb?q\nX-Gone: 1", "web /new/a%2Fb?q", "X-In: 1", "X-Out: 2", "!X-Gone")
	s.want("a.test/old%2Fa", "status 400")
	s.want("a.test/moved/x?q", "status 301", "Location: https://a.test:8443/moved/x?q")
	s.want("a.test/hung", "status 504")
	const preflight = "OPTIONS a.test/cors\nAccess-Control-Request-Method: PUT\nOrigin: "
	s.want(preflight+"https://x.y.b.test", "status 204", "Allow-Origin: https://x.y.b.test", "Allow-Methods: PUT")
	s.want(preflight+"https://ab.test", "status 204", "!Allow-Origin")

	s.wantWithBody("POST a.test/copy/big", strings.NewReader(strings.Repeat("x", maxMirroredBody+1)), "status 200")
	s.wantWithBody("POST a.test/copy/small", strings.NewReader("body"), "web /copy/small HTTP/1.1 4 bytes")
	if got := <-copies; got != "/copy/small body" {
		t.Errorf("the mirror got %.40q", got)
	}
}

func TestGatewaysShareAPortWithIngresses(t *testing.T) {
	s := newGatewaySite(t)
	s.ingress("in", "a.test/admin", "other", "whitelist-source-range=192.0.2.0/24")
	s.route("a", "a.test", toWeb, "matches: [{path: {value: /admin}}], "+toWeb)
	s.want("a.test/", "web /")
	s.want("a.test/admin/x", "status 403")

	t.Log("a second Gateway with the same listener has only the hosts that its routes name")
	s.object("Gateway", "second", "gatewayClassName: wherry, listeners: [{name: http, port: 80, protocol: HTTP}]")
	s.object("HTTPRoute", "named", "parentRefs: [{name: second}], hostnames: [b.test], rules: [{"+toOther+"}]")
	s.object("HTTPRoute", "any", "parentRefs: [{name: second}], rules: [{"+toOther+"}]")
	s.want("b.test/", "other /")
	s.want("c.test/", "status 404")

	t.Log("an exclusive host is kept from other namespaces' routes, by its name and by a wildcard")
	s.service("team/web", s.pod(echo("team")))
	s.ingress("team/own", "own.x.test/app", "web", "wherry/exclusive-host=true")
	s.route("named", "own.x.test", toWeb)
	s.route("wild", "'*.test'", toWeb)
	s.want("own.x.test/", "status 404")
	s.want("free.x.test/", "web /")
	s.route("team/mine", "own.x.test", toWeb)
	s.want("own.x.test/", "team /")

	t.Log("another port has no Ingress")
	answer := httptest.NewRecorder()
	s.proxy.serve(&exchange{
		w: answer, req: httptest.NewRequest(http.MethodGet, "http://own.x.test/app", nil), port: t.Context(),
		entrance: table.Entrance{Port: 81},
	})
	if answer.Code != http.StatusNotFound {
		t.Errorf("port 81 answers %d", answer.Code)
	}
}

func TestAGatewaysPortHasTheEdgesLimits(t *testing.T) {
	s := newGatewaySite(t)
	s.object("Gateway", "main", "gatewayClassName: wherry, listeners: [{name: http, port: 8080, protocol: HTTP}]")
	s.route("a", "a.test", toWeb)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	s.must(err)
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.proxy.Serve(t.Context(), l, table.Entrance{Port: 8080}) })
	t.Cleanup(serving.Wait)
	s.front.URL = "http://" + l.Addr().String()
	s.want("a.test/\nX-Long: "+strings.Repeat("x", 80<<10), "status 431")

	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	s.front.Client().Transport = &http.Transport{Protocols: &protocols}
	s.want("a.test/", "web /")
	objectstest.Eventually(t, func() error {
		if n := s.proxy.Connections(); n != 1 {
			return fmt.Errorf("the budget has %d connections, want the one in HTTP/2", n)
		}
		return nil
	})
}

// FuzzRelocatedPath checks that a request stays below the replacement of its prefix, however a pod reads it.
func FuzzRelocatedPath(f *testing.F) {
	for _, seed := range []string{"/old", "/old/a", "//old//a", "/%6Fld/..%2Fa", "/old%2F..", "/old/%2e%2e"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, target string) {
		req, err := http.ReadRequest(bufio.NewReader(strings.NewReader("GET " + target + " HTTP/1.1\r\nHost: a\r\n\r\n")))
		if err != nil {
			return
		}
		x := &exchange{path: pathOf(req.URL), route: &route{Route: &table.Route{Path: "/old"}}}
		if path, ok := x.relocatedPath(&filters.Relocation{Path: "/new", OfPrefix: true}); ok &&
			!strings.HasPrefix(path.resolved+"/", "/new/") {
			t.Errorf("%q became %q", target, path.sent)
		}
	})
}
