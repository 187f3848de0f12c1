//go:build linux

package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	clients           = 16
	pollInterval      = 20 * time.Millisecond
	heartbeatInterval = 20 * time.Second

	labelPatch = `{"metadata":{"labels":{"seen":"yes"}}}`
)

// beside is the work that both sides do.
func beside(ctx context.Context, t *trial) error {
	if err := t.firstPod(ctx); err != nil {
		return err
	}
	t.record("Launch to a Deployment's first pod", "s", time.Since(t.launched).Seconds())
	t.rest()
	defer t.profile(ctx, "control")()
	if err := t.rollout(ctx); err != nil {
		return err
	}
	return t.verbs(ctx)
}

func template(app, image string) corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": app}},
		Spec: corev1.PodSpec{Containers: []corev1.Container{{
			Name: "web", Image: image, Ports: []corev1.ContainerPort{{ContainerPort: 8080}},
			Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
				"cpu": resource.MustParse("10m"), "memory": resource.MustParse("16Mi"),
			}},
		}}},
	}
}

func deployment(name string, replicas int, image string) *appsv1.Deployment {
	t := template(name, image)
	return &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: t.Labels}, Template: t,
		},
	}
}

func rolledOut(d *appsv1.Deployment, generation int64) bool {
	s, want := d.Status, *d.Spec.Replicas
	return s.ObservedGeneration >= generation && s.Replicas == want && s.UpdatedReplicas == want && s.AvailableReplicas == want
}

// each shares n calls among the clients.
func each(n int, do func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(clients)
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

func until(ctx context.Context, every time.Duration, done func() (bool, error)) error {
	return wait.PollUntilContextCancel(ctx, every, true, func(context.Context) (bool, error) { return done() })
}

func (t *trial) firstPod(ctx context.Context) error {
	if _, err := t.AppsV1().Deployments("default").Create(ctx, deployment("web", 1, "web:1"), metav1.CreateOptions{}); err != nil {
		return err
	}
	return until(ctx, 2*time.Millisecond, func() (bool, error) {
		list, err := t.CoreV1().Pods("default").List(ctx, metav1.ListOptions{})
		return len(list.Items) > 0, err
	})
}

// rest watches the cluster do nothing, once it has had as long to calm down.
func (t *trial) rest() {
	time.Sleep(*idle)
	cpu, written := t.cpu(), t.sum("io", "write_bytes")
	time.Sleep(*idle)
	t.record("Idle memory, anonymous", "MiB", t.sum("status", "RssAnon")/1024)
	t.record("Idle memory, PSS", "MiB", t.sum("smaps_rollup", "Pss")/1024)
	t.record("Idle CPU", "% of a core", 100*float64(t.cpu()-cpu)/float64(*idle))
	t.record("Idle disk writes", "KiB/s", (t.sum("io", "write_bytes")-written)/1024/idle.Seconds())
}

// namespace makes one, and waits until it can hold pods.
func (t *trial) namespace(ctx context.Context, name string) error {
	created := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
	if _, err := t.CoreV1().Namespaces().Create(ctx, created, metav1.CreateOptions{}); err != nil {
		return err
	}
	return until(ctx, pollInterval, func() (bool, error) {
		_, err := t.CoreV1().ServiceAccounts(name).Get(ctx, "default", metav1.GetOptions{})
		return err == nil, nil
	})
}

func (t *trial) rollout(ctx context.Context) error {
	const namespace = "rollout"
	if err := t.namespace(ctx, namespace); err != nil {
		return err
	}
	ctx, stopNodes, err := t.runNodes(ctx, namespace, max(20, *pods/50))
	if err != nil {
		return err
	}
	defer stopNodes()
	if err := t.resetPeak(); err != nil {
		return err
	}
	deployments := t.AppsV1().Deployments(namespace)
	await := func(d *appsv1.Deployment, err error) error {
		if err != nil {
			return err
		}
		return until(ctx, pollInterval, func() (bool, error) {
			now, err := deployments.Get(ctx, d.Name, metav1.GetOptions{})
			return err == nil && rolledOut(now, d.Generation), err
		})
	}

	began := time.Now()
	if err := await(deployments.Create(ctx, deployment("web", *pods, "web:1"), metav1.CreateOptions{})); err != nil {
		return err
	}
	t.record(fmt.Sprint(*pods, " pods up"), "s", time.Since(began).Seconds())

	began, cpu := time.Now(), t.cpu()
	if err := await(deployments.Update(ctx, deployment("web", *pods, "web:2"), metav1.UpdateOptions{})); err != nil {
		return err
	}
	t.record("All of them replaced", "s", time.Since(began).Seconds())
	t.record("CPU for that replacement", "s", (t.cpu() - cpu).Seconds())
	t.record("Peak memory, resident", "MiB", t.sum("status", "VmHWM")/1024)

	began = time.Now()
	if err := t.CoreV1().Namespaces().Delete(ctx, namespace, metav1.DeleteOptions{}); err != nil {
		return err
	}
	err = until(ctx, pollInterval, func() (bool, error) {
		_, err := t.CoreV1().Namespaces().Get(ctx, namespace, metav1.GetOptions{})
		return apierrors.IsNotFound(err), nil
	})
	t.record("Their namespace deleted", "s", time.Since(began).Seconds())
	return err
}

// verbs measures single requests, on pods that no scheduler takes.
func (t *trial) verbs(ctx context.Context) error {
	const namespace = "verbs"
	if err := t.namespace(ctx, namespace); err != nil {
		return err
	}
	client := t.CoreV1().Pods(namespace)
	for _, verb := range []struct {
		name string
		do   func(name string) (*corev1.Pod, error)
	}{
		{"create", func(name string) (*corev1.Pod, error) {
			t := template("web", "web:1")
			t.Name, t.Spec.SchedulerName = name, "nobody"
			return client.Create(ctx, &corev1.Pod{ObjectMeta: t.ObjectMeta, Spec: t.Spec}, metav1.CreateOptions{})
		}},
		{"get", func(name string) (*corev1.Pod, error) { return client.Get(ctx, name, metav1.GetOptions{}) }},
		{"patch", func(name string) (*corev1.Pod, error) {
			return client.Patch(ctx, name, types.StrategicMergePatchType, []byte(labelPatch), metav1.PatchOptions{})
		}},
	} {
		cpu := t.cpu()
		if err := each(*requests, func(i int) error {
			_, err := verb.do(fmt.Sprint("pod-", i))
			return err
		}); err != nil {
			return err
		}
		t.record("Server CPU for a pod "+verb.name, "ms", (t.cpu()-cpu).Seconds()*1000/float64(*requests))
	}
	return nil
}
