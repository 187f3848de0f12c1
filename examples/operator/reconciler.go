package main

import (
	"context"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	appsapply "k8s.io/client-go/applyconfigurations/apps/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
)

const (
	// directory is a ConfigMap that all Sites share. No one of them owns it, so it
	// takes a finalizer to remove an entry.
	directory = "sites"
	finalizer = "example.com/directory"
)

type reconciler struct {
	client.Client
	uncached client.Reader
	planted  bug
}

func (r reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	site := &Site{}
	err := r.Get(ctx, req.NamespacedName, site)
	switch {
	case err != nil:
	case site.DeletionTimestamp != nil:
		err = r.retire(ctx, site)
	default:
		err = r.run(ctx, site)
	}
	return ctrl.Result{}, client.IgnoreNotFound(err)
}

func (r reconciler) run(ctx context.Context, site *Site) error {
	if r.planted == lostFinalizer {
		if err := r.addFinalizerOnce(ctx, site); err != nil {
			return err
		}
	} else if controllerutil.AddFinalizer(site, finalizer) {
		return r.Update(ctx, site)
	}
	if err := r.setUp(ctx, site); err != nil {
		return err
	}
	// Each Site applies its entry as a manager of its own, so that they add up.
	entry := coreapply.ConfigMap(directory, site.Namespace).WithData(map[string]string{site.Name: site.Spec.Host})
	if err := r.Apply(ctx, entry, client.FieldOwner(site.UID), client.ForceOwnership); err != nil {
		return err
	}
	if err := r.Apply(ctx, deploymentOf(site), client.FieldOwner("sites"), client.ForceOwnership); err != nil {
		return err
	}
	var deployment appsv1.Deployment
	err := r.Get(ctx, client.ObjectKeyFromObject(site), &deployment)
	if err != nil || site.Status.Ready == deployment.Status.ReadyReplicas {
		return err
	}
	site.Status.Ready = deployment.Status.ReadyReplicas
	return r.Status().Update(ctx, site)
}

// setUp makes the Site's one Job. Its name is fixed, so a second try can only find it there.
func (r reconciler) setUp(ctx context.Context, site *Site) error {
	job := jobOf(site)
	switch r.planted {
	case staleRead:
		return r.createUnlessCached(ctx, job)
	case unsafeRepeat:
		return r.createUntilAnswered(ctx, job)
	}
	if err := r.Get(ctx, client.ObjectKeyFromObject(job), &batchv1.Job{}); !apierrors.IsNotFound(err) {
		return err
	}
	return client.IgnoreAlreadyExists(r.Create(ctx, job))
}

func (r reconciler) retire(ctx context.Context, site *Site) error {
	if !controllerutil.RemoveFinalizer(site, finalizer) {
		return nil
	}
	// A directory that is gone, as with its namespace, must not be made again.
	existing := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: site.Namespace, Name: directory}}
	unlist := client.RawPatch(client.Merge.Type(), []byte(`{"data":{"`+site.Name+`":null}}`))
	if err := r.Patch(ctx, existing, unlist); client.IgnoreNotFound(err) != nil {
		return err
	}
	return r.Update(ctx, site)
}

func deploymentOf(site *Site) *appsapply.DeploymentApplyConfiguration {
	labels := map[string]string{"site": site.Name}
	owner := metaapply.OwnerReference().WithAPIVersion("example.com/v1").WithKind("Site").
		WithName(site.Name).WithUID(site.UID).WithController(true)
	pod := coreapply.PodSpec().WithContainers(coreapply.Container().WithName("web").WithImage(site.Spec.Image))
	return appsapply.Deployment(site.Name, site.Namespace).WithOwnerReferences(owner).WithSpec(appsapply.DeploymentSpec().
		WithReplicas(site.Spec.Replicas).
		WithSelector(metaapply.LabelSelector().WithMatchLabels(labels)).
		WithTemplate(coreapply.PodTemplateSpec().WithLabels(labels).WithSpec(pod)))
}

func jobOf(site *Site) *batchv1.Job {
	owner := metav1.OwnerReference{APIVersion: "example.com/v1", Kind: "Site", Name: site.Name, UID: site.UID, Controller: new(true)}
	return &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: site.Namespace, Name: site.Name + "-setup", Labels: map[string]string{"site": site.Name},
			OwnerReferences: []metav1.OwnerReference{owner},
		},
		Spec: batchv1.JobSpec{Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
			RestartPolicy: corev1.RestartPolicyOnFailure,
			Containers:    []corev1.Container{{Name: "setup", Image: site.Spec.Image, Args: []string{"setup"}}},
		}}},
	}
}
