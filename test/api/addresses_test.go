package api_test

import (
	"fmt"
	"net/http"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server"
)

const services = "/api/v1/namespaces/default/services"

// service posts a Service whose spec has the given fields.
func (c *cluster) service(name, spec string) answer {
	c.t.Helper()
	return c.post(services, fmt.Sprintf("{metadata: {name: %s}, spec: {%s}}", name, spec))
}

func (a answer) spec() corev1.ServiceSpec {
	var svc corev1.Service
	a.into(&svc)
	return svc.Spec
}

// startSmall has five addresses to give, and three node ports.
func startSmall(t *testing.T, dataDir string) *cluster {
	return startWith(t, server.Config{
		Controllers: []string{"none"}, DataDir: dataDir, ServiceCIDR: "10.0.0.0/29", NodePorts: "30000-30002",
	})
}

func TestAddressesAreAssignedOrReserved(t *testing.T) {
	c := start(t)
	spec := c.service("a", "type: NodePort, ports: [{name: a, port: 1}, {name: b, port: 2, nodePort: 30007}]").want(201).spec()
	if !netip.MustParsePrefix("10.96.0.0/16").Contains(netip.MustParseAddr(spec.ClusterIP)) || spec.ClusterIPs[0] != spec.ClusterIP ||
		spec.Ports[0].NodePort < 30000 || spec.Ports[0].NodePort > 32767 || spec.Ports[1].NodePort != 30007 {
		t.Fatalf("got %v", spec)
	}
	c.service("b", "ports: [{port: 1}], clusterIP: "+spec.ClusterIP).
		want(422, `"field":"spec.clusterIPs"`, "provided IP is already allocated")
	c.service("b", "ports: [{port: 1}], clusterIP: 10.97.0.1").
		want(422, `"field":"spec.clusterIPs"`, "The range of valid IPs is 10.96.0.0/16")
	c.service("b", "type: NodePort, ports: [{name: a, port: 1}, {name: b, port: 2, nodePort: 30007}]").
		want(422, `"field":"spec.ports[1].nodePort"`, "provided port is already allocated")
	c.service("b", "type: NodePort, ports: [{port: 1, nodePort: 80}]").
		want(422, `"field":"spec.ports[0].nodePort"`, "The range of valid ports is 30000-32767")
	c.service("b", "type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 30007, ports: [{port: 1}]").
		want(422, `"field":"spec.healthCheckNodePort"`)
	c.service("a", "type: NodePort, ports: [{port: 1, nodePort: 30007}], clusterIP: "+spec.ClusterIP).want(409, "AlreadyExists")
}

func TestAFullRangeIsNamedAndNothingIsHeldByARefusal(t *testing.T) {
	c := startSmall(t, "")
	const three = "type: NodePort, ports: [{name: a, port: 1}, {name: b, port: 2}, {name: c, port: 3, nodePort: 30001}"
	c.service("big", three+", {name: d, port: 4}]").want(500, "range is full", "30000-30002")
	c.post(services+"?dryRun=All", "{metadata: {name: dry}, spec: {"+three+"]}}").want(201, `"nodePort":30000`, `"nodePort":30002`)
	c.service("fits", three+"]").want(201)
	for i := range 4 {
		c.service(fmt.Sprint("s", i), "ports: [{port: 1}]").want(201)
	}
	c.service("more", "ports: [{port: 1}]").want(500, "range is full", "10.0.0.0/29")
	c.service("headless", "clusterIP: None").want(201)
	c.service("external", "type: ExternalName, externalName: example.com").want(201, "!clusterIP")

	c.patch(services+"/s0", mergePatch, `{"spec":{"type":"ExternalName","externalName":"example.com"}}`).want(200, `!"clusterIP"`)
	c.patch(services+"/external", mergePatch, `{"spec":{"type":"ClusterIP","externalName":null,"ports":[{"port":1}]}}`).
		want(200, `"clusterIP":"10.0.0.`)
}

func TestAnUpdateKeepsWhatItUsesAndFreesTheRest(t *testing.T) {
	c := start(t)
	put := func(spec string) answer {
		t.Helper()
		return c.do(http.MethodPut, services+"/s", "application/yaml", "{metadata: {name: s}, spec: {"+spec+"}}")
	}
	wantFree := func(port int32, code int) {
		t.Helper()
		svc := fmt.Sprintf("{metadata: {name: t}, spec: {type: NodePort, ports: [{port: 1, nodePort: %d}]}}", port)
		c.post(services+"?dryRun=All", svc).want(code)
	}
	const balanced = "type: LoadBalancer, externalTrafficPolicy: Local, "
	first := c.service("s", balanced+"ports: [{name: a, port: 1}, {name: b, port: 2}]").want(201).spec()
	c.patch(services+"/s/status", mergePatch, `{"status":{"loadBalancer":{"ingress":[{"ip":"192.0.2.1"}]}}}`).want(200)
	wantFree(first.HealthCheckNodePort, 422)

	second := put(balanced+"ports: [{name: b, port: 2}]").want(200, "192.0.2.1").spec()
	if second.ClusterIP != first.ClusterIP || second.Ports[0].NodePort != first.Ports[1].NodePort ||
		second.HealthCheckNodePort != first.HealthCheckNodePort {
		t.Fatalf("had %v, and now %v", first, second)
	}
	wantFree(first.Ports[0].NodePort, 201)

	c.patch(services+"/s", mergePatch, `{"spec":{"type":"NodePort"}}`).want(200, "!192.0.2.1", `!"healthCheckNodePort"`)
	wantFree(first.HealthCheckNodePort, 201)
	wantFree(first.Ports[1].NodePort, 422)
	c.patch(services+"/s", mergePatch, `{"spec":{"type":"ClusterIP"}}`).want(200, `!"nodePort"`, first.ClusterIP)
	wantFree(first.Ports[1].NodePort, 201)
	c.patch(services+"/s", mergePatch, `{"spec":{"type":"LoadBalancer","allocateLoadBalancerNodePorts":false}}`).want(200, `!"nodePort"`)
}

