package ops

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

// ScaleOptions are the choices of Scale.
type ScaleOptions struct {
	Replicas int32
	// CurrentReplicas and ResourceVersion, if set, must hold at the moment of the write.
	CurrentReplicas *int32
	ResourceVersion string
	Wait, DryRun    bool
	Timeout         time.Duration
}

// Scale sets the replicas of anything with a scale subresource, or the parallelism of a Job.
func (c *Client) Scale(ctx context.Context, args []string, o ScaleOptions) error {
	r, err := c.ref(ctx, args)
	if err != nil {
		return err
	}
	field, subresource := "replicas", []string{"scale"}
	if r.kind.is("batch", "Job") {
		field, subresource = "parallelism", nil
	} else if !r.kind.scalable {
		return fmt.Errorf("%s cannot be scaled: a %s has no replicas", r, r.kind.Kind)
	}
	var was int64
	_, err = modify(ctx, c.at(r), r.name, metav1.UpdateOptions{DryRun: dryRun(o.DryRun)}, func(obj *object) (bool, error) {
		was, _, _ = unstructured.NestedInt64(obj.Object, "spec", field) // 0 is left out
		switch {
		case o.CurrentReplicas != nil && int64(*o.CurrentReplicas) != was:
			return false, fmt.Errorf("Expected replicas to be %d, was %d", *o.CurrentReplicas, was)
		case o.ResourceVersion != "" && o.ResourceVersion != obj.GetResourceVersion():
			return false, fmt.Errorf("Expected resource version to be %s, was %s", o.ResourceVersion, obj.GetResourceVersion())
		}
		return was != int64(o.Replicas), unstructured.SetNestedField(obj.Object, int64(o.Replicas), "spec", field)
	}, subresource...)
	if err != nil {
		return err
	}
	c.reportWrite(o.DryRun, "%s scaled from %d to %d", r, was, o.Replicas)
	c.warnOfAutoscaler(ctx, r, o.Replicas)
	if !o.Wait || o.DryRun {
		return nil
	}
	if r.kind.keepsPods() {
		_, err := c.follow(ctx, followOptions{timeout: o.Timeout}, r)
		return err
	}
	ctx, cancel := withTimeout(ctx, o.Timeout)
	defer cancel()
	err = until(ctx, c.at(r), r.name, func(*anyObject) (bool, error) {
		obj, err := c.at(r).Get(ctx, r.name, metav1.GetOptions{}, subresource...)
		return err == nil && reached(obj, int64(o.Replicas)), err
	})
	if err != nil {
		return fmt.Errorf("%s has not reached %s: %w", r, terminal.Count(o.Replicas, "replica"), err)
	}
	return nil
}

// reached reports whether a Scale has so many replicas, or a Job as many of them as it has work for.
func reached(obj *object, replicas int64) bool {
	number := func(path ...string) int64 {
		n, _, _ := unstructured.NestedInt64(obj.Object, path...)
		return n
	}
	if obj.GetKind() != "Job" {
		return number("status", "replicas") == replicas
	}
	if completions := number("spec", "completions"); completions > 0 {
		replicas = min(replicas, completions-number("status", "succeeded"))
	}
	job := as[workload](obj)
	return number("status", "active") == replicas || job.complete() || job.Spec.Suspend || job.failedJob()
}
