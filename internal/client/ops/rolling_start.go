package ops

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/names"
)

// find works out the kind, and how far an earlier run came.
func (u *update) find(ctx context.Context) error {
	kinds, err := u.candidates(ctx)
	if err != nil {
		return err
	}
	for _, k := range kinds {
		u.kind, u.api = k, u.Client.api(k, u.namespace)
		list, err := u.api.List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		var namesake bool
		for i := range list.Items {
			switch obj := &list.Items[i]; {
			case obj.GetName() == u.Old:
				u.old = obj
			case continues(obj, u.Old):
				u.next = obj
			default:
				namesake = namesake || obj.GetName() == u.New
			}
		}
		if u.old != nil && u.next != nil && u.next.GetAnnotations()[updateSource] != sourceID(u.old) {
			u.old = nil // a later one of that name
		}
		if u.old != nil || u.next != nil || namesake {
			break
		}
	}
	if u.next != nil && u.New != "" && u.New != u.next.GetName() {
		return fmt.Errorf("%s is already being replaced by %s: finish that update, or undo it with --rollback", u.Old, u.next.GetName())
	}
	return nil
}

// candidates returns the kinds that the command can mean, and leaves bare names in Old and New.
func (u *update) candidates(ctx context.Context) ([]kind, error) {
	kinds := []kind{builtin("", "ReplicationController"), builtin("apps", "ReplicaSet")}
	narrow := func(k kind) error {
		if !slices.ContainsFunc(kinds, func(allowed kind) bool { return k.is(allowed.Group, allowed.Kind) }) {
			return fmt.Errorf("rolling-update replaces a ReplicationController or a ReplicaSet with another of its kind; "+
				"for a %s, use `wherry deploy`", k.Kind)
		}
		kinds = []kind{k}
		return nil
	}
	for _, name := range []*string{&u.Old, &u.New} {
		if strings.Contains(*name, "/") {
			r, err := u.ref(ctx, []string{*name})
			if err == nil {
				*name, err = r.name, narrow(r.kind)
			}
			if err != nil {
				return nil, err
			}
		}
	}
	if u.File != nil {
		if len(u.File) != 1 {
			return nil, fmt.Errorf("the file must hold one controller, and has %s", terminal.Count(len(u.File), "object"))
		}
		items, err := u.resolve(ctx, u.File, true)
		if err == nil {
			err = narrow(items[0].kind)
		}
		if err != nil {
			return nil, err
		}
		u.New = cmp.Or(u.New, items[0].name)
		if u.New != items[0].name {
			return nil, fmt.Errorf("%s: the file is for %s, not %s: leave the second name out",
				items[0].Position("metadata.name"), items[0].name, u.New)
		}
		if u.New == u.Old {
			return nil, fmt.Errorf("%s: the new controller needs another name than %s", items[0].Position("metadata.name"), u.Old)
		}
	}
	if u.New == u.Old {
		u.New = ""
	}
	return kinds, nil
}

func sourceID(old *object) string { return old.GetName() + ":" + string(old.GetUID()) }

func temporaryName(old, hash string) string { return old[:min(len(old), 242)] + "-" + hash }

// begin creates the new controller, empty. It leaves next nil if there is nothing to do.
func (u *update) begin(ctx context.Context) error {
	if u.old == nil {
		if u.New != "" { // the run before may have been interrupted just as it finished
			if there, err := u.api.Get(ctx, u.New, metav1.GetOptions{}); err == nil {
				if same, err := u.hasRequestedTemplate(ctx, there); err == nil && same {
					u.out.Say("%s has already replaced %s.", u.New, u.Old)
					return nil
				}
			}
		}
		return u.notFound()
	}
	if owner := metav1.GetControllerOf(u.old); owner != nil {
		return fmt.Errorf("%s belongs to %s %s: change that instead, with `wherry deploy`", kindAndName(u.old), owner.Kind, owner.Name)
	}
	if source := u.old.GetAnnotations()[updateSource]; source != "" {
		source, _, _ = strings.Cut(source, ":")
		return fmt.Errorf("%s is still replacing %s: finish that update first", u.Old, source)
	}
	next, err := u.successor()
	if err != nil || next == nil {
		return err
	}
	desired := size(u.old)
	if replicas := as[workload](next).Spec.Replicas; replicas != nil {
		desired = int64(*replicas)
	}
	if desired < 0 {
		return fmt.Errorf("%s: spec.replicas: must not be negative", u.File[0].Position("spec.replicas"))
	}
	next.SetAnnotations(labels.Merge(next.GetAnnotations(), labels.Set{
		updateSource:     sourceID(u.old),
		desiredReplicas:  strconv.FormatInt(desired, 10),
		originalReplicas: strconv.FormatInt(size(u.old), 10),
	}))
	if err := unstructured.SetNestedField(next.Object, int64(0), "spec", "replicas"); err != nil {
		return err
	}
	u.next, err = u.api.Create(ctx, next, metav1.CreateOptions{DryRun: dryRun(u.DryRun)})
	switch {
	case apierrors.IsAlreadyExists(err):
		return fmt.Errorf("%s already exists, and is not replacing %s: choose another name", kindAndName(next), u.Old)
	case err != nil && u.File != nil:
		return (&item{Object: u.File[0], ref: ref{u.kind, u.namespace, u.New}}).locate(err)
	case err == nil:
		u.reportWrite(u.DryRun, "Creating %s", next.GetName())
	}
	return readable(err)
}

