//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/test/gatewayapi"
)

func gatewayTo(name, service string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: %[1]s},
  spec: {gatewayClassName: wherry, listeners: [{name: http, port: 8000, protocol: HTTP}]}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: %[1]s},
  spec: {parentRefs: [{name: %[1]s}], rules: [{backendRefs: [{name: %[2]s, port: 80}]}]}}`, name, service)
}

// TestGateway has what an Ingress gets apply to an HTTPRoute, on the server's node and a joined one.
func TestGateway(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	c.kubectl("create", "-f", gatewayapi.Definitions(t))
	w := c.join(l, "worker")
	c.deployWeb()
	c.apply("---\n" + gatewayTo("first", "web"))
	addresses := []string{l.address(1) + ":8000", w.address + ":8000"}

	t.Log("a canary stops a broken release, and draining loses no request of a good one")
	stop := shop(t, addresses...)
	_, broken := c.client(release("app:v2", true), "deploy", "--canary", "-f", "-")
	if reads, _ := stop(); broken == nil || reads.Lost > 0 {
		t.Fatalf("deploy gave %v; reads: %+v", broken, reads)
	}
	expectOutput(t, broken.Error(), `revision 2 failed \d+ of \d+ requests`)
	stop = shop(t, addresses...)
	c.must(c.client(release("app:v3", false), "deploy", "-f", "-"))
	if reads, posts := stop(); reads.Lost+posts.Lost > 0 {
		t.Fatalf("reads: %+v; posts: %+v", reads, posts)
	}
	status := c.must(c.client("", "status"))
	t.Log(status)
	expectOutput(t, status, `http://[0-9.]+:8000`, "gateway/first in default")
	expectOutput(t, c.kubectl("get", "--raw", "/metrics"), `wherry_ingress_requests_total\{code="2xx",ingress="httproute/first"`)
	expectOutput(t, c.kubectl("get", "--raw", history.WorkloadsPath+"?name=web"), `"requests":`)

	t.Log("a second Gateway on the port is reached at its own address, and wakes a pod")
	c.apply(`{apiVersion: v1, kind: Pod, metadata: {name: sleeper, labels: {app: sleeper}, annotations: {wherry/sleep-after: 300ms}},
  spec: {containers: [{name: app, image: "app:v4", readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]}}`)
	c.kubectl("expose", "pod", "sleeper", "--port=80", "--target-port=8080")
	c.apply("---\n" + gatewayTo("second", "sleeper"))
	own := c.await("gateway/second", ".status.addresses[0].value")
	awaitAnswer(t, "http://"+own+":8000", "", "v4 sleeper")
	c.kubectl("wait", "pod/sleeper", "--for=condition="+names.Asleep, "--timeout=1m")
	if answer, err := request(http.MethodGet, "http://"+own+":8000", "", ""); !strings.Contains(answer, "v4 sleeper") {
		t.Errorf("a pod that sleeps answered %q, %v", answer, err)
	}
	awaitAnswer(t, "http://"+addresses[1]+"/get?http://second-wherry:8000", "", "v4 sleeper")
	awaitAnswer(t, "http://"+addresses[0], "", "v3 web")
}
