package parity

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
)

// A server is either side of the comparison.
type server struct {
	host   string
	client *http.Client
}

func connect(t testing.TB, config *rest.Config) *server {
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		t.Fatal(err)
	}
	return &server{config.Host, client}
}

type request struct {
	method, path, contentType, accept string
	body                              []byte
}

// A verdict is an answer, without what differs from one cluster to the next.
type verdict struct {
	code   int
	causes []string       // each "path:Type", sorted
	words  []string       // each cause's message, or else the status's
	object map[string]any // nil for a refusal
}

func (s *server) send(ctx context.Context, r request) (int, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, r.method, s.host+r.path, bytes.NewReader(r.body))
	if err != nil {
		return 0, nil, err
	}
	req.Header.Set("Content-Type", r.contentType)
	req.Header.Set("Accept", r.accept)
	resp, err := s.client.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	return resp.StatusCode, body, err
}

func (s *server) ask(ctx context.Context, r request) (verdict, error) {
	code, body, err := s.send(ctx, r)
	if err != nil {
		return verdict{}, err
	}
	return verdictOf(code, body)
}

func verdictOf(code int, body []byte) (verdict, error) {
	v := verdict{code: code}
	if v.code < 300 {
		err := json.Unmarshal(generated.ReplaceAllFunc(body, neutral), &v.object)
		dropAssigned(v.object)
		dropEmpty(v.object)
		return v, err
	}
	var status metav1.Status
	if err := json.Unmarshal(body, &status); err != nil {
		return v, fmt.Errorf("%d %s", v.code, body)
	}
	if status.Details == nil || len(status.Details.Causes) == 0 {
		v.words = []string{status.Message}
		return v, nil
	}
	for _, c := range status.Details.Causes {
		v.causes = append(v.causes, c.Field+":"+strings.TrimPrefix(string(c.Type), "FieldValue"))
		message, _, _ := strings.Cut(c.Message, "\n") // a diff may follow
		v.words = append(v.words, c.Field+": "+string(generated.ReplaceAllFunc([]byte(message), neutral)))
	}
	slices.Sort(v.causes)
	slices.Sort(v.words)
	v.causes, v.words = slices.Compact(v.causes), slices.Compact(v.words)
	return v, nil
}

// generated matches UIDs, random suffixes, cluster addresses, and times after
// 2020, the year of those in the manifests.
var generated = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|kube-api-access-\w{5}|` +
	`\b10\.96\.\d+\.\d+|20(2[1-9]|[3-9]\d)-\d\d-\d\dT[0-9:.]+Z`)

const generatedMark = "generated"

func neutral([]byte) []byte { return []byte(generatedMark) }

// dropAssigned removes the other things that each server chooses for itself.
func dropAssigned(obj map[string]any) {
	for _, name := range []string{"resourceVersion", "managedFields"} {
		unstructured.RemoveNestedField(obj, "metadata", name)
	}
	spec, _ := obj["spec"].(map[string]any)
	switch obj["kind"] {
	case "CertificateSigningRequest":
		for _, name := range []string{"username", "uid", "groups", "extra"} {
			delete(spec, name)
		}
	case definitionKind:
		for _, name := range []string{"acceptedNames", "conditions", "observedGeneration"} { // upstream sets them a moment later
			unstructured.RemoveNestedField(obj, "status", name)
		}
	case "CSINode":
		delete(obj, "status") // always empty, and newer than 1.34
	case "MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding":
		delete(obj, "apiVersion") // 1.34 serves them in beta
	case "ResourceQuota":
		delete(obj, "status") // upstream leaves it to a controller, and none runs here
	case "Service":
		ports, _ := spec["ports"].([]any)
		for _, p := range ports {
			markIfSet(p.(map[string]any), "nodePort")
		}
		markIfSet(spec, "healthCheckNodePort")
	case "Table":
		dropDefinitionColumns(obj)
		columns, _ := obj["columnDefinitions"].([]any)
		for _, c := range columns {
			delete(c.(map[string]any), "description")
		}
		rows, _ := obj["rows"].([]any)
		for _, row := range rows {
			cells, _ := row.(map[string]any)["cells"].([]any)
			for i, cell := range cells {
				if text, ok := cell.(string); ok {
					cells[i] = passing.ReplaceAllString(text, generatedMark)
				}
			}
			row.(map[string]any)["cells"] = cells[:min(len(cells), len(columns))] // clients show no more
			delete(row.(map[string]any), "object")
		}
	}
}

// dropEmpty removes nulls and empty lists, which no client tells from nothing.
func dropEmpty(value any) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			dropEmpty(item)
		}
	case map[string]any:
		for key, item := range value {
			if list, ok := item.([]any); item == nil || ok && len(list) == 0 {
				delete(value, key)
			}
			dropEmpty(item)
		}
	}
}

// passing matches the ages and the node ports in a table.
var passing = regexp.MustCompile(`^(\d+[smhdy])+$|:3\d{4}\b`)

func markIfSet(m map[string]any, key string) {
	if _, ok := m[key]; ok {
		m[key] = generatedMark
	}
}

// String returns what must be the same on both sides.
func (v verdict) String() string {
	if v.object == nil {
		return strings.Join(append([]string{fmt.Sprint(v.code)}, v.causes...), " ")
	}
	text, _ := json.Marshal(v.object) // it came from JSON
	return fmt.Sprintf("%d %.4x", v.code, sha256.Sum256(text))
}
