package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/http"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// patch is the body of a PATCH.
type patch struct {
	*Call
	kind types.PatchType
	body []byte
}

func servePatch(c *Call) error {
	req, p, err := c.patchRequest()
	if err != nil {
		return err
	}
	if req.Apply == nil {
		req.Edit = p.edit
	}
	return c.write(req)
}

// edit returns a patched copy of a stored object. Turning an object into JSON and
// back is most of a patch's cost, so the parts that it cannot reach stay out of that.
func (p patch) edit(stored kinds.Object) (kinds.Object, error) {
	current, patched := p.Kind.Named(stored), p.Kind.New()
	if !p.mayReach("managedFields") {
		current.SetManagedFields(nil) // they are kept when left out
	}
	if p.mayReach("spec") || p.Kind.Custom() {
		return patched, p.apply(current, patched)
	}
	spec := p.Kind.New()
	kinds.CopySpec(spec, stored)
	kinds.CopySpec(current, nil)
	err := p.apply(current, patched)
	kinds.CopySpec(patched, spec.DeepCopyObject().(kinds.Object))
	return patched, err
}

// mayReach reports whether the patch could touch a field. It errs towards yes: a name
// can be escaped, and a directive or an operation can act on a field's parent.
func (p patch) mayReach(field string) bool {
	return p.kind == types.JSONPatchType || bytes.Contains(p.body, []byte(field)) || bytes.Contains(p.body, []byte(`\u`)) ||
		bytes.Contains(p.body, []byte(`"$patch"`)) || bytes.Contains(p.body, []byte(`"$retainKeys"`))
}

// patchRequest reads a patch. For a server-side apply the request is complete.
func (c *Call) patchRequest() (req registry.Request, p patch, err error) {
	p = patch{Call: c, kind: types.PatchType(c.contentType())}
	switch p.kind {
	case types.JSONPatchType, types.MergePatchType, types.ApplyYAMLPatchType:
	default:
		accepted := []string{string(types.JSONPatchType), string(types.MergePatchType), string(types.ApplyYAMLPatchType)}
		if c.Kind.Custom() {
			return req, p, errMediaType(accepted...)
		} else if p.kind != types.StrategicMergePatchType {
			return req, p, errMediaType(append(accepted, string(types.StrategicMergePatchType))...)
		}
	}
	var opts metav1.PatchOptions
	query := c.Query()
	if err := metav1.Convert_url_Values_To_v1_PatchOptions(&query, &opts, nil); err != nil {
		return req, p, apierrors.NewBadRequest(err.Error())
	}
	if err := errOptions("PatchOptions", validation.ValidatePatchOptions(&opts, p.kind)); err != nil {
		return req, p, err
	}
	if req, err = c.updateRequest(); err != nil {
		return req, p, err
	}
	if p.body, err = c.readBody(); err != nil {
		return req, p, err
	}
	if p.kind != types.ApplyYAMLPatchType {
		return req, p, c.admit(weight.JSON(p.body))
	}

	req.Apply = &registry.Apply{Config: &unstructured.Unstructured{}, Force: ptr.Deref(opts.Force, false)}
	return req, p, p.malformed(p.decodeConfig(req.Apply.Config))
}

// decodeConfig reads what a server-side apply asks for.
func (p patch) decodeConfig(config *unstructured.Unstructured) error {
	strictErrs, err := unmarshalYAML(p.body, config, p.admit)
	if err != nil {
		return err
	}
	if !p.Kind.Custom() { // the merge will parse its quantities
		document, _ := json.Marshal(config.Object) // it was JSON a moment ago
		if err := weight.CheckQuantities(document, p.Kind.New()); err != nil {
			return err
		}
	}
	return p.validateFields(strictErrs)
}

func (p patch) malformed(err error) error {
	if err == nil || isStatus(err) {
		return err
	}
	return apierrors.NewBadRequest("error decoding patch: " + p.describe(err))
}

// apply patches current, which says what kind it is, and leaves the result in the empty object patched.
func (p patch) apply(current, patched runtime.Object) error {
	var strictErrs []error
	var document []byte
	var err error
	if p.kind == types.JSONPatchType {
		document, err = p.applyOperations(current)
	} else {
		document, strictErrs, err = p.merge(current)
	}
	if err != nil {
		return err
	}
	more, err := unmarshalJSON(document, patched, p.admitPatched(current))
	if err == nil {
		if err := checkKind(current.GetObjectKind().GroupVersionKind(), patched); err != nil {
			return err
		}
		err = p.pruneAndValidateFields(patched, append(strictErrs, more...))
	}
	if err != nil && !isStatus(err) {
		// Upstream quotes the whole patched object here, values of Secrets and all.
		invalid := field.Invalid(field.NewPath("patch"), field.OmitValueType{}, p.describe(err))
		return apierrors.NewInvalid(schema.GroupKind{}, "", field.ErrorList{invalid})
	}
	return err
}

func (p patch) applyOperations(current runtime.Object) ([]byte, error) {
	operations, err := jsonpatch.DecodePatch(p.body)
	if err != nil {
		return nil, p.malformed(err)
	}
	document, err := json.Marshal(current)
	if err != nil {
		return nil, err
	}
	if err := checkOperations(len(operations), document, p.body); err != nil {
		return nil, err
	}
	if document, err = operations.Apply(document); err != nil {
		message := "the server rejected our request due to an error in our request: " + p.describe(err)
		return nil, statusError(http.StatusUnprocessableEntity, metav1.StatusReasonInvalid, message)
	}
	return document, nil
}

// merge applies a merge patch, plain or strategic.
func (p patch) merge(current runtime.Object) (document []byte, strictErrs []error, err error) {
	var changes unstructured.Unstructured
	if strictErrs, err = unmarshalJSON(p.body, &changes, p.admit); err != nil {
		return nil, nil, p.malformed(err)
	} else if changes.Object == nil {
		return nil, nil, p.malformed(errors.New("it is not an object"))
	}
	if p.kind == types.MergePatchType {
		if document, err = json.Marshal(current); err != nil {
			return nil, nil, err
		}
		document, err = jsonpatch.MergePatch(document, p.body)
		return document, strictErrs, p.malformed(err)
	}

	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(current)
	if err != nil {
		return nil, nil, err
	}
	meta, err := strategicpatch.NewPatchMetaFromStruct(current)
	if err != nil {
		return nil, nil, err
	}
	if err := checkMergedLists(content, changes.Object, meta); err != nil {
		return nil, nil, err
	}
	merged, err := strategicpatch.StrategicMergeMapPatchUsingLookupPatchMeta(content, changes.Object, meta)
	if err != nil {
		return nil, nil, apierrors.NewBadRequest(p.describe(err))
	}
	document, err = json.Marshal(merged)
	return document, strictErrs, err
}
