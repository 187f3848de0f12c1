package api_test

import (
	"crypto/x509/pkix"
	"encoding/base64"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/server"
)

const (
	rbacRoot     = "/apis/rbac.authorization.k8s.io/v1"
	roles        = rbacRoot + "/namespaces/default/roles"
	roleBindings = rbacRoot + "/namespaces/default/rolebindings"
	secrets      = "/api/v1/namespaces/default/secrets"
	pods         = "/api/v1/namespaces/default/pods"
)

func binding(name, roleKind, role, user string) string {
	return "{metadata: {name: " + name + "}, roleRef: {kind: " + roleKind + ", name: " + role + "}, " +
		"subjects: [{kind: User, name: " + user + "}]}"
}

func TestStrangersGetInOnlyWhereUpstreamLetsThem(t *testing.T) {
	c := startFull(t)
	c.extend(fleet).awaitAvailable()
	anonymous, nobody := c.withToken(""), c.asUser("nobody")
	methods := map[string]string{
		"get": "GET", "list": "GET", "watch": "GET", "create": "POST", "update": "PUT",
		"patch": "PATCH", "delete": "DELETE", "deletecollection": "DELETE",
	}
	ownReviews := []string{"selfsubjectreviews", "selfsubjectaccessreviews", "selfsubjectrulesreviews"}
	_, lists, err := c.Discovery().ServerGroupsAndResources()
	must(t, err)
	walked := 0
	for _, list := range lists {
		root := "/apis/" + list.GroupVersion
		if list.GroupVersion == "v1" {
			root = "/api/v1"
		}
		anonymous.get(root).want(403)
		nobody.get(root).want(200)
		for _, r := range list.APIResources {
			resource, sub, isSub := strings.Cut(r.Name, "/")
			for _, verb := range r.Verbs {
				path := root + map[bool]string{true: "/namespaces/default/", false: "/"}[r.Namespaced] + resource
				if isSub || slices.Contains([]string{"get", "update", "patch", "delete"}, verb) {
					path += strings.TrimSuffix("/default/"+sub, "/")
				} else if verb == "watch" {
					path += "?watch=1"
				}
				anonymous.do(methods[verb], path, "application/json", "{}").want(403, "system:anonymous")
				got := nobody.do(methods[verb], path, "application/json", "{}")
				if (got.code != 403) != slices.Contains(ownReviews, r.Name) {
					t.Errorf("%s %s: a user with no rights got %d", verb, path, got.code)
				}
				walked++
			}
		}
	}
	if walked < 500 {
		t.Errorf("only %d routes were walked", walked)
	}
	for path, codes := range map[string][2]int{
		"/healthz": {200, 200}, "/livez": {200, 200}, "/readyz": {200, 200}, "/version": {200, 200},
		"/apis": {403, 200}, "/openapi/v3": {403, 200}, "/metrics": {403, 403}, "/openid/v1/jwks": {403, 403}, "/": {403, 403},

		"/openapi/v3/apis/" + fleet: {403, 200},
	} {
		anonymous.get(path).want(codes[0])
		nobody.get(path).want(codes[1])
	}
	for _, path := range []string{pods + "/a:80", "/api/v1/namespaces/default/services/a", "/api/v1/nodes/a"} {
		for _, method := range []string{"GET", "OPTIONS"} {
			anonymous.do(method, path+"/proxy/metrics", "", "").want(403)
			nobody.do(method, path+"/proxy/metrics", "", "").want(403)
		}
	}
	c.get("/api/v1/secrets.wherry").want(404)

	c.withToken("guess").get("/version").want(401)
	foreign := ok(start(t).server.Authority.Client("admin", "system:masters"))
	c.as(func(cfg *rest.Config) { cfg.CertData, cfg.KeyData = foreign.Cert, foreign.Key }).get("/version").want(401)
}

func TestRolesGrantAndCannotBeEscalated(t *testing.T) {
	c := startWith(t, server.Config{Controllers: []string{"clusterrole-aggregation"}})
	c.post(roleBindings, binding("lead", "ClusterRole", "admin", "lead")).want(201)
	lead, guest := c.asUser("lead"), c.asUser("guest")
	lead.get(secrets).want(200)
	lead.get("/api/v1/secrets").want(403, `User \"lead\" cannot list resource \"secrets\" in API group \"\" at the cluster scope`)

	lead.post(roles, `{metadata: {name: one},
		rules: [{apiGroups: [""], resources: [secrets], resourceNames: [one], verbs: [get, list]}]}`).want(201)
	lead.post(roleBindings, binding("guest", "Role", "one", "guest")).want(201)
	lead.post(secrets, "metadata: {name: one}").want(201)
	lead.post(secrets, "metadata: {name: two}").want(201)
	guest.get(secrets + "/one").want(200)
	guest.get(secrets + "/two").want(403)
	guest.get(secrets).want(403)
	guest.get(secrets+"?fieldSelector=metadata.name=one").want(200, "!two")

	const widgets = `rules: [{apiGroups: [example.com], resources: [widgets], verbs: [get]}]`
	lead.post(roles, "{metadata: {name: more}, "+widgets+"}").want(403, "not currently held", "widgets")
	lead.post(roleBindings, binding("all", "ClusterRole", "cluster-admin", "lead")).want(403, "not currently held")
	lead.patch(roles+"/more?fieldManager=m", applyPatch,
		"{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: more}, "+widgets+"}").want(403)

	c.post(rbacRoot+"/clusterroles", `{metadata: {name: widgets,
		labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}, `+widgets+"}").want(201)
	c.settle()
	lead.post(roles, "{metadata: {name: more}, "+widgets+"}").want(201)
}

