//go:build linux && upgrade

package e2e

import (
	"flag"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
	"github.com/wherry-k8s/wherry/internal/cli/demo/traffic"
)

var releasedBinary = flag.String("release", "", "the binary of the latest release")

// boatyard is what the release runs beside web. Each node gets one pod of db.
const boatyard = `
{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: oarlock}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: clerk}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: clerk},
  rules: [{apiGroups: [yard.test], resources: [boats], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: clerk},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: clerk}, subjects: [{kind: ServiceAccount, name: clerk}]}
---
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: boats.yard.test},
  spec: {group: yard.test, scope: Namespaced, names: {kind: Boat, plural: boats}, versions: [{name: v1, served: true, storage: true,
    schema: {openAPIV3Schema: {type: object, properties: {oars: {type: integer}}}}}]}}
---
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {replicas: 2, selector: {matchLabels: {app: db}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}],
  template: {metadata: {labels: {app: db}}, spec: {serviceAccountName: clerk,
    affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [
      {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}}]}},
    volumes: [{name: login, secret: {secretName: login}}],
    containers: [{name: app, image: "app:v1", args: [do, echo open for business, serve], readinessProbe: {tcpSocket: {port: 8080}},
      volumeMounts: [{name: data, mountPath: /data}, {name: login, mountPath: /login}]}]}}}}`

const skiffPath = "/apis/yard.test/v1/namespaces/default/boats/skiff"

// upgraded is a server and a joined node that begin as the release.
type upgraded struct {
	*cluster
	worker worker
	// These were made by the release.
	firstKubeconfig, token, backup, objects string
}

func TestAnUpgradeFromTheRelease(t *testing.T) {
	l := newLAN(t)
	u := startRelease(t, l)
	u.openBoatyard()

	u.during("the server's upgrade", "the server's ingress", func() {
		u.restartsNothing(func() {
			u.install(program(t, "wherry"))
			u.stop()
			u.start()
		})
	})
	u.during("a rollout with an old node", "", func() {
		u.expectBoatyard()
		u.rollOut("app:v2")
		u.expectNewCommands()
		u.refused("has no full backups: upgrade it", "backup", "--full", u.home+"/full")
		u.pushOnAnOldLayer()
	})
	u.during("the node's upgrade", "the node's ingress", func() {
		u.restartsNothing(func() {
			u.worker.install(program(t, "wherry"))
			u.worker.stop()
			u.worker.start()
			u.worker.awaitLog("msg=ready")
			u.await("node/worker", `.metadata.annotations.wherry/enforces-network-policies`)
		})
	})
	u.during("a rollout after both", "", func() {
		u.expectBoatyard()
		u.rollOut("app:v3")
		u.expectNewCommands()
		u.expectOldCommands()
		u.runErrands("pushed:v1")
	})

	t.Log("new pods find the old volumes, and a full backup has them")
	u.kubectl("delete", "pod", "db-0", "db-1")
	u.kubectl("wait", "pod/db-0", "pod/db-1", "--for=create", "--for=condition=Ready", "--timeout=1m")
	u.expectBoatyard()
	expectOutput(t, u.client(program(t, "wherry"), "backup", "--full", u.home+"/full"), "images and 2 volumes")

	u.expectRestore(newServer(l, "restored"))
}

// install replaces the cluster's binary as the manual says to.
func (c *cluster) install(binary string) {
	c.t.Helper()
	c.installed = filepath.Join(c.home, "wherry")
	c.must(c.run("", "install", binary, c.installed))
}

func startRelease(t *testing.T, l *lan) *upgraded {
	u := &upgraded{cluster: newCluster(t, "--listen", ":6443", "--node-ip", l.address(1)), worker: worker{newCluster(t), l.add("worker")}}
	u.install(*releasedBinary)
	u.startContainers()
	u.worker.install(*releasedBinary)
	u.admit(u.worker)
	u.worker.loadApp()
	return u
}

// client runs a command that needs only the kubeconfig, and returns both of its outputs.
func (u *upgraded) client(binary string, args ...string) string {
	u.t.Helper()
	return u.must(u.run("", "sh", append([]string{"-c", `exec "$@" 2>&1`, "sh", binary}, args...)...))
}

func (u *upgraded) openBoatyard() {
	u.deployWeb()
	u.expectWebOnBothNodes()
	u.kubectl("create", "ingress", "web", "--rule=web.test/*=web:http")
	for _, address := range []string{u.worker.lan.address(1), u.worker.address} {
		awaitAnswer(u.t, "http://"+address, "web.test", "v1 ")
	}
	u.apply(boatyard)
	u.kubectl("wait", "crd/boats.yard.test", "--for=condition=Established")
	u.apply(`{apiVersion: yard.test/v1, kind: Boat, metadata: {name: skiff}, oars: 2}`)
	u.kubectl("rollout", "status", "statefulset/db", "--timeout=1m")
	for _, pod := range []string{"db-0", "db-1"} {
		u.kubectl("exec", pod, "--", "/app", "append", "/data/rows", "a row of", pod)
	}
	u.token, u.objects = u.kubectl("create", "token", "clerk"), identities(u.cluster)
	u.firstKubeconfig, u.backup = u.home+"/first-kubeconfig", u.home+"/backup"
	u.must(u.run("", "cp", u.kubeconfig, u.firstKubeconfig))
	u.wherry("backup", u.backup)
	u.expectBoatyard()
}

