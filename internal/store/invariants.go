package store

import (
	"fmt"
	"hash/maphash"
	"math"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
)

// With the build tag "invariants", the store takes a fingerprint of each object that
// it is given or loads. It checks that when the object is replaced or deleted, and
// at Close. Without the tag, nothing in this file is linked.
//
// A fingerprint fits the padding of an item, and taking one allocates nothing, so
// the budgets for heap and allocations measure the same with the tag as without.

// fingerprint adds up the hashes of an object's fields. In weighted, each is first
// multiplied by the field's position. So if only the nth field changes, weighted
// moves n times as far as sum, which tells the field without a copy of the object.
type fingerprint struct{ sum, weighted uint32 }

func fingerprintOf(obj Object) (f fingerprint) {
	var position uint32
	eachField(obj, func(field reflect.Value, _, _ int) {
		position++
		hash := uint32(mix(uint64(position), deepHash(field)))
		f.sum += hash
		f.weighted += position * hash
	})
	return f
}

// eachField visits the fields of obj, and in place of a struct such as Spec, the
// fields of that. The indexes lead to the field; inner is -1 at the top level.
func eachField(obj Object, visit func(field reflect.Value, outer, inner int)) {
	top := reflect.ValueOf(obj).Elem()
	for outer := range top.NumField() {
		part := top.Field(outer)
		if part.Kind() != reflect.Struct {
			visit(part, outer, -1)
			continue
		}
		for inner := range part.NumField() {
			visit(part.Field(inner), outer, inner)
		}
	}
}

// verify panics if the item's object is not as it was stored. The object stays in
// the store, so if a request or a controller recovers, Close panics again.
func (it *item) verify() {
	was, is := it.fingerprint, fingerprintOf(it.obj)
	if is == was {
		return
	}
	where := "several fields"
	var position uint32
	eachField(it.obj, func(_ reflect.Value, outer, inner int) {
		position++
		if is.weighted-was.weighted != position*(is.sum-was.sum) {
			return
		}
		part := reflect.TypeOf(it.obj).Elem().Field(outer)
		where = part.Name
		if inner >= 0 {
			where += "." + part.Type.Field(inner).Name
		}
	})
	panic(fmt.Sprintf("the stored object %s has changed in %s: copy an object before editing it", it.key, where))
}

func (s *Snapshot) verify() {
	s.names.Scan(func(n *name) bool {
		s.items.get(n).verify()
		return true
	})
}

func mix(a, b uint64) uint64 { return maphash.Comparable(hashSeed, [2]uint64{a, b}) }

// deepHash covers all that v refers to. That includes unexported fields, such as
// the text that a Quantity caches when it is printed.
func deepHash(v reflect.Value) (hash uint64) {
	switch kind := v.Kind(); {
	case kind == reflect.String:
		return maphash.String(hashSeed, v.String())
	case v.Type() == reflect.TypeFor[atomic.Uint64](), v.Type() == reflect.TypeFor[atomic.Pointer[any]](): // written while they are shared
		return 0
	case kind == reflect.Struct:
		for i := range v.NumField() {
			hash = mix(hash, deepHash(v.Field(i)))
		}
		return hash
	case v.CanInt():
		return uint64(v.Int())
	case v.CanUint():
		return v.Uint()
	case v.CanFloat():
		return math.Float64bits(v.Float())
	case kind == reflect.Bool:
		if v.Bool() {
			return 1
		}
		return 0
	case v.IsNil():
		return 0
	case kind == reflect.Map:
		return hashMap(v)
	case kind == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		return maphash.Bytes(hashSeed, v.Bytes())
	case kind == reflect.Slice:
		for i := range v.Len() {
			hash = mix(hash, deepHash(v.Index(i)))
		}
		return hash
	case v.Type() == reflect.TypeFor[*time.Location](): // time.Local fills itself in at its first use
		return uint64(v.Pointer())
	}
	return mix(1, deepHash(v.Elem()))
}

// mapEntry is room for a key and a value, which reflect would otherwise allocate.
type mapEntry struct{ key, value reflect.Value }

// mapEntries has a pool of *mapEntry for each type of map.
var mapEntries sync.Map

func hashMap(m reflect.Value) (hash uint64) {
	found, ok := mapEntries.Load(m.Type())
	if !ok {
		found, _ = mapEntries.LoadOrStore(m.Type(), &sync.Pool{})
	}
	pool := found.(*sync.Pool)
	entry, ok := pool.Get().(*mapEntry)
	if !ok {
		entry = &mapEntry{reflect.New(m.Type().Key()).Elem(), reflect.New(m.Type().Elem()).Elem()}
	}
	defer pool.Put(entry)
	for it := m.MapRange(); it.Next(); {
		entry.key.SetIterKey(it)
		entry.value.SetIterValue(it)
		hash += mix(deepHash(entry.key), deepHash(entry.value)) // a sum does not depend on the order
	}
	return hash
}