func TestApplyNeedsCreateToCreate(t *testing.T) {
	c := start(t)
	c.post(roles, `{metadata: {name: r}, rules: [{apiGroups: [""], resources: [configmaps], verbs: [patch]}]}`).want(201)
	c.post(roleBindings, binding("b", "Role", "r", "u")).want(201)
	c.asUser("u").patch(configMaps+"/a?fieldManager=m", applyPatch, "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}").
		want(403, "cannot create")
}

func TestApprovalNeedsTheSignersConsent(t *testing.T) {
	c := start(t)
	key, _, err := pki.NewKey()
	must(t, err)
	request := base64.StdEncoding.EncodeToString(ok(cert.MakeCSR(key, &pkix.Name{CommonName: "u"}, nil, nil)))
	c.post(rbacRoot+"/clusterroles", `{metadata: {name: r}, rules: [
  {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]},
  {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [ours.example/*], verbs: [approve]}]}`).want(201)
	c.post(rbacRoot+"/clusterrolebindings", binding("b", "ClusterRole", "r", "u")).want(201)
	const requests = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
	for name, code := range map[string]int{"ours": 200, "theirs": 403} {
		c.post(requests,
			"{metadata: {name: "+name+"}, spec: {signerName: "+name+".example/s, usages: [client auth], request: "+request+"}}").want(201)
		c.asUser("u").patch(requests+"/"+name+"/approval", mergePatch,
			`{"status":{"conditions":[{"type":"Approved","status":"True"}]}}`).want(code)
	}
}

func TestImpersonation(t *testing.T) {
	c := start(t)
	c.post(rbacRoot+"/clusterroles", `{metadata: {name: r},
		rules: [{apiGroups: [""], resources: [users], resourceNames: [other], verbs: [impersonate]}]}`).want(201)
	c.post(rbacRoot+"/clusterrolebindings", binding("b", "ClusterRole", "r", "u")).want(201)
	whoAmI := func(c *cluster, headers ...string) answer {
		return c.do(http.MethodPost, "/apis/authentication.k8s.io/v1/selfsubjectreviews", "application/json", "{}", headers...)
	}
	u := c.asUser("u")
	whoAmI(u, "Impersonate-User", "other").want(201, `"username":"other"`, "system:authenticated")
	whoAmI(u, "Impersonate-User", "admin").want(403, "cannot impersonate")
	whoAmI(u, "Impersonate-User", "other", "Impersonate-Group", "system:masters").want(403, `resource \"groups\"`)
	whoAmI(u, "Impersonate-Group", "system:masters").want(400)
	whoAmI(c, "Impersonate-User", "system:serviceaccount:a:b").want(201, "system:serviceaccounts:a")
}

func TestTokensAreBoundAndRevoked(t *testing.T) {
	c := start(t)
	c.post("/api/v1/namespaces/default/serviceaccounts", "metadata: {name: robot}").want(201)
	p := pod("p", "")
	p.Spec.ServiceAccountName = "robot"
	must(t, c.addPod(p))
	token := func(spec authenticationv1.TokenRequestSpec) string {
		request := &authenticationv1.TokenRequest{Spec: spec}
		return ok(c.CoreV1().ServiceAccounts(ns).CreateToken(t.Context(), "robot", request, create)).Status.Token
	}
	plain := token(authenticationv1.TokenRequestSpec{})
	brief := token(authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(600))})
	bound := token(authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{
		APIVersion: "v1", Kind: "Pod", Name: "p",
	}})
	vault := token(authenticationv1.TokenRequestSpec{Audiences: []string{"vault"}})
	wantCodes := func(want ...int) {
		t.Helper()
		for i, token := range []string{plain, brief, bound, vault} {
			c.withToken(token).get("/api").want(want[i])
		}
	}
	wantCodes(200, 200, 200, 401)
	const reviews = "/apis/authentication.k8s.io/v1/tokenreviews"
	c.post(reviews, "spec: {audiences: [vault], token: "+vault+"}").want(201, `"authenticated":true`, "system:serviceaccount:default:robot")
	c.post(reviews, "spec: {token: "+bound+"}").want(201, `"authentication.kubernetes.io/pod-name":["p"]`)

	must(t, c.CoreV1().Pods(ns).Delete(t.Context(), "p", remove), c.addPod(p))
	wantCodes(200, 200, 401, 401)
	c.clock.Advance(15 * time.Minute)
	wantCodes(200, 401, 401, 401)
	must(t, c.CoreV1().ServiceAccounts(ns).Delete(t.Context(), "robot", remove))
	wantCodes(401, 401, 401, 401)
}

