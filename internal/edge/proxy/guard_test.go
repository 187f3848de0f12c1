package proxy

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
)

const shaOfSecret = "{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ="

// hashesOfSecret come from OpenSSL and libxcrypt.
var hashesOfSecret = []string{
	shaOfSecret, "{SSHA}gVK8WC9YyFT1gMsQHTGCgT3sSv5zYWx0", "$apr1$fyxAXnsW$wgGy8l7Lbh5QKpC2yoksz.", "$1$WV7DcA5W$bwsOf/SxR9heZI71qzRFg.",
	"$2y$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW", "$5$rounds=1000$salt$CCvcOM6b7TEJDPb37Aec/9UpOg4QhPNAxPpL9ZzjTB7",
	"$6$salt$egUxKNxDs8kPfh8iPMNcosMhb2eWah6d3R44JDm5Rj/j/XWR5E33QPd0YmHXoDHOIDR6kL5D3JcQcz0O8FHE00",
}

func as(user, password string) string {
	return "\nAuthorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
}

func TestSourceRanges(t *testing.T) {
	s := newSite(t)
	for _, name := range []string{"whitelist-source-range", "allowlist-source-range"} {
		s.ingress("a", "a.test/", "web", name+"=192.0.2.0/24, 2001:db8::1,::ffff:10.0.0.1", "denylist-source-range=192.0.2.7")
		for client, status := range map[string]int{
			"192.0.2.1": 200, "2001:db8::1": 200, "10.0.0.1": 200, "::ffff:192.0.2.1": 200,
			"192.0.2.7": 403, "2001:db8::2": 403, "192.0.2.1, 198.51.100.1": 403,
		} {
			s.want("a.test/\nX-Forwarded-For: "+client, fmt.Sprint("status ", status))
		}
	}
	s.proxy.TrustProxies(nil)
	s.want("a.test/\nX-Forwarded-For: 192.0.2.1\nX-Real-Ip: 192.0.2.1", "status 403")
}

func TestBasicAuthentication(t *testing.T) {
	s := newSite(t)
	s.ingress("open", "a.test/", "other")
	s.ingress("a", "a.test/admin", "web", "auth-type=basic", "auth-secret=default/users", `auth-realm=The "staff"`)
	s.want("a.test/admin"+as("ann", "secret"), "status 503")
	for _, hash := range hashesOfSecret {
		s.secret("users", "auth", "# staff\r\nann:"+hash+":a comment\r\n")
		s.want("a.test/admin", "status 401", `Www-Authenticate: Basic realm="The \"staff\""`)
		s.want("a.test/admin"+as("ann", "secret"), "web /admin", "!Authorization")
		for _, wrong := range []string{as("ann", "Secret"), as("ann", ""), as("bob", "secret"), as("ann", hash), as("", "")} {
			s.want("a.test/admin"+wrong, "status 401")
		}
	}
	s.secret("users", "auth", "ann:{SHA}"+strings.Repeat("A", 27)+"=")
	s.want("a.test/admin"+as("ann", "secret"), "status 401") // though it was right just now
	for _, garbled := range []string{
		"", "ann", "ann:secret", "ann:{PLAIN}secret", "ann:" + shaOfSecret + "\nbob:", "ann:$2y$31$" + strings.Repeat("a", 53),
		"ann:$6$rounds=999999999$a$" + strings.Repeat("a", 86),
	} {
		s.secret("users", "auth", garbled)
		s.want("a.test/admin"+as("ann", "secret"), "status 503")
	}

	users := s.secret("users", "ann", shaOfSecret+"\n")
	s.ingress("a", "a.test/admin", "web", "auth-type=basic", "auth-secret=users", "auth-secret-type=auth-map")
	s.want("a.test/admin"+as("ann", "secret"), "web /admin")
	s.Delete(users)
	s.want("a.test/admin"+as("ann", "secret"), "status 503")
}

