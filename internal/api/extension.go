package api

import (
	"context"
	"net/http"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/openapi"
)

// Extension is a group version that another server answers for, in place of any custom
// kinds or endpoints that it has here. Discovery and the merged documents come from
// these fields, so they never wait for that server.
type Extension struct {
	GroupVersion                   schema.GroupVersion
	GroupPriority, VersionPriority int32
	// Unavailable says why it is not being asked. The rest is empty then.
	Unavailable error

	Resources []metav1.APIResource
	// V2 is its part of the OpenAPI 2 document, or nil. HasV3 says that Serve has its own version 3 document.
	V2    *openapi.Foreign
	HasV3 bool
	Serve func(*Call) error
}

func (e *Extension) path() string { return "apis/" + e.GroupVersion.String() }

func find(extensions []*Extension, gv schema.GroupVersion) *Extension {
	for _, e := range extensions {
		if e.GroupVersion == gv {
			return e
		}
	}
	return nil
}

// ownKinds returns the served kinds that no extension stands in for.
func (s *Server) ownKinds(extensions []*Extension) []*kinds.Kind {
	return slices.DeleteFunc(s.Registry.Catalog.All(), func(k *kinds.Kind) bool { return find(extensions, k.GroupVersion) != nil })
}

// extensionFor returns the extension that a call is to be passed on to, or nil.
func (s *Server) extensionFor(c *Call) *Extension {
	extensions := s.Extensions()
	if c.Info.IsResourceRequest {
		return find(extensions, schema.GroupVersion{Group: c.Info.APIGroup, Version: c.Info.APIVersion})
	}
	for _, e := range extensions {
		if e.HasV3 && c.Request.Method == http.MethodGet && c.Info.Path == "/openapi/v3/"+e.path() {
			return e
		}
	}
	return nil
}

// passOn serves a call from an extension. Each extension has a limit of its own
// on requests in flight, so that one which hangs takes no other request's place.
func (s *Server) passOn(c *Call, e *Extension) error {
	if err := c.Authorize(c.Info.Verb); err != nil {
		return err
	}
	if e.Unavailable != nil {
		return e.Unavailable
	}
	streams := c.Info.IsResourceRequest && (c.Info.Verb == "watch" || c.Request.Header.Get("Upgrade") != "" ||
		slices.Contains(strings.Fields("attach exec log portforward proxy"), c.Info.Subresource))
	enter := s.streams.enter
	if !streams {
		own, known := s.passedOn.Load(e.GroupVersion)
		if !known {
			own, _ = s.passedOn.LoadOrStore(e.GroupVersion, newInFlight(conns.Size()/2))
		}
		enter = own.(*inFlight).enter
	}
	release, err := enter(c)
	if err != nil {
		return err
	}
	defer release()
	if streams {
		c.liftDeadlines()
	} else {
		ctx, cancel := context.WithTimeout(c.Context(), requestTimeout)
		defer cancel()
		c.Request = c.Request.WithContext(ctx)
	}
	return e.Serve(c)
}
