package api_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server"
)

const (
	registrations = "/apis/admissionregistration.k8s.io/v1/"
	mutating      = registrations + "mutatingwebhookconfigurations"
	validating    = registrations + "validatingwebhookconfigurations"
	defaultPods   = "/api/v1/namespaces/default/pods"
)

type (
	asked    = *admissionv1.AdmissionRequest
	answered = admissionv1.AdmissionResponse
)

func on(operation, group, resource string) string {
	return fmt.Sprintf(`[{operations: ["%s"], apiGroups: ["%s"], apiVersions: [v1], resources: ["%s"]}]`, operation, group, resource)
}

func (c *cluster) configure(sort, name, client, settings string) answer {
	c.t.Helper()
	return c.post(sort, fmt.Sprintf(`
metadata: {name: %s}
webhooks: [{name: %[1]s.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: %s, %s}]`, name, client, settings))
}

// hook registers a webhook that runs in the test.
func (c *cluster) hook(sort, name, settings string, decide func(asked) answered) {
	c.t.Helper()
	c.configure(sort, name, serveHook(c.t, func(_ *http.Request, review *admissionv1.AdmissionReview) {
		response := decide(review.Request)
		response.UID, review.Response = review.Request.UID, &response
	}), settings).want(201)
}

func patching(patch string) answered {
	return answered{Allowed: true, Patch: []byte(patch), PatchType: new(admissionv1.PatchTypeJSONPatch)}
}

// refusing tells the client what the webhook was asked.
func refusing(r asked) answered {
	text := fmt.Sprintf("%s %s as %s (sent as %s) dry=%t by %s new=%s old=%s",
		r.Operation, r.Name, r.Kind, r.RequestKind, *r.DryRun, r.UserInfo.Username, r.Object.Raw, r.OldObject.Raw)
	return answered{Result: &metav1.Status{Code: 403, Message: strings.ReplaceAll(text, `"`, "")}, Warnings: []string{"careful"}}
}

func TestMutatingWebhooksAreReinvokedAndTheirWorkDefaulted(t *testing.T) {
	c := startFull(t)
	var mu sync.Mutex
	var calls []string
	noting := func(name, patch string) func(asked) answered {
		return func(r asked) answered {
			mu.Lock()
			defer mu.Unlock()
			calls = append(calls, fmt.Sprint(name, strings.Count(string(r.Object.Raw), `"mountPath"`), " ", r.UserInfo.Username))
			return patching(patch)
		}
	}
	rules := "rules: " + on("CREATE", "", "pods")
	c.hook(mutating, "a", rules+", reinvocationPolicy: IfNeeded",
		noting("a", `[{"op":"add","path":"/metadata/labels/seen","value":"yes"}]`))
	c.hook(mutating, "b", rules, noting("b", `[{"op":"add","path":"/spec/containers/-","value":{"name":"sidecar","image":"proxy:1"}}]`))
	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("web", 1), create))
	c.settle()

	pod := ok(c.CoreV1().Pods(ns).List(t.Context(), metav1.ListOptions{LabelSelector: "seen=yes"})).Items[0]
	sidecar := pod.Spec.Containers[1]
	if sidecar.ImagePullPolicy != "IfNotPresent" || len(sidecar.VolumeMounts) != 1 || pod.Status.Phase != "Running" {
		t.Errorf("the pod is %s, and its sidecar is %+v", pod.Status.Phase, sidecar)
	}
	mu.Lock()
	defer mu.Unlock()
	const by = " system:serviceaccount:kube-system:replicaset-controller"
	if want := []string{"a1" + by, "b1" + by, "a2" + by}; !slices.Equal(calls, want) {
		t.Errorf("got the calls %q, want %q", calls, want)
	}
}

func TestWebhooksSeeOnlyWhatTheySelect(t *testing.T) {
	c := start(t)
	c.hook(validating, "guard", "rules: "+on("*", "", "configmaps")+`,
		namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}, objectSelector: {matchLabels: {guarded: "yes"}},
		matchConditions: [{name: named,
		expression: "request.name != 'spared' && authorizer.requestResource.check('get').allowed()"}]`, refusing)
	guarded := func(name string) string { return "metadata: {name: " + name + `, labels: {guarded: "yes"}}` }
	c.post("/api/v1/namespaces/kube-system/configmaps", guarded("a")).want(201)
	c.post(configMaps, guarded("spared")).want(201)
	c.post(configMaps, "metadata: {name: a}").want(201)
	refusal := c.post(configMaps+"?dryRun=All", guarded("b")).want(403,
		`admission webhook \"guard.example.com\" denied the request: CREATE b as /v1, Kind=ConfigMap`,
		"dry=true by admin", "kind:ConfigMap")
	wantText(t, refusal.header.Get("Warning"), "careful")
	c.patch(configMaps+"/a", mergePatch, `{"metadata":{"labels":{"guarded":"yes"}}}`).want(403, "UPDATE a", "old={kind:ConfigMap")
	c.patch(validating+"/guard", jsonPatch, `[{"op":"remove","path":"/webhooks/0/matchConditions"}]`).want(200)
	c.delete(configMaps+"/spared").want(403, "DELETE spared", "new= old={")
	c.delete(validating + "/guard").want(200)
	c.delete(configMaps + "/spared").want(200)

	c.configure(validating, "bad", `{url: "https://127.0.0.1"}`, `matchConditions: [{name: a, expression: "params.x"}]`).
		want(422, "matchConditions[0].expression", "undeclared reference")
}

