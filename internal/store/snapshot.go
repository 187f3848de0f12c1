package store

import (
	"iter"
	"slices"
	"sort"

	"github.com/tidwall/btree"
)

// A narrow tree keeps the path that each write copies small.
var treeOptions = btree.Options{Degree: 10, NoLocks: true}

// item is one version of an object.
type item struct {
	*name
	obj    Object
	size   int
	values []*IndexValue

	fingerprint fingerprint // zero without Invariants
}

func newItem(obj Object, size int) *item {
	it := &item{obj: obj, size: size}
	if Invariants {
		it.fingerprint = fingerprintOf(obj)
	}
	return it
}

type indexEntry struct {
	value *IndexValue
	name  *name
}

func nameLess(a, b *name) bool { return a.key.Compare(b.key) < 0 }

func indexEntryLess(a, b indexEntry) bool {
	if a.value != b.value { // equal values are mostly one and the same
		if c := a.value.Compare(*b.value); c != 0 {
			return c < 0
		}
	}
	return nameLess(a.name, b.name)
}

// Snapshot is the whole store at one revision. It never changes, and holding or
// reading it blocks nobody.
//
// The trees that keep things in order hold only names, so an update that leaves
// an object's index values as they were touches neither.
type Snapshot struct {
	revision uint64
	bytes    int
	items    *trie
	names    *btree.BTreeG[*name]
	index    *btree.BTreeG[indexEntry]
	commit   *commit // makes this state durable; nil if it began so
}

func newSnapshot() *Snapshot {
	return &Snapshot{
		names: btree.NewBTreeGOptions(nameLess, treeOptions),
		index: btree.NewBTreeGOptions(indexEntryLess, treeOptions),
	}
}

// fork returns a copy to edit. The caller holds the store's write lock, because
// copying a tree marks the original.
func (s *Snapshot) fork() *Snapshot {
	return &Snapshot{revision: s.revision, bytes: s.bytes, items: s.items, names: s.names.Copy(), index: s.index.Copy()}
}

func (s *Snapshot) item(key Key) *item {
	n := nameOf(key)
	return s.items.get(&n)
}

func (s *Snapshot) put(key Key, obj Object, size int, values []IndexValue) {
	it := newItem(obj, size)
	if old := s.item(key); old != nil {
		if Invariants {
			old.verify()
		}
		it.name, it.values = old.name, old.values
		s.bytes -= old.size
	} else {
		it.name = new(nameOf(key))
		s.names.Set(it.name)
	}
	if !slices.EqualFunc(it.values, values, func(a *IndexValue, b IndexValue) bool { return *a == b }) {
		it.values = s.reindex(it.name, it.values, values)
	}
	s.items = s.items.with(it.name, it, 0)
	s.bytes += size
}

// reindex moves a name from under the values that it loses to those that it gains.
func (s *Snapshot) reindex(n *name, before []*IndexValue, after []IndexValue) []*IndexValue {
	values := make([]*IndexValue, len(after))
	for _, value := range before {
		if i, kept := slices.BinarySearchFunc(after, *value, IndexValue.Compare); kept {
			values[i] = value
		} else {
			s.index.Delete(indexEntry{value, n})
		}
	}
	for i, value := range after {
		if values[i] == nil {
			values[i] = s.intern(value)
			s.index.Set(indexEntry{values[i], n})
		}
	}
	return values
}

// intern returns the copy of value that other objects already use, if there is one.
func (s *Snapshot) intern(value IndexValue) *IndexValue {
	found := &value
	s.index.Ascend(indexEntry{found, &name{}}, func(e indexEntry) bool {
		if *e.value == value {
			found = e.value
		}
		return false
	})
	return found
}

func (s *Snapshot) remove(key Key) {
	if old := s.item(key); old != nil {
		if Invariants {
			old.verify()
		}
		s.names.Delete(old.name)
		s.reindex(old.name, old.values, nil)
		s.items = s.items.with(old.name, nil, 0)
		s.bytes -= old.size
	}
}

// undo takes back a change, in a snapshot that has no indexes.
func (s *Snapshot) undo(c *Change) {
	n := new(nameOf(c.Key))
	if c.Old == nil {
		s.names.Delete(n)
		s.items = s.items.with(n, nil, 0)
		return
	}
	if c.New == nil {
		s.names.Set(n)
	}
	s.items = s.items.with(n, &item{name: n, obj: c.Old}, 0)
}

// Revision is the number of the last write that the snapshot includes.
func (s *Snapshot) Revision() uint64 { return s.revision }

// Len returns the number of objects.
func (s *Snapshot) Len() int { return s.names.Len() }

// Get returns the object at key, or nil.
func (s *Snapshot) Get(key Key) Object {
	if it := s.item(key); it != nil {
		return it.obj
	}
	return nil
}

// Size returns the length of the encoding of the object at key, or 0.
func (s *Snapshot) Size(key Key) int {
	if it := s.item(key); it != nil {
		return it.size
	}
	return 0
}

// All yields every object in key order.
func (s *Snapshot) All() iter.Seq2[Key, Object] { return s.From(Key{}) }

// From yields the objects at and after start, in key order, across resources.
func (s *Snapshot) From(start Key) iter.Seq2[Key, Object] {
	return func(yield func(Key, Object) bool) {
		s.names.Ascend(&name{key: start}, func(n *name) bool { return yield(n.key, s.items.get(n).obj) })
	}
}

// List yields a resource's objects in key order. An empty namespace means all.
func (s *Snapshot) List(resource, namespace string) iter.Seq[Object] {
	return func(yield func(Object) bool) {
		for key, obj := range s.From(Key{Resource: resource, Namespace: namespace}) {
			if key.Resource != resource || namespace != "" && key.Namespace != namespace || !yield(obj) {
				return
			}
		}
	}
}

// Resources yields the name of each resource that has objects, in order.
func (s *Snapshot) Resources() iter.Seq[string] {
	return func(yield func(string) bool) {
		for next, more := "", true; more; {
			more = false
			for key := range s.From(Key{Resource: next}) {
				next, more = key.Resource+"\x00", yield(key.Resource)
				break
			}
		}
	}
}

// Find yields the objects listed under value, in key order. An empty resource means all.
func (s *Snapshot) Find(resource string, value IndexValue) iter.Seq2[Key, Object] {
	return func(yield func(Key, Object) bool) {
		s.index.Ascend(indexEntry{&value, &name{key: Key{Resource: resource}}}, func(e indexEntry) bool {
			if *e.value != value || resource != "" && e.name.key.Resource != resource {
				return false
			}
			return yield(e.name.key, s.items.get(e.name).obj)
		})
	}
}

// Rank returns how many index entries sort before value. The difference of two
// ranks counts a range of values without visiting it.
func (s *Snapshot) Rank(value IndexValue) int {
	pivot := indexEntry{&value, &name{}}
	return sort.Search(s.index.Len(), func(i int) bool {
		e, _ := s.index.GetAt(i)
		return !indexEntryLess(e, pivot)
	})
}