func TestTCPAndUDPShareANodePort(t *testing.T) {
	c := start(t)
	spec := c.service("dns", "type: NodePort, ports: [{name: a, port: 53}, {name: b, port: 53, protocol: UDP}]").want(201).spec()
	if spec.Ports[0].NodePort != spec.Ports[1].NodePort {
		t.Fatalf("got %v", spec.Ports)
	}
	claim := fmt.Sprintf("type: NodePort, ports: [{port: 1, nodePort: %d}]", spec.Ports[0].NodePort)
	c.patch(services+"/dns", jsonPatch, `[{"op":"remove","path":"/spec/ports/0"}]`).want(200)
	c.service("other", claim).want(422)
	c.do(http.MethodDelete, services+"/dns", "", "").want(200)
	c.service("other", claim).want(201)
}

func TestAddressesAcrossARestart(t *testing.T) {
	dir := t.TempDir()
	c := startSmall(t, dir)
	const kept = "type: NodePort, clusterIP: 10.0.0.5, ports: [{port: 1, nodePort: 30000}]"
	const freed = "type: NodePort, clusterIP: 10.0.0.6, ports: [{port: 1, nodePort: 30001}]"
	c.service("kept", kept).want(201)
	c.service("freed", freed).want(201)
	c.do(http.MethodDelete, services+"/freed", "", "").want(200)
	must(t, c.server.Close())

	_, err := server.Start(t.Context(), server.Config{DataDir: dir, NodePorts: "31000-32000"})
	wantError(t, err, func(err error) bool { return err != nil },
		"default/kept has 10.0.0.5", "default/kept has node port 30000", "!kubernetes")

	c = startWith(t, server.Config{DataDir: dir, ServiceCIDR: "10.0.0.0/24"})
	c.service("again", kept).want(422)
	c.service("again", freed).want(201)
}

func TestTheKubernetesServiceComesBack(t *testing.T) {
	c := start(t)
	c.do(http.MethodDelete, services+"/kubernetes", "", "").want(200)
	c.settle()
	c.get(services+"/kubernetes").want(200, `"clusterIP":"10.96.0.1"`)
}

func TestTheAPIsPortIsReservedWhereverItMoves(t *testing.T) {
	dir := t.TempDir()
	for range 2 {
		c := startWith(t, server.Config{DataDir: dir, NodePorts: "1-65535", Nodes: simulated.Factory(1, nil)})
		c.settle()
		port := c.server.Address().Port()
		c.service("a", fmt.Sprintf("type: NodePort, ports: [{port: 1, nodePort: %d}]", port)).
			want(422, "already allocated", "belongs to the API server")
		c.service("a", fmt.Sprintf("type: LoadBalancer, ports: [{port: %d}]", port)).want(201)
		c.settle()
		c.get(services+"/a").want(200, `"loadBalancer":{}`)
		c.do(http.MethodDelete, services+"/a", "", "").want(200)
		must(t, c.server.Close())
	}
}

func TestAReservedPortIsNeverAssigned(t *testing.T) {
	c := startWith(t, server.Config{Controllers: []string{"none"}, NodePorts: "21-23"})
	c.service("a", "type: NodePort, ports: [{name: a, port: 1}, {name: b, port: 2}]").want(201, `"nodePort":21`, `"nodePort":23`)
	c.service("b", "type: NodePort, ports: [{port: 1}]").want(500, "range is full")
}

func TestTheDefaultServiceCIDRShowsTheRange(t *testing.T) {
	const ranges = "/apis/networking.k8s.io/v1/servicecidrs"
	dir := t.TempDir()
	c := startSmall(t, dir)
	c.get(ranges+"/kubernetes").want(200, `"cidrs":["10.0.0.0/29"]`, `"type":"Ready","status":"True"`)
	c.delete(ranges + "/kubernetes").want(200)
	c.settle()
	c.get(ranges+"/kubernetes").want(200, `"type":"Ready","status":"True"`)
	wantText(t, c.post(ranges, "{metadata: {name: more}, spec: {cidrs: [10.1.0.0/24]}}").want(201).header.Get("Warning"), "--service-cidr")
	must(t, c.server.Close())

	c = startWith(t, server.Config{DataDir: dir, ServiceCIDR: "10.0.0.0/24"})
	c.get(ranges+"/kubernetes").want(200, `"cidrs":["10.0.0.0/24"]`, `"type":"Ready","status":"True"`)
	c.get(ranges+"/more").want(200, "!Ready")
}
