package proxy

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/edge/compile"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A site is a proxy that follows a store, as an edge does its agent. Its pods are servers on
// loopback, which is a trusted proxy, so a request chooses its client with X-Forwarded-For.
type site struct {
	*testing.T
	objectstest.Store
	proxy *Server
	front *httptest.Server

	compiler *compile.Compiler
	watcher  *store.Watcher
	pods     map[netip.Addr]netip.AddrPort // where each really listens, since no endpoint may be on loopback
	made     int64
}

// newSite has the Services web and other.
func newSite(t *testing.T) *site {
	s := &site{T: t, Store: objectstest.NewStore(t), proxy: New(Config{}), pods: map[netip.Addr]netip.AddrPort{}}
	s.compiler = compile.New(s.Durable(), slog.New(slog.DiscardHandler))
	s.watcher = s.Watch(s.Durable().Revision(), compile.Resources()...)
	s.proxy.TrustProxies([]netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")})
	s.front = httptest.NewServer(s.proxy)
	s.front.Client().Transport.(*http.Transport).ExpectContinueTimeout = time.Minute // Or it would ask, and send all the same.
	t.Cleanup(func() { s.front.Close(); s.watcher.Close(); s.proxy.Apply(&table.Update{Whole: true}) })
	s.service("web", s.pod(echo("web")))
	s.service("other", s.pod(echo("other")))
	return s
}

// echo answers with its name, the request's target and its headers.
func echo(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		size, err := io.Copy(io.Discard, req.Body)
		if err != nil {
			return
		}
		fmt.Fprintf(w, "%s %s %s %d bytes\n", name, req.RequestURI, req.Proto, size)
		_ = req.Header.Write(w)
	}
}

func (s *site) pod(handler http.HandlerFunc) *httptest.Server {
	pod := httptest.NewServer(handler)
	s.Cleanup(pod.Close)
	return pod
}

// service takes a name that may start with a namespace and a slash, as ingress does.
func (s *site) service(name string, pods ...*httptest.Server) {
	meta := s.meta(name)
	svc, set := objectstest.Service(meta.Name, ""), objectstest.Slice(meta.Name)
	svc.Namespace, set.Namespace = meta.Namespace, meta.Namespace
	for _, pod := range pods {
		addr := netip.AddrFrom4([4]byte{10, 244, 0, byte(len(s.pods) + 1)})
		s.pods[addr] = netip.MustParseAddrPort(pod.Listener.Addr().String())
		set.Endpoints = append(set.Endpoints, objectstest.Endpoint(meta.Name, addr))
	}
	s.Put(svc, set)
}

func (s *site) meta(name string) metav1.ObjectMeta {
	s.made++
	meta := metav1.ObjectMeta{Namespace: "default", Name: name, Generation: 1, CreationTimestamp: metav1.Unix(s.made, 0)}
	if namespace, name, ok := strings.Cut(name, "/"); ok {
		meta.Namespace, meta.Name = namespace, name
	}
	return meta
}

// ingress stores one with a rule HOST/PATH. An annotation is NAME=VALUE, and is ingress-nginx's unless its name has a slash.
func (s *site) ingress(name, rule, service string, annotations ...string) *networkingv1.Ingress {
	host, path, _ := strings.Cut(rule, "/")
	in := objectstest.Ingress(name, host, networkingv1.PathTypeImplementationSpecific, "/"+path, service)
	in.ObjectMeta = s.meta(name)
	for _, annotation := range annotations {
		key, value, _ := strings.Cut(annotation, "=")
		if !strings.Contains(key, "/") {
			key = "nginx.ingress.kubernetes.io/" + key
		}
		metav1.SetMetaDataAnnotation(&in.ObjectMeta, key, value)
	}
	s.Put(in)
	return in
}

func (s *site) secret(name string, keysAndValues ...string) *corev1.Secret {
	secret := &corev1.Secret{ObjectMeta: s.meta(name), Data: map[string][]byte{}}
	for i := 0; i < len(keysAndValues); i += 2 {
		secret.Data[keysAndValues[i]] = []byte(keysAndValues[i+1])
	}
	s.Put(secret)
	return secret
}

func (s *site) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// sync gives the proxy the changes, by way of JSON.
func (s *site) sync() {
	state, changes, err := s.watcher.Poll()
	s.must(err)
	text, err := json.Marshal(s.compiler.Advance(state, changes))
	s.must(err)
	var u table.Update
	s.must(json.Unmarshal(text, &u))
	for _, b := range u.Backends {
		for i := 0; b != nil && i < len(b.Endpoints); i++ {
			b.Endpoints[i] = s.pods[b.Endpoints[i].Addr()]
		}
	}
	s.proxy.Apply(&u)
}

// request takes [METHOD ]HOST/TARGET, and then a header on each line.
func (s *site) request(text string, body io.Reader) *http.Request {
	lines := strings.Split(text, "\n")
	method, address, ok := strings.Cut(lines[0], " ")
	if !ok {
		method, address = http.MethodGet, lines[0]
	}
	host, target, _ := strings.Cut(address, "/")
	req, err := http.NewRequestWithContext(s.Context(), method, s.front.URL+"/"+target, body)
	s.must(err)
	req.Host = host
	for _, line := range lines[1:] {
		name, value, _ := strings.Cut(line, ": ")
		req.Header.Add(name, value)
	}
	return req
}

// send returns the status, the headers and the body as one text.
func (s *site) send(req *http.Request) string {
	answer, err := s.front.Client().Transport.RoundTrip(req)
	if err != nil {
		return err.Error()
	}
	defer answer.Body.Close()
	var text strings.Builder
	fmt.Fprintf(&text, "status %d\n", answer.StatusCode)
	_, readErr := io.Copy(&text, answer.Body)
	if err := cmp.Or(readErr, answer.Header.Write(&text)); err != nil {
		return err.Error()
	}
	return strings.ReplaceAll(text.String(), "\r", "")
}

// want checks that an answer has each text, and none of those that start with "!".
func (s *site) want(request string, texts ...string) string {
	s.Helper()
	return s.wantWithBody(request, nil, texts...)
}

func (s *site) wantWithBody(request string, body io.Reader, texts ...string) string {
	s.Helper()
	s.sync()
	got := s.send(s.request(request, body))
	for _, text := range texts {
		if plain, absent := strings.CutPrefix(text, "!"); strings.Contains(got, plain) == absent {
			s.Errorf("%q: want %q, got:\n%s", request, text, got)
		}
	}
	return got
}

// ServeHTTP proxies one request, as if it had come to port 80.
func (s *Server) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	s.serve(&exchange{w: w, req: req, port: context.Background(), entrance: table.Entrance{Port: table.HTTPPort}})
}
