package store

import (
	"iter"
	"slices"
	"sort"
	"sync"

	"github.com/tidwall/btree"
)

// A narrow tree keeps the path that each write copies small.
var treeOptions = btree.Options{Degree: 10, NoLocks: true}

type item struct {
	key  Key
	obj  Object
	size int

	terms []*Term
}

// probes spares each Get an allocation, since what a tree is asked for escapes.
var probes = sync.Pool{New: func() any { return &item{} }}

type posting struct {
	term *Term
	item *item
}

func itemLess(a, b *item) bool { return a.key.Compare(b.key) < 0 }

func postingLess(a, b posting) bool {
	if a.term != b.term { // equal terms are mostly one and the same
		if c := a.term.Compare(*b.term); c != 0 {
			return c < 0
		}
	}
	return itemLess(a.item, b.item)
}

// Snapshot is the whole store at one revision. It never changes, and holding or
// reading it blocks nobody.
type Snapshot struct {
	revision uint64
	bytes    int
	items    *btree.BTreeG[*item]
	postings *btree.BTreeG[posting]
	commit   *commit // makes this state durable; nil if it began so
}

func newSnapshot() *Snapshot {
	return &Snapshot{
		items:    btree.NewBTreeGOptions(itemLess, treeOptions),
		postings: btree.NewBTreeGOptions(postingLess, treeOptions),
	}
}

// fork returns a copy to edit. The caller holds the store's write lock, because
// copying a tree marks the original.
func (s *Snapshot) fork() *Snapshot {
	return &Snapshot{revision: s.revision, bytes: s.bytes, items: s.items.Copy(), postings: s.postings.Copy()}
}

func (s *Snapshot) put(key Key, obj Object, size int, terms []Term) {
	it := &item{key: key, obj: obj, size: size}
	old, replaced := s.items.Set(it)
	s.bytes += size
	var before []*Term
	if replaced {
		s.bytes -= old.size
		before = old.terms
	}
	if it.terms = before; !slices.EqualFunc(before, terms, func(a *Term, b Term) bool { return *a == b }) {
		it.terms = s.reindex(old, before, terms)
	}
	for _, term := range it.terms {
		s.postings.Set(posting{term, it})
	}
}

// reindex takes old out from under the terms that it loses, and interns those that it will have.
func (s *Snapshot) reindex(old *item, before []*Term, after []Term) []*Term {
	terms := make([]*Term, len(after))
	for _, term := range before {
		if i, kept := slices.BinarySearchFunc(after, *term, Term.Compare); kept {
			terms[i] = term
		} else {
			s.postings.Delete(posting{term, old})
		}
	}
	for i, term := range after {
		if terms[i] == nil {
			terms[i] = s.intern(term)
		}
	}
	return terms
}

// intern returns the copy of term that other objects already use, if there is one.
func (s *Snapshot) intern(term Term) *Term {
	found := &term
	s.postings.Ascend(posting{found, &item{}}, func(p posting) bool {
		if *p.term == term {
			found = p.term
		}
		return false
	})
	return found
}

func (s *Snapshot) remove(key Key) {
	if old, ok := s.items.Delete(&item{key: key}); ok {
		s.bytes -= old.size
		s.reindex(old, old.terms, nil)
	}
}

// Revision is the number of the last write that the snapshot includes.
func (s *Snapshot) Revision() uint64 { return s.revision }

// Len returns the number of objects.
func (s *Snapshot) Len() int { return s.items.Len() }

// Get returns the object at key, or nil.
func (s *Snapshot) Get(key Key) Object {
	probe := probes.Get().(*item)
	defer probes.Put(probe)
	probe.key = key
	if it, ok := s.items.Get(probe); ok {
		return it.obj
	}
	return nil
}

// All yields every object in key order.
func (s *Snapshot) All() iter.Seq2[Key, Object] { return s.From(Key{}) }

// From yields the objects at and after start, in key order, across resources.
func (s *Snapshot) From(start Key) iter.Seq2[Key, Object] {
	return func(yield func(Key, Object) bool) {
		s.items.Ascend(&item{key: start}, func(it *item) bool { return yield(it.key, it.obj) })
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

// Find yields the objects listed under term, in key order. An empty resource means all.
func (s *Snapshot) Find(resource string, term Term) iter.Seq2[Key, Object] {
	return func(yield func(Key, Object) bool) {
		s.postings.Ascend(posting{&term, &item{key: Key{Resource: resource}}}, func(p posting) bool {
			return *p.term == term && (resource == "" || p.item.key.Resource == resource) && yield(p.item.key, p.item.obj)
		})
	}
}

// Rank returns how many index entries sort before term. The difference of two
// ranks counts a range of values without visiting it.
func (s *Snapshot) Rank(term Term) int {
	pivot := posting{&term, &item{}}
	return sort.Search(s.postings.Len(), func(i int) bool {
		p, _ := s.postings.GetAt(i)
		return !postingLess(p, pivot)
	})
}