func TestPodAdmission(t *testing.T) {
	c := start(t)
	post := func(spec string) answer {
		t.Helper()
		return c.post(pods+"?dryRun=All", "{metadata: {name: p}, spec: {containers: [{name: a, image: a}], "+spec+"}}")
	}
	post("").want(201, `"serviceAccountName":"default"`, "kube-api-access-", `"priority":0`, "node.kubernetes.io/unreachable")
	post("automountServiceAccountToken: false").want(201, "!kube-api-access-")
	post("serviceAccountName: absent").want(403, `error looking up service account default/absent: serviceaccount \"absent\" not found`)
	post("priorityClassName: absent").want(403, "no PriorityClass with name absent was found")
	post("priorityClassName: system-node-critical").want(201, `"priority":2000001000`)

	p := pod("old", "")
	p.Spec.HostPID = true
	must(t, c.addPod(p))
	label := func(level string) answer {
		return c.patch("/api/v1/namespaces/default", mergePatch,
			`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"`+level+`"}}}`)
	}
	label("strict").want(422)
	wantText(t, strings.Join(label("baseline").want(200).header["Warning"], " "), "old: host namespaces")
	post("hostPID: true").want(403, `violates PodSecurity \"baseline:latest\"`)
	post("").want(201)
	c.post("/api/v1/namespaces/default/services", `{metadata: {name: s, annotations: {wherry/host-ip: 127.0.0.1}},
  spec: {ports: [{port: 25}]}}`).want(403, "wherry/host-ip claims host ports")
	warned := c.post(deployments, `{metadata: {name: d}, spec: {selector: {matchLabels: {a: b}},
  template: {metadata: {labels: {a: b}}, spec: {hostPID: true, containers: [{name: a, image: a}]}}}}`).want(201)
	wantText(t, warned.header.Get("Warning"), "would violate PodSecurity")
}

func TestNoErrorShowsASecretsValue(t *testing.T) {
	c := startFull(t)
	const value, encoded, number = "hunter2", "aHVudGVyMg", "73019"
	const secret, head = secrets + "/s", "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\n"
	c.post(secrets, head+"immutable: true\nstringData: {password: "+value+"}").want(201)
	answers := []answer{
		c.patch(secret, mergePatch, `{"stringData":{"pin":`+number+`}}`).want(422, "cannot unmarshal number", "stringData"),
		c.patch(secret, strategicPatch, `{"stringData":{"pin":`+number+`}}`),
		c.patch(secret, strategicPatch, `{"data":{"$patch":"`+value+`"}}`),
		c.patch(secret+"?fieldValidation=Strict", mergePatch, `{"stringDate":{"password":"`+value+`"}}`).want(422, "stringDate"),
		c.patch(secret, jsonPatch, `[{"op":"test","path":"/data/password","value":"`+value+`"}]`),
		c.patch(secret, jsonPatch, `[{"op":"`+value+`","value":"`+value+`"}]`),
		c.patch(secret, mergePatch, `{"stringData":{"password":"`+value+`!"}}`),
		c.patch(secret+"?fieldManager=m", applyPatch, head+"stringData: {pin: "+number+"}").want(500, ".stringData.pin: expected string"),
		c.patch(secret+"?fieldManager=m", applyPatch, head+"data: {password: "+number+"AAA}"),
		c.post(secrets, head+"stringData: {password: *"+value+"}"),
		c.post(secrets, head+"stringData: {password: {{"+value+"}}}"),
		c.post(secrets, head+"stringData: {password: !!int "+value+"}"),
		c.post(secrets, head+"data: {password: "+value+"!}"),
		c.post(secrets, head+"type: kubernetes.io/dockerconfigjson\nstringData: {.dockerconfigjson: "+value+"}"),
		c.post(secrets, head+"stringData: {bad key: "+value+"}"),
	}
	for i, a := range answers {
		if a.code < 400 {
			t.Errorf("request %d succeeded", i)
		}
		wantText(t, a.body+strings.Join(a.header["Warning"], " "), "!"+value, "!"+encoded, "!"+number)
	}
	c.settle()
	wantText(t, c.log.String()+c.get("/api/v1/events").body, "!"+value, "!"+encoded)
}
