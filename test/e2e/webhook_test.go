//go:build linux

package e2e

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"k8s.io/client-go/util/cert"
)

func TestWebhookInAPodIsReachedThroughItsService(t *testing.T) {
	t.Run("on the server's node", func(t *testing.T) { callsGuard(t, startCluster(t)) })
	t.Run("by a server with no containers", func(t *testing.T) {
		l := newLAN(t)
		c := newCluster(t, "--runtime", "none", "--listen", l.address(1)+":6443")
		c.start()
		c.join(l, "worker")
		callsGuard(t, c)
	})
	t.Run("while its agent is down", func(t *testing.T) {
		l := newLAN(t)
		c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
		c.kubectl("cordon", c.field("nodes", ".items[0].metadata.name"))
		w := c.join(l, "worker")
		callsGuard(t, c)
		w.kill()
		eventually(t, func() error { return c.guardSays("refused at") })
	})
}

// guardSays checks how a write that the webhook matches is refused.
func (c *cluster) guardSays(want string) error {
	if out, err := c.try("create", "secret", "generic", "a"); err == nil || !strings.Contains(out+err.Error(), want) {
		return fmt.Errorf("got %q and %v, want %q", out, err, want) //nolint:errorlint // it may be nil
	}
	return nil
}

func callsGuard(t *testing.T, c *cluster) {
	certificate, key, err := cert.GenerateSelfSignedCertKey("guard.default.svc", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	c.apply(fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: guard}
spec: {selector: {app: guard}, ports: [{name: https, port: 443, targetPort: 8443}]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: guard}
webhooks:
- name: guard.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {caBundle: %s, service: {namespace: default, name: guard, path: /check}}
  rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [secrets]}]
`, base64.StdEncoding.EncodeToString(certificate)))
	eventually(t, func() error { return c.guardSays(`no endpoints available for service "guard"`) })
	c.apply(fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {name: guard, labels: {app: guard}}
spec:
  terminationGracePeriodSeconds: 1
  containers: [{name: app, image: "app:v1", imagePullPolicy: Never,
    args: [webhook], env: [{name: CERT, value: %q}, {name: KEY, value: %q}]}]
`, certificate, key))
	eventually(t, func() error { return c.guardSays("refused at guard.default.svc:443/check") })
}
