package wherrytest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/wherry-k8s/wherry/internal/registry"
)

func (c *Cluster) load(paths []string) error {
	objects, err := readManifests(paths)
	if err != nil {
		return err
	}
	reg := c.server.Registry
	for _, obj := range objects {
		k := reg.Catalog.ByGVK(obj.GroupVersionKind())
		if k == nil {
			return fmt.Errorf("%s %q: %s serves no such kind", obj.GetKind(), obj.GetName(), obj.GetAPIVersion())
		}
		if _, err := reg.Do(context.Background(), registry.Request{
			Verb: registry.Update, Kind: k, Namespace: cmp.Or(obj.GetNamespace(), metav1.NamespaceDefault), Name: obj.GetName(),
			Apply: &registry.Apply{Config: obj}, Manager: "wherrytest",
		}); err != nil {
			return fmt.Errorf("%s %q: %w", obj.GetKind(), obj.GetName(), err)
		}
	}
	return nil
}

func readManifests(paths []string) (objects []*unstructured.Unstructured, err error) {
	for _, root := range paths {
		err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || path != root && !slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path)) {
				return err
			}
			f, err := os.Open(path)
			if err != nil {
				return err
			}
			defer f.Close()
			for decoder := yaml.NewYAMLOrJSONDecoder(f, 4096); ; {
				obj := &unstructured.Unstructured{}
				if err := decoder.Decode(obj); errors.Is(err, io.EOF) {
					return nil
				} else if err != nil {
					return fmt.Errorf("%s: %w", path, err)
				} else if obj.Object != nil {
					objects = append(objects, obj)
				}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	early := func(obj *unstructured.Unstructured) int {
		return slices.Index([]string{"CustomResourceDefinition", "Namespace"}, obj.GetKind())
	}
	slices.SortStableFunc(objects, func(a, b *unstructured.Unstructured) int { return early(b) - early(a) })
	return objects, nil
}
