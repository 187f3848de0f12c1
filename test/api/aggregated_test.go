package api_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server"
	"github.com/wherry-k8s/wherry/internal/server/replica"
	"github.com/wherry-k8s/wherry/internal/store/etcd"
	"github.com/wherry-k8s/wherry/internal/store/etcd/etcdtest"
)

func TestAnExtensionServerLearnsTheCallerAndNoCredential(t *testing.T) {
	c := startFull(t)
	e := c.extend(fleet).awaitAvailable()
	forged := []string{
		"X-Remote-User", "forged", "x-remote-group", "forged", "X-Remote-Uid", "forged", "X-Remote-Extra-Scopes", "forged",
		"X-Remote-Other", "forged", "Wherry-Client-Certificates-Not", "kept", "X-Forwarded-For", "forged",
	}
	c.do(http.MethodPost, ships+"/a%2Fb?x=1;y", "application/json", "cargo", append(forged, "Authorization", "Bearer forged",
		"Sec-Websocket-Protocol", "v5, base64url.bearer.authorization.k8s.io.forged")...).want(200,
		"POST v1-fleet-example-com.default.svc:", ships+"/a/b?x=1;y from CN=front-proxy-client", "cargo", "kept", "Protocol:[v5]",
		"X-Remote-User:[admin]", "X-Remote-Group:[system:masters system:authenticated]", "!forged")

	c.post(roles, `{metadata: {name: r}, rules: [{apiGroups: [fleet.example.com], resources: [ships], verbs: [list]}]}`).want(201)
	c.post(roleBindings, `{metadata: {name: b}, roleRef: {kind: Role, name: r},
		subjects: [{kind: Group, name: "system:authenticated"}]}`).want(201)
	token := ok(c.CoreV1().ServiceAccounts(ns).CreateToken(t.Context(), "default", &authenticationv1.TokenRequest{}, create)).Status.Token
	account := c.withToken(token)
	account.get(ships, forged...).want(200, "X-Remote-User:[system:serviceaccount:default:default]", "X-Remote-Uid:", "!"+token, "!forged")
	account.get(ships + "/one").want(403)
	c.get(ships, "Impersonate-User", "ann", "Impersonate-Extra-Deck", "upper").
		want(200, "X-Remote-User:[ann]", "X-Remote-Extra-Deck:[upper]", "!Impersonate", "!masters")
	c.asUser("ann", "system:masters ").get(ships).want(400, "space")

	// The API does not take the front proxy's word, nor its certificate.
	keys := kinds.ClusterSecrets.Get(c.server.Store.Durable(), "", "front-proxy").Data
	front := ok(ok(pki.Load(pki.Pair{Cert: keys["ca.crt"], Key: keys["ca.key"]})).Client("front-proxy-client"))
	c.as(func(cfg *rest.Config) { cfg.CertData, cfg.KeyData = front.Cert, front.Key }).get(ships, "X-Remote-User", "admin").want(401)

	e.Handle(ships+"/moved", http.RedirectHandler("/api/v1/secrets", http.StatusFound))
	c.get(ships+"/moved").want(502, "redirect")
}

