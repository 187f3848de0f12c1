package store

import (
	"hash/maphash"
	"slices"
)

const (
	branchBits = 4
	// A bucket that grows past this becomes a branch.
	bucketSize = 12
)

var hashSeed = maphash.MakeSeed()

// name is a key with its hash. Every version of an object has the same one.
type name struct {
	key  Key
	hash uint64
}

func nameOf(key Key) name { return name{key, maphash.Comparable(hashSeed, key)} }

// trie is an immutable map of items by the hash of their key. A change copies a
// few small nodes, and a look-up follows no pointer to compare keys on its way.
// Each node is a branch or a bucket, and nil is an empty one.
type trie struct {
	bucket   []slot
	branches [1 << branchBits]*trie
}

type slot struct {
	hash uint64
	item *item
}

func branchOf(hash uint64, depth int) uint64 {
	return hash >> (depth * branchBits) & (1<<branchBits - 1)
}

func (t *trie) get(n *name) *item {
	for depth := 0; t != nil; depth++ {
		if t.bucket == nil {
			t = t.branches[branchOf(n.hash, depth)]
		} else if i := t.find(n); i >= 0 {
			return t.bucket[i].item
		} else {
			break
		}
	}
	return nil
}

func (t *trie) find(n *name) int {
	return slices.IndexFunc(t.bucket, func(s slot) bool { return s.hash == n.hash && (s.item.name == n || s.item.key == n.key) })
}

// with returns a trie in which n has an item, or with nil has none.
func (t *trie) with(n *name, it *item, depth int) *trie {
	if t != nil && t.bucket == nil {
		next, i := *t, branchOf(n.hash, depth)
		next.branches[i] = t.branches[i].with(n, it, depth+1)
		if next.branches == (trie{}).branches {
			return nil
		}
		return &next
	}
	var slots []slot
	if t != nil {
		slots = append(make([]slot, 0, len(t.bucket)+1), t.bucket...)
		if i := t.find(n); i >= 0 {
			slots = slices.Delete(slots, i, i+1)
		}
	}
	if it != nil {
		slots = append(slots, slot{n.hash, it})
	}
	return newTrie(slots, depth)
}

// newTrie keeps slots, whose hashes agree in the bits that lead to depth.
func newTrie(slots []slot, depth int) *trie {
	switch {
	case len(slots) == 0:
		return nil
	case len(slots) <= bucketSize || depth*branchBits == 64:
		return &trie{bucket: slots}
	}
	var parts [1 << branchBits][]slot
	for _, s := range slots {
		i := branchOf(s.hash, depth)
		parts[i] = append(parts[i], s)
	}
	t := &trie{}
	for i, part := range parts {
		t.branches[i] = newTrie(part, depth+1)
	}
	return t
}