func TestPasswordsWaitForAWorkerUnlessTheyAreKnown(t *testing.T) {
	s := newSite(t)
	s.secret("users", "auth", "ann:"+shaOfSecret)
	s.ingress("a", "a.test/", "web", "auth-type=basic", "auth-secret=users")
	s.want("a.test/"+as("ann", "secret"), "status 200")
	for range cap(s.proxy.passwords.workers) {
		s.proxy.passwords.workers <- struct{}{}
	}
	s.want("a.test/"+as("ann", "secret"), "status 200")
	s.want("a.test/"+as("ann", strings.Repeat("a", maxPassword+1)), "status 401")

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	answer := httptest.NewRecorder()
	s.proxy.ServeHTTP(answer, s.request("a.test/"+as("ann", "guess"), nil).WithContext(ended))
	if answer.Code != http.StatusServiceUnavailable || s.proxy.passwords.known.Len() != 1 {
		t.Errorf("a guess that no worker took got %d, and %d passwords are known", answer.Code, s.proxy.passwords.known.Len())
	}
}

// authServer answers with the status in the header Verdict, and keeps the last question.
func authServer(last *atomic.Value) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		var text strings.Builder
		_ = req.Write(&text)
		last.Store(strings.ReplaceAll(text.String(), "\r", ""))
		status := http.StatusUnauthorized
		_, _ = fmt.Sscan(req.Header.Get("Verdict"), &status)
		for name, value := range map[string]string{
			"X-User": "ann", "X-Secret": "1", "Set-Cookie": "session=new", "Www-Authenticate": "Bearer", "Location": "/elsewhere",
		} {
			w.Header().Set(name, value)
		}
		w.WriteHeader(status)
	}
}

func TestExternalAuthentication(t *testing.T) {
	const url = "auth-url=http://auth.sso.svc.cluster.local/check?for=$request_uri"
	s := newSite(t)
	var question atomic.Value
	asked := func(texts ...string) {
		t.Helper()
		for _, text := range texts {
			if plain, absent := strings.CutPrefix(text, "!"); strings.Contains(question.Load().(string), plain) == absent {
				t.Errorf("want %q in the question:\n%s", text, question.Load())
			}
		}
	}
	s.ingress("a", "a.test/", "web", url, "auth-response-headers=x-user, X-Groups")
	s.want("a.test/\nVerdict: 200", "status 500")
	s.service("sso/auth", s.pod(authServer(&question)))
	s.wantWithBody("PUT a.test/x?a&admin=1\nVerdict: 204\nX-User: root\nX_user: root\nX-Groups: root\nX-Original-Url: /open",
		strings.NewReader("body"), "web /x?a&admin=1 HTTP/1.1 4 bytes", "X-User: ann\n", "!root", "!X-Secret", "Set-Cookie: session=new")
	asked("GET /check?for=%2Fx%3Fa%26admin%3D1 ", "Host: auth.sso.svc.cluster.local\n", "X-Original-Url: http://a.test/x?a&admin=1\n",
		"X-Original-Method: PUT\n", "X-Forwarded-For: 127.0.0.1\n", "X-Auth-Request-Redirect: /x?a&admin=1\n", "!/open", "!body")
	s.want("a.test/", "status 401", "Www-Authenticate: Bearer", "!Set-Cookie", "!X-User")
	s.want("a.test/\nVerdict: 403", "status 403")
	s.want("a.test/\nVerdict: 302", "status 500", "!elsewhere")
	s.want("a.test/\nVerdict: 404", "status 500")

	s.ingress("a", "a.test/", "web", url, "auth-signin=https://$host/start", "auth-method=post", "auth-request-redirect=/back")
	s.want("a.test/x?a&b", "status 302", "Location: https://a.test/start?rd=http://a.test%2Fx%3Fa%26b\n", "Set-Cookie: session=new")
	asked("POST /check", "X-Auth-Request-Redirect: /back\n")
	s.ingress("a", "a.test/", "web", url, "auth-signin=/start?to=$escaped_request_uri", "auth-signin-redirect-param=to",
		"auth-always-set-cookie=true", "auth-cache-key=$remote_user")
	s.want("a.test/x", "Location: /start?to=%2Fx\n")
	s.want("a.test/x\nVerdict: 403", "status 403", "Set-Cookie: session=new")
}

