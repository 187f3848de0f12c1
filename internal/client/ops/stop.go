package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

const finalizerRemedy = "see to the controller that owns the finalizer; if it is gone for good, remove the finalizer with kubectl edit"

// anyObject holds what objects of every kind have: a kind, metadata and conditions.
type anyObject struct {
	Kind              string `json:"kind"`
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Conditions []condition `json:"conditions"`
	} `json:"status"`
}

func (s *anyObject) String() string { return strings.ToLower(s.Kind) + "/" + s.Name }

func (s *anyObject) isTrue(conditionType string) bool {
	return slices.ContainsFunc(s.Status.Conditions, func(c condition) bool { return c.Type == conditionType && c.Status == "True" })
}

// StopOptions are the choices of Stop.
type StopOptions struct {
	// GracePeriod, if set, replaces that of the object and its pods, in seconds.
	GracePeriod    *int64
	Orphan, DryRun bool
	Timeout        time.Duration
}

// An ownerTree is an object and the dependents that would be deleted with it.
type ownerTree struct {
	root    types.UID
	members map[types.UID]bool // all that have been seen, gone or not
	caches  []*cache[anyObject]
}

// ownerTree finds what an object owns, at any depth. If alone, it looks for nothing but the object.
func (c *Client) ownerTree(v *view, r ref, obj *object, alone bool) (*ownerTree, error) {
	self, err := newCache[anyObject](v, c.at(r), named(r.name))
	f := &ownerTree{root: obj.GetUID(), members: map[types.UID]bool{obj.GetUID(): true}, caches: []*cache[anyObject]{self}}
	if err != nil || alone {
		return f, err
	}
	kinds := slices.DeleteFunc(c.storedKinds(), func(k kind) bool { return r.kind.Namespaced && !k.Namespaced })
	listing := newView(v.ctx, false)
	defer listing.close()
	listed := &ownerTree{members: f.members, caches: make([]*cache[anyObject], len(kinds))}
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
	for i, k := range kinds {
		hasDependents := slices.ContainsFunc(listed.caches[i].all(), func(s *anyObject) bool { return f.members[s.UID] && s.UID != f.root })
		if hasDependents || listed.caches[i] != nil && k.is("", "Pod") && r.kind.keepsPods() {
			m, err := newCache[anyObject](v, c.quietly(k, obj.GetNamespace()), metav1.ListOptions{})
			if err != nil {
				return nil, err
			}
			f.caches = append(f.caches, m)
		}
	}
	return f, nil
}

// all returns every object in sight, member or not.
func (f *ownerTree) all() (all []*anyObject) {
	for _, m := range f.caches {
		all = append(all, m.all()...)
	}
	return all
}

// includes reports whether an object is the root, or has owners that are all members.
func (f *ownerTree) includes(s *anyObject) bool {
	outside := func(owner metav1.OwnerReference) bool { return !f.members[owner.UID] }
	return s.UID == f.root || len(s.OwnerReferences) > 0 && !slices.ContainsFunc(s.OwnerReferences, outside)
}

// findMembers adds to the members those of the candidates that depend on them, at any depth.
func (f *ownerTree) findMembers(candidates []*anyObject) {
	for grown := true; grown; {
		grown = false
		for _, s := range candidates {
			if !f.members[s.UID] && f.includes(s) {
				f.members[s.UID], grown = true, true
			}
		}
	}
}

// left brings the members up to date, and returns those that still exist.
func (f *ownerTree) left() (left []*anyObject) {
	all := f.all()
	f.findMembers(all)
	seen := map[types.UID]bool{}
	for _, s := range all {
		if f.includes(s) && !seen[s.UID] {
			seen[s.UID] = true
			left = append(left, s)
		}
	}
	return left
}

// Stop deletes an object, and returns once it and all that it owned are gone.
func (c *Client) Stop(ctx context.Context, args []string, o StopOptions) error {
	r, err := c.ref(ctx, args)
	if err != nil {
		return err
	}
	obj, err := c.get(ctx, r)
	if err != nil {
		return err
	}
	v := newView(ctx, !o.DryRun)
	defer v.close()
	f, err := c.ownerTree(v, r, obj, o.Orphan)
	if err != nil {
		return err
	}
	c.warnOfOverlaps(ctx, r, obj, f)

	members, policy := f.left(), metav1.DeletePropagationBackground
	if o.Orphan {
		policy = metav1.DeletePropagationOrphan
	} else if len(members) > 1 || r.kind.keepsPods() || r.kind.Group == "batch" {
		policy = metav1.DeletePropagationForeground // the object stays for as long as there is something to resume
	}
	options := metav1.DeleteOptions{PropagationPolicy: &policy, GracePeriodSeconds: o.GracePeriod, DryRun: dryRun(o.DryRun)}
	if err := remove(ctx, c.at(r), obj, options); err != nil {
		return err
	}
	if o.DryRun {
		for _, s := range members {
			c.reportWrite(true, "%s stopped", s)
		}
		return nil
	}
	var deadline time.Time
	if o.Timeout > 0 {
		deadline = time.Now().Add(o.Timeout)
	}
	hurried := map[types.UID]bool{f.root: true}
	for left := f.left(); len(left) > 0; left = f.left() {
		for _, s := range left { // the collector would give pods their own grace periods
			if o.GracePeriod != nil && s.Kind == "Pod" && !hurried[s.UID] {
				hurried[s.UID] = true
				options := metav1.DeleteOptions{GracePeriodSeconds: o.GracePeriod}
				if err := remove(ctx, c.api(builtin("", "Pod"), s.Namespace), s, options); err != nil {
					return err
				}
			}
		}
		if o.Timeout > 0 && !time.Now().Before(deadline) {
			return fmt.Errorf("%s %s\n%s", r, errTimeout(o.Timeout).Error(), strings.Join(deletionObstacle(left).Lines(), "\n"))
		}
		if err := v.wait(deadline); err != nil {
			return err
		}
	}
	c.out.Say("%s stopped", r)
	return nil
}