func TestWebhooksSeeSubresourcesAndEquivalentVersions(t *testing.T) {
	c := startFull(t).withBoats()
	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("web", 0), create))
	c.hook(mutating, "cap", "rules: "+on("UPDATE", "apps", "deployments/scale"), func(r asked) answered {
		return patching(`[{"op":"test","path":"/kind","value":"Scale"},{"op":"replace","path":"/spec/replicas","value":2}]`)
	})
	c.patch(deployments+"/web/scale", mergePatch, `{"spec":{"replicas":50}}`).want(200, `"replicas":2`)

	c.hook(validating, "stay", "rules: "+on("CREATE", "", "pods/eviction"), refusing)
	c.hook(validating, "shell", "rules: "+on("CONNECT", "", "pods/exec"), refusing)
	c.hook(mutating, "place", "rules: "+on("CREATE", "", "pods/binding"), func(asked) answered {
		return patching(`[{"op":"test","path":"/kind","value":"Binding"},` +
			`{"op":"add","path":"/metadata/annotations","value":{"placed":"yes"}}]`)
	})
	ok(c.CoreV1().Pods(ns).Create(t.Context(), pod("p", ""), create))
	c.settle()
	c.get(defaultPods+"/p").want(200, `"placed":"yes"`, "Running")
	c.post(defaultPods+"/p/eviction", "metadata: {name: p}").want(403, "CREATE p as policy/v1, Kind=Eviction")
	c.post(defaultPods+"/p/exec?command=sh&stdout=true", "").want(403, "CONNECT p as /v1, Kind=PodExecOptions", "command:[sh]")

	old := "{apiVersion: example.com/v1beta1, kind: Boat, metadata: {name: maud}}"
	c.hook(validating, "exact", "matchPolicy: Exact, rules: "+on("*", "example.com", "boats"), refusing)
	c.hook(mutating, "crew", "rules: "+on("CREATE", "example.com", "boats"), func(asked) answered {
		return patching(`[{"op":"test","path":"/apiVersion","value":"example.com/v1"},` +
			`{"op":"add","path":"/metadata/labels","value":{"a":"b"}},{"op":"add","path":"/stray","value":1}]`)
	})
	c.post(oldBoats, old).want(201, `"a":"b"`, "v1beta1", "!stray")
	c.delete(boats + "/maud").want(403)
	c.delete(boatsDefinition).want(200) // a webhook that is left behind does not hold it
	c.waitGone(boatsDefinition)
}

func TestFailingWebhooks(t *testing.T) {
	c := start(t)
	rules := "rules: " + on("CREATE", "", "configmaps")
	answerNothing := func(*http.Request, *admissionv1.AdmissionReview) {}
	forgetUID := func(_ *http.Request, r *admissionv1.AdmissionReview) { r.Response = &answered{Allowed: true} }
	for client, why := range map[string]string{
		serveHook(t, answerNothing): "response was absent",
		serveHook(t, forgetUID):     "expected response.uid",
		strings.Replace(serveHook(t, answerNothing), "caBundle", "misspelt", 1): "x509",
		"{service: {namespace: default, name: missing}}":                        `service \"missing\" not found`,
		"{service: {namespace: default, name: kubernetes}}":                     "runs no real containers",
	} {
		c.configure(validating, "broken", client, rules).want(201)
		c.post(configMaps, "metadata: {generateName: a}").want(500, `failed calling webhook \"broken.example.com\"`, why)
		c.patch(validating+"/broken", jsonPatch, `[{"op":"replace","path":"/webhooks/0/failurePolicy","value":"Ignore"}]`).want(200)
		c.post(configMaps, "metadata: {generateName: a}").want(201)
		c.delete(validating + "/broken").want(200)
	}

	hang := func(r *http.Request, _ *admissionv1.AdmissionReview) { <-r.Context().Done() }
	c.configure(mutating, "silent", serveHook(t, hang), rules+", timeoutSeconds: 1").want(201)
	c.post(configMaps, "metadata: {name: b}").want(500, "deadline exceeded")
}

