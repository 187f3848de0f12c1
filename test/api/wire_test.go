package api_test

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/server"
)

// These tests play one end of a recorded conversation. They use nothing of nodeapi, which is what they check.

const (
	feedRequest = "GET /wherry/nodes/feed"
	joinRequest = "POST /wherry/nodes/join"
	answerPath  = "/wherry/nodes/answer"
)

type conversation struct {
	// Key is the node's.
	Key       string
	Exchanges []exchange
}

type exchange struct {
	From, Request, Body, Answer string
	Header                      map[string]string
	Status                      int
}

// feedLine is what the release's node read of a line of its feed.
type feedLine struct {
	ServiceRange string
	Complete     bool
	Changes      []struct {
		Key   string
		Value []byte
	}
	Call struct {
		ID      string
		Dial    bool
		Release *corev1.Pod
	}
}

func recordedConversation(t *testing.T) (c conversation) {
	must(t, yaml.UnmarshalStrict(ok(os.ReadFile("testdata/wire1/conversation.yaml")), &c))
	return c
}

// find returns the first exchange with a sender and a request, or the zero value.
func (c conversation) find(from, request string) exchange {
	if i := slices.IndexFunc(c.Exchanges, func(e exchange) bool { return e.From == from && e.Request == request }); i >= 0 {
		return c.Exchanges[i]
	}
	return exchange{}
}

// call returns the first line of the feed that has a call with a field.
func (c conversation) call(field string) (line feedLine, text string) {
	text = regexp.MustCompile(`{"call":.*"` + field + `":.*\n`).FindString(c.find("node", feedRequest).Answer)
	_ = json.Unmarshal([]byte(text), &line) // The zero value fails the test.
	return line, text
}

func (e exchange) to(host string) *http.Request {
	method, path, _ := strings.Cut(e.Request, " ")
	req := ok(http.NewRequest(method, host+path, strings.NewReader(e.Body)))
	for name, value := range e.Header {
		req.Header.Set(name, value)
	}
	return req
}

func bodyOf(resp *http.Response) string {
	defer resp.Body.Close()
	return string(ok(io.ReadAll(resp.Body)))
}

// wantFields checks that a JSON object has every field that a recorded one had, and the same reason if that is a refusal.
func wantFields(t *testing.T, what, now, recorded string) {
	t.Helper()
	var got, want map[string]any
	_, _ = json.Unmarshal([]byte(now), &got), json.Unmarshal([]byte(recorded), &want) // Other text has no fields.
	for name := range want {
		if value, has := got[name]; !has || want["kind"] == "Status" && name == "reason" && value != want[name] {
			t.Errorf("%s has lost its %s: it was %s, and is %s", what, name, recorded, now)
		}
	}
}

// releasedNode answers a server's calls as the recorded node did.
type releasedNode struct {
	conversation
	*cluster

	mu sync.Mutex
	// fed has the last value of each key, and an empty one for each of the other things that a line has said.
	fed map[string][]byte
}

func (n *releasedNode) follow(feed io.Reader) {
	for lines := json.NewDecoder(feed); ; {
		var line feedLine
		if lines.Decode(&line) != nil {
			return
		}
		n.mu.Lock()
		for _, change := range line.Changes {
			n.fed[change.Key] = change.Value
		}
		n.fed["range "+line.ServiceRange], n.fed[fmt.Sprint("complete ", line.Complete)] = nil, nil
		if pod := line.Call.Release; pod != nil {
			n.fed["release "+pod.Status.PodIP] = nil
		}
		n.mu.Unlock()
		if line.Call.ID != "" {
			n.answer(line)
		}
	}
}

func (n *releasedNode) answer(line feedLine) {
	recorded, _ := n.call("release")
	if line.Call.Dial {
		recorded, _ = n.call("dial")
	}
	e := n.find("node", "POST "+answerPath+"?id="+recorded.Call.ID)
	e.Request = strings.Replace(e.Request, recorded.Call.ID, line.Call.ID, 1)
	resp, err := n.http.Transport.RoundTrip(e.to(n.config.Host))
	if err != nil {
		n.t.Error(err)
		return
	}
	defer resp.Body.Close()
	if resp.StatusCode != e.Status {
		n.t.Errorf("%s gave %s, and once %d", e.Request, resp.Status, e.Status)
	} else if req, err := http.ReadRequest(bufio.NewReader(resp.Body)); err == nil {
		e = n.find("server", req.Method+" "+req.RequestURI)
		for name, value := range e.Header {
			if req.Header.Get(name) != value {
				n.t.Errorf("%s has lost the header %s: %s", e.Request, name, value)
			}
		}
		answer := http.Response{StatusCode: cmp.Or(e.Status, http.StatusNotFound), Body: io.NopCloser(strings.NewReader(e.Answer))}
		_ = answer.Write(resp.Body.(io.Writer)) // The user's request checks what arrives.
	}
}

