package api_test

import (
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"k8s.io/client-go/util/cert"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/base/weight"
)

// holderOf returns a client whose user has just these rules, in every namespace.
func (c *cluster) holderOf(name, rules string) *cluster {
	c.post(rbacRoot+"/clusterroles", "{metadata: {name: "+name+"}, rules: ["+rules+"]}").want(201)
	c.post(rbacRoot+"/clusterrolebindings", binding(name, "ClusterRole", name, name)).want(201)
	return c.asUser(name)
}

func TestNoWriteToAServiceClaimsAHostPortUnderPodSecurity(t *testing.T) {
	c := start(t)
	const claim = `{"metadata":{"annotations":{"wherry/host-ip":"127.0.0.1"}}}`
	for _, name := range []string{"early", "late"} {
		c.post(services, "{metadata: {name: "+name+", finalizers: [example.com/hold]}, spec: {ports: [{port: 80}]}}").want(201)
	}
	c.patch(services+"/early", mergePatch, claim).want(200)
	c.patch("/api/v1/namespaces/default", mergePatch, `{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"baseline"}}}`).want(200)

	c.patch(services+"/late/status", mergePatch, claim).want(403, "claims host ports")
	c.do(http.MethodDelete, services+"/late", "", "").want(200)
	c.patch(services+"/late", mergePatch, claim).want(403, "claims host ports")

	c.patch(services+"/early/status", mergePatch, `{"metadata":{"labels":{"a":"b"}}}`).want(200)
	c.do(http.MethodDelete, services+"/early", "", "").want(200)
	c.patch(services+"/early", mergePatch, `{"spec":{"ports":[{"port":25}]}}`).want(403, "claims host ports")
	c.patch(services+"/early", mergePatch, `{"metadata":{"finalizers":null}}`).want(200)
	c.get(services + "/early").want(404)
}

func TestAPolicysWriterMustBeAbleToReadItsParameters(t *testing.T) {
	c := start(t)
	u := c.holderOf("u", `{apiGroups: [admissionregistration.k8s.io], resources: ["*"], verbs: ["*"]},
  {apiGroups: [""], resources: [configmaps], verbs: [get]}`)
	for _, sort := range []struct{ name, policy, binding string }{
		{"validating", "validations: [{expression: 'true'}]", "validationActions: [Deny]"},
		{"mutating", `reinvocationPolicy: Never,
  mutations: [{patchType: ApplyConfiguration, applyConfiguration: {expression: 'Object{}'}}]`, ""},
	} {
		root := "/apis/admissionregistration.k8s.io/v1/" + sort.name + "admissionpolic"
		policy := func(by *cluster, kind string) answer {
			return by.post(root+"ies", fmt.Sprintf(`{metadata: {name: %s}, spec: {paramKind: {apiVersion: v1, kind: %s}, matchConstraints:
  {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}, %s}}`,
				strings.ToLower(kind), kind, sort.policy))
		}
		bind := func(policy, ref string) answer {
			return u.post(root+"ybindings?dryRun=All", fmt.Sprintf(
				"{metadata: {name: b}, spec: {policyName: %s, paramRef: {%s, parameterNotFoundAction: Deny}, %s}}",
				policy, ref, sort.binding))
		}
		policy(u, "Secret").want(422, "spec.paramKind: Forbidden", "get secrets")
		policy(u, "ConfigMap").want(201)
		policy(c, "Secret").want(201)
		u.patch(root+"ies/configmap", mergePatch, `{"spec":{"paramKind":{"kind":"Secret"}}}`).want(422, "get secrets")
		u.patch(root+"ies/secret", mergePatch, `{"metadata":{"labels":{"a":"b"}}}`).want(200)

		bind("configmap", "name: a").want(201)
		bind("configmap", "selector: {}").want(422, "spec.paramRef: Forbidden", "list configmaps")
		bind("secret", "name: a").want(422, "get secrets")
		bind("absent", "name: a").want(422, "get *.*")
	}
}

func TestOnlyASignersHolderSpeaksForIt(t *testing.T) {
	c := start(t)
	const root = "/apis/certificates.k8s.io/v1"
	u := c.holderOf("u", `{apiGroups: [certificates.k8s.io], resources: ["*"], verbs: [create, patch]},
  {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [ours.example/*], verbs: [attest, sign]}`)
	key, _, err := pki.NewKey()
	must(t, err)
	request := base64.StdEncoding.EncodeToString(ok(cert.MakeCSR(key, &pkix.Name{CommonName: "u"}, nil, nil)))
	for name, code := range map[string]int{"ours": 0, "theirs": 403} {
		u.post(root+"/clustertrustbundles", fmt.Sprintf(
			`{metadata: {name: "%s.example:s:a"}, spec: {signerName: %[1]s.example/s, trustBundle: %q}}`, name, c.server.Authority.Cert),
		).want(max(code, 201))

		c.post(root+"/certificatesigningrequests",
			"{metadata: {name: "+name+"}, spec: {signerName: "+name+".example/s, usages: [client auth], request: "+request+"}}").want(201)
		status := root + "/certificatesigningrequests/" + name + "/status"
		c.patch(status, mergePatch, `{"status":{"conditions":[{"type":"Queued","status":"True"}]}}`).want(200)
		u.patch(status, mergePatch, `{"status":{"conditions":[{"type":"Failed","status":"True"}]}}`).want(max(code, 200))
	}
}

func TestUpdatesToAClaim(t *testing.T) {
	c := start(t)
	const claims = "/api/v1/namespaces/default/persistentvolumeclaims"
	const classes = "/apis/storage.k8s.io/v1/storageclasses"
	c.post(classes, "{metadata: {name: fixed}, provisioner: example.com/p}").want(201)
	c.post(classes, "{metadata: {name: elastic}, provisioner: example.com/p, allowVolumeExpansion: true}").want(201)
	for class, code := range map[string]int{"elastic": 200, "fixed": 403, "absent": 403} {
		c.post(claims, "{metadata: {name: "+class+"}, spec: {storageClassName: "+class+
			", accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}").want(201)
		const grow = `{"spec":{"resources":{"requests":{"storage":"2Gi"}}}}`
		c.patch(claims+"/"+class, mergePatch, grow).want(422, "spec is immutable")
		c.patch(claims+"/"+class+"/status", mergePatch, `{"status":{"phase":"Bound"}}`).want(200)
		c.patch(claims+"/"+class, mergePatch, `{"metadata":{"labels":{"a":"b"}}}`).want(200)
		c.patch(claims+"/"+class, mergePatch, grow).want(code)
	}
	modes := strings.Repeat(`"ReadWriteOnce",`, 2000)
	c.patch(claims+"/fixed", mergePatch, `{"spec":{"accessModes":[`+modes+`"ReadOnlyMany"]}}`).want(422, "too large to show the difference")
}

func TestAWebhookCannotBringInAnExtremeQuantity(t *testing.T) {
	c := start(t)
	c.hook(mutating, "limit", "rules: "+on("CREATE", "", "pods"), func(asked) answered {
		return patching(`[{"op":"add","path":"/spec/containers/0/resources","value":{"limits":{"cpu":"1e9999"}}}]`)
	})
	c.post(pods, "{metadata: {name: p}, spec: {containers: [{name: a, image: a}]}}").want(500, weight.ErrExtreme.Error())
}
