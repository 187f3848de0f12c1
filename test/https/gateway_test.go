package https_test

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/test/gatewayapi"
)

func (c *cluster) apply(manifest string) {
	obj := &unstructured.Unstructured{}
	if err := yaml.Unmarshal([]byte(manifest), obj); err != nil {
		c.t.Fatal(err)
	}
	api := dynamic.NewForConfigOrDie(c.RESTConfig()).Resource(c.Registry.Catalog.ByGVK(obj.GroupVersionKind()).GVR())
	ok(api.Namespace(obj.GetNamespace()).Apply(c.t.Context(), obj.GetName(), obj, metav1.ApplyOptions{FieldManager: "test"}))
	c.settle()
}

func (c *cluster) put(kind, metadata, spec string) {
	c.apply(fmt.Sprintf("{apiVersion: gateway.networking.k8s.io/v1, kind: %s, metadata: {%s}, spec: {%s}}", kind, metadata, spec))
}

// statusOf returns an object's stored status, as JSON without its quotes.
func (c *cluster) statusOf(resource, namespace, name string) string {
	obj := c.Store.Durable().Get(store.Key{Resource: resource, Namespace: namespace, Name: name})
	_, status, _ := strings.Cut(strings.ReplaceAll(string(ok(obj.(*kinds.Packed).MarshalJSON())), `"`, ""), "},status:{")
	return status
}

func (c *cluster) wantStatus(resource, namespace, name string, texts ...string) {
	c.t.Helper()
	status := c.statusOf(resource, namespace, name)
	for _, text := range texts {
		if !strings.Contains(status, text) {
			c.t.Errorf("the status of %s lacks %q: %s", name, text, status)
		}
	}
}

