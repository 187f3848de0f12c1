package dynamic

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// params returns the objects to evaluate a policy with, once each. Without any to look for, that is one nil.
func (s *subject) params(kind *registrationv1.ParamKind, ref *registrationv1.ParamRef) (params []runtime.Object, err error) {
	if kind == nil || ref == nil {
		return []runtime.Object{nil}, nil
	}
	gvk, namespace := schema.FromAPIVersionAndKind(kind.APIVersion, kind.Kind), ref.Namespace
	k := s.catalog.ByGVK(gvk)
	switch {
	case k == nil:
		return nil, fmt.Errorf("failed to find resource referenced by paramKind: '%s'", gvk)
	case !k.Namespaced && namespace != "":
		return nil, errors.New("paramRef.namespace must not be provided for a cluster-scoped `paramKind`")
	case k.Namespaced:
		namespace = cmp.Or(namespace, s.namespace())
		if namespace == "" {
			return nil, errors.New("cannot use namespaced paramRef in policy binding that matches cluster-scoped resources")
		}
	}
	var found []kinds.Object
	if ref.Selector != nil {
		wanted := selector(ref.Selector)
		found = slices.DeleteFunc(slices.Collect(s.State.List(k.Resource, namespace)), func(obj kinds.Object) bool {
			return !wanted.Matches(labels.Set(obj.GetLabels()))
		})
	} else if obj := s.State.Get(k.Key(namespace, ref.Name)); obj != nil {
		found = append(found, obj)
	}
	if len(found) == 0 && *ref.ParameterNotFoundAction == registrationv1.DenyAction {
		return nil, errors.New("no params found for policy binding with `Deny` parameterNotFoundAction")
	}
	for _, obj := range found {
		if obj, err = k.FromStored(obj); err != nil {
			return nil, err
		}
		params = append(params, k.Named(obj))
	}
	return params, nil
}

// paramSource is where a policy's parameters come from. A policy names the kind, and a binding adds the objects.
type paramSource struct {
	kind *registrationv1.ParamKind
	ref  *registrationv1.ParamRef
}

// paramSourceOf returns the zero value for an object that names no parameters. A binding's policy may not exist yet.
func paramSourceOf(state store.Reader, obj kinds.Object) (source paramSource) {
	var policy kinds.Object
	switch b := obj.(type) {
	case *registrationv1.ValidatingAdmissionPolicy:
		source.kind = b.Spec.ParamKind
	case *registrationv1.MutatingAdmissionPolicy:
		source.kind = b.Spec.ParamKind
	case *registrationv1.ValidatingAdmissionPolicyBinding:
		source.ref, policy = b.Spec.ParamRef, state.Get(policies.Key("", b.Spec.PolicyName))
	case *registrationv1.MutatingAdmissionPolicyBinding:
		source.ref, policy = b.Spec.ParamRef, state.Get(mutators.Key("", b.Spec.PolicyName))
	}
	if source.ref != nil {
		source.kind = paramSourceOf(state, policy).kind
	}
	return source
}

// authorizeParams refuses parameters that the writer may not read, since a policy can show them in a message or a mutation.
func (a *Admitter) authorizeParams(w *registry.Write) error {
	source := paramSourceOf(w.State, w.New)
	if source == (paramSource{}) || reflect.DeepEqual(source, paramSourceOf(w.State, w.Old)) {
		return nil
	}
	apiGroup, resource := "*", "*" // What is not known yet may come to be anything.
	if source.kind != nil {
		gvk := schema.FromAPIVersionAndKind(source.kind.APIVersion, source.kind.Kind)
		apiGroup = gvk.Group
		if k := a.catalog.ByGVK(gvk); k != nil {
			resource = k.Plural
		}
	}
	path, verb, namespace, name := "paramKind", "get", "", "*"
	if ref := source.ref; ref != nil {
		path, namespace, name = "paramRef", ref.Namespace, ref.Name
		if ref.Selector != nil {
			verb = "list"
		}
	}
	if rbac.May(w, verb, apiGroup, resource, namespace, name) {
		return nil
	}
	why := fmt.Sprintf("user %q needs the right to %s for these parameters", w.User.GetName(), rbac.Describe(verb, apiGroup, resource, ""))
	return check.Refusal(w.Kind.GVK().GroupKind(), w.Name, field.ErrorList{field.Forbidden(field.NewPath("spec", path), why)})
}
