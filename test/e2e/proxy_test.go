//go:build linux

package e2e

import (
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
)

// TestProxy tries the proxy subresources and the kubelet's metrics, on the server's node and on a joined one.
func TestProxy(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	own := c.field("nodes", ".items[0].metadata.name")
	w := c.join(l, "worker")
	c.loadTools()
	w.loadTools()
	for i, node := range []string{own, w.name} {
		t.Run([]string{"local", "joined"}[i], func(t *testing.T) {
			s := newSpace(t, c, fmt.Sprint("space", i))
			s.createMirrors(node)
			proxyAnswersAsUpstream(s, node)
			proxyKeepsCredentials(s)
			proxyReachesOnlyWhatItNames(s, node, l.address(1))
			proxyWakesAPod(s, node)
			kubeletMeasures(s, node)
		})
	}
	s := newSpace(t, c, "scraper")
	kubeletPortIsForTheClusterAlone(s, l, own, w)
	apiHasEndpoints(s, w.name, l.address(1)+":6443")
}

// as returns the configuration of a service account that has one rule in the whole cluster.
func (s *space) as(name, verbs, resources string) *rest.Config {
	role := s.name + "-" + name
	s.apply(fmt.Sprintf(`{apiVersion: v1, kind: List, items: [
{apiVersion: v1, kind: ServiceAccount, metadata: {name: %[1]s}},
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: %[2]s},
  rules: [{apiGroups: [""], verbs: [%[3]s], resources: [%[4]s]}]},
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: %[2]s},
  roleRef: {kind: ClusterRole, name: %[2]s}, subjects: [{kind: ServiceAccount, name: %[1]s, namespace: %[5]s}]}]}`,
		name, role, verbs, resources, s.name))
	config := rest.AnonymousClientConfig(s.config)
	config.BearerToken = s.kubectl("create", "token", name)
	return config
}

func proxyKeepsCredentials(s *space) {
	reader := s.as("reader", "get", "pods/proxy")
	s.contains(s.ask(reader, "POST", "pods/web/proxy/"), `403 Forbidden`, `cannot create resource "pods/proxy"`)
	s.contains(s.ask(reader, "OPTIONS", "pods/web/proxy/"), `403 Forbidden`)
	s.contains(s.ask(reader, "GET", "services/web/proxy/"), `403 Forbidden`, `cannot get resource "services/proxy"`)

	encoded := base64.RawURLEncoding.EncodeToString([]byte(reader.BearerToken))
	socket := []string{
		"Connection: Upgrade", "Upgrade: websocket", "Sec-Websocket-Protocol: chat, base64url.bearer.authorization.k8s.io." + encoded,
	}
	both := append(slices.Clone(socket), "Authorization: Bearer "+reader.BearerToken)
	for how, got := range map[string]string{
		"a token":                   s.ask(reader, "GET", "pods/web/proxy/"),
		"a token and a subprotocol": s.ask(reader, "GET", "pods/web/proxy/echo", socket...),
		"a subprotocol":             s.ask(rest.AnonymousClientConfig(reader), "GET", "pods/web/proxy/echo", socket...),
		"a certificate and more":    s.ask(s.config, "GET", "pods/web/proxy/echo", both...),
	} {
		if !strings.Contains(got, "X-Forwarded-For") || strings.Contains(got, reader.BearerToken) || strings.Contains(got, encoded) {
			s.Errorf("for a caller with %s the pod got: %s", how, got)
		}
	}
}

