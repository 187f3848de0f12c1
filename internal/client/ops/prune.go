package ops

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/wherry-k8s/wherry/internal/client/manifest"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// holdsData reports whether deleting an object of a kind may take data with it that no file can bring back.
func (k kind) holdsData() bool {
	return k.is("", "PersistentVolumeClaim") || k.is("", "PersistentVolume") || k.is("apiextensions.k8s.io", "CustomResourceDefinition")
}

// A stray is a member of the set that the files no longer hold.
type stray struct {
	ref
	obj *object
}

// prune deletes the strays that it is asked to, but for data, and for configuration that a rollback may need.
func (d *deployRun) prune(ctx context.Context, items []*item) error {
	if d.Prunes == nil {
		return nil
	}
	strays, err := d.strays(ctx, items)
	if err != nil {
		return err
	}
	going := sets.New[types.UID]()
	var needed map[string]bool
	for _, s := range strays {
		if s.kind.isConfig() {
			if needed == nil { // The workloads come first, so it is known by now which of them are going.
				if needed, err = d.configInUse(ctx, going); err != nil {
					return err
				}
			}
			if needed[s.namespace+"/"+s.kind.Kind+"/"+s.name] {
				continue
			}
		}
		if s.kind.holdsData() {
			d.out.Say("%s is no longer in the files, and is kept for its data: `kubectl delete %[1]s` removes it", s.ref)
			continue
		}
		options := metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground), DryRun: dryRun(d.DryRun)}
		if err := remove(ctx, d.at(s.ref), s.obj, options); err != nil {
			return fmt.Errorf("prune %s: %w", s.ref, err)
		}
		going.Insert(s.obj.GetUID())
		d.reportWrite(d.DryRun, "%s pruned", s.ref)
	}
	return nil
}

// strays returns them in the reverse of the order in which they were applied.
func (d *deployRun) strays(ctx context.Context, items []*item) (strays []stray, _ error) {
	wanted := sets.New[string]()
	for _, it := range items {
		wanted.Insert(it.kind.Group + it.id())
	}
	for _, k := range d.storedKinds() {
		if !d.set.kinds.Has(k.groupKind()) {
			continue
		}
		namespaces := []string{""}
		if k.Namespaced {
			namespaces = append(sets.List(d.set.namespaces), d.set.namespace)
		}
		for _, namespace := range namespaces {
			list, err := d.quietly(k, namespace).List(ctx, metav1.ListOptions{LabelSelector: setMember + "=" + d.set.id()})
			if apierrors.IsForbidden(err) && k.holdsData() {
				continue
			} else if err != nil {
				return nil, fmt.Errorf("look for %s to prune: %w", k.Name, err)
			}
			for i := range list.Items {
				obj := &list.Items[i]
				r := ref{k, namespace, obj.GetName()}
				// A controller may have copied the label, as it does from a Service to its Endpoints.
				applied := managed(obj, func(e metav1.ManagedFieldsEntry) bool { return e.Manager == manager },
					[]string{"f:metadata", "f:labels", "f:" + setMember})
				if applied && !wanted.Has(k.Group+r.id()) && obj.GetDeletionTimestamp() == nil && d.Prunes(obj.GetLabels()) {
					strays = append(strays, stray{r, obj})
				}
			}
		}
	}
	slices.SortStableFunc(strays, func(a, b stray) int { return manifest.Stage(b.obj) - manifest.Stage(a.obj) })
	return strays, nil
}

// configInUse returns the ConfigMaps and Secrets, as NAMESPACE/KIND/NAME, of the templates and kept revisions that are not going.
func (d *deployRun) configInUse(ctx context.Context, going sets.Set[types.UID]) (map[string]bool, error) {
	used := map[string]bool{}
	for _, namespace := range append(sets.List(d.set.namespaces), d.set.namespace) {
		for k, at := range map[[2]string][]string{
			{"apps", "ReplicaSet"}:         {"spec", "template", "spec"},
			{"apps", "ControllerRevision"}: {"data", "spec", "template", "spec"},
			{"batch", "Job"}:               {"spec", "template", "spec"},
			{"batch", "CronJob"}:           {"spec", "jobTemplate", "spec", "template", "spec"},
		} {
			list, err := d.quietly(builtin(k[0], k[1]), namespace).List(ctx, metav1.ListOptions{})
			if err != nil {
				return nil, fmt.Errorf("look for what a rollback needs: %w", err)
			}
			for i := range list.Items {
				obj := &list.Items[i]
				if owner := metav1.GetControllerOf(obj); going.Has(obj.GetUID()) || owner != nil && going.Has(owner.UID) {
					continue
				}
				fields, _, _ := unstructured.NestedMap(obj.Object, at...)
				for config := range objects.ConfigsOf(as[corev1.PodSpec](&object{Object: fields})) {
					used[namespace+"/"+config.Kind+"/"+config.Name] = true
				}
			}
		}
	}
	return used, nil
}
