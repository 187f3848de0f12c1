package dynamic

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	library "k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	kjson "sigs.k8s.io/json"

	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/expression"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// subject is a write as webhooks and policies see it.
type subject struct {
	*registry.Write
	catalog *kinds.Catalog
	others  []*kinds.Kind // nil until equivalents is asked
}

func (s *subject) isScale() bool     { return s.Subresource == "scale" }
func (s *subject) isNamespace() bool { return s.Kind.Resource == kinds.Namespaces.Resource() }

// isAction reports whether New is something done to the object, such as an Eviction.
func (s *subject) isAction() bool {
	return s.Verb == registry.Connect || s.Verb == registry.Create && s.Subresource != ""
}

// namespace returns the namespace of the request. That of a Namespace is its name.
func (s *subject) namespace() string {
	if s.isNamespace() {
		return s.Name
	}
	return s.Namespace
}

// equivalents returns the other kinds through which the same write could have come.
func (s *subject) equivalents() []*kinds.Kind {
	if s.others == nil {
		s.others = slices.DeleteFunc(s.catalog.All(), func(k *kinds.Kind) bool {
			return k.Resource != s.Kind.Resource || k == s.Kind || s.Subresource != "" && k.SubresourceVerbs(s.Subresource) == nil
		})
	}
	return s.others
}

// objectKind returns the kind of the objects that are shown for a write to k.
func (s *subject) objectKind(k *kinds.Kind) schema.GroupVersionKind {
	switch _, binding := s.New.(*corev1.Binding); {
	case binding:
		return corev1.SchemeGroupVersion.WithKind("Binding")
	case s.isAction():
		return s.New.GetObjectKind().GroupVersionKind()
	case s.isScale():
		return autoscalingv1.SchemeGroupVersion.WithKind("Scale")
	}
	return k.GVK()
}

// attributes describes the write as if it had come through k. They hold no objects.
func (s *subject) attributes(k *kinds.Kind) admission.Attributes {
	return admission.NewAttributesRecord(nil, nil, s.objectKind(k), s.namespace(), s.Name, k.GVR(), s.Subresource,
		admission.Operation(s.Verb), s.options(), s.DryRun, s.User)
}

func (s *subject) options() runtime.Object {
	var dryRun []string
	if s.DryRun {
		dryRun = []string{metav1.DryRunAll}
	}
	named := func(kind string) metav1.TypeMeta {
		return metav1.TypeMeta{APIVersion: metav1.SchemeGroupVersion.String(), Kind: kind}
	}
	switch s.Verb {
	case registry.Create:
		return &metav1.CreateOptions{TypeMeta: named("CreateOptions"), DryRun: dryRun}
	case registry.Update:
		return &metav1.UpdateOptions{TypeMeta: named("UpdateOptions"), DryRun: dryRun}
	case registry.Delete:
		options := s.DeleteOptions
		options.TypeMeta, options.DryRun = named("DeleteOptions"), dryRun
		return &options
	}
	return nil
}

// input returns the write in the version of k, for expressions and for reviews.
func (s *subject) input(k *kinds.Kind) (in expression.Input, err error) {
	obj, err := s.show(s.New, k)
	if err != nil {
		return in, err
	}
	old, err := s.show(s.Old, k)
	if err != nil {
		return in, err
	}
	attributes, gvk := s.attributes(s.Kind), s.objectKind(k)
	in.Objects = &admission.VersionedAttributes{
		Attributes: attributes, VersionedKind: gvk,
		VersionedObject: admission.NewLazyObject(obj), VersionedOldObject: admission.NewLazyObject(old),
	}
	in.Request = library.CreateAdmissionRequest(attributes, metav1.GroupVersionResource(k.GVR()), metav1.GroupVersionKind(gvk))
	in.Namespace = library.CreateNamespaceObject(kinds.Namespaces.Get(s.State, "", s.Namespace))
	in.Authorizer = authorizer.AuthorizerFunc(func(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		allowed, reason := rbac.Authorize(s.State, a)
		if allowed {
			return authorizer.DecisionAllow, reason, nil
		}
		return authorizer.DecisionNoOpinion, reason, nil
	})
	return in, nil
}

func (s *subject) show(obj kinds.Object, k *kinds.Kind) (_ runtime.Object, err error) {
	switch {
	case obj == nil:
		return nil, nil
	case s.isScale():
		scale, _ := s.Kind.ScaleOf(obj) // validation reports replicas that cannot be read
		return scale, nil
	case !s.isAction():
		if obj, err = convert(obj, s.Kind, k); err != nil {
			return nil, err
		}
	}
	obj = kinds.Shallow(obj)
	obj.GetObjectKind().SetGroupVersionKind(s.objectKind(k))
	return obj, nil
}

// replace makes the write's new object from a document: what show returned for k, as a webhook or policy has edited it.
func (s *subject) replace(shown runtime.Object, document []byte, k *kinds.Kind) (err error) {
	obj := reflect.New(reflect.TypeOf(shown).Elem()).Interface().(kinds.Object)
	if err := weight.CheckQuantities(document, obj); err != nil { // It may have been copied from an annotation.
		return err
	}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(document, obj); err != nil {
		return err
	}
	if got, want := obj.GetObjectKind().GroupVersionKind(), s.objectKind(k); got != want {
		return fmt.Errorf("it turned a %s into a %s", want, got)
	}
	switch {
	case s.isScale():
		s.New = s.New.DeepCopyObject().(kinds.Object)
		return s.Kind.Scale.Set(s.New, obj.(*autoscalingv1.Scale).Spec.Replicas)
	case !s.isAction():
		k.Default(obj)
		if obj, err = convert(obj, k, s.Kind); err != nil {
			return err
		}
		s.Kind.Default(obj)
	}
	if !k.Custom() { // a built-in object is named only to be shown
		obj.GetObjectKind().SetGroupVersionKind(s.New.GetObjectKind().GroupVersionKind())
	}
	s.New = obj
	return nil
}

func convert(obj kinds.Object, from, to *kinds.Kind) (kinds.Object, error) {
	if from == to {
		return obj, nil
	}
	stored, err := from.ToStored(obj)
	if err != nil {
		return nil, err
	}
	return to.FromStored(stored)
}
