package api_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server"
	"github.com/wherry-k8s/wherry/internal/server/backup"
)

var regenerate = flag.Bool("regenerate", false, "rewrite the files in "+format1)

const format1 = "testdata/format1/"

func TestFormat1(t *testing.T) {
	if *regenerate {
		generateFormat1(t)
	}
	var recorded map[string]*unstructured.Unstructured
	must(t, json.Unmarshal(gunzip("objects.json.gz"), &recorded))

	for name, fill := range map[string]func(file string) error{
		"a data directory": func(file string) error { return os.WriteFile(file, gunzip("store.db.gz"), 0o600) },
		"a backup": func(file string) error {
			r := ok(backup.NewReader(bytes.NewReader(ok(os.ReadFile(format1 + "backup")))))
			return failure(backup.ToDir(t.Context(), r, backup.Target{Dir: datadir.Dir(filepath.Dir(file))}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := server.Config{DataDir: t.TempDir(), Controllers: []string{"none"}, Clock: clockAt(30 * year)}
			must(t, fill(datadir.Dir(cfg.DataDir).Store()))
			c := startWith(t, cfg)
			served := c.shop()
			for key, was := range recorded {
				if served[key] == nil {
					t.Errorf("%s is lost", key)
				} else if diff := cmp.Diff(any(was.Object), onlyFieldsOf(was.Object, served[key].Object)); diff != "" {
					t.Errorf("%s has changed:\n%s", key, diff)
				}
			}
			must(t, c.server.Close())

			cfg.Controllers, cfg.Nodes = nil, simulated.Factory(2, nil)
			c = startWith(t, cfg)
			served = c.shop()
			for key, was := range recorded {
				now := served[key]
				if now == nil || now.GetUID() != was.GetUID() ||
					was.GetKind() != "EndpointSlice" && now.GetGeneration() != was.GetGeneration() {
					t.Errorf("the controllers replaced or edited %s", key)
				}
			}
			c.checkShop(cfg.DataDir)
		})
	}
}

// checkShop tries what is derived from the objects, or rests on the keys.
func (c *cluster) checkShop(dataDir string) {
	const (
		boats = "/apis/shop.example.com/v1/namespaces/shop/boats"
		core  = "/api/v1/namespaces/shop/"
		web   = "/apis/apps/v1/namespaces/shop/deployments/web"
	)
	must(c.t, c.reachedBy(dataDir))
	clerk := ok(c.CoreV1().Secrets("shop").Get(c.t.Context(), "clerk", get))
	if !bytes.Equal(clerk.Data["ca.crt"], c.config.CAData) {
		c.t.Error("the certificate authority has changed")
	}
	c.withToken(string(clerk.Data["token"])).get(boats+"/skiff").want(200, "9007199254740993")
	c.post(boats, "{apiVersion: shop.example.com/v1, kind: Boat, metadata: {name: b}, spec: {oars: 3}}").want(422, "oars come in pairs")
	c.post(boats, "{apiVersion: shop.example.com/v1, kind: Boat, metadata: {name: b}}").want(403, "exceeded quota")
	c.post(core+"services", "{metadata: {name: b}, spec: {type: NodePort, ports: [{port: 80, nodePort: 30080}]}}").
		want(422, "already allocated")
	c.post(core+"configmaps", "metadata: {name: banned}").want(422, "that name is banned")
	c.extend(fleet).awaitAvailable() // which takes a key that this format lacks
	c.get(ships).want(200, "front-proxy-client")

	c.get(web).want(200, `"availableReplicas":2`, `"deployment.kubernetes.io/revision":"2"`)
	c.patch(web, strategicPatch, `{"spec":{"template":{"spec":{"containers":[{"name":"web","image":"web:v1"}]}}}}`).want(200)
	c.pass(time.Minute)
	// The first set was recognised.
	c.get("/apis/apps/v1/namespaces/shop/replicasets").want(200, `"deployment.kubernetes.io/revision-history":"1"`)
}

// shop returns the objects in the namespace shop, and those outside any that are named for it.
func (c *cluster) shop() map[string]*unstructured.Unstructured {
	client, objects := dynamic.NewForConfigOrDie(c.config), map[string]*unstructured.Unstructured{}
	for _, group := range ok(c.Discovery().ServerPreferredResources()) {
		for _, r := range group.APIResources {
			if !slices.Contains(r.Verbs, "watch") || r.Name == "events" {
				continue
			}
			resource := ok(schema.ParseGroupVersion(group.GroupVersion)).WithResource(r.Name)
			for _, o := range ok(client.Resource(resource).List(c.t.Context(), metav1.ListOptions{})).Items {
				if o.GetNamespace() == "shop" || strings.Contains(o.GetName(), "shop") || r.Name == "persistentvolumes" {
					objects[path.Join(resource.GroupResource().String(), o.GetName())] = &o
				}
			}
		}
	}
	return objects
}

// onlyFieldsOf returns now without the fields that was lacks, which a later Kubernetes may default.
func onlyFieldsOf(was, now any) any {
	switch was := was.(type) {
	case map[string]any:
		if fields, is := now.(map[string]any); is {
			kept := map[string]any{}
			for name := range was {
				kept[name] = onlyFieldsOf(was[name], fields[name])
			}
			return kept
		}
	case []any:
		if items, is := now.([]any); is && len(items) == len(was) {
			for i := range items {
				items[i] = onlyFieldsOf(was[i], items[i])
			}
		}
	}
	return now
}

func generateFormat1(t *testing.T) {
	dir := t.TempDir()
	c := startWith(t, server.Config{DataDir: dir, Nodes: simulated.Factory(2, nil)})
	kubectl := func(args ...string) error {
		cmd := exec.Command("../../bin/kubectl", append(args, "--kubeconfig", datadir.Dir(dir).Kubeconfig(), "--cache-dir", t.TempDir())...)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	}
	_ = kubectl("apply", "--server-side", "-f", format1+"shop.yaml") // kubectl does not know boats yet
	must(t, kubectl("apply", "--server-side", "-f", format1+"shop.yaml"))
	c.pass(time.Minute)
	must(t, kubectl("set", "image", "-n", "shop", "deployment/web", "web=web:v2"))
	c.pass(time.Minute)

	must(t, gzipTo("objects.json.gz", ok(json.MarshalIndent(c.shop(), "", " "))))
	must(t, os.WriteFile(format1+"backup", []byte(c.get("/"+backup.Route).want(200).body), 0o644))
	must(t, c.server.Close())
	must(t, gzipTo("store.db.gz", ok(os.ReadFile(datadir.Dir(dir).Store()))))
}

func gunzip(name string) []byte {
	return ok(io.ReadAll(ok(gzip.NewReader(bytes.NewReader(ok(os.ReadFile(format1 + name)))))))
}

func gzipTo(name string, data []byte) error {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(data) // a buffer takes everything
	_ = w.Close()
	return os.WriteFile(format1+name, packed.Bytes(), 0o644)
}