func TestAVisitorCannotChooseWhoIsAsked(t *testing.T) {
	s := newSite(t)
	s.service("sso/auth", s.pod(authServer(&atomic.Value{})))
	s.service("tenant/yes", s.pod(echo("yes")))
	s.ingress("open", "/", "other")
	s.ingress("a", "/admin", "web", "auth-url=https://$host/oauth2/auth")
	s.ingress("tenant/yes", "tenant.test/oauth2", "yes")
	s.want("a.test/admin", "status 500")
	s.ingress("sso/auth", "/oauth2", "auth", "force-ssl-redirect=true")
	s.want("a.test/admin\nVerdict: 200", "web /admin")
	s.want("tenant.test/admin", "status 401")
	s.ingress("sso/auth", "/oauth2", "auth", "auth-url=https://$host/oauth2/auth")
	s.want("a.test/admin\nVerdict: 200", "status 500")
}

func TestAServerOutsideTheCluster(t *testing.T) {
	s := newSite(t)
	var question atomic.Value
	plain, secure := s.pod(authServer(&question)), httptest.NewTLSServer(authServer(&question))
	defer secure.Close()
	// resolve stands in for DNS, and leaves the check of the address as it is.
	resolve := func(to *httptest.Server, mayCall func(netip.Addr) bool) {
		s.proxy.outside = newOutside(mayCall, s.proxy.control)
		t.Cleanup(s.proxy.outside.CloseIdleConnections)
		connect := s.proxy.outside.DialContext
		s.proxy.outside.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return connect(ctx, network, to.Listener.Addr().String())
		}
	}
	s.ingress("a", "a.test/", "web", "auth-url=http://sso.example.com/check")
	resolve(plain, filters.MayCall)
	s.want("a.test/\nVerdict: 200", "status 500")
	if question.Load() != nil {
		t.Error("a name that leads to loopback was followed")
	}
	resolve(plain, netip.Addr.IsLoopback)
	s.want("a.test/\nVerdict: 200", "status 200")
	s.want("a.test/\nVerdict: 302", "status 500")
	s.want("a.test/", "status 401")

	s.ingress("a", "a.test/", "web", "auth-url=https://example.com/check")
	resolve(secure, netip.Addr.IsLoopback)
	s.want("a.test/\nVerdict: 200", "status 500") // No authority has signed its certificate.
	s.proxy.outside.TLSClientConfig = secure.Client().Transport.(*http.Transport).TLSClientConfig
	s.want("a.test/\nVerdict: 200", "status 200")
}

func TestSatisfy(t *testing.T) {
	const inside, right = "\nX-Forwarded-For: 10.0.0.1", "\nVerdict: 200"
	s := newSite(t)
	s.secret("users", "auth", "ann:"+shaOfSecret)
	s.service("auth", s.pod(authServer(&atomic.Value{})))
	all := []string{
		"whitelist-source-range=10.0.0.0/8", "denylist-source-range=10.0.0.2", "auth-type=basic", "auth-secret=users",
		"auth-url=http://auth.default.svc", "auth-response-headers=X-User",
	}
	s.ingress("a", "a.test/", "web", all...)
	s.want("a.test/"+inside+right+as("ann", "secret"), "status 200")
	s.want("a.test/"+right+as("ann", "secret"), "status 403")
	s.want("a.test/"+inside+right, "status 401")
	s.want("a.test/"+inside+as("ann", "secret"), "status 401")

	s.ingress("a", "a.test/", "web", append(all, "satisfy=any")...)
	s.want("a.test/\nX-User: root"+inside, "status 200", "!root")
	s.want("a.test/\nX-User: root"+as("ann", "secret"), "status 200", "!root")
	s.want("a.test/"+right, "status 200")
	s.want("a.test/", "status 401", "Basic realm")
	s.want("a.test/\nX-Forwarded-For: 10.0.0.2"+right, "status 403")
	s.ingress("a", "a.test/", "web", all[0], "satisfy=any")
	s.want("a.test/", "status 403")
}

