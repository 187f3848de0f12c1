// Package https_test checks automatic HTTPS against Pebble, on the cluster's clock. Its
// nodes run no containers, and each has a real edge on a loopback address of its own.
package https_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/wherry-k8s/wherry/internal/auth/jointoken"
	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/controller/https"
	"github.com/wherry-k8s/wherry/internal/edge/compile"
	"github.com/wherry-k8s/wherry/internal/edge/proxy"
	"github.com/wherry-k8s/wherry/internal/edge/table"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/remote"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/server"
	"github.com/wherry-k8s/wherry/internal/server/launch"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/test/pebble"
)

const (
	ns  = "default"
	day = 24 * time.Hour
	// served is the answer for a route, since these edges know of no pod.
	served = http.StatusServiceUnavailable
)

var create = metav1.CreateOptions{}

func ok[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A node's edge changes its table only when it is told to, so an order fails unless the server has waited for it.
type node struct {
	address       string
	plain, secure net.Listener
	proxy         *proxy.Server

	mu    sync.Mutex
	store *store.Store
}

func (n *node) open(ctx context.Context, env runtime.Environment) (runtime.Nodes, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.store = env.Store
	nodes, err := simulated.Factory(1, nil)(ctx, env)
	nodes.SyncEdge = func(context.Context) { n.sync() }
	return nodes, err
}

func (n *node) sync() {
	n.mu.Lock()
	defer n.mu.Unlock()
	update := compile.New(n.store.Durable(), slog.New(slog.DiscardHandler)).Whole()
	for _, backend := range update.Backends {
		backend.Endpoints = nil // A simulated pod's address is not the test's to send to.
	}
	n.proxy.Apply(update)
}

type cluster struct {
	kubernetes.Interface
	*server.Server
	t         *testing.T
	cfg       server.Config
	acme      https.ACME
	authority *pebble.Authority
	nodes     []*node
	port      int // of every node's edge
}

func onOneNodeAndThree(t *testing.T, test func(*testing.T, *cluster)) {
	for _, nodes := range []int{1, 3} {
		t.Run(fmt.Sprint(nodes), func(t *testing.T) { test(t, start(t, nodes)) })
	}
}

// prepare returns a cluster that has its edges and its authority, and no server yet.
func prepare(t *testing.T, nodes int) *cluster {
	c := &cluster{t: t}
	for i := range nodes {
		n := &node{address: fmt.Sprint("127.0.8.", i+1), proxy: proxy.New(proxy.Config{})}
		n.plain, n.secure = ok(net.Listen("tcp", fmt.Sprint(n.address, ":", c.port))), ok(net.Listen("tcp", n.address+":0"))
		c.nodes, c.port = append(c.nodes, n), n.plain.Addr().(*net.TCPAddr).Port
		c.background(func(ctx context.Context) { _ = n.proxy.Serve(ctx, n.plain, table.Entrance{Port: table.HTTPPort}) })
		c.background(func(ctx context.Context) {
			_ = n.proxy.Serve(ctx, n.secure, table.Entrance{Port: table.HTTPSPort, TLS: true})
		})
	}
	c.authority = pebble.Start(t, c.port)
	c.acme = https.ACME{Email: "admin@example.com", Directory: c.authority.Directory, Roots: c.authority.DirectoryRoots}
	// Joined nodes keep the wall clock, so each jump of the server's would make them look lost.
	c.cfg = server.Config{DataDir: t.TempDir(), Clock: &clock.Clock{}, Nodes: c.nodes[0].open, Controllers: []string{"-node-lifecycle"}}
	return c
}

func start(t *testing.T, nodes int) *cluster {
	c := prepare(t, nodes)
	c.startServer()
	t.Cleanup(func() { _ = c.Close() })
	for i, n := range c.nodes[1:] {
		token, secret := jointoken.New(c.Plane.Authority.Cert, time.Hour)
		ok(c.CoreV1().Secrets(secret.Namespace).Create(t.Context(), secret, create))
		ready := make(chan struct{})
		cfg := remote.Config{
			DataDir: t.TempDir(), Name: fmt.Sprint("joined-", i), Servers: []string{c.URL()}, Token: token.Text(),
			Nodes: n.open, Ready: func(string) { close(ready) }, Log: slog.New(slog.DiscardHandler),
		}
		c.background(func(ctx context.Context) { _ = remote.Run(ctx, cfg) })
		c.await(ready)
	}
	return c
}

func (c *cluster) background(run func(context.Context)) {
	var running sync.WaitGroup
	running.Go(func() { run(c.t.Context()) })
	c.t.Cleanup(running.Wait)
}

func (c *cluster) await(event <-chan struct{}) {
	c.t.Helper()
	select {
	case <-event:
	case <-time.After(time.Minute):
		c.t.Fatal("it never happened")
	}
}

func (c *cluster) startServer() {
	c.cfg.Extra = launch.WithHTTPS(c.acme)
	c.Server = ok(server.Start(c.t.Context(), c.cfg))
	c.cfg.Listen, c.Interface = c.Address().String(), kubernetes.NewForConfigOrDie(c.RESTConfig())
}

func (c *cluster) restart() {
	c.t.Helper()
	if err := c.Close(); err != nil {
		c.t.Fatal(err)
	}
	c.startServer()
	c.settle()
}

// settle waits until no order runs, and nothing is left to do but wait for the clock.
func (c *cluster) settle() {
	c.t.Helper()
	objectstest.Eventually(c.t, func() error {
		if !c.Idle() {
			return errors.New("the cluster is busy")
		}
		return nil
	})
}

func (c *cluster) advance(d time.Duration) {
	c.t.Helper()
	c.cfg.Clock.Advance(d)
	c.settle()
}

// point leads hosts to every node.
func (c *cluster) point(hosts ...string) {
	var addresses []string
	for _, n := range c.nodes {
		addresses = append(addresses, n.address)
	}
	for _, host := range hosts {
		c.authority.Resolve(host, addresses...)
	}
}

// auto returns an Ingress that is marked wherry/tls: auto. With a Secret, that is to hold all of its hosts.
func auto(name, secret string, hosts ...string) *networkingv1.Ingress {
	in := &networkingv1.Ingress{}
	in.Name, in.Namespace, in.Annotations = name, ns, map[string]string{"wherry/tls": "auto"}
	for _, host := range hosts {
		in.Spec.Rules = append(in.Spec.Rules, objectstest.Ingress(name, host, networkingv1.PathTypePrefix, "/", "web").Spec.Rules...)
	}
	if secret != "" {
		in.Spec.TLS = []networkingv1.IngressTLS{{Hosts: hosts, SecretName: secret}}
	}
	return in
}

func (c *cluster) submit(in *networkingv1.Ingress) {
	ok(c.NetworkingV1().Ingresses(in.Namespace).Create(c.t.Context(), in, create))
}

func (c *cluster) add(in *networkingv1.Ingress) {
	c.t.Helper()
	c.submit(in)
	c.settle()
}

func (c *cluster) secret(namespace, name string) *corev1.Secret {
	return kinds.Secrets.Get(c.Store.Durable(), namespace, name)
}

func (c *cluster) leaf(secret string) *x509.Certificate {
	c.t.Helper()
	s := c.secret(ns, secret)
	if s == nil {
		c.t.Fatalf("there is no Secret %s; the events say:\n%s", secret, c.events())
	}
	return ok(tls.X509KeyPair(s.Data["tls.crt"], s.Data["tls.key"])).Leaf
}

func (c *cluster) events() (text string) {
	for e := range kinds.Events.List(c.Store.Durable(), "") {
		if e.Source.Component == objects.HTTPSComponent {
			text += fmt.Sprintln(e.Type, e.Reason, e.Message)
		}
	}
	return text
}

// visit returns the status, the Location and the body of a node's answer.
func (c *cluster) visit(n *node, url string, roots *x509.CertPool) (string, error) {
	n.sync()
	address := n.plain.Addr()
	if strings.HasPrefix(url, "https:") {
		address = n.secure.Addr()
	}
	transport := &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", address.String()) },
	}
	resp, err := transport.RoundTrip(ok(http.NewRequestWithContext(c.t.Context(), http.MethodGet, url, nil)))
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	return fmt.Sprintf("%d %s %s", resp.StatusCode, resp.Header.Get("Location"), ok(io.ReadAll(resp.Body))), nil
}

