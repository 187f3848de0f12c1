package api_test

import (
	"fmt"
	"net/http"
	"net/netip"
	"testing"

	"github.com/wherry-k8s/wherry/internal/server"
)

func TestAdmissionSeesWhatIsProxied(t *testing.T) {
	c := start(t)
	c.hook(validating, "guard", "rules: "+on("CONNECT", "", "*/proxy"), refusing)
	for path, kind := range map[string]string{pods: "Pod", "/api/v1/namespaces/default/services": "Service", "/api/v1/nodes": "Node"} {
		c.get(path+"/a:80/proxy/b/c").want(403, "CONNECT a:80", "kind:"+kind+"ProxyOptions", "path:/b/c")
	}
}

// A simulated pod's address may be that of some real machine.
func TestNothingSimulatedIsDialled(t *testing.T) {
	c := startFull(t)
	ok(c.CoreV1().Pods(ns).Create(t.Context(), pod("a", ""), create))
	c.settle()
	node := "/api/v1/nodes/" + ok(c.CoreV1().Pods(ns).Get(t.Context(), "a", get)).Spec.NodeName
	c.get(pods+"/a/proxy/").want(503, "simulated")
	c.get(node+"/proxy/metrics").want(503, "simulated")
	c.get(node+"/proxy/pods").want(200, `"name": "a"`)
	c.get(node+"/proxy/logs").want(404, "/stats/summary")
}

func TestTheKubeletsPortWantsTheKubeletsRights(t *testing.T) {
	c := start(t)
	c.post("/api/v1/nodes", `{metadata: {name: one},
		status: {addresses: [{type: InternalIP, address: 192.0.2.1}], daemonEndpoints: {kubeletEndpoint: {Port: 10250}}}}`).want(201)
	code := func(c *cluster, path string) int {
		req := ok(http.NewRequestWithContext(t.Context(), http.MethodGet, c.config.Host+path, nil))
		req.Host = "192.0.2.1:10250"
		resp, err := c.http.Do(req)
		must(t, err)
		must(t, resp.Body.Close())
		return resp.StatusCode
	}
	for _, right := range []string{"metrics", "stats", "pods", "healthz", "proxy"} {
		c.post(rbacRoot+"/clusterroles", fmt.Sprintf(
			`{metadata: {name: %s},
			rules: [{apiGroups: [""], resources: [nodes/%[1]s], resourceNames: [one], verbs: [get]}]}`, right)).want(201)
		c.post(rbacRoot+"/clusterrolebindings", binding(right, "ClusterRole", right, right)).want(201)
	}
	for path, want := range map[string]string{
		"/metrics": "[metrics]", "/metrics/cadvisor": "[metrics]", "/metrics/resource": "[metrics]", "/metrics/probes": "[metrics]",
		"/stats/summary": "[stats]", "/pods": "[pods proxy]", "/healthz": "[healthz proxy]", "/metrics/../pods": "[pods proxy]",
		"/version": "[proxy]", "/api/v1/secrets": "[proxy]", "/wherry/nodes/authority": "[proxy]",
	} {
		var allowed []string
		for _, user := range []string{"metrics", "stats", "pods", "healthz", "proxy", "nobody"} {
			if code(c.asUser(user), path) != http.StatusForbidden {
				allowed = append(allowed, user)
			}
		}
		if stranger := code(c.withToken(""), path); fmt.Sprint(allowed) != want || stranger != http.StatusUnauthorized {
			t.Errorf("%s is open to %v, want %s; a stranger gets %d", path, allowed, want, stranger)
		}
	}
}

func TestTheKubernetesServiceKeepsItsEndpoints(t *testing.T) {
	const endpoints = "/api/v1/namespaces/default/endpoints/kubernetes"
	const slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"
	cfg := server.Config{DataDir: t.TempDir()}
	c := startWith(t, cfg)
	wantOwn := func() {
		t.Helper()
		c.settle()
		c.get(endpoints).want(200, `"subsets":[{"addresses":[{"ip":"10.96.0.1"}],"ports":[{"name":"https","port":443,`)
		c.get(slice).want(200, `"endpoints":[{"addresses":["10.96.0.1"],"conditions":{"ready":true}}]`, `"port":443`)
	}
	wantOwn()
	c.delete(endpoints).want(200)
	c.patch(slice, mergePatch, `{"endpoints": [{"addresses": ["192.0.2.1"]}]}`).want(200)
	wantOwn()
	c.delete(slice).want(200)
	c.patch(endpoints, mergePatch, `{"metadata": {"labels": null}, "subsets": null}`).want(200)
	c.delete("/api/v1/namespaces/default/services/kubernetes").want(200)
	wantOwn()

	a, b := netip.MustParseAddrPort("192.0.2.1:6443"), netip.MustParseAddrPort("192.0.2.2:6443")
	other := netip.MustParseAddrPort("192.0.2.3:1")
	must(t, c.server.PublishServers(t.Context(), []netip.AddrPort{other, b, a}))
	c.settle()
	c.get(endpoints).want(200, `[{"ip":"192.0.2.1"},{"ip":"192.0.2.2"}],"ports":[{"name":"https","port":6443`,
		`[{"ip":"192.0.2.3"}],"ports":[{"name":"https","port":1,`)
	c.get(slice).want(200, "192.0.2.1", "192.0.2.2", "!192.0.2.3")
	must(t, c.server.PublishServers(t.Context(), []netip.AddrPort{b}))
	c.settle()
	c.get(endpoints).want(200, "!192.0.2.1", "192.0.2.2", "!192.0.2.3")
	must(t, c.server.ForgetServers(t.Context()))
	wantOwn()

	before := c.get(endpoints).body + c.get(slice).body
	must(t, c.server.Close())
	if c = startWith(t, cfg); c.get(endpoints).body+c.get(slice).body != before {
		t.Error("a restart has rewritten them")
	}
}
