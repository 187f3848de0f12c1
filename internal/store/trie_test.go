package store

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"testing"
)

func TestEveryVersionOfATrieAgreesWithAMap(t *testing.T) {
	// The narrower masks make hashes collide, in part and then in full.
	for _, mask := range []uint64{1<<64 - 1, 0xf0000000000000f0, 1} {
		rng := rand.New(rand.NewPCG(1, mask))
		names := make([]*name, 400)
		for i := range names {
			names[i] = &name{Key{Name: fmt.Sprint(i)}, rng.Uint64() & mask}
		}
		tries, models := []*trie{nil}, []map[*name]*item{{}}
		change := func(n *name, it *item) {
			model := maps.Clone(models[len(models)-1])
			model[n] = it
			tries, models = append(tries, tries[len(tries)-1].with(n, it, 0)), append(models, model)
		}
		for range 1000 {
			if n := names[rng.IntN(len(names))]; rng.IntN(3) == 0 {
				change(n, nil)
			} else {
				change(n, &item{name: n})
			}
		}
		for _, n := range names {
			change(n, nil)
		}

		for version, model := range models {
			for _, n := range names {
				if got := tries[version].get(new(*n)); got != model[n] {
					t.Fatalf("mask %x, version %d: %s has %p, want %p", mask, version, n.key.Name, got, model[n])
				}
			}
		}
		if last := tries[len(tries)-1]; last != nil {
			t.Errorf("mask %x: an empty trie keeps %+v", mask, last)
		}
	}
}
