//go:build linux && extension

package e2e

import (
	"errors"
	"fmt"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

// extensionServer is what the chart of such a server installs.
const extensionServer = `
{apiVersion: v1, kind: Namespace, metadata: {name: fleet}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {namespace: fleet, name: server}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects: [{kind: ServiceAccount, namespace: fleet, name: server}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {namespace: kube-system, name: fleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, namespace: fleet, name: server}]
---
{apiVersion: v1, kind: ConfigMap, metadata: {namespace: fleet, name: load}, data: {jobs: "30"}}
---
apiVersion: v1
kind: Pod
metadata: {namespace: fleet, name: server, labels: {app: fleet}}
spec:
  nodeName: worker
  serviceAccountName: server
  terminationGracePeriodSeconds: 1
  volumes: [{name: load, configMap: {name: load}}]
  containers: [{name: server, image: "extension:v1", args: [/load/jobs], volumeMounts: [{name: load, mountPath: /load}]}]
---
{apiVersion: v1, kind: Service, metadata: {namespace: fleet, name: api},
  spec: {selector: {app: fleet}, ports: [{port: 443, targetPort: 8443}]}}
`

const apiService = `
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: %s.%s}
spec: {version: %[1]s, group: %[2]s, groupPriorityMinimum: 100, versionPriority: 100,
  insecureSkipTLSVerify: true, service: {namespace: fleet, name: api}}
`

// The server has no containers of its own, and so no route to the pod but its node's tunnel.
func TestAnExtensionServerInAPodAnswersKubectlAndDrivesAnAutoscaler(t *testing.T) {
	l := newLAN(t)
	c := newCluster(t, "--runtime", "none", "--listen", ":6443", "--node-ip", l.address(1))
	c.start()
	w := c.join(l, "worker")
	w.loadImages(imagefile.Files{"/extension": root + "/bin/extension"},
		imagefile.Image{Name: "extension:v1", Config: v1.Config{Entrypoint: []string{"/extension"}}})
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.try("logs", "-n", "fleet", "server"))
			t.Log(c.try("get", "apiservices,hpa", "-o", "yaml"))
		}
	})
	prints := func(want string, args ...string) {
		t.Helper()
		eventually(t, func() error {
			out, err := c.try(args...)
			return errors.Join(err, lacks(out, want))
		})
	}
	c.apply(extensionServer)
	c.apply(fmt.Sprintf(apiService, "v1", "fleet.example.com"))
	c.apply(fmt.Sprintf(apiService, "v1beta1", "external.metrics.k8s.io"))
	c.kubectl("wait", "apiservices", "--all", "--for=condition=Available", "--timeout=2m")

	t.Log("it is discovered and described, learns who asks, and has the API authorize them")
	const captain = "-o=jsonpath={..captain}"
	prints("albion", "get", "ships")
	prints("Whoever asks.", "explain", "ship.captain")
	prints("Whoever asks.", "get", "--raw", "/openapi/v2")
	prints(`"type":"MODIFIED"`, "get", "--raw", "/apis/fleet.example.com/v1/ships?watch=1&timeoutSeconds=1")
	if out, err := c.try("get", "ships", "--as=ann"); err == nil {
		t.Errorf("a user with no rights got %s", out)
	}
	c.kubectl("create", "role", "crew", "--verb=list", "--resource=ships")
	c.kubectl("create", "rolebinding", "crew", "--role=crew", "--user=ann")
	prints("ann", "get", "ships", "--as=ann", captain)

	t.Log("its metric sizes a Deployment")
	c.kubectl("create", "deployment", "workers", "--image=app:v1", "--", "/app", "sleep")
	c.apply(`{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: workers}, spec: {
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: workers}, maxReplicas: 5,
  metrics: [{type: External, external: {metric: {name: jobs}, target: {type: AverageValue, averageValue: 10}}}]}}`)
	prints("3/3", "get", "deployment", "workers")

	t.Log("it goes on after a restart of the server")
	c.stop()
	c.start()
	prints("admin", "get", "ships", captain)
	c.kubectl("patch", "-n", "fleet", "configmap", "load", "-p", `{"data": {"jobs": "40"}}`)
	prints("4/4", "get", "deployment", "workers")

	t.Log("its own namespace can be deleted, which leaves the rest working")
	c.kubectl("delete", "namespace", "fleet", "--timeout=1m")
	prints("False (ServiceNotFound)", "get", "apiservice", "v1.fleet.example.com")
	prints("workers", "get", "all")
	c.remotely("scale", "deployment/workers", "--replicas=2")
}