// successor returns the controller that was asked for, or nil if the old one is just that.
func (u *update) successor() (*object, error) {
	if u.File != nil {
		if sameSelector(u.File[0].Unstructured, u.old) {
			return nil, fmt.Errorf("%s: %s has the same selector as %s: give at least one label another value",
				u.File[0].Position("spec.selector"), u.New, u.Old)
		}
		return u.File[0].DeepCopy(), nil
	}
	next := copyOf(u.old, u.New)
	container, err := u.container(next)
	if err != nil {
		return nil, err
	}
	if container["image"] == u.Image && u.New == "" {
		u.out.Say("%s already runs %s.", u.Old, u.Image)
		return nil, nil
	}
	container["image"] = u.Image
	spec, _ := json.Marshal(next.Object["spec"]) // it came from JSON
	hash := fmt.Sprintf("%.5x", sha256.Sum256(spec))
	next.SetName(cmp.Or(u.New, temporaryName(u.Old, hash)))
	selector := []string{"spec", "selector", names.TemplateHash}
	if u.kind.Kind == "ReplicaSet" {
		selector = []string{"spec", "selector", "matchLabels", names.TemplateHash}
	}
	return next, errors.Join(
		unstructured.SetNestedField(next.Object, hash, selector...),
		unstructured.SetNestedField(next.Object, hash, "spec", "template", "metadata", "labels", names.TemplateHash))
}

// container returns the one whose image is to change.
func (u *update) container(controller *object) (map[string]any, error) {
	containers := itemsAt(controller.Object, "spec", "template", "spec", "containers")
	var names []string
	for _, c := range containers {
		if c["name"] == u.Container || u.Container == "" && len(containers) == 1 {
			return c, nil
		}
		names = append(names, fmt.Sprint(c["name"]))
	}
	return nil, fmt.Errorf("choose a container of %s with --container: %s", u.Old, strings.Join(names, ", "))
}

func copyOf(obj *object, name string) *object {
	copied := obj.DeepCopy()
	stripServerFields(copied)
	stripAnnotations(copied)
	copied.SetFinalizers(nil)
	copied.SetGenerateName("")
	copied.SetName(name)
	return copied
}

func sameSelector(a, b *object) bool {
	selector := func(obj *object) string {
		spec := as[workload](obj).Spec
		return cmp.Or(spec.Selector.parsed().String(), labels.Set(spec.Template.Labels).String()) // a ReplicationController's default
	}
	return selector(a) == selector(b)
}

// hasRequestedTemplate reports whether a controller has the template that the command asks for.
func (u *update) hasRequestedTemplate(ctx context.Context, there *object) (bool, error) {
	if u.File == nil {
		container, err := u.container(there)
		return container["image"] == u.Image, err
	}
	template, _, _ := unstructured.NestedMap(u.File[0].Object, "spec", "template")
	trial := there.DeepCopy() // only the server knows the defaults
	trial.SetResourceVersion("")
	if err := unstructured.SetNestedMap(trial.Object, template, "spec", "template"); err != nil {
		return false, err
	}
	trial, err := u.api.Update(ctx, trial, metav1.UpdateOptions{DryRun: dryRun(true)})
	if apierrors.IsInvalid(err) {
		return false, nil
	}
	return err == nil && equality.Semantic.DeepEqual(as[workload](trial).Spec.Template, as[workload](there).Spec.Template), err
}

func (u *update) resume(ctx context.Context) error {
	name := u.next.GetName()
	if same, err := u.hasRequestedTemplate(ctx, u.next); err != nil {
		return err
	} else if !same {
		return fmt.Errorf("%s is already being replaced by %s, which has another template: "+
			"finish that update, or undo it with --rollback", u.Old, name)
	}
	desired := u.savedCount(desiredReplicas)
	if desired < 0 {
		return fmt.Errorf("%s has no readable %s: set it to the number of pods that you want", kindAndName(u.next), desiredReplicas)
	}
	u.reportWrite(u.DryRun, "Continuing update with existing controller %s.", name)
	if u.old == nil {
		if u.DryRun || size(u.next) == desired || u.next.GetDeletionTimestamp() != nil {
			return nil
		}
		u.out.Say("Resizing %s replicas: %d -> %d", name, size(u.next), desired) // somebody deleted the old one early
		if _, err := u.resize(ctx, u.next, desired); err != nil {
			return err
		}
		_, err := u.follow(ctx, followOptions{timeout: u.Timeout, quiet: true}, ref{u.kind, u.namespace, name})
		return err
	}
	return u.recordTotal(ctx)
}

// recordTotal completes the progress of an update that was begun without the original size.
func (u *update) recordTotal(ctx context.Context) (err error) {
	if u.savedCount(originalReplicas) >= 0 {
		return nil
	}
	total := labels.Set{originalReplicas: strconv.FormatInt(size(u.old)+size(u.next), 10)}
	u.next, err = modify(ctx, u.api, u.next.GetName(), metav1.UpdateOptions{DryRun: dryRun(u.DryRun)}, func(obj *object) (bool, error) {
		obj.SetAnnotations(labels.Merge(obj.GetAnnotations(), total))
		return true, nil
	})
	return err
}
