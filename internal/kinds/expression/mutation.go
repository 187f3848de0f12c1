package expression

import (
	"context"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apiserver/pkg/admission"
	library "k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/admission/plugin/policy/mutating/patch"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
)

// Mutation is one compiled step of a MutatingAdmissionPolicy.
type Mutation struct {
	patcher   patch.Patcher
	variables *library.CompositedCompiler
}

// CompileMutation compiles a mutation that has passed validation, in a scope that offers Patches.
func (s *Scope) CompileMutation(m registrationv1.Mutation) Mutation {
	evaluator := func(role Role, text string) library.MutatingEvaluator {
		return library.NewMutatingEvaluator(s.Compile(role, text).compiled[0])
	}
	if m.PatchType == registrationv1.PatchTypeJSONPatch {
		return Mutation{patch.NewJSONPatcher(evaluator(JSONPatch, m.JSONPatch.Expression)), s.variables}
	}
	return Mutation{patch.NewApplyConfigurationPatcher(evaluator(ApplyConfiguration, m.ApplyConfiguration.Expression)), s.variables}
}

// Apply returns the input's object as the mutation would have it, perhaps unstructured. types says how lists and maps merge.
func (m Mutation) Apply(ctx context.Context, in Input, types managedfields.TypeConverter) (runtime.Object, error) {
	if m.variables != nil {
		ctx = m.variables.CreateContext(ctx)
	}
	scheme := runtime.NewScheme() // by which the result of a JSON patch is decoded
	scheme.AddKnownTypeWithName(in.Objects.VersionedKind, in.Objects.VersionedObject.Object())
	return m.patcher.Patch(ctx, patch.Request{
		MatchedResource: schema.GroupVersionResource(in.Request.Resource), VersionedAttributes: in.Objects,
		OptionalVariables: in.OptionalVariableBindings, Namespace: in.Namespace, TypeConverter: types,
		ObjectInterfaces: admission.NewObjectInterfacesFromScheme(scheme),
	}, celconfig.RuntimeCELCostBudget)
}
