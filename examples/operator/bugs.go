package main

import (
	"context"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
)

// A bug is a mistake that the tests can switch on. Each works on a quiet API server, and not on a hostile one.
type bug string

const (
	noBug         bug = ""
	staleRead     bug = "stale read"
	lostFinalizer bug = "lost finalizer"
	unsafeRepeat  bug = "unsafe repeat"
)

// createUnlessCached makes a second Job if the cache has not heard of the first.
func (r reconciler) createUnlessCached(ctx context.Context, job *batchv1.Job) error {
	if found, err := hasJob(ctx, r.Client, job); found || err != nil {
		return err
	}
	job.GenerateName, job.Name = job.Name+"-", ""
	return r.Create(ctx, job)
}

// createUntilAnswered makes a second Job if the first was stored, and only its answer timed out.
func (r reconciler) createUntilAnswered(ctx context.Context, job *batchv1.Job) error {
	if found, err := hasJob(ctx, r.uncached, job); found || err != nil {
		return err
	}
	job.GenerateName, job.Name = job.Name+"-", ""
	return retry.OnError(retry.DefaultRetry, apierrors.IsTimeout, func() error { return r.Create(ctx, job) })
}

func hasJob(ctx context.Context, reader client.Reader, like *batchv1.Job) (bool, error) {
	var jobs batchv1.JobList
	err := reader.List(ctx, &jobs, client.InNamespace(like.Namespace), client.MatchingLabels(like.Labels))
	return len(jobs.Items) > 0, err
}

// addFinalizerOnce looks only at a new Site, and takes a conflict to mean that another turn has added the finalizer.
func (r reconciler) addFinalizerOnce(ctx context.Context, site *Site) error {
	if err := r.uncached.Get(ctx, client.ObjectKeyFromObject(site), &appsv1.Deployment{}); !apierrors.IsNotFound(err) {
		return err
	}
	controllerutil.AddFinalizer(site, finalizer)
	if err := r.Update(ctx, site); !apierrors.IsConflict(err) {
		return err
	}
	return nil
}
