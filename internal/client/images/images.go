// Package images sends container images to a Wherry cluster over its API, and lists, saves and removes them.
package images

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
)

const (
	// requestTimeout outlasts the server's own bounds on a request that unpacks nothing.
	requestTimeout = 3 * time.Minute
	maxAnswerBytes = 32 << 20
)

// Client reaches the images of one cluster.
type Client struct {
	http   *http.Client
	server *url.URL
}

// New returns a client, and asks the cluster nothing yet.
func New(config *rest.Config) (*Client, error) {
	config = rest.CopyConfig(config)
	config.Timeout = 0 // a layer may take any time to unpack
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	client, err := rest.HTTPClientFor(config)
	return &Client{http: client, server: server}, err
}

// Platform returns that of most of the cluster's nodes, as in linux/amd64. Any known user may ask.
func (c *Client) Platform(ctx context.Context) (string, error) {
	architecture, err := c.architecture(ctx)
	if err != nil {
		return "", err
	}
	return "linux/" + architecture, nil
}

func (c *Client) architecture(ctx context.Context) (string, error) {
	var architectures []string
	if err := c.ask(ctx, http.MethodGet, imageapi.PlatformsPath, nil, nil, &architectures); err != nil {
		return "", err
	}
	if len(architectures) == 0 {
		return "", errors.New("the cluster has no node to keep an image on: `wherry token` prints a command that joins one")
	}
	return architectures[0], nil
}

// List returns the pushed images, and those that the Ready nodes have loaded or pulled.
func (c *Client) List(ctx context.Context) (rows []imageapi.Row, err error) {
	err = c.ask(ctx, http.MethodGet, imageapi.Path, nil, nil, &rows)
	return rows, err
}

// Remove removes an image that no pod uses, given its name or ID.
func (c *Client) Remove(ctx context.Context, name string) (warnings []string, err error) {
	err = c.ask(ctx, http.MethodDelete, imageapi.Path, url.Values{"name": {name}}, nil, &warnings)
	return warnings, err
}

// Prune removes the pushed images that no pod, workload or revision names.
func (c *Client) Prune(ctx context.Context) (removed []imageapi.Row, err error) {
	err = c.ask(ctx, http.MethodPost, imageapi.PrunePath, nil, nil, &removed)
	return removed, err
}

// ask is do, for a request that must not take long.
func (c *Client) ask(ctx context.Context, method, path string, query url.Values, body []byte, answer any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return c.do(ctx, method, path, query, body, answer)
}

func (c *Client) do(ctx context.Context, method, path string, query url.Values, body []byte, answer any) error {
	stream, err := c.open(ctx, method, path, query, body)
	if err != nil {
		return err
	}
	defer stream.Close()
	data, err := io.ReadAll(io.LimitReader(stream, maxAnswerBytes))
	if err != nil {
		return cut{err}
	}
	if answer == nil {
		return nil
	}
	return json.Unmarshal(data, answer)
}

// cut is a request that got no whole answer.
type cut struct{ error }

func (c cut) Unwrap() error { return c.error }

// open returns the body of a successful answer. A refusal is an API error.
func (c *Client) open(ctx context.Context, method, path string, query url.Values, body []byte) (io.ReadCloser, error) {
	address := c.server.JoinPath(path)
	address.RawQuery = query.Encode()
	req, err := http.NewRequestWithContext(ctx, method, address.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, cut{fmt.Errorf("cannot reach %s: %w", c.server, errors.Unwrap(err))}
	}
	ours := resp.Header.Get(imageapi.Header) != ""
	if ours && resp.StatusCode == http.StatusOK {
		return resp.Body, nil
	}
	defer resp.Body.Close()
	switch code := resp.StatusCode; {
	case code == http.StatusUnauthorized:
		return nil, apistatus.CredentialRefused()
	case !ours && (code == http.StatusOK || code == http.StatusForbidden || code == http.StatusNotFound):
		return nil, fmt.Errorf("%s is not a Wherry server that takes images: upgrade it if it is one, or else use an image registry",
			c.server)
	}
	var status metav1.Status
	if json.NewDecoder(io.LimitReader(resp.Body, maxAnswerBytes)).Decode(&status) != nil || status.Message == "" {
		status.Message = "the server answered " + resp.Status
	}
	status.Code = int32(resp.StatusCode)
	return nil, &apierrors.StatusError{ErrStatus: status}
}
