package store

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

// One goroutine decodes this many records at a time, or fewer if they pass loadBytes.
const loadBatch, loadBytes = 512, 1 << 20

// batch is records that wait to be decoded. Their values are in buffer, or in arrays that it has outgrown.
type batch struct {
	records []Record
	buffer  []byte
}

// load returns the backend's state, which it decodes on every processor.
func (s *Store) load(ctx context.Context) (_ *Snapshot, err error) {
	var (
		decoding errgroup.Group
		decoded  [][]loaded
		revision uint64
	)
	decoding.SetLimit(runtime.GOMAXPROCS(0))
	spare := sync.Pool{New: func() any { return &batch{} }}
	next := &batch{}
	flush := func() {
		from, to := next, make([]loaded, len(next.records))
		decoded = append(decoded, to)
		decoding.Go(func() error {
			defer spare.Put(from)
			return s.decode(from.records, to)
		})
		next = spare.Get().(*batch)
		next.records, next.buffer = next.records[:0], next.buffer[:0]
	}
	if s.backend != nil {
		revision, err = s.backend.Load(ctx, func(r Record) error {
			next.buffer = append(next.buffer, r.Value...)
			next.records = append(next.records, Record{r.Key, next.buffer[len(next.buffer)-len(r.Value):]})
			if len(next.records) == loadBatch || len(next.buffer) > loadBytes {
				flush()
			}
			return nil
		})
		flush()
	}
	if failure := decoding.Wait(); err == nil {
		err = failure
	}
	if err != nil {
		return nil, err
	}
	// To clients, resourceVersion 0 means "any", so no state may have it.
	return assemble(max(revision, 1), slices.Concat(decoded...)), nil
}

// loaded is an item that is not yet in the index.
type loaded struct {
	*item
	values []IndexValue
}

func (s *Store) decode(records []Record, into []loaded) error {
	objects, err := s.codec.DecodeAll(records)
	for i, obj := range objects {
		it := newItem(obj, len(records[i].Value))
		it.name = new(nameOf(records[i].Key))
		into[i] = loaded{it, s.codec.IndexValues(it.key, obj)}
	}
	return err
}

// assemble fills both trees in order, so that neither is searched.
func assemble(revision uint64, all []loaded) *Snapshot {
	s := newSnapshot()
	s.revision = revision
	slices.SortFunc(all, func(a, b loaded) int { return a.key.Compare(b.key) })
	var indexing sync.WaitGroup
	defer indexing.Wait()
	indexing.Go(func() { s.loadIndex(all) })
	slots := make([]slot, 0, len(all))
	for _, l := range all {
		s.names.Load(l.name)
		slots = append(slots, slot{l.hash, l.item})
		s.bytes += l.size
	}
	s.items = newTrie(slots, 0)
	return s
}

func (s *Snapshot) loadIndex(all []loaded) {
	lists := map[IndexValue][]indexEntry{}
	for _, l := range all {
		l.item.values = make([]*IndexValue, len(l.values))
		for i, value := range l.values {
			list := lists[value]
			if list == nil {
				l.item.values[i] = new(value)
			} else {
				l.item.values[i] = list[0].value
			}
			lists[value] = append(list, indexEntry{l.item.values[i], l.name})
		}
	}
	for _, value := range slices.SortedFunc(maps.Keys(lists), IndexValue.Compare) {
		for _, e := range lists[value] {
			s.index.Load(e)
		}
	}
}
