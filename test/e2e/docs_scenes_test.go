//go:build linux

package e2e

import (
	"context"
	"fmt"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

// A scene supplies what a page takes for granted, does what its prose says, and
// checks what it promises. Blocks that it leaves are run after it.
var scenes = map[string]func(*page){
	"README.md":          readmeScene,
	"docs/backup.md":     backupScene,
	"docs/running.md":    runningScene,
	"docs/commands.md":   commandsScene,
	"docs/compose.md":    composeScene,
	"docs/https.md":      httpsScene,
	"docs/images.md":     imagesScene,
	"docs/operations.md": operationsScene,
	"docs/production.md": productionScene,
	"docs/security.md":   securityScene,
	"docs/sleep.md":      sleepScene,
	"docs/workloads.md":  workloadsScene,
}

func (p *page) do(line string) string { p.t.Helper(); return p.must(p.enter(line)) }

func (p *page) imageArchive(file, name string) {
	image := imagefile.Image{Name: name, Config: v1.Config{Entrypoint: []string{"/app"}}}
	p.must("", imagefile.Create(p.checkout+"/"+file, imagefile.Files{"/app": program(p.t, "app")}, image))
}

func readmeScene(p *page) {
	p.imageArchive("nginx.tar", "nginx:1.28-alpine") // so that nothing is pulled
	p.do("wherry image load nginx.tar")
	p.loadUnprivilegedNginx()
	p.do(`cp --remove-destination ~/bin/wherry bin/wherry`) // which saves make a link
	p.follow("examples/hello.yaml")
	p.kubectl("wait", "deployment/hello", "--for=jsonpath={.status.replicas}=4", "--timeout=1m")
}

func (p *page) loadUnprivilegedNginx() {
	p.imageArchive("unprivileged.tar", "nginxinc/nginx-unprivileged:1.28-alpine")
	p.do("wherry image load unprivileged.tar")
}

func composeScene(p *page) {
	p.start()
	p.loadUnprivilegedNginx()
	expectOutput(p.t, p.follow("wherry deploy"), "deployment/web is ready")
	expectOutput(p.t, p.follow("--dry-run"), "kind: Ingress")
}

func runningScene(p *page) {
	const url, host = "http://127.0.0.1", "notes.localhost"
	p.follow("wherry up")
	p.follow("kubectl get nodes")
	p.follow("image load")
	p.follow("kubectl apply")
	awaitAnswer(p.t, url, host, "v1 from web-")
	p.follow("buy rope")

	ctx, enough := context.WithCancel(p.t.Context())
	defer enough()
	answers := p.home + "/answers"
	requests := p.shell(ctx, "exec >"+answers+" 2>&1\n"+p.next("for i in").text)
	p.must("", requests.Start())
	eventually(p.t, func() error { return lacks(readText(answers), "v1 from web-") })
	p.follow("web=notes:v2")
	p.awaitRollout("web")
	enough()
	_ = requests.Wait() // it is cut short
	expectOutput(p.t, strings.TrimSpace(readText(answers)), `^(v[12] from web-\S+\n?)+$`)
	awaitAnswer(p.t, url, host, "v2 from web-")

	p.follow("store=notes:v2")
	awaitAnswer(p.t, url, host, "\n- buy rope\n")
	p.foreground("sudo wherry up")
	awaitAnswer(p.t, url, host, "\n- buy rope\n")
	p.follow("kubectl delete")
	p.stop()
	expectOutput(p.t, p.follow("wherry reset"), "Removed the cluster")
}

func lacks(text, phrase string) error {
	if !strings.Contains(text, phrase) {
		return fmt.Errorf("no %q in %q", phrase, text)
	}
	return nil
}

// workload returns the manifest of a Deployment or ReplicaSet, whose container has further fields.
func workload(kind, name string, replicas int, container string) string {
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: %s, metadata: {name: %s}, spec: {replicas: %d, selector: {matchLabels: {app: %[2]s}},
  template: {metadata: {labels: {app: %[2]s}}, spec: {containers: [{name: web, %[4]s}]}}}}`, kind, name, replicas, container)
}

func commandsScene(p *page) {
	p.simulate()
	release := func() {
		p.write("web.yaml", strings.Replace(workload("Deployment", "web", 2, `image: "web:v1"`),
			"{name: web}", "{name: web, annotations: {kubernetes.io/change-cause: first release}}", 1))
		p.do("wherry deploy -f web.yaml --settle 0s")
	}
	release()
	p.do("kubectl create quota room --hard pods=2")
	p.write("web.yaml", workload("Deployment", "web", 2, `image: "web:v2"`))
	p.follow("wherry deploy")

	p.do("kubectl delete quota room && wherry stop deployment/web")
	release()
	p.write("web.yaml", workload("Deployment", "web", 2, `image: "web:v2", resources: {requests: {cpu: 100}}`))
	p.do("! wherry deploy -f web.yaml --no-rollback --timeout 3s")
	p.await("wherry why")
	p.do("kubectl set image deployment/web web=web:v3")
	p.await("wherry history")

	p.write("a.yaml", workload("ReplicaSet", "a", 2, `image: "web:v1"`))
	p.write("b.yaml", workload("ReplicaSet", "b", 7, `image: "web:v2"`))
	p.do("wherry deploy -f a.yaml --settle 0s")
	p.follow("wherry rolling-update")

	p.do("kubectl create namespace staging && kubectl create namespace production && kubectl -n staging create configmap settings")
	p.follow("wherry export")
	p.kubectl("get", "-n", "production", "configmap/settings")
}

func httpsScene(p *page) {
	p.start()
	p.loadApp()
	p.serveOn(p.field("nodes", ".items[0].metadata.name"), "web")
	p.kubectl("expose", "pod", "web", "--port=80", "--target-port=8080")
	p.follow("web.localhost")
	eventually(p.t, func() error { _, err := p.try("get", "secret", "web.localhost-tls"); return err })
	p.follow("ca.crt")
	p.await("curl")
	p.follow("app.example.com")
	p.await("wherry why")
}

func imagesScene(p *page) {
	p.start()
	p.imageArchive("saved.tar", "web:v2")
	p.imageArchive("web-oci.tar", "built:latest")
	p.standIn("docker", `case "$*" in save*web:v2) cat saved.tar ;; esac`)
	p.follow("image push")
	p.stop()
	expectOutput(p.t, p.follow("docker save"), `web:v2 .* pushed`, `web:v3 .* loaded`, `Removed web:v3`)
}

func securityScene(p *page) {
	p.simulate()
	p.imageArchive("saved.tar", "web:4f2a")
	p.standIn("docker", `case "$*" in save*web:4f2a) cat saved.tar ;; esac`)
	p.write("web.yaml", workload("Deployment", "web", 1, `image: "web:dev"`))
	p.do("COMMIT=4f2a")
	expectOutput(p.t, p.follow("wherry kubeconfig ci"), `edit in shop, image-pusher in the whole cluster`)
	p.follow("wherry deploy")
	expectOutput(p.t, p.kubectl("get", "deployment/web", "-n", "shop", "-o", "wide"), `1/1 .* web:4f2a`)
	p.follow("revoke")
	p.do("! kubectl get pods")
}

func operationsScene(p *page) {
	p.simulate()
	p.follow("kubectl get networkpolicies")
	p.kubectl("create", "configmap", "kept")
	p.follow("wherry backup")
	p.kubectl("delete", "configmap", "kept")
	p.stop()
	p.follow("wherry restore")
	p.start()
	p.kubectl("get", "configmap", "kept")
}

func workloadsScene(p *page) {
	p.start()
	p.apply(workload("Deployment", "web", 1, `image: "web:typo", imagePullPolicy: Never`))
	p.await("kubectl get deployment")
}

func sleepScene(p *page) {
	p.start()
	p.imageArchive("wiki.tar", "wiki:v1")
	p.do("wherry image load wiki.tar")
	p.apply(strings.Replace(p.blocks("yaml")[0].text, "10m", "100ms", 1))
	p.await("kubectl get pods")
}
