//go:build linux

package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/wherry-k8s/wherry/internal/cli/demo/traffic"
	"github.com/wherry-k8s/wherry/internal/names"
)

const (
	shop, shopReplicas = "shop", 3
	// For the length of visit, so many visitors a second read, and as many post.
	visit, visitorsPerSecond = 20 * time.Second, 100
	// brokenRelease is ready, and answers 500 on /cart.
	brokenRelease = `{"spec": {"template": {"spec": {"containers": [{"name": "app", "env": [{"name": "BROKEN", "value": "1"}]}]}}}}`
)

// publishShop makes the shop's Ingress, which upstream only stores.
func publishShop(ctx context.Context, client *kubernetes.Clientset) error {
	service := &networkingv1.IngressServiceBackend{Name: shop, Port: networkingv1.ServiceBackendPort{Number: 80}}
	_, err := client.NetworkingV1().Ingresses(metav1.NamespaceDefault).Create(ctx, &networkingv1.Ingress{
		ObjectMeta: metav1.ObjectMeta{Name: shop},
		Spec:       networkingv1.IngressSpec{DefaultBackend: &networkingv1.IngressBackend{Service: service}},
	}, metav1.CreateOptions{})
	return err
}

// measureBadRelease counts the requests that fail once a broken revision is asked for, and nobody
// steps in. Both sides get the same objects. One without an ingress is visited at its Service.
func measureBadRelease(ctx context.Context, client *kubernetes.Clientset, s side, r *result) error {
	a, err := deploy(ctx, client, shop, nil)
	if err != nil {
		return err
	}
	judged := fmt.Sprintf(`{"metadata": {"annotations": {%q: "true"}}, "spec": {"replicas": %d}}`, names.Canary, shopReplicas)
	if err := a.patch(ctx, judged); err != nil {
		return err
	}
	if err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		d, err := a.AppsV1().Deployments(metav1.NamespaceDefault).Get(ctx, shop, metav1.GetOptions{})
		return err == nil && d.Status.AvailableReplicas == shopReplicas, err
	}); err != nil {
		return err
	}
	if s.ingress {
		a.url = "http://127.0.0.1"
	}

	visitors := traffic.Config{URL: a.url + "/cart", PerSecond: visitorsPerSecond}
	posts := traffic.Start(ctx, visitors)
	visitors.Get = true
	reads := traffic.Start(ctx, visitors)
	err = a.patch(ctx, brokenRelease)
	time.Sleep(visit)
	var stopping sync.WaitGroup // Each waits for its last requests, which may take until they time out.
	stopping.Go(func() { r.FailedReads = float64(reads.Stop().Lost) })
	stopping.Go(func() { r.FailedPosts = float64(posts.Stop().Lost) })
	stopping.Wait()
	return err
}
