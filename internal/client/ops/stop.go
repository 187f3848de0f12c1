package ops

import (
	"context"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
)

// StopOptions are the choices of Stop.
type StopOptions struct {
	// GracePeriod, if set, replaces that of the object and its pods, in seconds.
	GracePeriod    *int64
	Orphan, DryRun bool
	Timeout        time.Duration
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
	tree, err := c.ownerTree(v, r, obj, o.Orphan)
	if err != nil {
		return err
	}
	c.warnOfOverlaps(ctx, r, obj, tree)

	members, policy := tree.left(), metav1.DeletePropagationBackground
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
	hurried := map[types.UID]bool{tree.root: true}
	for left := tree.left(); len(left) > 0; left = tree.left() {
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
func (c *Client) warnOfOverlaps(ctx context.Context, r ref, obj *object, tree *ownerTree) {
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
			} else if !tree.members[other.UID] && metav1.GetControllerOf(other) == nil && overlap(ours, other) {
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