// TestGateway follows a Gateway on simulated nodes, two of which have joined.
func TestGateway(t *testing.T) {
	c := start(t, 3)
	for _, resource := range []string{"gatewayclasses", "gateways", "httproutes", "referencegrants"} {
		c.apply(string(ok(os.ReadFile(gatewayapi.Definitions(t) + "/gateway.networking.k8s.io_" + resource + ".yaml"))))
	}
	c.wantStatus(gateway.Classes, "", "wherry", "status:True,type:Accepted", "status:True,type:SupportedVersion", "{name:HTTPRouteCORS}")
	c.apply("{apiVersion: v1, kind: Namespace, metadata: {name: team}}")
	client := ok(ops.New(c.RESTConfig(), ns, terminal.New(io.Discard), terminal.New(io.Discard)))
	wantWhy := func(object, text string) {
		t.Helper()
		verdict := ok(client.Why(t.Context(), []string{object}))
		if got := fmt.Sprintf("%s %+v", verdict.Summary, verdict.Obstacle); !strings.Contains(got, text) {
			t.Errorf("why %s says %s, want %q", object, got, text)
		}
	}

	t.Log("a route says what it lacks, step by step")
	const route = "parentRefs: [{name: main}], hostnames: [" + app + "], rules: [{backendRefs: [{name: web, port: 80}]}]"
	c.put("HTTPRoute", "name: web, namespace: default", route)
	wantWhy("httproute/web", "gateway/main does not exist")
	c.point(app)
	c.put("Gateway", "name: main, namespace: default, annotations: {wherry/tls: auto}", `gatewayClassName: wherry, listeners: [
		{name: http, port: 80, protocol: HTTP}, {name: ssh, port: 22, protocol: HTTP, hostname: ssh.test},
		{name: https, port: 443, protocol: HTTPS, hostname: `+app+`, tls: {certificateRefs: [{name: app}]}}]`)
	c.wantStatus(gateway.Gateways, ns, "main", "reason:ListenersNotValid,status:True,type:Accepted", "reason:PortUnavailable",
		"reason:Programmed,status:True,type:Programmed", "attachedRoutes:1", "addresses:[{type:IPAddress")
	wantWhy("gateway/main", "listener ssh: TCP port 22 of the nodes belongs to")
	c.wantStatus(gateway.HTTPRoutes, ns, "web", "status:True,type:Accepted", "reason:BackendNotFound,status:False")
	wantWhy("httproute/web", "Service default/web does not exist")
	c.wantAnswer("https://"+app+"/", c.authority.Roots, 500)
	c.apply(`{apiVersion: v1, kind: Service, metadata: {name: web, namespace: default}, spec: {selector: {app: web}, ports: [{port: 80}]}}`)
	c.apply(`{apiVersion: v1, kind: Pod, metadata: {name: web, namespace: default, labels: {app: web}},
		spec: {nodeName: ` + c.Hub.Local().Nodes()[0].Name + `, containers: [{name: web, image: web}]}}`)
	wantWhy("httproute/web", "it is attached, and has 1 backend <nil>")
	c.wantHTTPS(app)
	c.wantHosts("app", app)
	status := ok(client.Status(t.Context(), ops.StatusOptions{}))
	if len(status.Certificates) != 1 || len(status.Problems) != 1 || status.Problems[0].Kind != "Gateway" ||
		status.Applications[0].Addresses[0] != "https://"+app {
		t.Errorf("the status is %s", ok(json.Marshal(status)))
	}

	t.Log("its host is kept from other namespaces")
	rival := auto("rival", "", app)
	rival.Namespace = "team"
	if _, err := c.NetworkingV1().Ingresses("team").Create(t.Context(), rival, create); !apierrors.IsForbidden(err) {
		t.Errorf("an Ingress for the Gateway's host: %v", err)
	}
	c.put("Gateway", "name: rival, namespace: team", `gatewayClassName: wherry, listeners: [{name: any, port: 80, protocol: HTTP},
		{name: named, port: 80, protocol: HTTP, hostname: `+app+`},
		{name: https, port: 443, protocol: HTTPS, tls: {certificateRefs: [{name: other, namespace: default}]}}]`)
	own := kinds.Services.Get(c.Store.Durable(), "team", "rival-wherry").Spec.ClusterIP
	c.wantStatus(gateway.Gateways, "team", "rival", "is exclusive to namespace default", "status:False,type:wherry/Published",
		"reason:RefNotPermitted", "addresses:[{type:IPAddress,value:"+own+"}")
	c.put("HTTPRoute", "name: web, namespace: team", strings.Replace(route, "name: main", "name: main, namespace: default", 1))
	c.wantStatus(gateway.HTTPRoutes, "team", "web", "reason:NotAllowedByListeners,status:False")

	t.Log("an older Gateway that is given a host joins the end of its queue")
	c.advance(time.Minute)
	c.apply(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: late, namespace: default,
		annotations: {wherry/exclusive-host: "true"}}, spec: {rules: [{host: late.test}]}}`)
	c.put("Gateway", "name: rival, namespace: team, annotations: {wherry/exclusive-host: 'true'}", `gatewayClassName: wherry, listeners: [
		{name: named, port: 80, protocol: HTTP, hostname: late.test},
		{name: https, port: 443, protocol: HTTPS, tls: {certificateRefs: [{name: other, namespace: default}]}}]`)
	c.wantStatus(gateway.Gateways, "team", "rival", "host late.test is exclusive to namespace default")

	t.Log("a node is sent a certificate only once a grant permits it")
	other := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "other"}, Data: c.secret(ns, "app").Data}
	key := kinds.Secrets.KeyOf(ok(c.CoreV1().Secrets(ns).Create(t.Context(), other, create)))
	before := nodeapi.Uses(c.Store.Durable(), "joined-0")[key]
	c.put("ReferenceGrant", "name: team, namespace: default",
		"from: [{group: gateway.networking.k8s.io, kind: Gateway, namespace: team}], to: [{group: '', kind: Secret}]")
	if after := nodeapi.Uses(c.Store.Durable(), "joined-0")[key]; before || !after {
		t.Errorf("a node may read the Secret: %v before the grant, and %v after", before, after)
	}

	t.Log("another controller's class is left alone, and so is all else after a restart")
	c.put("GatewayClass", "name: other", "controllerName: example.com/other")
	c.put("Gateway", "name: foreign, namespace: default", "gatewayClassName: other, listeners: [{name: http, port: 80, protocol: HTTP}]")
	if got := c.statusOf(gateway.Classes, "", "other") + c.statusOf(gateway.Gateways, ns, "foreign"); got != "" {
		t.Errorf("they were given the statuses %s", got)
	}
	wantWhy("gateway/foreign", "Waiting for controller")
	versions := func() (all []string) {
		for _, resource := range gateway.Resources() {
			for obj := range c.Store.Durable().List(resource, "") {
				all = append(all, obj.GetResourceVersion())
			}
		}
		return all
	}
	was := versions()
	c.restart()
	if !slices.Equal(was, versions()) {
		t.Errorf("a restart changed the versions from %v to %v", was, versions())
	}
}