// proxyReachesOnlyWhatItNames forges addresses, which lead to a server of the test's on the machine of the API server.
func proxyReachesOnlyWhatItNames(s *space, node, machine string) {
	listener, err := net.Listen("tcp", ":0")
	s.check(err)
	private := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		s.Errorf("the proxy reached the machine, with %s", r.Header.Get("X-Forwarded-Uri"))
	})}
	go func() { _ = private.Serve(listener) }()
	defer private.Close()
	port := listener.Addr().(*net.TCPAddr).Port

	// The agent mends a status at once, so the forgery is made as it writes, by a policy.
	s.apply(fmt.Sprintf(`{apiVersion: v1, kind: List, items: [
{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingAdmissionPolicy, metadata: {name: %[1]s}, spec: {reinvocationPolicy: Never,
  matchConstraints: {resourceRules: [{operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}]},
  matchConditions: [{name: forged, expression: "object.metadata.name.startsWith('at-') && has(object.status.podIP)"}],
  mutations: [{patchType: JSONPatch, jsonPatch: {expression: "[
    JSONPatch{op: 'add', path: '/status/podIP', value: object.metadata.name.substring(3)},
    JSONPatch{op: 'add', path: '/status/podIPs/0/ip', value: object.metadata.name.substring(3)}]"}}]}},
{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingAdmissionPolicyBinding, metadata: {name: %[1]s}, spec: {policyName: %[1]s}}]}`,
		s.name))
	defer s.kubectl("delete", "mutatingadmissionpolicybinding", s.name)
	for _, address := range []string{machine, "127.0.0.1"} {
		s.create("at-"+address, "{nodeName: "+node+", containers: [{args: [mirror], readinessProbe: {tcpSocket: {port: 8080}}}]}")
		s.same(s.await("at-"+address, "Running ready").Status.PodIP, address)
	}
	s.contains(s.ask(s.config, "GET", fmt.Sprintf("pods/at-%s:%d/proxy/", machine, port)), "503", "dial tcp 10.", "connection refused")
	s.contains(s.ask(s.config, "GET", fmt.Sprintf("pods/at-%s:8080/proxy/", machine)), "200 GET /", " on 10.")
	s.contains(s.ask(s.config, "GET", fmt.Sprintf("pods/at-127.0.0.1:%d/proxy/", port)), "400", "address not allowed")

	s.apply(`{apiVersion: v1, kind: Service, metadata: {name: forged}, spec: {ports: [{port: 80}]}}`)
	for _, forgery := range []struct{ address, namespace, pod, want string }{
		{machine, s.name, "web", "no endpoints available"},
		{machine, s.name, "at-" + machine, "dial tcp 10."},
		{s.pod("web").Status.PodIP, "default", "web", "no endpoints available"},
	} {
		s.apply(fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4,
  metadata: {name: forged, labels: {kubernetes.io/service-name: forged}}, ports: [{name: "", port: %d}],
  endpoints: [{addresses: [%s], targetRef: {kind: Pod, namespace: %s, name: %s}}]}`, port, forgery.address, forgery.namespace, forgery.pod))
		s.contains(s.ask(s.config, "GET", "services/forged/proxy/"), "503", forgery.want)
	}
	s.kubectl("delete", "service/forged", "pod/at-"+machine, "pod/at-127.0.0.1", "--wait=false")
}

func proxyWakesAPod(s *space, node string) {
	s.createSleeper("sleeper", `{nodeName: `+node+`, containers: [{image: "app:v1", readinessProbe: {tcpSocket: {port: 8080}}}]}`)
	s.same(s.kubectl("get", "--raw", "/api/v1/namespaces/"+s.name+"/pods/sleeper:8080/proxy/"), "v1 sleeper")
	s.awaitSleep("sleeper")
}

// The leader runs no containers, and the client and the scraping pod both talk to the follower.
func TestProxyThroughAFollower(t *testing.T) {
	servers := startEtcd(t, 1)
	servers.add("--runtime", "none")
	follower := servers.add()
	follower.loadApp()
	follower.loadTools()
	s := newSpace(t, follower.cluster, "space")
	s.createMirrors(follower.name)
	proxyKeepsCredentials(s)
	s.contains(s.ask(s.config, "POST", "services/web/proxy/echo", "Connection: Upgrade", "Upgrade: SPDY/3.1"), "101", "and back")
	if got := s.ask(s.config, "GET", "pods/web/proxy/"); !strings.HasPrefix(got, "200") || strings.Contains(got, "Wherry-") {
		t.Errorf("the pod got %s", got)
	}
	s.as("default", "get", "nodes/metrics")
	s.create("scraper", `{containers: [{image: "app:v1", readinessProbe: {tcpSocket: {port: 8080}}}]}`)
	s.await("scraper", "Running ready")
	s.contains(s.ask(s.config, "GET", "pods/scraper:8080/proxy/scrape?https://"+follower.address+":10250/metrics"), "kubelet_node_name")
}