func TestWatchesAndUpgradesPassThrough(t *testing.T) {
	c := start(t)
	e, events := c.extend(fleet).awaitAvailable(), make(chan string)
	e.HandleFunc(ships, func(w http.ResponseWriter, r *http.Request) {
		for {
			w.(http.Flusher).Flush()
			select {
			case event := <-events:
				_, _ = fmt.Fprintln(w, event)
			case <-r.Context().Done():
				return
			}
		}
	})
	e.HandleFunc(ships+"/one/exec", func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, _ := w.(http.Hijacker).Hijack()
		defer conn.Close()
		_, _ = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n%s\n",
			r.Header["X-Remote-User"])
		_, _ = io.Copy(conn, buffered)
	})
	watch, err := c.http.Get(c.config.Host + ships + "?watch=1")
	if err != nil {
		t.Fatal(err)
	}
	defer watch.Body.Close()
	lines := bufio.NewReader(watch.Body)
	for _, event := range []string{"first", "second"} {
		events <- event
		wantText(t, ok(lines.ReadString('\n')), event)
	}

	conn := ok(tls.Dial("tcp", strings.TrimPrefix(c.config.Host, "https://"), ok(rest.TLSConfigFor(c.config))))
	defer conn.Close()
	const upgrade = "POST %s HTTP/1.1\r\nHost: api\r\nConnection: Upgrade, X-Remote-User\r\nUpgrade: echo\r\nX-Remote-User: forged\r\n\r\n"
	session := bufio.NewReader(conn)
	askToUpgrade := func(path string) (status, body string) {
		ok(fmt.Fprintf(conn, upgrade, path))
		answer, err := http.ReadResponse(session, nil)
		if err != nil {
			t.Fatal(err)
		}
		defer answer.Body.Close()
		return answer.Status, string(ok(io.ReadAll(answer.Body)))
	}
	// An upgrade that the extension server turns down leaves the connection with the API.
	_, body := askToUpgrade(ships + "/one")
	wantText(t, body, "X-Remote-User:[admin]")
	status, _ := askToUpgrade(ships + "/one/exec")
	wantText(t, status, "101")
	ok(io.WriteString(conn, "ahoy\n"))
	wantText(t, ok(session.ReadString('\n'))+ok(session.ReadString('\n')), "[admin]\nahoy\n")

	c.delete(apiServices + "/" + e.name).want(200)
	for _, stream := range []*bufio.Reader{lines, session} {
		if _, err := stream.ReadString('\n'); err == nil {
			t.Error("a stream outlived its APIService")
		}
	}
	c.get(ships).want(404)
	c.get("/apis").want(200, "!fleet")
}

func TestDiscoveryAndOpenAPIAreMerged(t *testing.T) {
	c := start(t).withBoats()
	c.post(definitions, plainDefinition("fleet.example.com", "plural: hulks, kind: Hulk", "")).want(201)
	e := c.extend(fleet).awaitAvailable()
	for _, legacy := range []bool{false, true} {
		client := discovery.NewDiscoveryClientForConfigOrDie(c.config)
		client.UseLegacyDiscovery = legacy
		groups, lists, err := client.ServerGroupsAndResources()
		must(t, err)
		var order, found []string
		for _, group := range groups {
			order = append(order, group.Name)
		}
		if at := func(name string) int { return slices.Index(order, name) }; at("apps") > at("fleet.example.com") ||
			at("fleet.example.com") > at("example.com") {
			t.Errorf("the groups are in the order %q", order)
		}
		i := slices.IndexFunc(lists, func(l *metav1.APIResourceList) bool { return l.GroupVersion == fleet })
		for _, r := range lists[i].APIResources {
			found = append(found, fmt.Sprint(r.Name, r.ShortNames, r.Namespaced))
		}
		const want = "buoys[] true seas[] false ships[sh] true ships/exec[] true tides/height[] true"
		if got := strings.Join(found, " "); got != want {
			t.Errorf("with legacy=%t, got %s, want %s", legacy, got, want)
		}
	}
	c.get("/apis/fleet.example.com").want(200, `"preferredVersion":{"groupVersion":"`+fleet)
	c.get("/openapi/v3").want(200, `"/openapi/v3/apis/`+fleet+`"`, "apis/apps/v1", `!"version"`)
	c.get("/openapi/v3/apis/"+fleet+"?hash=old").want(200, "GET", "/openapi/v3/apis/"+fleet+" from")
	c.get("/openapi/v2").want(200, `"com.example.Ship":`, `"pretty-x":`, "/apis/"+fleet+"/ships", "com.example.v1.Boat",
		"!Stray", "!an older one", "!hulks")
	ok(c.Discovery().OpenAPISchema())

	e.swagger.Store(new(strings.Replace(shipSwagger, "#/definitions/io.k8s", "#/definitions/missing", 1)))
	c.clock.Advance(time.Minute)
	eventually(t, "a broken document is reported", func() bool { return strings.Contains(c.log.String(), "document is left out") })
	c.settle()
	c.get("/openapi/v2").want(200, "!com.example.Ship")
	c.get(ships).want(200)
}