// warnOfOverlaps names the other controllers that select the same pods.
func (c *Client) warnOfOverlaps(ctx context.Context, r ref, obj *object, f *ownerTree) {
	if !r.kind.keepsPods() {
		return
	}
	ours := as[workload](obj)
	for _, k := range c.storedKinds() {
		if !k.keepsPods() {
			continue
		}
		list, err := c.api(k, r.namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			continue // it would only have been a warning
		}
		for i := range list.Items {
			other := as[workload](&list.Items[i])
			if owner := metav1.GetControllerOf(ours); owner != nil && owner.UID == other.UID {
				c.warning("%s belongs to %s, which will make it again", r, kindAndName(&list.Items[i]))
			} else if !f.members[other.UID] && metav1.GetControllerOf(other) == nil && overlap(ours, other) {
				c.warning("the selectors of %s and %s overlap; the pods of %[2]s are left alone", r, kindAndName(&list.Items[i]))
			}
		}
	}
}

// overlap reports whether either workload selects the pods of the other.
func overlap(a, b *workload) bool {
	return a.Spec.Selector.parsed().Matches(labels.Set(b.Spec.Template.Labels)) ||
		b.Spec.Selector.parsed().Matches(labels.Set(a.Spec.Template.Labels))
}

func (c *Client) whyNotDeleted(ctx context.Context, r ref, obj *object) (*Obstacle, error) {
	v := newView(ctx, false)
	defer v.close()
	f, err := c.ownerTree(v, r, obj, false)
	if err != nil {
		return nil, err
	}
	return deletionObstacle(f.left()), nil
}

// deletionObstacle says what holds each object that is left of a deletion.
func deletionObstacle(left []*anyObject) *Obstacle {
	o := &Obstacle{
		Reason: "Deleting",
		Cause:  terminal.Count(len(left), "object") + " left",
		Remedy: "wait, or shorten the wait with `wherry stop --grace-period`",
	}
	for _, s := range left[:min(len(left), maxListed)] {
		o.Details = append(o.Details, fmt.Sprintf("%s is %s", s, deletionWaitsFor(&s.ObjectMeta)))
		if len(finalizers(&s.ObjectMeta)) > 0 {
			o.Remedy = finalizerRemedy
		}
		for _, c := range s.Status.Conditions {
			if s.Kind == "Namespace" && c.Status == "True" {
				o.Details, o.Remedy = append(o.Details, "  "+c.Message), finalizerRemedy
			}
		}
	}
	return o
}

// finalizers returns an object's finalizers, other than the garbage collector's.
func finalizers(meta *metav1.ObjectMeta) []string {
	return slices.DeleteFunc(slices.Clone(meta.Finalizers), func(f string) bool {
		return f == metav1.FinalizerDeleteDependents || f == metav1.FinalizerOrphanDependents
	})
}

// deletionWaitsFor says what the deletion of an object is waiting for.
func deletionWaitsFor(meta *metav1.ObjectMeta) string {
	switch names := finalizers(meta); {
	case meta.DeletionTimestamp == nil:
		return "waiting for the garbage collector"
	case slices.Contains(names, "kubernetes.io/pvc-protection"):
		return "held by the finalizer kubernetes.io/pvc-protection, until no pod uses it"
	case len(names) > 0:
		return "held by the finalizer " + strings.Join(names, " and ")
	case len(meta.Finalizers) > 0 || meta.DeletionGracePeriodSeconds == nil || *meta.DeletionGracePeriodSeconds == 0:
		return "waiting for what it owns"
	case meta.DeletionTimestamp.After(time.Now()):
		return fmt.Sprintf("within its grace period of %ds", *meta.DeletionGracePeriodSeconds)
	}
	return "past its grace period, and its node has not confirmed that it stopped"
}
