package proxy

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// routeTo returns a server with one route, for the host a.test, to the pod at an address.
func routeTo(t *testing.T, address string, r table.Route, protocol table.Protocol) *Server {
	s := New(Config{AccessLog: filepath.Join(t.TempDir(), "access.log")})
	r.Match, r.Backend, r.Owner = table.AnyPath, "pod", table.Owner{Namespace: "shop", Name: "web"}
	s.Apply(&table.Update{
		Hosts:    map[string]*table.Host{"a.test": {Routes: []table.Route{r}}},
		Backends: map[string]*table.Backend{"pod": {Protocol: protocol, Endpoints: []netip.AddrPort{netip.MustParseAddrPort(address)}}},
	})
	t.Cleanup(func() { s.Apply(&table.Update{Whole: true}) })
	return s
}

func routeToHandler(t *testing.T, r table.Route, handler http.HandlerFunc) *Server {
	pod := httptest.NewServer(handler)
	t.Cleanup(pod.Close)
	return routeTo(t, pod.Listener.Addr().String(), r, table.Protocol{})
}

// sendTo sends a request from 192.0.2.1, with headers as "Name: value".
func sendTo(s *Server, method, url string, headers ...string) *httptest.ResponseRecorder {
	req, answer := httptest.NewRequest(method, url, nil), httptest.NewRecorder()
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Add(name, value)
	}
	s.ServeHTTP(answer, req)
	return answer
}

func TestOnlyATrustedProxyIsBelieved(t *testing.T) {
	s := routeToHandler(t, table.Route{}, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header["X-Forwarded-For"], r.Header["X-Real-Ip"], r.Header["X-Forwarded-Proto"])
	})
	for _, c := range []struct{ trusted, forwardedFor, client, scheme string }{
		{"198.51.100.0/24", "203.0.113.9", "192.0.2.1", "http"},
		{"192.0.2.0/24", "203.0.113.9", "203.0.113.9", "https"},
		{"192.0.2.0/24", "10.0.0.1, 203.0.113.9,192.0.2.7", "203.0.113.9", "https"},
		{"192.0.2.0/24", "10.0.0.1, [2001:db8::1]:443", "2001:db8::1", "https"},
		{"192.0.2.0/24", "::ffff:203.0.113.9", "203.0.113.9", "https"},
		{"192.0.2.0/24", "10.0.0.1, unknown, 192.0.2.7", "192.0.2.7", "https"},
		{"192.0.2.0/24", "", "192.0.2.1", "https"},
	} {
		s.TrustProxies([]netip.Prefix{netip.MustParsePrefix(c.trusted)})
		got := sendTo(s, "GET", "http://a.test/", "X-Forwarded-For: "+c.forwardedFor, "X-Forwarded-Proto: https").Body.String()
		if want := fmt.Sprintf("[%s] [%[1]s] [%s]", c.client, c.scheme); got != want {
			t.Errorf("%+v: the pod got %s", c, got)
		}
	}
}

func TestTextIsCompressedOnRequest(t *testing.T) {
	text := strings.Repeat("words ", 1000)
	handler := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", r.URL.Query().Get("type"))
		w.Header().Set("Cache-Control", r.URL.Query().Get("cache"))
		w.Header().Set("Etag", `"1"`)
		fmt.Fprint(w, text)
	}
	on, off := routeToHandler(t, table.Route{Compress: true}, handler), routeToHandler(t, table.Route{}, handler)
	for _, c := range []struct {
		s             *Server
		query, accept string
		want          bool
	}{
		{on, "type=text/html", "br, gzip", true},
		{on, "type=application/json", "gzip", true},
		{on, "type=text/html", "gzip;q=0", false},
		{on, "type=text/html", "", false},
		{on, "type=text/html&cache=no-transform", "gzip", false},
		{on, "type=image/png", "gzip", false},
		{on, "type=text/event-stream", "gzip", false},
		{off, "type=text/html", "gzip", false},
	} {
		answer := sendTo(c.s, "GET", "http://a.test/?"+c.query, "Accept-Encoding: "+c.accept)
		var body io.Reader = answer.Body
		header := answer.Header()
		if compressed := header.Get("Content-Encoding") == "gzip"; compressed != c.want {
			t.Fatalf("%s, %s: the headers are %v", c.query, c.accept, header)
		}
		if c.want {
			if header.Get("Vary") != "Accept-Encoding" || header.Get("Etag") != `W/"1"` {
				t.Errorf("%s: the headers are %v", c.query, header)
			}
			body, _ = gzip.NewReader(body)
		}
		if got, err := io.ReadAll(body); string(got) != text || err != nil {
			t.Errorf("%s, %s: got %d bytes, and %v", c.query, c.accept, len(got), err)
		}
	}
}