// identities lists the objects that last for the whole test.
func identities(c *cluster) string {
	c.t.Helper()
	return c.field("nodes,deployments,statefulsets,services,ingresses,secrets,serviceaccounts,roles,rolebindings,pvc,pv,crd,boats",
		`range .items[*]}{.kind}/{.metadata.name} {.metadata.uid} {.spec.clusterIP}{.spec.volumeName}{"\n"}{end`)
}

// expectObjects checks a server's objects, and the credentials that the release issued.
func (u *upgraded) expectObjects(c *cluster, url string) {
	u.t.Helper()
	if now := identities(c); now != u.objects {
		u.t.Errorf("the release had\n%s\nand now there are\n%s", u.objects, now)
	}
	password := c.kubectl("--kubeconfig", u.firstKubeconfig, "--server", url, "get", "secret/login",
		"-o", "go-template={{base64decode .data.password}}")
	expectOutput(u.t, password, "^oarlock$")
	asClerk := []string{"--kubeconfig", os.DevNull, "--server", url, "--insecure-skip-tls-verify", "--token", u.token, "get", "--raw"}
	expectOutput(u.t, c.kubectl(append(asClerk, skiffPath)...), `"oars":2`)
	if _, err := c.try(append(asClerk, "/api/v1/secrets")...); err == nil || !strings.Contains(err.Error(), "default:clerk") {
		u.t.Errorf("the token should be the clerk's, who may not list Secrets: %v", err)
	}
}

// expectBoatyard checks the objects, and on each node a pod's log, volumes, token, DNS and metrics.
func (u *upgraded) expectBoatyard() {
	u.t.Helper()
	u.expectObjects(u.cluster, "https://127.0.0.1:6443")
	for _, pod := range []string{"db-0", "db-1"} {
		expectOutput(u.t, u.kubectl("logs", pod), "^open for business$")
		expectOutput(u.t, u.kubectl("exec", pod, "--", "/app", "cat", "/data/rows", "/login/password"), "^a row of "+pod+"\noarlock$")
		url := "http://" + u.field("pod/"+pod, ".status.podIP") + ":8080"
		awaitAnswer(u.t, url+"/api?https://kubernetes.default.svc"+skiffPath, "", `"oars":2`)
		eventually(u.t, func() error { _, err := u.try("top", "pod", pod); return err })
	}
}

func (u *upgraded) rollOut(image string) {
	u.t.Helper()
	u.rollTo("web", image)()
	u.expectWebOnBothNodes()
}

func (u *upgraded) expectWebOnBothNodes() {
	u.t.Helper()
	nodes := strings.Fields(u.field("pods", `.items[?(@.metadata.labels.app=="web")].spec.nodeName`))
	if len(slices.Compact(slices.Sorted(slices.Values(nodes)))) != 2 {
		u.t.Fatalf("web is on %v", nodes)
	}
}

// restartsNothing asks both the API and each process when that began, before a step and after it.
func (u *upgraded) restartsNothing(step func()) {
	u.t.Helper()
	runs := func() (text string) {
		for line := range strings.Lines(u.field("pods", `range .items[*]}{.status.podIP} {.metadata.name} `+
			`{.status.containerStatuses[0]['ready', 'restartCount', 'containerID', 'state']}{"\n"}{end`)) {
			birth := u.must(request(http.MethodGet, "http://"+strings.Fields(line)[0]+":8080/birth", "", ""))
			text += fmt.Sprintln(strings.TrimSpace(line), birth)
		}
		return text
	}
	before := runs()
	step()
	u.runErrands("app:v1") // so that every agent is known to be at work again
	if after := runs(); after != before {
		u.t.Errorf("the containers were\n%s\nand are\n%s", before, after)
	}
}

// runErrands runs a pod to its end on each node.
func (u *upgraded) runErrands(image string) {
	u.t.Helper()
	for node := range strings.FieldsSeq(u.field("nodes", ".items[*].metadata.name")) {
		u.kubectl("run", "errand", "--image", image, "--restart=Never", `--overrides={"spec": {"nodeName": "`+node+`"}}`, "--", "exit", "7")
		u.kubectl("wait", "pod/errand", "--for=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}=7", "--timeout=1m")
		u.kubectl("delete", "pod/errand")
	}
}

