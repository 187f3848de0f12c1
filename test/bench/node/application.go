//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
)

// application is a Deployment of the Go server, behind a Service.
type application struct {
	*kubernetes.Clientset
	name, url string
}

func deploy(ctx context.Context, client *kubernetes.Clientset, name string, annotations map[string]string) (*application, error) {
	meta := metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": name}}
	d := &appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Selector: &metav1.LabelSelector{MatchLabels: meta.Labels}}}
	d.Spec.Template.Labels, d.Spec.Template.Annotations = meta.Labels, annotations
	d.Spec.Template.Spec.Containers = []corev1.Container{{Name: "app", Image: image}}
	if _, err := client.AppsV1().Deployments(metav1.NamespaceDefault).Create(ctx, d, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	svc := &corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
		Selector: meta.Labels, Ports: []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(8080)}},
	}}
	svc, err := client.CoreV1().Services(metav1.NamespaceDefault).Create(ctx, svc, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	a := &application{client, name, "http://" + svc.Spec.ClusterIP}
	return a, a.awaitAnswer(ctx)
}

func (a *application) ask(timeout time.Duration) error {
	answer, err := (&http.Client{Timeout: timeout, Transport: &http.Transport{DisableKeepAlives: true}}).Get(a.url + "/birth")
	if err != nil {
		return err
	}
	defer func() { _ = answer.Body.Close() }()
	_, err = io.Copy(io.Discard, answer.Body)
	return err
}

// awaitAnswer asks afresh every few milliseconds, so that no retransmission is waited for.
func (a *application) awaitAnswer(ctx context.Context) error {
	return wait.PollUntilContextCancel(ctx, 5*time.Millisecond, true, func(context.Context) (bool, error) {
		return a.ask(25*time.Millisecond) == nil, nil
	})
}

func (a *application) scale(ctx context.Context, replicas int) error {
	return a.patch(ctx, fmt.Sprintf(`{"spec": {"replicas": %d}}`, replicas))
}

func (a *application) patch(ctx context.Context, patch string) error {
	deployments := a.AppsV1().Deployments(metav1.NamespaceDefault)
	_, err := deployments.Patch(ctx, a.name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}
