package api

import (
	"net"
	"net/http"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// An Interceptor carries out a call through serve, or does something else. The call has not been authorized yet.
type Interceptor func(c *Call, serve func(*Call) error) error

// Unanswered carries out a call, and drops what it would answer.
func (c *Call) Unanswered(serve func(*Call) error) error {
	heard := c.Writer
	defer func() { c.Writer, c.code = heard, 0 }()
	c.Writer = deafWriter{heard}
	return serve(c)
}

type deafWriter struct{ http.ResponseWriter }

func (deafWriter) WriteHeader(int)               {}
func (deafWriter) Write(p []byte) (int, error)   { return len(p), nil }
func (w deafWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// Disconnect closes the connection that a call came by, as a server's end would.
func (c *Call) Disconnect() { _ = c.Context().Value(connKey{}).(net.Conn).Close() }

// hides reports whether a resource, which may be followed by a subresource, is to be left out.
func (s *Server) hides(gv schema.GroupVersion, name string) bool {
	if s.Unserved == nil {
		return false
	}
	resource, _, _ := strings.Cut(name, "/")
	k := s.Registry.Catalog.ByGVR(gv.WithResource(resource))
	return (k == nil || !k.Custom()) && s.Unserved(gv.WithResource(resource))
}
