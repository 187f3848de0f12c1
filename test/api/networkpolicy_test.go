package api_test

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/store"
)

const networkPolicies = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies"

func TestAJoinedNodeIsFedItsShareOfThePolicies(t *testing.T) {
	t.Parallel()
	c, j := withTenants(t)
	mirror := <-j.mirror
	records := func() (n int) {
		for range kinds.PolicyShares.List(mirror.Durable(), "") {
			n++
		}
		return n
	}
	awaitShare := func() (share *policy.Share) {
		t.Helper()
		eventually(t, "the node has its share", func() bool {
			share, _ = policy.Read(mirror.Durable(), "far")
			return reflect.DeepEqual(share.Records(), policy.Compile(c.server.Store.Durable(), "far").Records())
		})
		return share
	}
	c.post(networkPolicies, `{metadata: {name: peers}, spec: {ingress: [{from: [{podSelector: {}}]}]}}`).want(201)
	theirs := kinds.Pods.Get(c.server.Store.Durable(), ns, "theirs")
	wantText(t, fmt.Sprint(awaitShare()), theirs.Status.PodIP, "!theirs", "!"+string(theirs.UID))

	t.Log("a share that is too large for one transaction comes whole, and before the pod that needs it")
	blocks := make([]string, 8000)
	for i := range blocks {
		blocks[i] = fmt.Sprintf(`{"ipBlock": {"cidr": "198.18.%d.%d/32"}}`, i/100, i%100*2)
	}
	for i := range 5 {
		c.postJSON(networkPolicies, fmt.Sprintf(`{"metadata": {"name": "p%d"}, "spec": {"ingress": [{"from": [%s]}]}}`,
			i, strings.Join(blocks, ","))).want(201)
	}
	watcher := mirror.Watch(mirror.Durable().Revision(), kinds.Pods.Resource())
	defer watcher.Close()
	c.post(core+"pods", `{metadata: {name: late}, spec: {nodeName: far, containers: [{name: app, image: app}]}}`).want(201)
	var state *store.Snapshot
	for state == nil || kinds.Pods.Get(state, ns, "late") == nil {
		<-watcher.Ready()
		state, _, _ = watcher.Poll()
	}
	if got := ok(policy.Read(state, "far")).Pods[kinds.Pods.Get(state, ns, "late").UID].Ingress; len(got) != 6 || records() < 7 {
		t.Errorf("the pod came with the policies %v, in %d records", got, records())
	}

	t.Log("what is deleted while the node is away goes too")
	j.stop()
	c.do("DELETE", networkPolicies, "", "").want(200)
	if mirror = <-j.join().mirror; awaitShare() != nil || records() > 0 {
		t.Errorf("with no policy the node has %d records", records())
	}
}

func TestAStartingPodWaitsForOtherNodesToHaveTheirShare(t *testing.T) {
	t.Parallel()
	c, j := withTenants(t)
	other, shares := c.joiner("other"), make(chan *policy.Share, 1)
	other.edit = func(env runtime.Environment, nodes *runtime.Nodes) {
		nodes.Release = func(context.Context, *corev1.Pod) { shares <- ok(policy.Read(env.Store.Durable(), "other")) }
	}
	other.join()
	c.post(networkPolicies, `{metadata: {name: closed}}`).want(201)
	mine := kinds.Pods.Get(c.server.Store.Durable(), ns, "mine")
	c.asNode(j).postJSON(nodeapi.DrainPath, fmt.Sprintf(`{"namespace": "default", "name": "mine", "uid": %q}`, mine.UID)).want(200)
	if len(shares) == 0 || <-shares == nil {
		t.Error("the answer came before the other node had its share")
	}
}

func TestWhatAPolicyDoesNotDoIsTold(t *testing.T) {
	t.Parallel()
	c := startFull(t)
	warnings := func(name, spec string) string {
		t.Helper()
		return strings.Join(c.post(networkPolicies, `{metadata: {name: `+name+`}, spec: `+spec+`}`).want(201).header["Warning"], "\n")
	}
	awaitEvent := func(phrases ...string) {
		t.Helper()
		eventually(t, "there is an event", func() bool { return strings.Contains(c.get(core+"events").body, phrases[0]) })
		c.get(core+"events").want(200, phrases...)
	}
	// The agent describes a node that runs containers, as one version or another would.
	j := c.joiner("far")
	rejoin := func(annotations map[string]string) {
		j.edit = func(_ runtime.Environment, nodes *runtime.Nodes) { nodes.Objects[0].Annotations = annotations }
		j.join().stop()
	}
	rejoin(map[string]string{names.VolumeRoot: "/volumes", names.EnforcesPolicies: "true"})
	if got := warnings("closed", `{}`); got != "" {
		t.Errorf("a plain policy drew %s", got)
	}
	wantText(t, warnings("large", `{ingress: [{ports: [`+strings.Repeat("{port: 80},", 1000)+`]}]}`), "more than 1000", "allows nothing")
	c.do("DELETE", networkPolicies+"/large", "", "").want(200)

	c.post(core+"pods", `{metadata: {name: host}, spec: {hostNetwork: true, containers: [{name: app, image: app}]}}`).want(201)
	wantText(t, warnings("host", `{}`), "on the host's network")
	rejoin(map[string]string{names.VolumeRoot: "/volumes"})
	wantText(t, warnings("old", `{podSelector: {matchLabels: {app: none}}}`), "Node far runs a version", "!node-1", "!host's network")

	for _, app := range []string{"shut", "open"} {
		named := strings.NewReplacer("APP", app).Replace
		c.post(core+"pods", named(`{metadata: {name: APP, labels: {app: APP}}, spec: {containers: [{name: app, image: app}]}}`)).want(201)
		c.post(core+"services", named(`{metadata: {name: APP}, spec: {selector: {app: APP}, ports: [{port: 80}]}}`)).want(201)
	}
	warnings("edge", `{podSelector: {matchLabels: {app: open}},
		ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: wherry-edge}}}]}]}`)
	for _, app := range []string{"open", "shut"} {
		c.post("/apis/networking.k8s.io/v1/namespaces/default/ingresses",
			`{metadata: {name: `+app+`}, spec: {defaultBackend: {service: {name: `+app+`, port: {number: 80}}}}}`).want(201)
	}
	awaitEvent("from pods of Service shut", "BackendIsolated", "!Service open")
	awaitEvent("Node far runs a version", "PolicyNotHonoured", "on the host's network")
}
