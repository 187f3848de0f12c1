package ops

import (
	"slices"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// An ownerTree is an object and the dependents that would be deleted with it.
type ownerTree struct {
	root    types.UID
	members map[types.UID]bool // all that have been seen, gone or not
	caches  []*cache[anyObject]
}

// ownerTree finds what an object owns, at any depth. If alone, it looks for nothing but the object.
func (c *Client) ownerTree(v *view, r ref, obj *object, alone bool) (*ownerTree, error) {
	self, err := newCache[anyObject](v, c.at(r), named(r.name))
	tree := &ownerTree{root: obj.GetUID(), members: map[types.UID]bool{obj.GetUID(): true}, caches: []*cache[anyObject]{self}}
	if err != nil || alone {
		return tree, err
	}
	kinds := slices.DeleteFunc(c.storedKinds(), func(k kind) bool { return r.kind.Namespaced && !k.Namespaced })
	listing := newView(v.ctx, false)
	defer listing.close()
	listed := &ownerTree{members: tree.members, caches: make([]*cache[anyObject], len(kinds))}
	var group errgroup.Group
	group.SetLimit(parallelism)
	for i, k := range kinds {
		group.Go(func() (err error) {
			listed.caches[i], err = newCache[anyObject](listing, c.quietly(k, obj.GetNamespace()), metav1.ListOptions{})
			if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsServiceUnavailable(err) {
				return nil // foreground deletion still waits for what cannot be seen
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	listed.findMembers(listed.all())
	isDependent := func(s *anyObject) bool { return tree.members[s.UID] && s.UID != tree.root }
	for i, k := range kinds {
		if slices.ContainsFunc(listed.caches[i].all(), isDependent) || listed.caches[i] != nil && k.is("", "Pod") && r.kind.keepsPods() {
			m, err := newCache[anyObject](v, c.quietly(k, obj.GetNamespace()), metav1.ListOptions{})
			if err != nil {
				return nil, err
			}
			tree.caches = append(tree.caches, m)
		}
	}
	return tree, nil
}

// all returns every object in sight, member or not.
func (tree *ownerTree) all() (all []*anyObject) {
	for _, m := range tree.caches {
		all = append(all, m.all()...)
	}
	return all
}

// includes reports whether an object is the root, or has owners that are all members.
func (tree *ownerTree) includes(s *anyObject) bool {
	outside := func(owner metav1.OwnerReference) bool { return !tree.members[owner.UID] }
	return s.UID == tree.root || len(s.OwnerReferences) > 0 && !slices.ContainsFunc(s.OwnerReferences, outside)
}

// findMembers adds to the members those of the candidates that depend on them, at any depth.
func (tree *ownerTree) findMembers(candidates []*anyObject) {
	for grown := true; grown; {
		grown = false
		for _, s := range candidates {
			if !tree.members[s.UID] && tree.includes(s) {
				tree.members[s.UID], grown = true, true
			}
		}
	}
}

// left brings the members up to date, and returns those that still exist.
func (tree *ownerTree) left() (left []*anyObject) {
	all := tree.all()
	tree.findMembers(all)
	seen := map[types.UID]bool{}
	for _, s := range all {
		if tree.includes(s) && !seen[s.UID] {
			seen[s.UID] = true
			left = append(left, s)
		}
	}
	return left
}
