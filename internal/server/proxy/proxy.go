// Package proxy passes a request of the API on to a pod or a node, as the proxy subresources do.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/api"
)

const (
	maxHeaderBytes   = 256 << 10
	handshakeTimeout = 30 * time.Second
)

// Target is where one request goes.
type Target struct {
	// URL has the scheme, the path, and the host by which the target knows itself. Only Dial decides what is reached.
	URL  url.URL
	Dial func(context.Context) (net.Conn, error)
	// Prefix is the path in the API that stands for the target's root.
	Prefix string
}

// Serve answers a call with what the target says. The request has a connection of
// its own, since one that was kept would also keep a pod awake.
func (t Target) Serve(c *api.Call, log *slog.Logger) (err error) {
	links := links{prefix: t.Prefix, target: t.URL.Host, requested: c.Request.Host}
	(&httputil.ReverseProxy{
		Rewrite: t.rewrite,
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return t.Dial(c.Context()) },
			TLSClientConfig:   &tls.Config{InsecureSkipVerify: true}, // Nothing says which certificate a pod should have.
			DisableKeepAlives: true, DisableCompression: true,
			MaxResponseHeaderBytes: maxHeaderBytes, TLSHandshakeTimeout: handshakeTimeout,
		},
		FlushInterval:  -1,
		ModifyResponse: func(resp *http.Response) error { return adapt(resp, links) },
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) {
			switch {
			case errors.Is(failure, errNotUpgraded):
				err = failure
			case upgrading(c.Request):
				err = fmt.Errorf("error dialing backend: %w", failure)
			default:
				err = Unreachable(failure)
			}
		},
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}).ServeHTTP(c.Writer, c.Request)
	return err
}

// Unreachable is the error for a target that gave no answer.
func Unreachable(why error) error {
	return apierrors.NewServiceUnavailable("error trying to reach service: " + why.Error())
}

var errNotUpgraded = errors.New("invalid upgrade response")

func upgrading(r *http.Request) bool { return r.Header.Get("Upgrade") != "" }

func (t Target) rewrite(r *httputil.ProxyRequest) {
	r.Out.URL = &t.URL
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	header := r.Out.Header
	for _, name := range []string{"Forwarded", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		header[name] = r.In.Header[name]
	}
	client, _, _ := net.SplitHostPort(r.In.RemoteAddr)
	header.Set("X-Forwarded-For", strings.Join(slices.Concat(r.In.Header["X-Forwarded-For"], []string{client}), ", "))
	if !upgrading(r.Out) {
		header.Set("X-Forwarded-Uri", t.Prefix+cmp.Or(t.URL.EscapedPath(), "/"))
	}
	api.DropCredentials(header)
}

// adapt makes a target's answer one of the API's.
func adapt(resp *http.Response, links links) error {
	api.Confine(resp)
	switch location := resp.Header.Get("Location"); {
	case resp.StatusCode == http.StatusSwitchingProtocols:
	case upgrading(resp.Request) && resp.StatusCode < http.StatusBadRequest:
		return fmt.Errorf("%w: status code %d", errNotUpgraded, resp.StatusCode)
	case location != "":
		resp.Header.Set("Location", links.rewrite(location))
	default:
		links.rewritePage(resp)
	}
	return nil
}
