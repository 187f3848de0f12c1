package ownership

import (
	"bytes"
	"hash/maphash"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxRecentBytes is the largest encoded set that is kept parsed. Its tree takes several times as much.
const maxRecentBytes = 4 << 10

// recentSets spares work and memory among objects that were written alike, such as a ReplicaSet's pods.
type recentSets struct {
	encoded [128]atomic.Pointer[metav1.FieldsV1]
	parsed  [32]atomic.Pointer[parsedSet]
}

type parsedSet struct {
	raw []byte
	set fieldSet
}

var setSeed = maphash.MakeSeed()

// share returns an encoded set that others may have too.
func (r *recentSets) share(raw []byte) *metav1.FieldsV1 {
	slot := &r.encoded[maphash.Bytes(setSeed, raw)%uint64(len(r.encoded))]
	fields := slot.Load()
	if fields == nil || !bytes.Equal(fields.GetRawBytes(), raw) {
		fields = metav1.NewFieldsV1(string(raw))
		slot.Store(fields)
	}
	return fields
}

// parse is parseFieldSet for a stored set. The result's children are shared.
func (r *recentSets) parse(raw []byte) (fieldSet, bool) {
	slot := &r.parsed[maphash.Bytes(setSeed, raw)%uint64(len(r.parsed))]
	if known := slot.Load(); known != nil && bytes.Equal(known.raw, raw) {
		return known.set, true
	}
	set, ok := parseFieldSet(raw)
	if ok && len(raw) <= maxRecentBytes {
		slot.Store(&parsedSet{raw, set})
	}
	return set, ok
}
