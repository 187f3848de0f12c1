package kinds

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	kjson "sigs.k8s.io/json"
)

// Packed is a custom resource as the store holds it. Its metadata is parsed, and
// may be edited in a copy. The rest stays JSON, which as maps would take some
// twelve times the memory. Its apiVersion and kind cannot be changed.
type Packed struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	body *packedBody // shared with copies
}

type packedBody struct {
	// before and after are the JSON on either side of the metadata, in order of key.
	before, after string
	// servedBy is the id of a kind that is known to serve the object unchanged.
	servedBy atomic.Uint64
	// parsed is what Body last returned.
	parsed atomic.Pointer[any]
}

// Pack returns a custom resource as a Packed, and any other object as it is.
func Pack(obj Object) (Object, error) {
	u, ok := obj.(*unstructured.Unstructured)
	if !ok {
		return obj, nil
	}
	members := map[string]json.RawMessage{}
	for name, value := range u.Object {
		text, err := json.Marshal(value)
		if err != nil {
			return nil, err
		}
		members[name] = text
	}
	return packMembers(members)
}

func packJSON(data []byte) (Object, error) {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(data, &members); err != nil {
		return nil, err
	}
	return packMembers(members)
}

func packMembers(members map[string]json.RawMessage) (Object, error) {
	p := &Packed{}
	err := errors.Join(
		json.Unmarshal(members["apiVersion"], &p.APIVersion),
		json.Unmarshal(members["kind"], &p.Kind),
		kjson.UnmarshalCaseSensitivePreserveInts(members["metadata"], &p.ObjectMeta),
	)
	if err != nil {
		return nil, err
	}
	before, after := []string{"{"}, []string{}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		key, _ := json.Marshal(name) // a string always encodes
		switch {
		case name < "metadata":
			before = append(before, string(key), ":", string(members[name]), ",")
		case name > "metadata":
			after = append(after, ",", string(key), ":", string(members[name]))
		}
	}
	p.body = &packedBody{before: strings.Join(append(before, `"metadata":`), ""), after: strings.Join(append(after, "}"), "")}
	return p, nil
}

// Unpack returns a Packed as an Unstructured that shares nothing with it, and any other object as it is.
func Unpack(obj Object) Object {
	p, ok := obj.(*Packed)
	if !ok {
		return obj
	}
	// Both parts were JSON when they were packed, so neither step can fail.
	u := &unstructured.Unstructured{}
	_ = kjson.UnmarshalCaseSensitivePreserveInts(p.around([]byte("null")), &u.Object)
	u.Object["metadata"], _ = runtime.DefaultUnstructuredConverter.ToUnstructured(&p.ObjectMeta)
	return u
}

// Body returns all of p but its metadata as a T, which is parsed once and must not be edited. It is nil if p does not fit T.
func Body[T any](p *Packed) *T {
	if known := p.body.parsed.Load(); known != nil {
		if body, ok := (*known).(*T); ok {
			return body
		}
	}
	body := new(T)
	if kjson.UnmarshalCaseSensitivePreserveInts(p.around([]byte("null")), body) != nil {
		body = nil
	}
	p.body.parsed.Store(new(any(body)))
	return body
}

// MarshalJSON gives the same bytes as that of the Unstructured.
func (p *Packed) MarshalJSON() ([]byte, error) {
	metadata, err := p.metadataJSON()
	return p.around(metadata), err
}

func (p *Packed) metadataJSON() ([]byte, error) {
	sorted, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&p.ObjectMeta)
	if err != nil {
		return nil, err
	}
	return json.Marshal(sorted)
}

func (p *Packed) around(metadata []byte) []byte {
	data := make([]byte, 0, len(p.body.before)+len(metadata)+len(p.body.after))
	return append(append(append(data, p.body.before...), metadata...), p.body.after...)
}

// DeepCopyObject returns a copy whose metadata may be edited.
func (p *Packed) DeepCopyObject() runtime.Object {
	return &Packed{TypeMeta: p.TypeMeta, ObjectMeta: *p.ObjectMeta.DeepCopy(), body: p.body}
}

// Served is FromStored for a caller that will only encode the object, or read its
// metadata. A custom resource stays packed, and is parsed once at most if k does not change it.
func (k *Kind) Served(stored Object) (Object, error) {
	p, packed := stored.(*Packed)
	if !packed {
		return k.FromStored(stored)
	}
	if p.body.servedBy.Load() == k.id {
		return p, nil
	}
	unpacked := Unpack(p)
	served, err := k.FromStored(unpacked)
	if err != nil {
		return nil, err
	}
	if served == unpacked {
		p.body.servedBy.Store(k.id)
		return p, nil
	}
	served, err = Pack(served)
	if q, ok := served.(*Packed); ok && q.body.after == p.body.after {
		q.body.after = p.body.after // another version often differs only in its name, and a list holds every item
	}
	return served, err
}
