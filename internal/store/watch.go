package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// Watcher reads the durable changes of some resources, in order and without gaps.
// One goroutine uses it, and closes it.
type Watcher struct {
	history  *history
	logs     []*changeLog
	ready    chan struct{}
	revision uint64 // everything up to here has been read; guarded by history.mu
}

// Watch returns a watcher of the changes after revision. To list and then watch,
// pass the revision of a Durable snapshot.
func (s *Store) Watch(revision uint64, resources ...string) *Watcher {
	h := s.history
	w := &Watcher{history: h, ready: make(chan struct{}, 1), revision: revision}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, resource := range resources {
		l := h.logLocked(resource)
		l.watchers[w] = struct{}{}
		w.logs = append(w.logs, l)
	}
	w.wake()
	return w
}

func (w *Watcher) wake() {
	select {
	case w.ready <- struct{}{}:
	default:
	}
}

// Ready receives when Poll may have something new.
func (w *Watcher) Ready() <-chan struct{} { return w.ready }

// Poll returns the changes since the last call, perhaps none, and the state that
// they lead to. It fails with ErrExpired if the watcher fell too far behind, and
// with ErrClosed.
func (w *Watcher) Poll() (*Snapshot, []*Change, error) {
	h := w.history
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return nil, nil, ErrClosed
	}
	var changes []*Change
	for _, l := range w.logs {
		if w.revision < l.floor {
			return nil, nil, ErrExpired
		}
		changes = append(changes, l.after(w.revision)...)
	}
	if len(w.logs) > 1 {
		slices.SortFunc(changes, func(a, b *Change) int { return cmp.Compare(a.Revision, b.Revision) })
	}
	state := h.state.Load()
	w.revision = max(w.revision, state.revision)
	return state, changes, nil
}

// Behind reports whether Poll would return anything. Any goroutine may call it.
func (w *Watcher) Behind() bool {
	w.history.mu.Lock()
	defer w.history.mu.Unlock()
	return slices.ContainsFunc(w.logs, func(l *changeLog) bool {
		return w.revision < l.floor || len(l.after(w.revision)) > 0
	})
}

// Close releases the history that the watcher was holding.
func (w *Watcher) Close() {
	w.history.mu.Lock()
	defer w.history.mu.Unlock()
	for _, l := range w.logs {
		delete(l.watchers, w)
	}
}

// Follow keeps a part of the server in step with the durable state of some
// resources, until ctx ends or the store closes. The first call of apply reports
// every object as created, even if there are none; later calls report what changed.
// Falling behind merges changes and loses none.
func (s *Store) Follow(ctx context.Context, apply func(*Snapshot, []*Change), resources ...string) {
	seen := newSnapshot()
	for {
		state := s.Durable()
		w := s.Watch(state.revision, resources...)
		var changes []*Change
		for _, resource := range resources {
			changes = append(changes, Diff(seen, state, resource)...)
		}
		apply(state, changes)
		seen = state
		err := w.follow(ctx, func(state *Snapshot, changes []*Change) {
			apply(state, changes)
			seen = state
		})
		w.Close()
		if !errors.Is(err, ErrExpired) {
			return
		}
	}
}

func (w *Watcher) follow(ctx context.Context, apply func(*Snapshot, []*Change)) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.ready:
		}
		state, changes, err := w.Poll()
		if err != nil {
			return err
		}
		if len(changes) > 0 {
			apply(state, changes)
		}
	}
}
