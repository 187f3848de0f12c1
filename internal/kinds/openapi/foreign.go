package openapi

import (
	"encoding/json"
	"maps"
	"strings"

	openapiv2 "github.com/google/gnostic-models/openapiv2"
	models "k8s.io/kube-openapi/pkg/util/proto"
)

// Foreign is what another server adds to the version 2 document.
type Foreign struct {
	Paths       map[string]json.RawMessage `json:"paths"`
	Parameters  map[string]json.RawMessage `json:"parameters,omitempty"`
	Definitions definitions                `json:"definitions"`
}

// ReadForeign takes from a version 2 document the part that lies under path, such as "apis/example.com/v1".
// It refuses one that clients could not read, since that would spoil the merged document for them.
func ReadForeign(document []byte, path string) (*Foreign, error) {
	var f Foreign
	if err := json.Unmarshal(document, &f); err != nil {
		return nil, err
	}
	maps.DeleteFunc(f.Paths, func(route string, _ json.RawMessage) bool { return !strings.HasPrefix(route, "/"+path+"/") })
	used, err := json.Marshal([]any{f.Paths, f.Parameters})
	if err != nil {
		return nil, err
	}
	f.Definitions = f.Definitions.reachable(used)
	alone, err := V2(nil, &f)
	if err != nil {
		return nil, err
	}
	parsed, err := openapiv2.ParseDocument(alone)
	if err == nil {
		_, err = models.NewOpenAPIData(parsed)
	}
	if err != nil {
		return nil, err
	}
	return &f, nil
}

// addMissing gives a map the entries that it lacks.
func addMissing(to, from map[string]json.RawMessage) {
	for name, value := range from {
		if to[name] == nil {
			to[name] = value
		}
	}
}
