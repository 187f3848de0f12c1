package api_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

const (
	apiServices    = "/apis/apiregistration.k8s.io/v1/apiservices"
	authentication = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
	fleet          = "fleet.example.com/v1"
	ships          = "/apis/" + fleet + "/namespaces/default/ships"
)

// extension is an extension server in the test's process, behind a Service of the type ExternalName. It takes
// only the front proxy's certificate. Unless the test has a handler for a path, it answers with the request.
type extension struct {
	*http.ServeMux
	c            *cluster
	groupVersion string
	name         string // of the APIService
	hangs        atomic.Bool
	waiting      atomic.Int32
	swagger      atomic.Pointer[string]

	mu      sync.Mutex
	deleted []string
}

const shipResources = `{"kind": "APIResourceList", "resources": [
	{"name": "ships", "singularName": "ship", "shortNames": ["sh"], "kind": "Ship", "namespaced": true,
		"verbs": ["get", "list", "watch", "create", "delete", "deletecollection"]},
	{"name": "ships/exec", "kind": "Ship", "namespaced": true, "verbs": ["create"]},
	{"name": "buoys", "kind": "Buoy", "namespaced": true, "verbs": ["list", "delete"]},
	{"name": "seas", "kind": "Sea", "verbs": ["list", "deletecollection"]},
	{"name": "tides/height", "kind": "Height", "namespaced": true, "verbs": ["get"]}]}`

const shipSwagger = `{"swagger": "2.0",
	"paths": {
		"/apis/fleet.example.com/v1/ships": {"get": {"parameters": [{"$ref": "#/parameters/pretty-x"}],
			"responses": {"200": {"description": "", "schema": {"$ref": "#/definitions/com.example.Ship"}}}}},
		"/version/stray": {"get": {"responses": {"200": {"description": "", "schema": {"$ref": "#/definitions/Stray"}}}}}},
	"parameters": {"pretty-x": {"name": "pretty", "in": "query", "type": "string"}},
	"definitions": {
		"Stray": {"type": "object"},
		"io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta": {"type": "object", "description": "an older one"},
		"com.example.Ship": {"type": "object",
			"properties": {"metadata": {"$ref": "#/definitions/io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"}}}}}`

// extend starts an extension server for a group version, and registers it.
func (c *cluster) extend(groupVersion string) *extension {
	c.t.Helper()
	e := c.newExtension(groupVersion)
	e.register()
	return e
}

func (c *cluster) newExtension(groupVersion string) *extension {
	group, version, _ := strings.Cut(groupVersion, "/")
	e := &extension{ServeMux: http.NewServeMux(), c: c, groupVersion: groupVersion, name: version + "." + group}
	e.swagger.Store(new(shipSwagger))
	e.reply("/apis/"+groupVersion, func() string { return shipResources })
	e.reply("/openapi/v2", func() string { return *e.swagger.Load() })
	e.reply("/openapi/v3", func() string { return `{"paths": {"apis/` + groupVersion + `": {}, "version": {}}}` })
	e.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodDelete {
			e.mu.Lock()
			e.deleted = append(e.deleted, r.URL.Path)
			e.mu.Unlock()
		}
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintln(w, r.Method, r.Host, r.RequestURI, "from", r.TLS.PeerCertificates[0].Subject, r.Header, string(body))
	})
	return e
}

func (e *extension) reply(pattern string, body func() string) {
	e.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body()) })
}

func (e *extension) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if e.hangs.Load() {
		e.waiting.Add(1)
		<-r.Context().Done()
		return
	}
	e.ServeMux.ServeHTTP(w, r)
}

func (e *extension) register() {
	c, service := e.c, strings.ReplaceAll(e.name, ".", "-")
	c.t.Helper()
	authority := ok(pki.Load(ok(pki.Generate())))
	pair := ok(authority.Server([]string{service + ".default.svc"}))
	var published struct{ Data map[string]string }
	c.get(authentication).want(200).into(&published)
	s := httptest.NewUnstartedServer(e)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.TLS = &tls.Config{
		Certificates: []tls.Certificate{ok(tls.X509KeyPair(pair.Cert, pair.Key))},
		ClientAuth:   tls.RequireAndVerifyClientCert, ClientCAs: x509.NewCertPool(),
	}
	s.TLS.ClientCAs.AppendCertsFromPEM([]byte(published.Data["requestheader-client-ca-file"]))
	s.StartTLS()
	c.t.Cleanup(func() { s.CloseClientConnections(); s.Close() })

	group, version, _ := strings.Cut(e.groupVersion, "/")
	c.service(service, "type: ExternalName, externalName: 127.0.0.1").want(201)
	stored := c.post(apiServices, fmt.Sprintf(`{metadata: {name: %s}, spec: {group: %s, version: %s, groupPriorityMinimum: 1500,
		versionPriority: 10, caBundle: %s, service: {namespace: default, name: %s, port: %d}}}`,
		e.name, group, version, base64.StdEncoding.EncodeToString(authority.Cert), service, s.Listener.Addr().(*net.TCPAddr).Port))
	wantText(c.t, stored.want(201).header.Get("Warning"), "!Wherry")
}

func (e *extension) awaitAvailable() *extension {
	e.c.t.Helper()
	e.c.awaitText(apiServices+"/"+e.name, `"status":"True"`)
	return e
}

// awaitText waits until the answer at a path holds every phrase.
func (c *cluster) awaitText(path string, phrases ...string) {
	c.t.Helper()
	objectstest.Eventually(c.t, func() error {
		body := c.get(path).body
		for _, phrase := range phrases {
			if !strings.Contains(body, phrase) {
				return fmt.Errorf("want %q in: %.3000s", phrase, body)
			}
		}
		return nil
	})
}
