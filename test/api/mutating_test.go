package api_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/wherry-k8s/wherry/internal/server"
)

// test/parity compares the expressions, parameters and failures with upstream's. These are the cases that it cannot reach.

// mutatingPolicy stores a policy of one mutation, and binds it. An expression for a list is a JSON patch.
func (c *cluster) mutatingPolicy(name, rules, settings, expression string) {
	c.t.Helper()
	mutation := "patchType: ApplyConfiguration, applyConfiguration"
	if strings.HasPrefix(expression, "[") {
		mutation = "patchType: JSONPatch, jsonPatch"
	}
	stored := c.post(registrations+"mutatingadmissionpolicies", fmt.Sprintf(`{metadata: {name: %s},
		spec: {matchConstraints: {resourceRules: %s}, %s, mutations: [{%s: {expression: %s}}]}}`,
		name, rules, settings, mutation, strconv.Quote(expression))).want(201)
	wantText(c.t, stored.header.Get("Warning"), "!Wherry")
	c.post(registrations+"mutatingadmissionpolicybindings", fmt.Sprintf(
		"{metadata: {name: %s}, spec: {policyName: %[1]s, paramRef: {name: %[1]s, parameterNotFoundAction: Allow}}}", name)).want(201)
}

const once, again = "reinvocationPolicy: Never", "reinvocationPolicy: IfNeeded"

func TestMutatingPoliciesAndWebhooksReinvokeEachOther(t *testing.T) {
	c, rules := start(t), on("CREATE", "", "configmaps")
	note := func(letter string) string {
		return `[JSONPatch{op: "replace", path: "/data/seen", value: object.data.seen + "` + letter + `"}]`
	}
	c.mutatingPolicy("b", rules, once, note("b"))
	c.mutatingPolicy("a", rules, again, note("a"))
	c.hook(mutating, "w", "rules: "+rules+", "+again, func(r asked) answered {
		_, seen, _ := strings.Cut(string(r.Object.Raw), `"seen":"`)
		seen, _, _ = strings.Cut(seen, `"`)
		return patching(`[{"op":"replace","path":"/data/seen","value":"` + seen + `w"}]`)
	})
	c.post(configMaps, `{metadata: {name: one}, data: {seen: ""}}`).want(201, `"seen":"abwaw"`)
}

func TestMutatingPoliciesOnCustomResourcesAndSubresources(t *testing.T) {
	c := start(t).withBoats()
	c.mutatingPolicy("jib", on("*", "example.com", "boats"), once,
		`Object{spec: Object.spec{sails: [Object.spec.sails{name: "jib", area: object.spec.crew}]}}`)
	c.mutatingPolicy("stray", on("*", "example.com", "boats"), once, `[JSONPatch{op: "add", path: "/spec/stray", value: 1}]`)
	c.post(boats, boat("albion", "spec: {crew: 2, sails: [{name: main}]}")).
		want(201, `{"name":"main"}`, `{"area":2,"name":"jib"}`, "!stray")
	c.patch(boats+"/albion", mergePatch, `{"spec":{"crew":3}}`).want(200, `{"area":3,"name":"jib"}`)

	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("web", 1), create))
	c.mutatingPolicy("cap", on("UPDATE", "*", "*/scale"), once,
		`Object{spec: Object.spec{replicas: object.spec.replicas > 5 ? 5 : object.spec.replicas}}`)
	for _, path := range []string{deployments + "/web", boats + "/albion"} {
		c.patch(path+"/scale", mergePatch, `{"spec":{"replicas":9}}`).want(200, `"spec":{"replicas":5}`)
	}
	c.delete(boats + "/albion").want(200)

	c.post(defaultPods, "{metadata: {name: p}, spec: {containers: [{name: a, image: a}]}}").want(201)
	c.mutatingPolicy("place", on("CREATE", "", "pods/binding"), once, `[JSONPatch{op: "replace", path: "/target/name", value: "there"}]`)
	c.post(defaultPods+"/p/binding", "{metadata: {name: p}, target: {name: here}}").want(201)
	c.get(defaultPods+"/p").want(200, `"nodeName":"there"`)
}

func TestAMutatingPolicyCannotMoveAnObject(t *testing.T) {
	c := start(t)
	c.post(configMaps, "metadata: {name: one}").want(201)
	c.mutatingPolicy("move", on("*", "", "configmaps"), once, `Object{metadata: Object.metadata{namespace: "kube-system"}}`)
	c.post(configMaps, "metadata: {name: two}")
	c.patch(configMaps+"/one", mergePatch, `{"data":{"a":"b"}}`)
	c.get("/api/v1/namespaces/kube-system/configmaps").want(200, `!"one"`, `!"two"`)
	c.get(configMaps).want(200, "!kube-system")
}

func TestAControllerResumesWhenAMutatingPolicysParameterChanges(t *testing.T) {
	c := startFull(t)
	c.post(configMaps, "{metadata: {name: account}, data: {name: missing}}").want(201)
	c.mutatingPolicy("account", on("CREATE", "", "pods"), once+", paramKind: {apiVersion: v1, kind: ConfigMap}",
		`Object{spec: Object.spec{serviceAccountName: params.data.name}}`)
	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("web", 1), create))
	eventually(t, "the pod is refused", func() bool { return strings.Contains(c.get(deployments+"/web").body, "FailedCreate") })
	c.patch(configMaps+"/account", mergePatch, `{"data":{"name":"default"}}`).want(200)
	eventually(t, "the pod runs", func() bool { return strings.Contains(c.get(deployments+"/web").body, `"availableReplicas":1`) })
}

func TestServerStartsUnderAFailingMutatingPolicy(t *testing.T) {
	cfg := server.Config{DataDir: t.TempDir()}
	c := startWith(t, cfg)
	c.mutatingPolicy("broken", on("*", "*", "*/*"), once, `[JSONPatch{op: "remove", path: "/missing"}]`)
	must(t, c.server.Close())
	c = startWith(t, cfg)
	c.post(configMaps, "metadata: {name: a}").want(403, "policy 'broken' with binding 'broken' denied request")
	c.delete(registrations + "mutatingadmissionpolicies/broken").want(200)
	c.post(configMaps, "metadata: {name: a}").want(201)
}