// awaitFed waits for some keys, and returns the value of the last.
func (n *releasedNode) awaitFed(keys ...string) (value []byte) {
	n.t.Helper()
	for _, key := range keys {
		eventually(n.t, "the feed has "+key, func() (has bool) {
			n.mu.Lock()
			defer n.mu.Unlock()
			value, has = n.fed[key]
			return has
		})
	}
	return value
}

func TestTheReleasedNodeIsServed(t *testing.T) {
	t.Parallel()
	var following sync.WaitGroup
	t.Cleanup(following.Wait)
	admin := startWith(t, server.Config{}).as(func(cfg *rest.Config) { cfg.NextProtos = []string{"http/1.1"} })
	withCertificate := func(cert, key []byte) *cluster {
		return admin.as(func(cfg *rest.Config) { cfg.NextProtos, cfg.CertData, cfg.KeyData = []string{"http/1.1"}, cert, key })
	}
	n := &releasedNode{conversation: recordedConversation(t), cluster: withCertificate(nil, nil), fed: map[string][]byte{}}
	var was corev1.Pod
	must(t, json.Unmarshal([]byte(n.find("user", "POST "+core+"pods").Answer), &was))

	for _, e := range n.Exchanges {
		if strings.Contains(e.Request, answerPath) && e.Status == http.StatusOK {
			line, _ := n.call("release")
			admin.server.Hub.Drain(t.Context(), line.Call.Release)
		}
		if strings.Contains(e.Request, answerPath) || e.From == "server" {
			continue
		}
		if pod := kinds.Pods.Get(admin.server.Store.Durable(), ns, was.Name); pod != nil {
			e.Body = strings.ReplaceAll(e.Body, string(was.UID), string(pod.UID))
			e.Body = regexp.MustCompile(`"resourceVersion":"\d+",`).ReplaceAllString(e.Body, "")
		}
		sender := map[string]*cluster{"user": admin, "node": n.cluster}[e.From]
		resp := ok(sender.http.Do(e.to(admin.config.Host))) //nolint:bodyclose // bodyOf closes it, or else the cleanup.
		if resp.StatusCode != e.Status {
			t.Fatalf("%s gave %s, and once %d: %s", e.Request, resp.Status, e.Status, bodyOf(resp))
		}
		if e.Request == feedRequest && e.Status == http.StatusOK {
			t.Cleanup(func() { _ = resp.Body.Close() })
			following.Go(func() { n.follow(resp.Body) })
			n.awaitFed("range 10.96.0.0/16", "complete true", "nodes//far", "services/default/web")
			var pod corev1.Pod
			must(t, pod.Unmarshal(n.awaitFed("pods/default/web")))
			wantText(t, pod.Spec.String(), "NodeName:far", "Name:login")
			continue
		}
		answer := bodyOf(resp)
		wantFields(t, "the answer to "+e.Request, answer, e.Answer)
		switch {
		case e.Request == joinRequest:
			var admission struct{ Certificate []byte }
			must(t, json.Unmarshal([]byte(answer), &admission))
			n.cluster = withCertificate(admission.Certificate, []byte(n.Key))
		case n.find("server", e.Request).Status != 0 && answer != e.Answer:
			t.Errorf("%s gave %q, and the node said %q", e.Request, answer, e.Answer)
		case e.Request == "POST "+core+"secrets":
			n.awaitFed("secrets/default/login")
		}
	}
	n.awaitFed("release 10.244.0.2")
	admin.get(core+"events").want(200, `secret \"login\" not found`, `"host":"far"`)
}

// releasedServer answers a node as the recorded server did, but for its authority.
type releasedServer struct {
	conversation
	t         *testing.T
	authority []byte

	// lines are for the feed, which ends for good when that is closed.
	lines   chan string
	answers chan net.Conn // nil unless the answer is a tunnel

	mu      sync.Mutex
	heard   map[string]bool
	revoked bool
}

