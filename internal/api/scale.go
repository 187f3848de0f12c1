package api

import (
	"errors"
	"fmt"
	"net/http"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

func scaleKind() schema.GroupVersionKind { return autoscalingv1.SchemeGroupVersion.WithKind("Scale") }

func serveScale(c *Call) error {
	obj, err := c.scaled()
	if err != nil {
		return err
	}
	scale, err := c.Kind.ScaleOf(obj)
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, scale)
}

// scaled carries out a call to the scale subresource, and returns the object behind it.
func (c *Call) scaled() (kinds.Object, error) {
	var req registry.Request
	var err error
	switch c.Info.Verb {
	case "get":
		return c.Object()
	case "update":
		req, err = c.scaleUpdate()
	default:
		req, err = c.scalePatch()
	}
	if err != nil {
		return nil, err
	}
	result, err := c.server.Registry.Do(c.Context(), req)
	return result.Object, err
}

func (c *Call) scaleUpdate() (registry.Request, error) {
	req, err := c.updateRequest()
	if err != nil {
		return req, err
	}
	scale := &autoscalingv1.Scale{}
	req.Edit = func(current kinds.Object) (kinds.Object, error) { return c.withScale(current, scale) }
	return req, c.Decode(scaleKind(), scale)
}

func (c *Call) scalePatch() (registry.Request, error) {
	req, p, err := c.patchRequest()
	if err != nil {
		return req, err
	}
	if req.Apply != nil {
		req.Apply.Config, err = c.replicasConfig(req.Apply.Config)
		return req, err
	}
	req.Edit = func(current kinds.Object) (kinds.Object, error) {
		scale, err := c.Kind.ScaleOf(current)
		if err != nil && !errors.Is(err, kinds.ErrNoReplicas) {
			return nil, err
		}
		patched := &autoscalingv1.Scale{}
		if err := p.apply(scale, patched); err != nil {
			return nil, err
		}
		return c.withScale(current, patched)
	}
	return req, nil
}

// replicasConfig turns the apply of a Scale into an apply of the one field that it stands for.
func (c *Call) replicasConfig(scale *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if err := checkKind(scaleKind(), scale); err != nil {
		return nil, err
	}
	config := &unstructured.Unstructured{}
	config.SetGroupVersionKind(c.Kind.GVK())
	config.SetName(c.Info.Name)
	config.SetResourceVersion(scale.GetResourceVersion())
	replicas, found, err := unstructured.NestedInt64(scale.Object, "spec", "replicas")
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	} else if found {
		err = unstructured.SetNestedField(config.Object, replicas, c.Kind.Scale.Path...)
	}
	return config, err
}

// withScale returns a copy of current with the replicas, and under the preconditions, of scale.
func (c *Call) withScale(current kinds.Object, scale *autoscalingv1.Scale) (kinds.Object, error) {
	if n := scale.Spec.Replicas; n < 0 && !c.Kind.Custom() { // which reports it at its own path
		return nil, apierrors.NewInvalid(scaleKind().GroupKind(), scale.Name,
			field.ErrorList{field.Invalid(field.NewPath("spec", "replicas"), n, "must be greater than or equal to 0")})
	}
	if scale.UID != "" && scale.UID != current.GetUID() {
		return nil, apierrors.NewConflict(c.Kind.GroupResource(), c.Info.Name,
			fmt.Errorf("Precondition failed: UID in precondition: %s, UID in object meta: %s", scale.UID, current.GetUID()))
	}
	obj := current.DeepCopyObject().(kinds.Object)
	obj.SetName(scale.Name)
	if scale.ResourceVersion != "" {
		obj.SetResourceVersion(scale.ResourceVersion)
	}
	return obj, c.Kind.Scale.Set(obj, scale.Spec.Replicas)
}
