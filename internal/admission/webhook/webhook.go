// Package webhook posts reviews to admission and conversion webhooks.
package webhook

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"sync"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/utils/ptr"
	kjson "sigs.k8s.io/json"
)

const (
	maxAnswerBytes = 16 << 20
	maxTransports  = 64
)

// Dial connects to one endpoint of a Service.
type Dial = func(context.Context) (net.Conn, error)

// A Resolver chooses an endpoint for a port of a Service.
type Resolver func(namespace, name string, port int32) (address string, dial Dial, err error)

// dialKey is that of the Dial in a request's context.
type dialKey struct{}

// Client calls the webhooks of one cluster.
type Client struct {
	Detours Detours

	resolve Resolver
	life    context.Context
	stop    context.CancelFunc

	mu         sync.Mutex
	transports map[trust]*http.Transport
}

// trust is whom a connection must lead to. The name is empty for a URL.
type trust struct {
	bundle, name string
	detour       bool
}

// NewClient returns a client that finds Services through resolve.
func NewClient(resolve Resolver) *Client {
	c := &Client{resolve: resolve, transports: map[trust]*http.Transport{}}
	c.life, c.stop = context.WithCancel(context.Background())
	return c
}

// Close ends the calls in progress and their connections, and fails later ones.
func (c *Client) Close() {
	c.stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropTransportsLocked()
}

func (c *Client) dropTransportsLocked() {
	for _, t := range c.transports {
		t.CloseIdleConnections()
	}
	clear(c.transports)
}

// Call posts review to a webhook, and decodes what it says into answer.
func (c *Client) Call(ctx context.Context, to admissionv1.WebhookClientConfig, timeout time.Duration, review, answer any) error {
	if c.life.Err() != nil {
		return errors.New("the server is shutting down")
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(c.life, cancel)()

	body, err := json.Marshal(review)
	if err != nil {
		return err
	}
	target, name, dial, err := c.locate(to)
	if err != nil {
		return err
	}
	target.Path, target.RawQuery = path.Join("/", target.Path), "timeout="+timeout.String()
	key := trust{bundle: string(to.CABundle), name: name}
	if c.detourOf(to.Service) != "" {
		key = trust{detour: true}
	}
	transport, err := c.transport(key)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(context.WithValue(ctx, dialKey{}, dial), http.MethodPost, target.String(), bytes.NewReader(body))
	if err != nil {
		return err
	}
	if name != "" {
		req.Host = net.JoinHostPort(name, strconv.Itoa(int(*to.Service.Port)))
	}
	// The empty key is not sent. It lets the transport try again if an idle connection has died.
	req.Header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, */*"}, "Idempotency-Key": nil}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return &url.Error{Op: "Post", URL: target.String(), Err: err}
	}
	defer func() { _ = resp.Body.Close() }()
	switch body, err = io.ReadAll(io.LimitReader(resp.Body, maxAnswerBytes+1)); {
	case err != nil:
		return err
	case len(body) > maxAnswerBytes:
		return fmt.Errorf("the answer is over %d bytes", maxAnswerBytes)
	case resp.StatusCode < http.StatusOK || resp.StatusCode > http.StatusPartialContent:
		// The body may repeat the review, which may hold a Secret.
		return fmt.Errorf("%s answered %d %s", target, resp.StatusCode, http.StatusText(resp.StatusCode))
	}
	return kjson.UnmarshalCaseSensitivePreserveInts(body, answer)
}

// locate returns where to post and, for a Service, the name that its certificate must have and the way there.
func (c *Client) locate(to admissionv1.WebhookClientConfig) (target *url.URL, name string, dial Dial, err error) {
	ref := to.Service
	if ref == nil {
		target, err = url.Parse(*to.URL)
		return target, "", nil, err
	}
	if detour := c.detourOf(ref); detour != "" {
		target, err = url.Parse(detour + ptr.Deref(ref.Path, ""))
		return target, "", nil, err
	}
	address, dial, err := c.resolve(ref.Namespace, ref.Name, *ref.Port)
	return &url.URL{Scheme: "https", Host: address, Path: ptr.Deref(ref.Path, "")}, ref.Name + "." + ref.Namespace + ".svc", dial, err
}

func (c *Client) transport(key trust) (*http.Transport, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.transports[key]; t != nil {
		return t, nil
	}
	t := &http.Transport{
		TLSClientConfig:     &tls.Config{ServerName: key.name, InsecureSkipVerify: key.detour, MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: 30 * time.Second, IdleConnTimeout: 90 * time.Second, MaxIdleConnsPerHost: 25,
	}
	if key.name == "" {
		t.Proxy = http.ProxyFromEnvironment
	} else {
		t.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return ctx.Value(dialKey{}).(Dial)(ctx) }
	}
	if key.bundle != "" {
		t.TLSClientConfig.RootCAs = x509.NewCertPool()
		if !t.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(key.bundle)) {
			return nil, errors.New("unable to load root certificates: caBundle holds no certificate in PEM")
		}
	}
	if len(c.transports) >= maxTransports { // most are for bundles that have been replaced
		c.dropTransportsLocked()
	}
	c.transports[key] = t
	return t, nil
}

func (c *Client) detourOf(service *admissionv1.ServiceReference) string {
	if service == nil {
		return ""
	}
	return c.Detours.Services[service.Namespace+"/"+service.Name]
}
