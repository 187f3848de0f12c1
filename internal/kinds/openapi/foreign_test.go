package openapi

import "testing"

func FuzzReadForeign(f *testing.F) {
	for _, schema := range []string{`{"type": "object"}`, `{"$ref": "#/definitions/B"}`, `{"type": "array"}`, `null`, `7`} {
		f.Add([]byte(`{"paths": {"/apis/a/v1/b": {"get":
		{"responses": {"200": {"description": "", "schema": {"$ref": "#/definitions/A"}}}}}},
			"definitions": {"A": ` + schema + `}}`))
	}
	f.Fuzz(func(t *testing.T, document []byte) {
		foreign, err := ReadForeign(document, "apis/a/v1")
		if err != nil {
			return
		}
		merged, err := V2(nil, foreign, foreign)
		if err == nil {
			_, err = V2Protobuf(merged)
		}
		if err != nil {
			t.Errorf("a document that was accepted spoils the merged one: %v", err)
		}
	})
}