func TestRequestsAreCountedAndLoggedWithinBounds(t *testing.T) {
	s := routeToHandler(t, table.Route{Log: true}, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no", http.StatusTeapot) })
	if err := os.WriteFile(s.accessLog.path, make([]byte, maxAccessLog), 0o600); err != nil {
		t.Fatal(err)
	}
	for i := range 2 {
		sendTo(s, "GET", "http://a.test/a%0Ab?token=secret", "User-Agent: \"}"+strings.Repeat("x", 5000))
		sendTo(s, "GET", fmt.Sprintf("http://stranger-%d.test/", i))
	}
	counts := s.Counts()
	for _, c := range counts {
		if c.ByClass != [5]uint64{3: 2} || c.Name == "web" && c.BytesSent != 6 || len(counts) != 2 {
			t.Errorf("the counts are %+v", counts)
		}
	}
	var entry accessEntry
	line, err := os.ReadFile(s.accessLog.path) // The first request filled the file before it.
	if err := errors.Join(err, json.Unmarshal(line, &entry)); err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprintln(entry.Ingress, entry.Client, entry.Path, entry.Status, entry.Bytes, len(entry.UserAgent))
	if got != "shop/web 192.0.2.1 /a%0Ab 418 3 1024\n" {
		t.Errorf("the log has %s", line)
	}
	s.Apply(&table.Update{Hosts: map[string]*table.Host{"a.test": nil}})
	if counts := s.Counts(); len(counts) != 1 {
		t.Errorf("after the Ingress has gone, the counts are %+v", counts)
	}
}

func TestAPodMaySpeakTLSAndHTTP2(t *testing.T) {
	pod := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		fmt.Fprint(w, r.Proto, " ", r.Host, r.RequestURI)
		w.(http.Flusher).Flush()
	}))
	pod.EnableHTTP2 = true
	pod.StartTLS()
	defer pod.Close()
	s := routeTo(t, pod.Listener.Addr().String(), table.Route{}, table.Protocol{TLS: true, HTTP2: true})
	answer := sendTo(s, "GET", "http://a.test/a%2Fb?c")
	if got := answer.Body.String() + answer.Header().Get(http.TrailerPrefix+"Grpc-Status"); got != "HTTP/2.0 a.test/a%2Fb?c0" {
		t.Errorf("got %q", got)
	}
}

func TestAConnectionToAPodIsUsedAgainOnlyIfThatIsSafe(t *testing.T) {
	const ok = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	var conns, requests atomic.Int64
	var last atomic.Value
	s := routeTo(t, listen(t, func(w wire, request message) error {
		requests.Add(1)
		fresh := last.Swap(w.Conn) != w.Conn
		if fresh {
			conns.Add(1)
		}
		answer := ok
		switch path := strings.Fields(request.Line)[1]; {
		case path == "/twice":
			answer += "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged"
		case path == "/endless":
			answer = "HTTP/1.1 200 OK\r\nX: " + strings.Repeat("x", 2*maxAnswerHead)
		case path == "/drop" && !fresh:
			return io.EOF
		}
		_, err := io.WriteString(w, answer)
		return err
	}), table.Route{}, table.Protocol{})
	for _, step := range []struct{ request, want string }{
		{"GET /", "200 on 1 of 1"},
		{"GET /twice", "200 on 1 of 2"},
		{"GET /", "200 on 2 of 3"},
		{"GET /drop", "200 on 3 of 5"},
		{"POST /drop", "502 on 3 of 6"},
		{"GET /endless", "502 on 4 of 7"},
	} {
		method, path, _ := strings.Cut(step.request, " ")
		answer := sendTo(s, method, "http://a.test"+path)
		if got := fmt.Sprintf("%d on %d of %d", answer.Code, conns.Load(), requests.Load()); got != step.want {
			t.Fatalf("%s: got %s, want %s", step.request, got, step.want)
		}
	}
}

func TestAClosedPortAnswersWhatItsConnectionsStillAsk(t *testing.T) {
	s := routeToHandler(t, table.Route{}, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") })
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	served := make(chan error)
	go func() { served <- s.Serve(ctx, l, table.Entrance{Port: table.HTTPPort}) }()
	client := dial(t, l.Addr().String())
	ask := func() string {
		fmt.Fprint(client, "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
		answer, err := client.read()
		return fmt.Sprintf("%s %v %v", answer.Body, answer.Header["Connection"], err)
	}
	first := ask()
	cancel()
	if err, second := <-served, ask(); err != nil || first != "ok [] <nil>" || second != "ok [close] <nil>" {
		t.Errorf("got %q, then %v and %q", first, err, second)
	}
}

func TestAPodLearnsThatItsClientHasLeft(t *testing.T) {
	arrived, left := make(chan struct{}), make(chan struct{})
	s := routeToHandler(t, table.Route{}, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			w.(http.Flusher).Flush()
		}
		arrived <- struct{}{}
		<-r.Context().Done()
		left <- struct{}{}
	})
	front := httptest.NewServer(s)
	defer front.Close()
	for _, path := range []string{"/", "/stream"} {
		client := dial(t, front.Listener.Addr().String())
		fmt.Fprintf(client, "GET %s HTTP/1.1\r\nHost: a.test\r\n\r\n", path)
		<-arrived
		_ = client.Close()
		<-left
	}
	s.Drain(t.Context(), netip.MustParseAddr("127.0.0.1"))
	s.mu.Lock()
	defer s.mu.Unlock()
	if failed := s.backends["pod"].upstreams[0].health.failed(); failed > 0 {
		t.Errorf("the pod is blamed for %d failures", failed)
	}
}
