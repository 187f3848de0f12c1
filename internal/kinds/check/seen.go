package check

import (
	"slices"
)

// A Seen is the values that a list has had so far. Its zero value is empty.
// Short lists, which most are, cost no allocation.
type Seen[T comparable] struct {
	n    int
	few  [8]T
	more map[T]struct{}
}

// Has reports whether v was added.
func (s *Seen[T]) Has(v T) bool {
	_, ok := s.more[v]
	return ok || slices.Contains(s.few[:s.n], v)
}

// Add records v, and reports whether it is new.
func (s *Seen[T]) Add(v T) bool {
	switch {
	case s.Has(v):
		return false
	case s.n < len(s.few):
		s.few[s.n] = v
		s.n++
	case s.more == nil:
		s.more = map[T]struct{}{v: {}}
	default:
		s.more[v] = struct{}{}
	}
	return true
}

// Unique records v, and reports it as a duplicate at f unless it is new.
func (s *Seen[T]) Unique(f Field, v T) {
	if !s.Add(v) {
		f.Duplicate(v)
	}
}
