package testcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/client/manifest"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// maxKustomizations bounds how deep they may name each other, which they could do in a circle.
const maxKustomizations = 10

// Load applies files and folders. It passes note what a kustomization asks for and does not get.
func (c *Cluster) Load(ctx context.Context, paths []string, note func(string)) error {
	paths, err := listedResources(paths, note, 0)
	if err != nil {
		return err
	}
	objects, err := manifest.Read(nil, paths...)
	if err != nil {
		return err
	}
	manifest.Sort(objects)
	for _, obj := range objects {
		k := c.Registry.Catalog.ByGVK(obj.GroupVersionKind())
		if k == nil {
			return fmt.Errorf("%s: %s %q: %s serves no such kind", obj.Position("kind"), obj.GetKind(), obj.GetName(), obj.GetAPIVersion())
		}
		if _, err := c.Registry.Do(ctx, registry.Request{
			Verb: registry.Update, Kind: k, Namespace: cmp.Or(obj.GetNamespace(), metav1.NamespaceDefault), Name: obj.GetName(),
			Apply: &registry.Apply{Config: obj.Unstructured}, Manager: "wherrytest",
		}); err != nil {
			return fmt.Errorf("%s: %s %q: %w", obj.Position(""), obj.GetKind(), obj.GetName(), err)
		}
	}
	return nil
}

// listedResources replaces each folder that has a kustomization with the resources that it lists.
// The other files there, as in kubebuilder's config/crd, are patches and settings, and no whole objects.
func listedResources(paths []string, note func(string), depth int) (all []string, err error) {
	for _, path := range paths {
		file := filepath.Join(path, "kustomization.yaml")
		if _, err := os.Stat(file); err != nil {
			all = append(all, path)
			continue
		}
		if depth == maxKustomizations {
			return nil, fmt.Errorf("%s: kustomizations name each other more than %d deep", file, maxKustomizations)
		}
		resources, others, err := readKustomization(file)
		if err == nil {
			resources, err = listedResources(resources, note, depth+1)
		}
		if err != nil {
			return nil, err
		}
		if len(others) > 0 {
			note(fmt.Sprintf("%s: only its resources are applied, without %s. For those, save the output of `kubectl kustomize`.",
				file, strings.Join(others, ", ")))
		}
		all = append(all, resources...)
	}
	return all, nil
}

// readKustomization returns the paths of its resources, and the other fields that would change them.
func readKustomization(file string) (resources, others []string, err error) {
	fields, err := manifest.ReadMapping(file)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		list, isList := fields[name].([]any)
		switch {
		case fields[name] == nil, isList && len(list) == 0, name == "apiVersion", name == "kind", name == "configurations":
		case name != "resources" && name != "bases":
			others = append(others, name)
		case !isList:
			return nil, nil, fmt.Errorf("%s: %s must be a list of files and folders", file, name)
		default:
			for _, item := range list {
				path := filepath.Join(filepath.Dir(file), fmt.Sprint(item))
				if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
					return nil, nil, fmt.Errorf("%s: it lists %q, which is no file or folder here", file, item)
				}
				resources = append(resources, path)
			}
		}
	}
	if len(resources) == 0 {
		return nil, nil, fmt.Errorf("%s: it lists no resources", file)
	}
	return resources, others, nil
}
