package kinds

import (
	"encoding/json"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/alike"
)

// Encode returns the stored form of obj: bare protobuf for a built-in kind, whose
// type the key gives, and JSON for a custom resource.
func (*Catalog) Encode(_ store.Key, obj Object) ([]byte, error) {
	switch obj := obj.(type) {
	case message:
		return obj.Marshal()
	case *Packed:
		return obj.MarshalJSON()
	}
	return json.Marshal(obj)
}

// Decode reverses Encode. It needs no custom kind to be known.
func (c *Catalog) Decode(r store.Record) (Object, error) { return c.decodeLike(r, nil, nil) }

// DecodeAll has each object share what it can with the one before: a store's records
// come in order of name, which puts the pods of one template together.
func (c *Catalog) DecodeAll(records []store.Record) (objects []Object, err error) {
	objects = make([]Object, len(records))
	for i, r := range records {
		if i > 0 && records[i-1].Key.Resource == r.Key.Resource {
			objects[i], err = c.decodeLike(r, objects[i-1], records[i-1].Value)
		} else {
			objects[i], err = c.Decode(r)
		}
		if err != nil {
			return nil, fmt.Errorf("decoding %s: %w", r.Key, err)
		}
	}
	return objects, nil
}

// decodeLike decodes a record, with the help of another object of its resource if model is not nil.
func (c *Catalog) decodeLike(r store.Record, model Object, modelValue []byte) (obj Object, err error) {
	if k := c.builtin.byResource[r.Key.Resource]; k != nil {
		obj = k.New()
	} else if r.Key.Resource == ClusterSecrets.Resource() {
		obj = &corev1.Secret{}
	} else if r.Key.Resource == PushedImages.Resource() || r.Key.Resource == PolicyShares.Resource() {
		obj = &corev1.ConfigMap{}
	}
	m, builtin := obj.(message)
	switch {
	case !builtin:
		if obj, err = packJSON(r.Value); err == nil {
			alike.Share(obj, model)
		}
		return obj, err
	case model == nil:
		err = m.Unmarshal(r.Value)
	default:
		err = alike.Unmarshal(m, model.(message), r.Value, modelValue)
	}
	nameClaimTemplates(obj)
	// A Quantity caches its text when it is first measured, encoded or printed. That
	// write must come now, before readers share the object. Tx.Put measures new objects.
	m.Size()
	return obj, err
}

// Size returns the length of obj's stored form.
func (*Catalog) Size(obj Object) int {
	switch obj := obj.(type) {
	case message:
		return obj.Size()
	case *Packed:
		metadata, _ := obj.metadataJSON() // the commit reports a failure
		return len(obj.body.before) + len(metadata) + len(obj.body.after)
	}
	data, _ := json.Marshal(obj) // the commit reports a failure
	return len(data)
}

// nameClaimTemplates restores the only embedded TypeMeta, which protobuf drops.
func nameClaimTemplates(obj Object) {
	if set, ok := obj.(*appsv1.StatefulSet); ok {
		for i := range set.Spec.VolumeClaimTemplates {
			set.Spec.VolumeClaimTemplates[i].SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("PersistentVolumeClaim"))
		}
	}
}
