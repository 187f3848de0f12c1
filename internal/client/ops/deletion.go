package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

const finalizerRemedy = "see to the controller that owns the finalizer; if it is gone for good, remove the finalizer with kubectl edit"

func (c *Client) whyNotDeleted(ctx context.Context, r ref, obj *object) (*Obstacle, error) {
	v := newView(ctx, false)
	defer v.close()
	tree, err := c.ownerTree(v, r, obj, false)
	if err != nil {
		return nil, err
	}
	return deletionObstacle(tree.left()), nil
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

// blameHolder adds to the obstacle of a deletion the pod that holds a PVC, or the node that holds a pod.
func (c *Client) blameHolder(ctx context.Context, r ref, obj *object, o *Obstacle) {
	switch {
	case r.kind.is("", "PersistentVolumeClaim"):
		if pod := c.userOf(ctx, r.namespace, r.name); pod != nil {
			o.Remedy = fmt.Sprintf("delete pod %s, which uses it, or the workload of that pod", pod.Name)
		}
	case r.kind.is("", "Pod") && len(obj.GetFinalizers()) == 0:
		if down := c.whyNodeIsDown(ctx, as[corev1.Pod](obj)); down != nil {
			o.Details, o.Remedy = append(o.Details, down.Cause), down.Remedy
		}
	}
}
