package api

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authorization/authorizer"
)

// AuthorizeAs lets a Route ask for a right in the whole cluster, as if it served a resource or subresource. name may be empty.
func (c *Call) AuthorizeAs(verb string, resource schema.GroupResource, name string) error {
	whole, part, _ := strings.Cut(resource.Resource, "/")
	return c.server.authorize(authorizer.AttributesRecord{
		User: c.User, Verb: verb, ResourceRequest: true, APIGroup: resource.Group, Resource: whole, Subresource: part, Name: name,
	})
}

// AuthorizeIn is AuthorizeAs for a right to all of a resource in one namespace.
func (c *Call) AuthorizeIn(namespace, verb string, resource schema.GroupResource) error {
	return c.server.authorize(authorizer.AttributesRecord{
		User: c.User, Verb: verb, ResourceRequest: true, APIGroup: resource.Group, Resource: resource.Resource, Namespace: namespace,
	})
}

// ReadSmallBody reads the body of a Route that streams, within the time that any other request has for that.
func (c *Call) ReadSmallBody(limit int64) ([]byte, error) {
	defer c.liftDeadlines()
	_ = http.NewResponseController(c.Writer).SetReadDeadline(time.Now().Add(requestTimeout)) // fails only if the client is gone
	return io.ReadAll(http.MaxBytesReader(c.Writer, c.Request.Body, limit))
}

// SendStream answers with content of any length, for as long as the client keeps taking it.
func (c *Call) SendStream(content io.Reader) error {
	c.begin(http.StatusOK, "application/octet-stream")
	control := http.NewResponseController(c.Writer)
	for buffer := make([]byte, 32<<10); ; {
		n, readErr := content.Read(buffer)
		_ = control.SetWriteDeadline(time.Now().Add(requestTimeout)) // fails only if the write will
		_, err := c.Writer.Write(buffer[:n])
		_ = control.SetWriteDeadline(time.Time{})
		if err == nil && errors.Is(readErr, io.EOF) {
			return nil
		} else if err != nil || readErr != nil {
			panic(http.ErrAbortHandler) // the answer has begun, and must not look whole
		}
	}
}