func TestSlowWebhookHoldsUpOnlyItsOwnWrites(t *testing.T) {
	c := startFull(t)
	const stuck = 8
	waiting, release := make(chan struct{}, 100), make(chan struct{})
	defer close(release)
	const selection = "timeoutSeconds: 30, objectSelector: {matchExpressions: [{key: app, operator: NotIn, values: [free]}]}"
	c.hook(validating, "slow", selection+", rules: "+on("CREATE", "", "pods"), func(asked) answered {
		waiting <- struct{}{}
		<-release
		return answered{Allowed: true}
	})
	for i := range stuck {
		ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment(fmt.Sprint("held", i), 1), create))
	}
	eventually(t, "every ReplicaSet waits on the webhook", func() bool { return len(waiting) >= stuck })
	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("free", 1), create))
	eventually(t, "the other is available", func() bool {
		return ok(c.AppsV1().Deployments(ns).Get(t.Context(), "free", get)).Status.AvailableReplicas == 1
	})
}

func TestServerStartsUnderADeadWebhookThatMatchesEverything(t *testing.T) {
	cfg := server.Config{DataDir: t.TempDir(), Nodes: simulated.Factory(1, nil)}
	c := startWith(t, cfg)
	c.configure(mutating, "dead", "{service: {namespace: default, name: missing}}",
		`rules: [{operations: ["*"], apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"]}]`).want(201)
	must(t, c.server.Close())
	c = startWith(t, cfg)
	c.post(configMaps, "metadata: {name: a}").want(500, "dead.example.com")
	c.delete(mutating + "/dead").want(200)
	c.post(configMaps, "metadata: {name: a}").want(201)
}

func TestValidatingAdmissionPolicy(t *testing.T) {
	const policies, bindings = registrations + "validatingadmissionpolicies", registrations + "validatingadmissionpolicybindings"
	c := start(t).withBoats()
	policy := `
metadata: {name: crew}
spec:
  paramKind: {apiVersion: example.com/v1, kind: Boat}
  matchConstraints: {resourceRules: ` + on("*", "apps", "deployments") + `}
  matchConditions: [{name: writes, expression: "object != null"}]
  variables: [{name: limit, expression: params.spec.crew}]
  validations:
  - {expression: "object.spec.replicas <= variables.limit",
     messageExpression: "'at most ' + string(variables.limit) + ' in ' + namespaceObject.metadata.name"}
  - {expression: "oldObject == null || object.spec.replicas >= oldObject.spec.replicas", reason: Forbidden}`
	c.post(policies, strings.Replace(policy, "<= variables.limit", "<= variables.other", 1)).
		want(422, "spec.validations[0].expression", "undefined field 'other'")
	c.post(policies, policy).want(201)
	ok(c.AppsV1().Deployments(ns).Create(t.Context(), deployment("web", 1), create))
	scale := func(n int) answer {
		return c.patch(deployments+"/web", mergePatch, fmt.Sprintf(`{"spec":{"replicas":%d}}`, n))
	}
	scale(2).want(200)

	c.post(bindings, "{metadata: {name: here}, spec: {policyName: crew, validationActions: [Deny], "+
		"paramRef: {name: albion, parameterNotFoundAction: Deny}}}").want(201)
	scale(3).want(422, "failed to configure binding: no params found")
	c.post(boats, boat("albion", "spec: {crew: 3}")).want(201)
	scale(3).want(200)
	scale(4).want(422,
		`deployments.apps \"web\" is forbidden: ValidatingAdmissionPolicy 'crew' with binding 'here' denied request: at most 3 in default`)
	scale(2).want(403, "failed expression: oldObject == null")
	c.patch(boats+"/albion", mergePatch, `{"spec":{"crew":null}}`).want(200)
	scale(4).want(422, "no such key: crew")
	c.patch(policies+"/crew", mergePatch, `{"spec":{"failurePolicy":"Ignore"}}`).want(200)
	scale(4).want(200)

	c.patch(bindings+"/here", mergePatch, `{"spec":{"validationActions":["Warn","Audit"]}}`).want(200)
	wantText(t, scale(1).want(200).header.Get("Warning"),
		"Validation failed for ValidatingAdmissionPolicy 'crew' with binding 'here': failed expression")
	wantText(t, c.log.String(), "policy=crew binding=here object=deployments.apps/default/web")
	c.patch(bindings+"/here", mergePatch, `{"spec":{"validationActions":["Deny"],"matchResources":{"excludeResourceRules":[
		{"operations":["*"],"apiGroups":["*"],"apiVersions":["*"],"resources":["*"],"resourceNames":["web"]}]}}}`).want(200)
	scale(0).want(200)
	c.delete(deployments + "/web").want(200)
}

func TestSystemPriorityClassesStay(t *testing.T) {
	c, path := start(t), "/apis/scheduling.k8s.io/v1/priorityclasses"
	c.do(http.MethodDelete, path+"/system-node-critical", "", "").want(403, "system priority class")
	c.post(path, "{metadata: {name: mine}, value: 1}").want(201)
	c.do(http.MethodDelete, path+"/mine", "", "").want(200)
}
