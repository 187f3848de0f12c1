package kinds

import (
	"encoding/json"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/store"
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
func (c *Catalog) Decode(r store.Record) (Object, error) {
	var obj Object
	if k := c.builtin.byResource[r.Key.Resource]; k != nil {
		obj = k.New()
	} else if r.Key.Resource == ClusterSecrets.Resource() {
		obj = &corev1.Secret{}
	} else if r.Key.Resource == PushedImages.Resource() || r.Key.Resource == PolicyShares.Resource() {
		obj = &corev1.ConfigMap{}
	}
	if m, ok := obj.(message); ok {
		err := m.Unmarshal(r.Value)
		nameClaimTemplates(obj)
		// A Quantity caches its text when it is first measured, encoded or printed. That
		// write must come now, before readers share the object. Tx.Put measures new objects.
		m.Size()
		return obj, err
	}
	return packJSON(r.Value)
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
