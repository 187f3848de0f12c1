package storetest

import (
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Values is the table that these tests write: each object holds one string.
const Values = kinds.ClusterSecrets

// Open returns a store on backend that is closed when the test ends.
func Open(t testing.TB, backend store.Backend, historyBytes int) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), store.Config{Codec: kinds.NewCatalog(nil), Backend: backend, HistoryBytes: historyBytes})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close() })
	return s
}

// Put sets a value, or with an empty one deletes it.
func Put(tx *store.Tx, name, value string) {
	obj := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Type: corev1.SecretType(value)}
	if value == "" {
		tx.Delete(Values.KeyOf(obj), obj)
	} else {
		tx.Put(Values.KeyOf(obj), obj)
	}
}

// Set is Put in a transaction of its own, which it waits for.
func Set(t testing.TB, s *store.Store, name, value string) error {
	state, err := s.Update(func(tx *store.Tx) error { Put(tx, name, value); return nil })
	return errors.Join(err, state.Wait(t.Context()))
}

// Contents returns every value.
func Contents(state store.Reader) map[string]string {
	values := map[string]string{}
	for obj := range Values.List(state, "") {
		values[obj.Name] = string(obj.Type)
	}
	return values
}

// Contract tests a backend. Each call of create makes a new, empty place, and
// returns the way to open it, again and again.
func Contract(t *testing.T, create func(*testing.T) (open func() store.Backend)) {
	run := func(name string, write func(*testing.T, *store.Store) (want map[string]string)) {
		t.Run(name, func(t *testing.T) {
			open := create(t)
			s := Open(t, open(), 0)
			want := write(t, s)
			before := s.Durable()
			if err := s.Close(); err != nil {
				t.Fatal(err)
			}
			after := Open(t, open(), 0).Durable()
			if !maps.Equal(Contents(before), want) || !maps.Equal(Contents(after), want) {
				t.Errorf("want %.200q, had %.200q, and after a restart %.200q", want, Contents(before), Contents(after))
			}
			if after.Revision() != before.Revision() || len(store.Diff(before, after, "")) > 0 {
				t.Errorf("versions changed in a restart, from revision %d to %d", before.Revision(), after.Revision())
			}
		})
	}
	must := func(t *testing.T, errs ...error) {
		if err := errors.Join(errs...); err != nil {
			t.Error(err)
		}
	}

	run("empty", func(*testing.T, *store.Store) map[string]string { return nil })
	run("put, replace and delete", func(t *testing.T, s *store.Store) map[string]string {
		must(t, Set(t, s, "a", "1"), Set(t, s, "b:with/odd name", "2"), Set(t, s, "a", "3"), Set(t, s, "c", "4"), Set(t, s, "c", ""))
		return map[string]string{"a": "3", "b:with/odd name": "2"}
	})
	run("the largest transactions, many at once", func(t *testing.T, s *store.Store) map[string]string {
		want, value := map[string]string{}, strings.Repeat("x", store.MaxTxBytes/store.MaxTxObjects-64)
		for n := range 4 {
			_, err := s.Update(func(tx *store.Tx) error {
				for i := range store.MaxTxObjects {
					name := fmt.Sprint(n, "-", i)
					Put(tx, name, value)
					want[name] = value
				}
				return nil
			})
			must(t, err)
		}
		must(t, s.Pending().Wait(t.Context()))
		return want
	})
	run("concurrent increments", func(t *testing.T, s *store.Store) map[string]string {
		var writers sync.WaitGroup
		for range 8 {
			writers.Go(func() {
				for range 25 {
					state, err := s.Update(func(tx *store.Tx) error {
						n, _ := strconv.Atoi(Contents(tx)["n"])
						Put(tx, "n", strconv.Itoa(n+1))
						return nil
					})
					must(t, err, state.Wait(t.Context()))
				}
			})
		}
		writers.Wait()
		return map[string]string{"n": "200"}
	})
}