func TestTheAvailableConditionSaysWhatIsWrong(t *testing.T) {
	c := startFull(t)
	register := func(version, group, service string) string {
		c.post(apiServices, fmt.Sprintf(`{metadata: {name: "%s.%s"}, spec: {version: %[1]s, group: "%s",
		groupPriorityMinimum: 1, versionPriority: 1, %s}}`,
			version, group, service)).want(201)
		return apiServices + "/" + version + "." + group
	}
	const toFleet = "service: {namespace: default, name: fleet}"
	c.awaitText(register("v1", "local.example.com", ""), `"status":"True"`, `"reason":"Local"`)
	for _, group := range []string{"", "apiregistration.k8s.io", "authorization.k8s.io"} {
		c.awaitText(register("v1", group, toFleet), `"reason":"BuiltIn"`)
	}
	path := register("v1", "fleet.example.com", toFleet)
	c.awaitText(path, "ServiceNotFound")
	c.get(apiServices, "Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").want(200, "False (ServiceNotFound)")
	c.service("fleet", "selector: {app: fleet}, ports: [{port: 80}]").want(201)
	c.awaitText(path, "ServicePortError")
	c.patch("/api/v1/namespaces/default/services/fleet", mergePatch, `{"spec":{"ports":[{"port":443}]}}`).want(200)
	c.awaitText(path, "MissingEndpoints")
	c.get(ships).want(503, "v1.fleet.example.com is not available")
	c.delete(path).want(200)

	e := c.extend(fleet).awaitAvailable()
	var stored struct{ Spec struct{ CABundle string } }
	c.get(path).into(&stored)
	setBundle := func(bundle string) { c.patch(path, mergePatch, `{"spec":{"caBundle":"`+bundle+`"}}`).want(200) }
	setBundle(base64.StdEncoding.EncodeToString(c.server.Authority.Cert))
	c.get(ships).want(503)
	c.awaitText(path, "FailedDiscoveryCheck", "unknown authority")
	setBundle(stored.Spec.CABundle)
	e.awaitAvailable()
	c.get(ships).want(200)
}

func TestAHangingExtensionServerHoldsUpNothingElse(t *testing.T) {
	t.Parallel() // it waits for two of the server's timeouts
	c := startFull(t)
	e, other := c.extend(fleet).awaitAvailable(), c.extend("other.example.com/v1").awaitAvailable()
	c.post("/api/v1/namespaces", "metadata: {name: doomed}").want(201)
	e.hangs.Store(true)

	ctx, giveUp := context.WithCancel(t.Context())
	var flood sync.WaitGroup
	defer flood.Wait()
	defer giveUp()
	var refused atomic.Int32
	const requests = 450 // more than any user may have in flight
	for range requests {
		flood.Go(func() {
			if answer, err := c.http.Do(ok(http.NewRequestWithContext(ctx, http.MethodGet, c.config.Host+ships, nil))); err == nil {
				_ = answer.Body.Close()
				refused.Add(1)
			}
		})
	}
	eventually(t, "every request waits or is refused", func() bool { return e.waiting.Load()+refused.Load() >= requests })
	if refused.Load() == 0 {
		t.Error("no request was refused")
	}
	for _, path := range []string{
		configMaps, "/apis", "/apis/" + fleet, "/openapi/v2", "/openapi/v3", "/apis/" + other.groupVersion + "/seas",
	} {
		c.get(path).want(200)
	}
	giveUp()

	c.delete("/api/v1/namespaces/doomed").want(200)
	c.clock.Advance(time.Minute)
	c.waitGone("/api/v1/namespaces/doomed")
	c.awaitText(apiServices+"/"+e.name, "FailedDiscoveryCheck", "no answer came within 5s")
	c.get(ships).want(503, "not available")
	_, lists, err := c.Discovery().ServerGroupsAndResources()
	if failed, _ := discovery.GroupDiscoveryFailedErrorGroups(err); len(failed) != 1 || len(lists) < 20 {
		t.Errorf("discovery found %d group versions, and %v", len(lists), err)
	}
}