// pushOnAnOldLayer pushes an image whose layer the release has unpacked, and containers are using.
func (u *upgraded) pushOnAnOldLayer() {
	u.t.Helper()
	file, image := u.home+"/pushed.tar", imagefile.Image{Name: "pushed:v1", Config: v1.Config{Entrypoint: []string{"/app"}}}
	u.must("", imagefile.Create(file, imagefile.Files{"/app": program(u.t, "app")}, image))
	expectOutput(u.t, u.client(program(u.t, "wherry"), "image", "push", file), "Pushed", "takes no pushed images: upgrade it")
}

// expectNewCommands runs those that ask the nodes for things of which the release knew nothing.
func (u *upgraded) expectNewCommands() {
	u.t.Helper()
	wherry := program(u.t, "wherry")
	expectOutput(u.t, u.client(wherry, "logs", "statefulset/db"), "db-0.*open for business", "db-1.*open for business")
	expectOutput(u.t, u.client(wherry, "status"), "worker", "web")
}

// expectOldCommands runs the release's binary as a client, as a laptop that was not upgraded would.
func (u *upgraded) expectOldCommands() {
	u.t.Helper()
	old := func(want string, args ...string) {
		u.t.Helper()
		expectOutput(u.t, u.client(*releasedBinary, args...), want)
	}
	old("web", "deploy", "-f", textFile(u.t, strings.Replace(web, "app:v1", "app:v4", 1)))
	old(`(?s)app:v1.*app:v4`, "history", "deployment/web")
	old("web", "rollback", "deployment/web")
	old("web", "scale", "deployment/web", "--replicas", "3")
	old("web", "why", "deployment/web")
	old("image: app:v3\n", "export", "deployment/web")
	u.awaitRollout("web")
	expectOutput(u.t, u.field("deployment/web", ".status.readyReplicas"), "^3$")

	u.kubectl("create", "deployment", "spare", "--image=app:v1")
	old("spare", "stop", "deployment/spare")
	expectOutput(u.t, u.kubectl("get", "deployments", "-o", "name"), "^deployment.apps/web$")
	u.client(*releasedBinary, "backup", u.home+"/second-backup", "--data-dir", u.dataDir)
	expectOutput(u.t, newCluster(u.t).wherry("restore", u.home+"/second-backup"), "Restored")
	old("wherry join https://", "token", "--data-dir", u.dataDir)
	old("app:v4", "image", "list", "--data-dir", u.dataDir)
}

// expectRestore gives the release's backup to this tree's binary, on a new machine.
func (u *upgraded) expectRestore(r replica) {
	u.t.Log("the release's backup is restored")
	r.does("Restored", "restore", u.backup)
	r.loadApp()
	r.start()
	u.expectObjects(r.cluster, "https://"+r.address+":6443")
	expectOutput(u.t, r.field("deployment/web", ".spec.template.spec.containers[0].image"), "^app:v1$")
	awaitAnswer(u.t, "http://"+r.address, "web.test", "v1 web-")
}

// during runs a step while requests come to web by every way in. Only the way named by paused may lose
// some: the release's proxy is a part of its server or its agent, and so stops with that.
func (u *upgraded) during(what, paused string, step func()) {
	t, server, node := u.t, "http://"+u.worker.lan.address(1), "http://"+u.worker.address
	t.Helper()
	t.Log(what)
	streams := map[string]*traffic.Stream{}
	for name, cfg := range map[string]traffic.Config{
		"the cluster IP":         {URL: "http://" + u.field("service/web", ".spec.clusterIP")},
		"the server's node port": {URL: server + ":30080"},
		"the node's node port":   {URL: node + ":30080"},
		"the server's ingress":   {URL: server, Host: "web.test", KeepAlive: true},
		"the node's ingress":     {URL: node, Host: "web.test", KeepAlive: true},
	} {
		cfg.PerSecond = 50
		streams[name] = traffic.Start(t.Context(), cfg)
		defer streams[name].Stop()
	}
	awaitAnswers := func() {
		for name, stream := range streams {
			from := stream.Tally()
			eventually(t, func() error {
				if now := stream.Tally(); now.Sent-now.Lost < from.Sent-from.Lost+10 {
					return fmt.Errorf("%s does not answer: %+v", name, now)
				}
				return nil
			})
		}
	}
	awaitAnswers()
	step()
	awaitAnswers()
	for _, name := range slices.Sorted(maps.Keys(streams)) {
		tally := streams[name].Stop()
		t.Logf("  %s lost %d of %d requests; answers: %v", name, tally.Lost, tally.Sent, tally.Answers)
		if tally.Lost > 0 && name != paused {
			t.Errorf("%s must lose none:\n%s", name, strings.Join(tally.Reasons, "\n"))
		}
	}
}
