package parity

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"
)

type fields = map[string]any

// A mutatingCase is described at the top of its file.
type mutatingCase struct {
	Name, Path   string
	Body         fields
	Policies     []fields
	ParamRef     fields
	BindingRules []any
}

const mutatingSpace = "/api/v1/namespaces/mutating"

func TestMutatingPolicies(t *testing.T) {
	var cases []mutatingCase
	text, err := os.ReadFile("testdata/mutating/cases.yaml")
	if err == nil {
		err = yaml.UnmarshalStrict(text, &cases)
	}
	if err != nil {
		t.Fatal(err)
	}
	c := start(t, "--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true")
	if *live {
		c.theirs.client.Transport = inBeta{c.theirs.client.Transport}
	}
	golden := openGolden(t, "mutating/verdicts")
	try := func(id string, r request) { c.try(t, golden, []trial{{id: id, request: r, golden: true}}) }

	try("", post("/api/v1/namespaces", "mutating", nil, nil))
	try("", post(mutatingSpace+"/serviceaccounts", "default", nil, nil))
	for _, name := range []string{"first", "second"} {
		try("", post(mutatingSpace+"/configmaps", name, fields{"param": "yes"}, fields{"data": fields{"word": name + "-word"}}))
	}
	last := mutatingCase{Name: "last", Policies: []fields{{
		"mutations": []any{fields{"apply": `Object{spec: Object.spec{hostname: "in-force"}}`}},
	}}}
	for _, tc := range append(cases, last) {
		for i, spec := range tc.Policies {
			name := fmt.Sprint(tc.Name, "-", i)
			try(name+" policy", post(registrations+"mutatingadmissionpolicies", name, nil, fields{"spec": policySpec(spec)}))
			try(name+" binding", post(registrations+"mutatingadmissionpolicybindings", name, nil, fields{"spec": fields{
				"policyName": name, "paramRef": tc.ParamRef,
				"matchResources": fields{
					"objectSelector": fields{"matchLabels": fields{"case": tc.Name}}, "resourceRules": tc.BindingRules,
				},
			}}))
		}
	}
	c.awaitUpstream(t, last.write(), "in-force")
	for _, tc := range cases {
		try(tc.Name, tc.write())
	}
}

func (tc mutatingCase) write() request {
	body := tc.Body
	if body == nil {
		body = fields{"spec": fields{"containers": []any{fields{"name": "app", "image": "app:1"}}}}
	}
	return post(cmp.Or(tc.Path, mutatingSpace+"/pods")+dryRun, "subject", fields{"case": tc.Name}, body)
}

// policySpec fills in what a case leaves out, and spells out its mutations.
func policySpec(short fields) fields {
	onPods := fields{"operations": []any{"CREATE"}, "apiGroups": []any{""}, "apiVersions": []any{"v1"}, "resources": []any{"pods"}}
	spec := fields{"reinvocationPolicy": "Never", "matchConstraints": fields{"resourceRules": []any{onPods}}}
	maps.Copy(spec, short)
	mutations, _ := spec["mutations"].([]any)
	for i, m := range mutations {
		mutations[i] = fields{"patchType": "JSONPatch", "jsonPatch": fields{"expression": m.(fields)["json"]}}
		if source := m.(fields)["apply"]; source != nil {
			mutations[i] = fields{"patchType": "ApplyConfiguration", "applyConfiguration": fields{"expression": source}}
		}
	}
	return spec
}

func post(collection, name string, labels, rest fields) request {
	obj := fields{"metadata": fields{"name": name, "labels": labels}}
	maps.Copy(obj, rest)
	body, _ := json.Marshal(obj) // it came from JSON
	return request{http.MethodPost, collection, plainJSON, plainJSON, body}
}

// awaitUpstream repeats a request until upstream's answer holds a phrase, if upstream is being asked.
func (c *comparison) awaitUpstream(t *testing.T, r request, phrase string) {
	for deadline := time.Now().Add(time.Minute); *live; time.Sleep(50 * time.Millisecond) {
		_, body, err := c.theirs.send(t.Context(), r)
		if strings.Contains(string(body), phrase) {
			return
		} else if err != nil || time.Now().After(deadline) {
			t.Fatalf("%s: %v %s", r.path, err, body)
		}
	}
}

const registrations = "/apis/admissionregistration.k8s.io/v1/"

// inBeta sends requests for mutating policies to the version that 1.34 serves.
type inBeta struct{ http.RoundTripper }

func (b inBeta) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.URL.Path = strings.Replace(r.URL.Path, "/v1/mutatingadmission", "/v1beta1/mutatingadmission", 1)
	return b.RoundTripper.RoundTrip(r)
}
