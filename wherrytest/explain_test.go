package wherrytest_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/wherrytest"
)

// failures are tests that must fail. Each runs in a process of its own, whose output has to match some patterns.
var failures = map[string]struct {
	test func(*testing.T)
	want []string
}{
	"explained": {func(t *testing.T) {
		boat := manifest(t, `{apiVersion: example.com/v1, kind: Boat, metadata: {name: ark},
  status: {conditions: [{type: Ready, status: "False", reason: Leaking, message: "water \e[2J"}]}}`)
		c := wherrytest.New(t, web, wherrytest.Manifests("testdata/crd"), boat, wherrytest.Image("web:1", wherrytest.FailToPull()),
			wherrytest.Patience(10*time.Millisecond))
		c.ClientConfig(wherrytest.Hostile(42))
		maps := client(c).CoreV1().ConfigMaps("default")
		for range 2 {
			_, _ = maps.Create(t.Context(), configMap("Not_A_Name"), metav1.CreateOptions{})
		}
		ok(maps.Create(t.Context(), configMap("tug"), metav1.CreateOptions{}))
		for i := range 100 {
			ok(maps.Patch(t.Context(), "tug", types.MergePatchType, fmt.Appendf(nil, `{"data":{"at":"%d"}}`, i), metav1.PatchOptions{}))
		}
		c.Eventually(func() error { return errors.New("the boat has 0 of 2 oars") })
	}, []string{
		`kustomization.yaml: only its resources are applied, without patches\.`,
		`explain_test.go:\d+: wherrytest: still, after 10ms: the boat has 0 of 2 oars`,
		`Not ready:\s+deployment/web in default\s+cause: image "web:1" cannot be pulled`, `boat/ark in default\s+cause: .*water \\x1b\[2J`,
		`Warnings, the latest last:\s+pod/web-`, `create configmaps default, by wherrytest.test: .*"Not_A_Name" is invalid.* \(2 times\)`,
		`configmaps default/tug was written \d+ times in \S+ by wherrytest.test, changing data.at\n`, `from the seed 42`,
		`stays up for 1ms, or until Ctrl-C:\s+export KUBECONFIG=`,
	}},
	"unmet fault": {func(t *testing.T) { wherrytest.New(t).Inject(wherrytest.Timeout, "create", "secret") },
		[]string{"no call met the fault timeout at create secret"}},
	"wrong verb": {func(t *testing.T) { wherrytest.New(t).Inject(wherrytest.Conflict, "get", "secrets") },
		[]string{`the fault conflict cannot be aimed at "get": use update, patch, delete`}},
	"wrong node": {func(t *testing.T) { wherrytest.New(t).StopNode("node-2") }, []string{`there is no simulated node "node-2"`}},
	"wrong container": {func(t *testing.T) { wherrytest.New(t, manifest(t, podWith(""))).Crash("default", "slow", "db") },
		[]string{`pod slow has no container "db"`}},
	"wrong account": {func(t *testing.T) { wherrytest.New(t).ClientConfig(wherrytest.ServiceAccount("default", "operator")) },
		[]string{`has no ServiceAccount "operator"`}},
	"webhook elsewhere": {func(t *testing.T) { wherrytest.New(t, wherrytest.Webhook("default", "hook", "https://hook.invalid")) },
		[]string{`must have a URL on loopback`}},
}

func TestAFailureIsExplained(t *testing.T) {
	const variable = "WHERRYTEST_FAILURE"
	if name := os.Getenv(variable); name != "" {
		failures[name].test(t)
		return
	}
	for name, failure := range failures {
		test := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		test.Env = append(os.Environ(), variable+"="+name, "WHERRY_KEEP=1ms")
		output, err := test.CombinedOutput()
		t.Logf("%s: %s", name, output)
		for _, pattern := range failure.want {
			if err == nil || !regexp.MustCompile(pattern).Match(output) {
				t.Errorf("%s: %v, and no %q in that", name, err, pattern)
			}
		}
	}
}
