//go:build linux

package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"syscall"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
)

// cluster has one pod, behind an Ingress for every host.
type cluster struct {
	dir    string
	server *exec.Cmd
	client *kubernetes.Clientset
	pod    string // its address and port
}

func startCluster(dir string) (*cluster, error) {
	c := &cluster{dir: dir, server: exec.Command(dir+"/wherry", "up", "--data-dir", dir+"/data", "--log-level=warn")}
	if _, err := run("go", "build", "-tags=grpcnotrace", "-ldflags=-s -w", "-o", dir+"/", "./cmd/wherry", "./test/e2e/app"); err != nil {
		return nil, err
	}
	app := imagefile.Image{Name: "app:v1", Config: v1.Config{Entrypoint: []string{"/app"}}}
	if err := imagefile.Create(dir+"/image.tar", imagefile.Files{"/app": dir + "/app"}, app); err != nil {
		return nil, err
	}
	if _, err := run(dir+"/wherry", "image", "load", "--data-dir", dir+"/data", dir+"/image.tar"); err != nil {
		return nil, err
	}
	c.server.Stderr = os.Stderr
	if err := c.server.Start(); err != nil {
		return nil, err
	}
	err := await(func() error {
		config, err := clientcmd.BuildConfigFromFlags("", dir+"/data/kubeconfig")
		if err == nil {
			c.client, err = kubernetes.NewForConfig(config)
		}
		return err
	})
	if err != nil {
		return c, err
	}
	return c, c.deploy()
}

func (c *cluster) deploy() error {
	chain, key, err := writeCertificate(c.dir)
	if err != nil {
		return err
	}
	ctx, core, create := context.Background(), c.client.CoreV1(), metav1.CreateOptions{}
	meta := metav1.ObjectMeta{Name: "app", Labels: map[string]string{"app": "app"}}
	_, podErr := core.Pods("default").Create(ctx, &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "app", Image: "app:v1"}},
	}}, create)
	_, serviceErr := core.Services("default").Create(ctx, &corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
		Selector: meta.Labels, Ports: []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(8080)}},
	}}, create)
	_, secretErr := core.Secrets("default").Create(ctx, &corev1.Secret{
		ObjectMeta: meta, Data: map[string][]byte{corev1.TLSCertKey: chain, corev1.TLSPrivateKeyKey: key},
	}, create)
	in := &networkingv1.Ingress{ObjectMeta: meta, Spec: spec(0)}
	_, ingressErr := c.client.NetworkingV1().Ingresses("default").Create(ctx, in, create)
	if err := errors.Join(podErr, serviceErr, secretErr, ingressErr); err != nil {
		return err
	}
	return await(func() error {
		pod, err := core.Pods("default").Get(ctx, "app", metav1.GetOptions{})
		c.pod = pod.Status.PodIP + ":8080"
		if err == nil && pod.Status.Phase != corev1.PodRunning {
			err = fmt.Errorf("the pod is %s", pod.Status.Phase)
		}
		return err
	})
}

// spec has so many routes besides the one that is measured: half for other hosts, and half for other paths of its own.
func spec(more int) networkingv1.IngressSpec {
	rule := func(host, path string) networkingv1.IngressRule {
		service := &networkingv1.IngressServiceBackend{Name: "app", Port: networkingv1.ServiceBackendPort{Number: 80}}
		paths := []networkingv1.HTTPIngressPath{{
			Path: path, PathType: new(networkingv1.PathTypePrefix), Backend: networkingv1.IngressBackend{Service: service},
		}}
		return networkingv1.IngressRule{
			Host: host, IngressRuleValue: networkingv1.IngressRuleValue{HTTP: &networkingv1.HTTPIngressRuleValue{Paths: paths}},
		}
	}
	rules := []networkingv1.IngressRule{rule("", "/client"), rule(marker(more), "/")}
	for i := range more / 2 {
		rules = append(rules, rule(fmt.Sprintf("host-%d.test", i), "/"), rule("", fmt.Sprintf("/client/%d", i)))
	}
	return networkingv1.IngressSpec{Rules: rules, TLS: []networkingv1.IngressTLS{{SecretName: "app"}}}
}

// marker is the host whose answer shows that the edge has the routes.
func marker(routes int) string { return fmt.Sprintf("with-%d.test", routes) }

func (c *cluster) setRoutes(more int) error {
	in := &networkingv1.Ingress{ObjectMeta: metav1.ObjectMeta{Name: "app"}, Spec: spec(more)}
	if _, err := c.client.NetworkingV1().Ingresses("default").Update(context.Background(), in, metav1.UpdateOptions{}); err != nil {
		return err
	}
	return await(func() error { return expectOK("http://127.0.0.1/", marker(more)) })
}

func (c *cluster) stop() error {
	err := errors.Join(c.server.Process.Signal(syscall.SIGTERM), c.server.Wait())
	_, resetErr := run(c.dir+"/wherry", "reset", "--yes", "--data-dir", c.dir+"/data")
	return errors.Join(err, resetErr)
}

// writeCertificate leaves tls.crt and tls.key in dir, for every proxy.
func writeCertificate(dir string) (chain, key []byte, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	signed, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "localhost"}, private)
	if err != nil {
		return nil, nil, err
	}
	chain = pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: signed.Raw})
	key, err = keyutil.MarshalPrivateKeyToPEM(private)
	return chain, key, errors.Join(err, os.WriteFile(dir+"/tls.crt", chain, 0o600), os.WriteFile(dir+"/tls.key", key, 0o600))
}

func expectOK(url, host string) error {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	req.Host, req.Close = host, true
	answer, err := (&http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}).RoundTrip(req)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, answer.Status)
	}
	return nil
}