// wantAnswer waits until every node's answer begins so.
func (c *cluster) wantAnswer(url string, roots *x509.CertPool, want any) {
	c.t.Helper()
	for _, n := range c.nodes {
		objectstest.Eventually(c.t, func() error {
			got, err := c.visit(n, url, roots)
			if err != nil || !strings.HasPrefix(got, fmt.Sprint(want)) {
				return fmt.Errorf("%s at %s: got %q, %w; want %v; the events say:\n%s", url, n.address, got, err, want, c.events())
			}
			return nil
		})
	}
}

func (c *cluster) wantHTTPS(hosts ...string) {
	c.t.Helper()
	for _, host := range hosts {
		c.wantAnswer("https://"+host+"/", c.authority.Roots, served)
		c.wantAnswer("http://"+host+"/a?b", nil, "308 https://"+host+"/a?b")
	}
}

func (c *cluster) wantCount(step string, want int) {
	c.t.Helper()
	if got := c.authority.Count(step); got != want {
		c.t.Fatalf("the authority has had %d requests for %q, want %d; the events say:\n%s", got, step, want, c.events())
	}
}

// wantWhy checks what `wherry why` finds wrong with an Ingress once its backend is sound. No phrases means nothing.
func (c *cluster) wantWhy(namespace, name string, phrases ...string) {
	c.t.Helper()
	if kinds.Services.Get(c.Store.Durable(), namespace, "web") == nil {
		svc, pod := objectstest.Service("web", ""), &corev1.Pod{}
		pod.Name, pod.Labels = "web", map[string]string{"app": "web"}
		pod.Spec.NodeName, pod.Spec.Containers = c.Hub.Local().Nodes()[0].Name, []corev1.Container{{Name: "web", Image: "web"}}
		svc.Namespace, svc.UID, svc.Spec.Selector = namespace, "", pod.Labels
		ok(c.CoreV1().Services(namespace).Create(c.t.Context(), svc, create))
		ok(c.CoreV1().Pods(namespace).Create(c.t.Context(), pod, create))
		c.settle()
	}
	client := ok(ops.New(c.RESTConfig(), namespace, terminal.New(io.Discard), terminal.New(io.Discard)))
	verdict := ok(client.Why(c.t.Context(), []string{"ingress/" + name}))
	got := fmt.Sprintf("%+v", verdict.Obstacle)
	if verdict.Ready != (len(phrases) == 0) || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(got, p) }) {
		c.t.Fatalf("why says %s, want %q; the events say:\n%s", got, phrases, c.events())
	}
}
