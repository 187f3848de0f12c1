package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

const (
	authTimeout = time.Minute
	// maxAuthAnswer bounds the headers of a server outside the cluster, and the body that is read to keep its connection.
	maxAuthAnswer = 64 << 10
)

// newOutside returns the transport to servers outside the cluster. It judges the
// address that it connects to, so what a name resolves to makes no difference.
func newOutside(mayCall func(netip.Addr) bool, control func(syscall.RawConn) error) *http.Transport {
	dialer := &net.Dialer{Timeout: dialTimeout, Control: func(_, address string, socket syscall.RawConn) error {
		if to, err := netip.ParseAddrPort(address); err != nil || !mayCall(to.Addr()) {
			return fmt.Errorf("%s is a loopback, link-local or metadata address", address)
		}
		return control(socket)
	}}
	return &http.Transport{
		DialContext: dialer.DialContext, TLSHandshakeTimeout: dialTimeout, DisableCompression: true, MaxResponseHeaderBytes: maxAuthAnswer,
		MaxIdleConns: maxIdlePerPod, MaxIdleConnsPerHost: maxIdlePerPod, IdleConnTimeout: podIdleTimeout,
	}
}

// askExternal asks a server whether a request for a route may pass, and returns the headers that say whose it is.
// challenge, if set, asks for a password, which would do as well.
func (s *Server) askExternal(x *exchange, r *route, auth *filters.ExternalAuth, challenge denial) (http.Header, denial) {
	defer conns.From(x.req.Context()).Hold(requestCost)()
	ctx, cancel := context.WithTimeout(x.req.Context(), authTimeout)
	defer cancel()
	answer, err := s.ask(ctx, x, r, auth)
	if err != nil {
		s.log.Debug("an authentication server could not be asked", "owner", r.Owner, "error", err)
		return nil, denyWith(http.StatusInternalServerError)
	}
	if cookies := answer.header["Set-Cookie"]; cookies != nil {
		x.onAnswer = append(x.onAnswer, func(header http.Header) {
			if auth.AlwaysSetCookie || x.status < http.StatusBadRequest {
				header["Set-Cookie"] = append(header["Set-Cookie"], cookies...)
			}
		})
	}
	switch {
	case answer.status/100 == 2:
		identity := http.Header{}
		for _, name := range auth.Headers {
			if values := answer.header[name]; values != nil {
				identity[name] = values
			}
		}
		return identity, nil
	case answer.status == http.StatusUnauthorized && auth.SignIn != "":
		return nil, func(x *exchange) { x.redirect(http.StatusFound, x.location(auth.SignIn)) }
	case challenge != nil:
		return nil, challenge
	case answer.status == http.StatusUnauthorized, answer.status == http.StatusForbidden:
		return nil, func(x *exchange) {
			x.w.Header()["Www-Authenticate"] = answer.header["Www-Authenticate"]
			x.refuse(answer.status)
		}
	}
	return nil, denyWith(http.StatusInternalServerError)
}

// question returns the request to the server, which has the client's headers and no body.
func (x *exchange) question(ctx context.Context, auth *filters.ExternalAuth) (*http.Request, error) {
	target, err := url.ParseRequestURI(x.expand(auth.Target))
	if err != nil {
		return nil, errors.New("its URL is not valid") // The error would quote the visitor's query.
	}
	req := &http.Request{
		Method: auth.Method, URL: target, Host: cmp.Or(auth.Host, x.req.Host), Header: x.req.Header.Clone(),
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Body: http.NoBody,
	}
	own := map[string]string{
		"X-Original-Url": x.scheme() + "://" + x.req.Host + x.requestURI(), "X-Original-Uri": x.requestURI(),
		"X-Original-Method": x.req.Method, "X-Scheme": x.scheme(), "X-Auth-Request-Redirect": x.expand(auth.ReturnTo),
	}
	dropped := []string{"Connection", "Content-Length", "Expect", "Te", "Upgrade"}
	for name := range own {
		dropped = append(dropped, name)
	}
	dropHeaders(req.Header, dropped)
	for name, value := range own {
		req.Header.Set(name, value)
	}
	return req.WithContext(ctx), nil
}

func (s *Server) ask(ctx context.Context, x *exchange, r *route, auth *filters.ExternalAuth) (*head, error) {
	req, err := x.question(ctx, auth)
	if err != nil {
		return nil, err
	}
	if auth.Host != "" && auth.Backend == "" {
		return s.askOutside(req, auth.TLS)
	}
	answer := &head{header: http.Header{}}
	sub := &exchange{
		w: answer, req: req, port: x.port, began: x.began, client: x.client, secure: x.secure || auth.TLS,
		path: pathOf(req.URL), query: req.URL.RawQuery, asking: true,
	}
	if auth.Backend != "" {
		s.mu.Lock()
		sub.route = &route{Route: &table.Route{}, backend: cmp.Or(s.backends[auth.Backend], &backend{})}
		s.mu.Unlock()
	} else {
		// The visitor chose the Host header, so that must not choose who is asked.
		sub.route = r.host.find(sub.path.resolved)
		// If the server's route has gone, one for every path would have the application say 200 in its place.
		if sub.route == nil || len(sub.route.stem()) <= len("/") || x.asking {
			return nil, errors.New("it has no route of its own, or that route asks a server in turn")
		}
	}
	defer sub.end()
	if sub.passFilters() {
		s.forward(sub)
	}
	return answer, nil
}

// askOutside follows no redirect.
func (s *Server) askOutside(req *http.Request, secure bool) (*head, error) {
	req.URL.Scheme, req.URL.Host = "http", strings.ToLower(req.Host)
	if secure {
		req.URL.Scheme = "https"
	}
	answer, err := s.outside.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer answer.Body.Close()
	_, _ = io.CopyN(io.Discard, answer.Body, maxAuthAnswer) // Only the head counts.
	return &head{answer.StatusCode, answer.Header}, nil
}

// A head is a ResponseWriter that keeps an answer's status and headers, and drops its body.
type head struct {
	status int
	header http.Header
}

func (h *head) Header() http.Header       { return h.header }
func (h *head) WriteHeader(status int)    { h.status = status }
func (*head) Write(p []byte) (int, error) { return len(p), nil }
func (*head) Flush()                      {}
func (*head) EnableFullDuplex() error     { return nil }