func TestProtectionThatCannotBeGivenRefusesItsRoutes(t *testing.T) {
	s := newSite(t)
	s.ingress("open", "a.test/", "web")
	s.secret("users", "auth", "ann:"+shaOfSecret)
	s.secret("sso/users", "auth", "ann:"+shaOfSecret)
	for _, annotations := range [][]string{
		{"auth-type=digest", "auth-secret=users"}, {"auth-type=basic"}, {"auth-secret=users"}, {"auth-type=basic", "auth-secret=sso/users"},
		{"auth-type=basic", "auth-secret=users", "auth-secret-type=ldap"}, {"auth-tls-secret=default/ca"}, {"auth-signin=/start"},
		{"configuration-snippet=deny all;"}, {"server-snippet=deny all;"}, {"enable-modsecurity=true"}, {"enable-owasp-core-rules=true"},
		{"ssl-passthrough=true"}, {"proxy-ssl-verify=on"}, {"global-rate-limit=5"}, {"backend-protocol=FCGI"}, {"force-ssl-redirect=yes"},
		{"whitelist-source-range=127.0.0.1,10.0.0/8"}, {"whitelist-source-range="}, {"denylist-source-range=bad"}, {"limit-rps=many"},
		{"whitelist-source-ranges=10.0.0.0/8"}, {"rewrite-target=/a\nb"}, {"rewrite-target=/$cookie_a"}, {"auth-url="},
		{"auth-url=http://web.default.svc", "auth-response-headers=Host"}, {"auth-url=http://web.default.svc", "auth-snippet=a"},
		{"traefik.ingress.kubernetes.io/router.middlewares=auth@file"}, {"ingress.kubernetes.io/auth-type=basic"},
		{"haproxy.org/allow-list=10.0.0.0/8"}, {"konghq.com/plugins=key-auth"}, {"alb.ingress.kubernetes.io/scheme=internal"},
	} {
		s.ingress("a", "a.test/admin", "web", annotations...)
		if !strings.Contains(s.want("a.test/admin/x"+as("ann", "secret")), "status 503") {
			t.Errorf("%q was not refused", annotations)
		}
	}
	s.want("a.test/x", "status 200")
	for _, harmless := range []string{
		"enable-modsecurity=false", "configuration-snippet=", "auth-tls-verify-client=off", "proxy-buffer-size=8k",
		"enable-global-auth=false", "traefik.ingress.kubernetes.io/router.tls=true", "proxy-read-timeout=long",
	} {
		s.ingress("a", "a.test/admin", "web", harmless)
		s.want("a.test/admin", "status 200")
	}

	// A canary has the protection of its main Ingress, so it must not be served in its place.
	s.ingress("canary", "b.test/", "other", "canary=true")
	s.ingress("main", "b.test/", "web", "whitelist-source-range=10.0.0.1")
	s.want("b.test/", "status 403")
}

func TestNoPatternLeadsRoundAGuard(t *testing.T) {
	const guard = "whitelist-source-range=10.0.0.1"
	s := newSite(t)
	s.ingress("open", "a.test/([a-z]*|.*)", "web", "use-regex=true")
	s.ingress("prefix", "a.test/api", "web", guard)
	s.ingress("pattern", "a.test/v1/.*x$", "web", guard, "use-regex=true")
	s.ingress("unannounced", "a.test/admin/*", "web", "alb.ingress.kubernetes.io/auth-type=oidc")
	s.ingress("lookahead", "a.test/pcre/(?!open)", "web", guard, "use-regex=true")
	s.ingress("hole", "a.test/api/open/[a-z]+", "web", "use-regex=true")
	for path, status := range map[string]int{
		"/api/x": 403, "/API/x": 403, "/v1/x": 403, "/v1/%0Ax": 403, "/admin/x": 503, "/pcre/x": 503, "/apis": 200, "/api/open/x": 200,
	} {
		s.want("a.test"+path, fmt.Sprint("status ", status))
	}
}