func TestADeletedNamespaceIsEmptiedInExtensionServers(t *testing.T) {
	c := startFull(t)
	e, inside := c.extend(fleet).awaitAvailable(), "/apis/"+fleet+"/namespaces/doomed/"
	e.reply("GET "+inside+"buoys", func() string { return `{"items": [{"metadata": {"name": "red"}}]}` })
	for range 2 {
		c.post("/api/v1/namespaces", "metadata: {name: doomed}").want(201)
		c.delete("/api/v1/namespaces/doomed").want(200)
		c.waitGone("/api/v1/namespaces/doomed")
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if want := slices.Repeat([]string{inside + "ships", inside + "buoys/red"}, 2); !slices.Equal(e.deleted, want) {
		t.Errorf("got the deletions %q, want %q", e.deleted, want)
	}
}

func TestAnInstalledMetricsAPITakesOverWhileItIsAvailable(t *testing.T) {
	const metrics = "/apis/metrics.k8s.io/v1beta1"
	c := startWith(t, server.Config{Nodes: simulated.Factory(1, nil), Metrics: true})
	c.get(metrics+"/nodes").want(200, "NodeMetricsList")
	e := c.extend("metrics.k8s.io/v1beta1").awaitAvailable()
	c.get(metrics+"/nodes").want(200, "front-proxy-client")
	c.get(metrics).want(200, "ships", "!NodeMetrics")

	c.delete("/api/v1/namespaces/default/services/v1beta1-metrics-k8s-io").want(200)
	c.awaitText(apiServices+"/"+e.name, "ServiceNotFound")
	c.get(metrics+"/nodes").want(200, "NodeMetricsList")
	c.get(metrics).want(200, "!ships", "NodeMetrics")
}

func TestExtensionServersOutlastARestart(t *testing.T) {
	cfg := server.Config{DataDir: t.TempDir(), Controllers: []string{"none"}}
	c := startWith(t, cfg)
	c.extend(fleet).awaitAvailable()
	var before, after struct{ Data map[string]string }
	c.get(authentication).into(&before)
	c.patch(authentication, mergePatch,
		`{"data":{"requestheader-client-ca-file":null,"requestheader-allowed-names":"[]","mine":"kept"}}`).want(200)
	must(t, c.server.Close())

	c = startWith(t, cfg)
	c.get(ships).want(200)
	c.get(authentication).into(&after)
	if before.Data["mine"] = "kept"; fmt.Sprint(before) != fmt.Sprint(after) {
		t.Errorf("the ConfigMap went from %v to %v", before, after)
	}
	c.delete(authentication).want(200)
	c.awaitText(authentication, "requestheader-client-ca-file")
}

func TestAFollowerAndANewLeaderReachAnExtensionServer(t *testing.T) {
	t.Parallel() // it waits for etcd
	cfg := replica.Config{Etcd: etcd.Config{Endpoints: []string{etcdtest.One(t).URL}, Prefix: etcd.DefaultPrefix}}
	cfg.NodeIP, cfg.Controllers, cfg.Log = netip.MustParseAddr("127.0.0.1"), []string{"none"}, slog.New(slog.DiscardHandler)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	add := func() (front *server.Front, stop func()) {
		cfg, ready := cfg, make(chan *server.Front, 2)
		cfg.DataDir = t.TempDir()
		life, end := context.WithCancel(t.Context())
		running.Go(func() {
			defer close(ready)
			_ = replica.Run(life, cfg, func(r *replica.Replica) { ready <- r.Front }) // It ends with its context.
		})
		if front = <-ready; front == nil {
			t.Fatal("a server did not start")
		}
		return front, func() { end(); <-ready }
	}
	_, stopLeader := add()
	follower, _ := add()
	c := (&cluster{t: t, server: &server.Server{Front: follower}}).as(func(*rest.Config) {})
	c.extend(fleet).awaitAvailable()
	c.get(ships, "X-Remote-User", "forged").want(200, "X-Remote-User:[admin]", "!forged", "!Wherry-Client")
	stopLeader()
	c.awaitText(ships, "X-Remote-User:[admin]")
}
