// Package proxy passes a request of the API on to a pod or a node, as the proxy subresources do.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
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
	dropCredentials(header)
}

// dropCredentials leaves nothing with which a target could act as the caller, or that it might take for the server's word.
func dropCredentials(header http.Header) {
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return name == "Authorization" || name == api.ClientHeader || strings.HasPrefix(name, "Impersonate-") ||
			name == "X-Remote-User" || name == "X-Remote-Uid" || name == "X-Remote-Group" || strings.HasPrefix(name, "X-Remote-Extra-")
	})
	// A token among the subprotocols is still there if the caller was known by other means.
	const offered = "Sec-Websocket-Protocol"
	var protocols []string
	for protocol := range strings.SplitSeq(strings.Join(header[offered], ","), ",") {
		if protocol = strings.TrimSpace(protocol); protocol != "" && !strings.HasPrefix(protocol, api.TokenProtocol) {
			protocols = append(protocols, protocol)
		}
	}
	header.Del(offered)
	if protocols != nil {
		header.Set(offered, strings.Join(protocols, ", "))
	}
}

// adapt makes a target's answer one of the API's.
func adapt(resp *http.Response, links links) error {
	// A pod does not decide which other sites may read from the API's origin.
	for _, name := range []string{"Credentials", "Headers", "Methods", "Origin"} {
		resp.Header.Del("Access-Control-Allow-" + name)
	}
	resp.Header.Del(api.AuthenticatedHeader)

	switch location := resp.Header.Get("Location"); {
	case resp.StatusCode == http.StatusSwitchingProtocols:
		// With CloseWrite hidden, the end of either side ends both, so a pod cannot hold on to a client that has gone.
		if stream, ok := resp.Body.(io.ReadWriteCloser); ok {
			resp.Body = struct{ io.ReadWriteCloser }{stream}
		}
	case upgrading(resp.Request) && resp.StatusCode < http.StatusBadRequest:
		return fmt.Errorf("%w: status code %d", errNotUpgraded, resp.StatusCode)
	case location != "":
		resp.Header.Set("Location", links.rewrite(location))
	default:
		links.rewritePage(resp)
	}
	return nil
}