func TestNoRewriteLeadsRoundAGuard(t *testing.T) {
	s := newSite(t)
	s.secret("users", "auth", "ann:"+shaOfSecret)
	s.ingress("admin", "a.test/admin", "web", "auth-type=basic", "auth-secret=users")
	s.ingress("public", "a.test/public/(.*)", "web", "rewrite-target=/$1")
	s.ingress("static", "a.test/static(.*)", "web", "rewrite-target=/files/$1")
	s.ingress("hooks", "a.test/hooks/(.*)", "web", "rewrite-target=/admin/hooks/$1")
	s.ingress("apart", "a.test/apart/(.*)", "other", "rewrite-target=/$1")
	s.ingress("alike", "a.test/alike/(.*)", "web", "rewrite-target=/$1", "auth-type=basic", "auth-secret=users", "proxy-body-size=1m")
	for path, want := range map[string]string{
		"/public/x": "web /x ", "/public/admin/x": "status 401", "/public/%61dmin": "status 401", "/public/x/..%2Fadmin": "status 400",
		"/static../admin": "status 400", "/static%2E%2E/x": "status 400", "/static%252E%252E/x": "status 400",
		"/hooks/x": "web /admin/hooks/x ", "/hooks/..%2Fx": "status 400", "/apart/admin": "other /admin ",
	} {
		s.want("a.test"+path, want)
	}
	s.want("a.test/public/admin"+as("ann", "secret"), "web /admin ")
	s.want("a.test/alike/admin"+as("ann", "secret"), "web /admin ")
}

// These Ingresses are stored without admission, as if by an earlier version, or before the mark was set.
func TestAnExclusiveHostServesNoNewcomer(t *testing.T) {
	s := newSite(t)
	s.service("old/web", s.pod(echo("old")))
	s.service("new/web", s.pod(echo("new")))
	s.ingress("old/path", "a.test/old", "web")
	oldWildcard := s.ingress("old/wildcard", "*.test/wild", "web")
	unserved := s.ingress("new/unserved", "a.test/class", "web", "kubernetes.io/ingress.class=later")
	owner := s.ingress("owner", "a.test/app", "web")
	s.ingress("own", "*.test/own", "web")
	s.certify(s.ingress("new/path", "a.test/app/login", "web"), "a.test")
	s.certify(s.ingress("new/wildcard", "*.test/login", "web"), "*.test")
	s.ingress("new/pattern", "a.test/app/.*", "web", "use-regex=true", "app-root=/login")
	s.ingress("new/any", "/any", "web")
	s.ingress("new/twin", "www.b.test/", "web", "from-to-www-redirect=true")
	class := &networkingv1.IngressClass{ObjectMeta: s.meta("/later"), Spec: networkingv1.IngressClassSpec{Controller: "wherry/ingress"}}
	s.Put(unserved, class)
	certified := func() bool {
		return s.proxy.certificate(&tls.ClientHelloInfo{ServerName: "a.test"}, 443) != nil
	}
	taken := []string{"a.test/app/login", "a.test/app/x", "a.test/login", "a.test/any", "a.test/class"}
	for _, request := range taken {
		s.want(request+overTLS, "new /")
	}
	if !certified() {
		t.Error("a host that is not exclusive has no certificate")
	}

	for key, value := range map[string]string{"wherry/exclusive-host": "true", "wherry/tls": "auto"} {
		owner.Annotations = map[string]string{key: value}
		owner.Spec.Rules = append(owner.Spec.Rules[:1], networkingv1.IngressRule{Host: "b.test"})
		s.Put(owner)
		for _, request := range append(taken, "a.test/", "A.test.:80/login", "b.test/") {
			s.want(request+overTLS, "!new /", "!Location")
		}
		s.want("a.test/app/login", "web /app/login")
		s.want("a.test/own", "web /own")
		s.want("a.test/old", "old /old")
		s.want("a.test/wild", "old /wild")
		s.want("c.test/login", "new /login")
		if certified() {
			t.Error("the host has a newcomer's certificate")
		}
	}
	oldWildcard.Generation++
	s.Put(oldWildcard)
	s.want("a.test/wild", "status 404")

	s.ingress("zone", "*.c.test/", "web", "wherry/exclusive-host=true")
	s.ingress("new/inside", "x.c.test/login", "web")
	s.want("x.c.test/login", "web /login")
}