func (s *releasedServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	e := s.find("node", r.Method+" "+r.RequestURI)
	s.mu.Lock()
	s.heard[e.Request] = true
	if s.revoked {
		e = s.Exchanges[slices.IndexFunc(s.Exchanges, func(e exchange) bool { return e.Status == http.StatusForbidden })]
	}
	s.mu.Unlock()
	body, _ := io.ReadAll(r.Body)
	switch {
	case e.Status == http.StatusSwitchingProtocols && r.Header.Get("Upgrade") == e.Header["Upgrade"]:
		tunnel, _, _ := http.NewResponseController(w).Hijack()
		_, _ = fmt.Fprintf(tunnel, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", e.Header["Upgrade"])
		s.answers <- tunnel
	case r.URL.Path == answerPath && e.Status == http.StatusOK:
		s.answers <- nil
	case r.URL.Path == "/wherry/nodes/authority":
		_, _ = w.Write(s.authority)
	case e.Request == feedRequest && e.Status == http.StatusOK:
		s.feed(w, r, e.Answer)
	default:
		wantFields(s.t, e.Request, string(body), e.Body)
		w.WriteHeader(cmp.Or(e.Status, http.StatusNotFound))
		_, _ = io.WriteString(w, e.Answer)
	}
}

// feed sends what came before the first call, and then the test's lines and a pulse.
func (s *releasedServer) feed(w http.ResponseWriter, r *http.Request, recorded string) {
	recorded, _, _ = strings.Cut(recorded, `{"call"`)
	first, later, _ := strings.Cut(recorded, `{"complete":true}`)
	// The pod's later statuses are of the recorded node's container, and not of this one's.
	text := first + `{"complete":true}` + regexp.MustCompile(`{"key":"pods/[^}]*}`).ReplaceAllString(later, `{"key":"pods/default/other"}`)
	for open := true; open; {
		_, _ = io.WriteString(w, text)
		_ = http.NewResponseController(w).Flush()
		select {
		case text, open = <-s.lines:
		case <-time.After(time.Second):
			text = "{}\n"
		case <-r.Context().Done():
			return
		}
	}
}

// ask sends the recorded call with a field, and returns the node's answer.
func (s *releasedServer) ask(field string) net.Conn {
	_, line := s.call(field)
	s.lines <- line
	select {
	case conn := <-s.answers:
		return conn
	case <-time.After(time.Minute):
		s.t.Fatalf("the node does not answer %s", line)
		return nil
	}
}

// A server's own node meets an older leader while the servers are upgraded in turn.
func TestANodeWorksUnderTheReleasedServer(t *testing.T) {
	t.Parallel()
	c := start(t) // only for its authority
	s := &releasedServer{
		conversation: recordedConversation(t), t: t, authority: c.config.CAData,
		lines: make(chan string, 1), answers: make(chan net.Conn, 1), heard: map[string]bool{},
	}
	web := httptest.NewUnstartedServer(s)
	pair := ok(c.server.Authority.Server([]string{"kubernetes"}))
	web.TLS = &tls.Config{Certificates: []tls.Certificate{ok(tls.X509KeyPair(pair.Cert, pair.Key))}}
	web.StartTLS()
	t.Cleanup(web.Close)
	j := c.joiner("far")
	j.cfg.Servers = []string{web.URL}
	must(t, os.Mkdir(j.cfg.DataDir+"/agent", 0o700), os.WriteFile(j.membershipFile(), fmt.Appendf(nil, `{"key": %q}`, s.Key), 0o600))
	j.join()

	for _, e := range s.Exchanges {
		if e.From == "server" {
			objectstest.Eventually(t, func() error {
				tunnel, req := s.ask("dial"), e.to("http://far")
				defer tunnel.Close()
				must(t, req.Write(tunnel))
				resp := ok(http.ReadResponse(bufio.NewReader(tunnel), req)) //nolint:bodyclose // bodyOf closes it.
				if answer := bodyOf(resp); answer != e.Answer || resp.StatusCode != e.Status {
					return fmt.Errorf("%s gives %s, %q, and once gave %d, %q", e.Request, resp.Status, answer, e.Status, e.Answer)
				}
				return nil
			})
		}
	}
	s.ask("release")
	for _, request := range []string{
		"POST /wherry/nodes/register", "POST /apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases",
		"PUT " + core + "pods/web/status",
	} {
		eventually(t, "the node sends "+request, func() bool {
			s.mu.Lock()
			defer s.mu.Unlock()
			return s.heard[request]
		})
	}

	s.mu.Lock()
	s.revoked = true
	s.mu.Unlock()
	close(s.lines)
	j.wantEnd(`node "far" was deleted`, "wherry reset")
}
