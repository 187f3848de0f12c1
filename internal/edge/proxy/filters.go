package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/filters"
)

var errBodyTooLarge = errors.New("the request's body is too large")

// A filter may change a request before a pod is chosen. One that has answered the request itself returns false.
type filter func(*exchange) (pass bool)

// A chain is a set of filters, ready to run. Routes share it, so it keeps no state.
type chain struct {
	*filters.Set
	steps []filter
	guard *guard // nil unless the set keeps somebody out
}

// newChain orders the filters so that the cheap ones turn a flood away before the dear ones see it.
func (s *Server) newChain(set *filters.Set) *chain {
	c := &chain{Set: set}
	if set.Guards() {
		c.guard = s.newGuard(set)
		c.steps = append(c.steps, c.guard.screen)
	}
	if set.Limits != nil {
		c.steps = append(c.steps, func(x *exchange) bool { return s.limits.admit(x, set.Limits) })
	}
	if set.CORS != nil { // A browser's preflight carries no credentials.
		c.steps = append(c.steps, func(x *exchange) bool { return allowOrigin(x, set.CORS) })
	}
	if c.guard != nil {
		c.steps = append(c.steps, func(x *exchange) bool { return c.guard.admit(x, x.route) })
	}
	if set.MaxBody > 0 {
		c.steps = append(c.steps, func(x *exchange) bool { return limitBody(x, set.MaxBody) })
	}
	if set.Affinity != nil {
		c.steps = append(c.steps, func(x *exchange) bool { return keepToPod(x, set.Affinity) })
	}
	for name, value := range set.Headers {
		c.steps = append(c.steps, func(x *exchange) bool {
			x.req.Header.Set(name, value)
			return true
		})
	}
	for _, step := range set.Steps {
		c.steps = append(c.steps, func(x *exchange) bool { return s.take(x, step) })
	}
	return c
}

// setFilters gives a route what it does to its requests, in order.
func (s *Server) setFilters(r *route) {
	if r.RequireHTTPS {
		r.filters = append(r.filters, requireHTTPS)
	}
	if r.Filters != "" {
		c := s.chains[r.Filters]
		if c == nil {
			c = s.newChain(&filters.Set{Refuse: true})
		}
		r.filters, r.guard, r.timeouts = append(r.filters, c.steps...), c.guard, c.Timeouts
	}
	switch {
	case r.Redirect != nil:
		r.filters = append(r.filters, redirect)
	case r.Rewrite != "":
		r.filters = append(r.filters, s.rewrite)
	}
}

func requireHTTPS(x *exchange) bool {
	if x.secure {
		return true
	}
	x.redirect(http.StatusPermanentRedirect, "https://"+x.hostForURL()+x.requestURI())
	return false
}

// hostForURL returns the request's host without its port.
func (x *exchange) hostForURL() string {
	name := hostName(x.req.Host)
	if strings.Contains(name, ":") && !strings.HasPrefix(name, "[") {
		return "[" + name + "]"
	}
	return name
}

// limitBody refuses a body of stated length at once. Any other is cut off, and the pod never sees it end.
func limitBody(x *exchange, most int64) bool {
	switch {
	case x.req.ContentLength > most:
		x.refuse(http.StatusRequestEntityTooLarge)
		return false
	case x.req.ContentLength < 0:
		ctx, cancel := context.WithCancelCause(x.req.Context()) // It ends with the request's.
		x.req = x.req.WithContext(ctx)
		x.req.Body = limitedBody{http.MaxBytesReader(nil, x.req.Body, most), cancel}
	}
	return true
}

type limitedBody struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (b limitedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && errors.As(err, new(*http.MaxBytesError)) {
		b.cancel(errBodyTooLarge)
	}
	return n, err
}
