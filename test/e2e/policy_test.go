//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
)

// applyFromTheManual applies one of the policies that the manual shows.
func (s *space) applyFromTheManual(name string) {
	s.Helper()
	for _, b := range blocksOf(manual()["docs/network-policy.md"]) {
		if strings.Contains(b.text, "metadata: {name: "+name+"}") {
			s.apply(b.text)
			return
		}
	}
	s.Fatalf("the manual has no policy %s", name)
}

// A way is one way to reach a pod. It says whether that works.
type way func() bool

// expectWays waits until just the named ways work. A denial takes a timeout, so they are tried together.
func expectWays(t *testing.T, ways map[string]way, open ...string) {
	t.Helper()
	eventually(t, func() (err error) {
		results := make(chan error)
		for name, try := range ways {
			go func() {
				if works := try(); works != slices.Contains(open, name) {
					results <- fmt.Errorf("%s: works is %t", name, works)
					return
				}
				results <- nil
			}()
		}
		for range ways {
			err = errors.Join(err, <-results)
		}
		return err
	})
}

func connects(address string) bool {
	c, err := net.DialTimeout("tcp", address, time.Second)
	if err == nil {
		_ = c.Close()
	}
	return err == nil
}

// TestNetworkPolicy guards a pod of a joined node.
func TestNetworkPolicy(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	own := c.field("nodes", ".items[0].metadata.name")
	w, outsider := c.join(l, "worker"), l.add("outsider")
	s := newSpace(t, c, "shop")
	run := func(name, node string) string {
		s.create(name, `{nodeName: `+node+`, containers: [{image: "app:v1", readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]}`)
		return s.await(name, "Running ready").Status.PodIP + ":8080"
	}
	web, other, db := run("web", own), run("other", own), run("db", w.name)
	host := s.publish("db")
	s.kubectl("create", "service", "nodeport", "port", "--tcp=80:8080", "--node-port=30080")
	s.kubectl("set", "selector", "service/port", "app=db")

	// The tests' own machine may always reach the pods of its node.
	fromPod := func(pod, address string) way {
		return func() bool { return s.get("http://"+pod+"/dial?"+address, "") == "connected" }
	}
	from := func(m *machine, address string) way {
		return func() (works bool) {
			_ = m.within(func() error { works = connects(address); return nil })
			return works
		}
	}
	byEdge := func(node string) way {
		return func() bool {
			req, _ := http.NewRequest(http.MethodGet, "http://"+node, nil)
			req.Host, req.Close = host, true
			resp, err := (&http.Client{Timeout: time.Second}).Do(req)
			return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
		}
	}
	ways := map[string]way{
		"web": fromPod(web, db), "web by name": fromPod(web, "db:80"),
		"other": fromPod(other, db), "other by name": fromPod(other, "db:80"),
		"own node": from(w.machine, db), "other node": func() bool { return connects(db) },
		"own edge": byEdge(w.address), "other edge": byEdge(l.address(1)),
		"own node port": from(outsider, w.address+":30080"), "other node port": from(outsider, l.address(1)+":30080"),
	}
	expectWays(t, ways, slices.Collect(maps.Keys(ways))...)

	t.Log("a policy leaves the chosen pods and the node itself")
	s.applyFromTheManual("db")
	open := []string{"web", "web by name", "own node"}
	expectWays(t, ways, open...)
	for _, target := range []string{"pods/db:8080", "services/db:80"} {
		s.same(s.kubectl("get", "--raw", "/api/v1/namespaces/shop/"+target+"/proxy/"), "v1 db")
	}

	t.Log("admitting the edge admits nothing else of the nodes")
	s.applyFromTheManual("from-the-edge")
	open = append(open, "own edge", "other edge")
	expectWays(t, ways, open...)

	t.Log("a block admits a client by the node port that keeps its address")
	s.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: outsider},
  spec: {podSelector: {}, ingress: [{from: [{ipBlock: {cidr: ` + outsider.address + `/32}}]}]}}`)
	open = append(open, "own node port")
	expectWays(t, ways, open...)

	t.Log("the rules outlast the server, and the joined node starts again without one")
	c.kill()
	w.kill()
	expectWays(t, ways, open...)
	w.start()
	w.awaitLog("no server for now")
	w.check(w.within(func() error { // The node puts this back only if it has the rules.
		conn := &nftables.Conn{}
		conn.FlushRuleset()
		return conn.Flush()
	}))
	expectWays(t, ways, open...)
	c.start()

	t.Log("a new pod has DNS, and from its first packet nothing else")
	s.applyFromTheManual("only-dns")
	for i, node := range []string{own, w.name} {
		spec := fmt.Sprintf("nodeName: %s\ncontainers: [{image: 'app:v1', args: [dial, '%s:6443']}]", node, l.address(1))
		s.contains(s.output(fmt.Sprint("new", i), spec), "i/o timeout")
	}
	s.same(s.get("http://"+web+"/lookup?db", ""), s.kubectl("get", "service/db", "-o", "jsonpath={.spec.clusterIP}"))
	api := map[string]way{"api": fromPod(web, "kubernetes.default:443"), "db": ways["web"]}
	expectWays(t, api)
	s.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: api},
  spec: {podSelector: {}, policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: ` + l.address(1) + `/32}}], ports: [{port: 6443}]}]}}`)
	expectWays(t, api, "api")

	s.kubectl("delete", "networkpolicies", "--all")
	expectWays(t, ways, slices.Collect(maps.Keys(ways))...)
}
