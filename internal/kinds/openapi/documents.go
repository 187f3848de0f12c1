package openapi

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	openapiv2 "github.com/google/gnostic-models/openapiv2"
	openapiv3 "github.com/google/gnostic-models/openapiv3"
	"google.golang.org/protobuf/proto"

	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/kinds"
)

// object is a part of a document. Documents are only ever written, and the two
// versions of OpenAPI shape them differently, so they have no types of their own.
type object = map[string]any

// groupPath returns where a kind's group version is served, such as "apis/apps/v1".
func groupPath(k *kinds.Kind) string {
	if k.GroupVersion.Group == "" {
		return "api/" + k.GroupVersion.Version
	}
	return "apis/" + k.GroupVersion.String()
}

func inGroup(served []*kinds.Kind, path string) []*kinds.Kind {
	return slices.DeleteFunc(slices.Clone(served), func(k *kinds.Kind) bool { return groupPath(k) != path })
}

// Hash changes whenever the version 3 document of a group version does.
func Hash(served []*kinds.Kind, path string) string {
	sum := sha256.New()
	sum.Write(packedV3[len(packedV3)-8:]) // gzip ends with a checksum and a length
	sum.Write([]byte(version.Wherry()))
	for _, k := range inGroup(served, path) {
		_, _ = fmt.Fprintln(sum, k.Name, k.Plural, k.Namespaced, k.Verbs, len(k.Subresources), k.Scale != nil)
		if k.Schema != nil {
			schema, _ := k.Schema(3) // the document reports a failure
			sum.Write(schema)
		}
	}
	return fmt.Sprintf("%X", sum.Sum(nil))
}

// Index returns the list of version 3 documents. foreign are the paths of group versions that other servers describe.
func Index(served []*kinds.Kind, foreign ...string) ([]byte, error) {
	paths := object{}
	for _, path := range foreign {
		paths[path] = object{"serverRelativeURL": "/openapi/v3/" + path}
	}
	for _, k := range served {
		if path := groupPath(k); paths[path] == nil {
			paths[path] = object{"serverRelativeURL": "/openapi/v3/" + path + "?hash=" + Hash(served, path)}
		}
	}
	return json.Marshal(object{"paths": paths})
}

// V3 returns the document of the group version at path, or nil if none is served there.
func V3(served []*kinds.Kind, path string) ([]byte, error) {
	served = inGroup(served, path)
	if len(served) == 0 {
		return nil, nil
	}
	paths, defs, err := dialect(3).describe(served, packedV3)
	if err != nil {
		return nil, err
	}
	return json.Marshal(object{"openapi": "3.0.0", "info": info(), "paths": paths, "components": object{"schemas": defs}})
}

// V2 returns the one version 2 document. Of several definitions with one name, the server's own stands, or else the first.
func V2(served []*kinds.Kind, foreign ...*Foreign) ([]byte, error) {
	paths, defs, err := dialect(2).describe(served, packedV2, foreign...)
	if err != nil {
		return nil, err
	}
	document, parameters := object{"swagger": "2.0", "info": info(), "paths": paths, "definitions": defs}, map[string]json.RawMessage{}
	for _, f := range foreign {
		addMissing(parameters, f.Parameters)
		document["parameters"] = parameters
	}
	return json.Marshal(document)
}

// V2Protobuf converts a document from V2.
func V2Protobuf(document []byte) ([]byte, error) {
	return toProtobuf(openapiv2.ParseDocument(document))
}

// V3Protobuf converts a document from V3.
func V3Protobuf(document []byte) ([]byte, error) {
	return toProtobuf(openapiv3.ParseDocument(document))
}

func toProtobuf[M proto.Message](document M, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return proto.Marshal(document)
}

func info() object { return object{"title": "Kubernetes", "version": version.Kubernetes().GitVersion} }

// dialect is a version of OpenAPI.
type dialect int

func (d dialect) describe(served []*kinds.Kind, packed []byte, foreign ...*Foreign) (paths json.RawMessage, used definitions, err error) {
	defs, err := unpack(packed)
	if err != nil {
		return nil, nil, err
	}
	routes := object{}
	for _, k := range served {
		d.addRoutes(routes, k)
		if k.Schema == nil {
			continue
		}
		defs[ModelName(k)], err = k.Schema(int(d))
		if err != nil {
			return nil, nil, err
		}
		defs[ModelName(k)+"List"], err = json.Marshal(d.listSchema(k))
		if err != nil {
			return nil, nil, err
		}
	}
	for _, f := range foreign {
		addMissing(defs, f.Definitions)
		for path, route := range f.Paths {
			routes[path] = route
		}
	}
	paths, err = json.Marshal(routes)
	return paths, defs.reachable(paths), err
}

func (d dialect) ref(model string) object {
	if d == 2 {
		return object{"$ref": "#/definitions/" + model}
	}
	return object{"$ref": "#/components/schemas/" + model}
}

func (d dialect) listSchema(k *kinds.Kind) object {
	return object{
		"type": "object", "required": []string{"items"},
		"properties": object{
			"apiVersion": object{"type": "string"},
			"kind":       object{"type": "string"},
			"metadata":   d.ref(metaPackage + "ListMeta"),
			"items":      object{"type": "array", "items": d.ref(ModelName(k))},
		},
		"x-kubernetes-group-version-kind": []object{kindExtension(k.GroupVersion.WithKind(k.ListKind))},
	}
}
