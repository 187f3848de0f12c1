// Package api serves the Kubernetes API over HTTP. It authenticates, authorizes,
// decodes and encodes; reads come from the store's durable state, and every write
// goes through the registry.
package api

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"net/http"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/utils/lru"

	"github.com/wherry-k8s/wherry/internal/auth/tokens"
	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Config configures a Server.
type Config struct {
	Registry  *registry.Registry
	Tokens    *tokens.Issuer
	ClientCAs *x509.CertPool
	Authorize func(store.Reader, authorizer.Attributes) (allowed bool, reason string)
	// Endpoints are served besides the catalog's kinds and the server's own endpoints.
	Endpoints []Endpoint
	// Extensions returns the group versions that other servers answer for, in a lasting order.
	Extensions func() []*Extension
	// Routes are keyed by method and path, as in "GET /wherry/example".
	Routes map[string]Route
	// Divert, if set, may return what serves a request in the API's place, and decides whom that answers.
	Divert func(*http.Request) func(*Call) error
	// Collector, if set, adds to /metrics.
	Collector prometheus.Collector
	// Intercept, if set, stands between each authenticated call and what serves it. It is for a test's cluster.
	Intercept Interceptor
	// Unserved, if set, hides some of the built-in resources.
	Unserved func(schema.GroupVersionResource) bool
	Log      *slog.Logger
}

// Endpoint is a resource or subresource that is an action or a report, and not a stored kind.
type Endpoint struct {
	GroupVersion schema.GroupVersion
	// APIResource is how discovery lists it. Its Name is "resource" or "resource/subresource".
	metav1.APIResource
	// Streams exempts it from the limit on duration, and counts it among the streams and not the requests in flight.
	Streams bool
	Serve   func(*Call) error
}

// Route is a path of Wherry's own. No role opens or closes it: Serve decides whom it answers.
type Route struct {
	// Streams is as in Endpoint.
	Streams bool
	Serve   func(*Call) error
}

// Server is the API's http.Handler.
type Server struct {
	Config
	store     *store.Store
	endpoints map[schema.GroupVersionResource]*Endpoint
	paths     request.RequestInfoFactory
	inFlight  *inFlight
	passedOn  sync.Map // of *inFlight, by the group version of an extension
	streams   *streams
	workspace *workspace
	backlog   backlog
	encoded   encodingCache
	forwarded *lru.Cache // of forwardedClient, by header
	metrics   *metrics
}

// New returns a server.
func New(cfg Config) *Server {
	s := &Server{
		Config:    cfg,
		store:     cfg.Registry.Store,
		endpoints: map[schema.GroupVersionResource]*Endpoint{},
		paths:     request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")},
		forwarded: lru.New(maxForwardedClients),
		inFlight:  newInFlight(conns.Size()),
		streams:   newStreams(conns.Size()),
		workspace: newWorkspace(2 * conns.Size()),
		backlog:   backlog{limit: min(maxBacklogBytes, conns.Size()/2), encoders: make(chan struct{}, 2*runtime.GOMAXPROCS(0))},
		metrics:   newMetrics(cfg.Registry.Store),
	}
	s.Endpoints = slices.Concat(s.reviewEndpoints(), []Endpoint{componentsEndpoint()}, cfg.Endpoints)
	for i, e := range s.Endpoints {
		s.endpoints[e.GroupVersion.WithResource(e.Name)] = &s.Endpoints[i]
	}
	return s
}

// HTTPServer returns a server with the limits on slow clients, for a handler
// that leads to a Server. The caller adds TLS, and serves it within a conns.Budget.
func HTTPServer(handler http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler:           handler,
		ConnContext:       withPeer,
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       requestTimeout,
		WriteTimeout:      requestTimeout,
		IdleTimeout:       90 * time.Second,
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: 1000, WriteByteTimeout: requestTimeout},
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c := &Call{Writer: w, Request: r, Info: &request.RequestInfo{}, server: s, output: output{media: mediaJSON}}
	defer s.metrics.observe(c, time.Now())
	defer func() {
		switch failure := recover(); failure {
		case nil:
		case http.ErrAbortHandler:
			panic(failure)
		default:
			s.Log.Error("a request panicked", "method", r.Method, "path", r.URL.Path, "panic", failure, "stack", string(debug.Stack()))
			c.fail(apierrors.NewInternalError(errors.New("the request panicked; see the server's log")))
		}
	}()
	w.Header().Set("Cache-Control", "no-cache, private")
	if err := s.serve(c); err != nil {
		c.fail(err)
	}
}

func (s *Server) serve(c *Call) error {
	c.Request = s.unforward(c.Request)
	info, err := s.paths.NewRequestInfo(c.Request)
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	c.Info = info
	if c.User, err = s.authenticate(c.Request); err != nil {
		return err
	}
	c.trustConnection()
	if err := s.impersonate(c); err != nil {
		return err
	}
	if s.Intercept != nil {
		return s.Intercept(c, s.dispatch)
	}
	return s.dispatch(c)
}

func (s *Server) dispatch(c *Call) error {
	if e := s.extensionFor(c); e != nil {
		return s.passOn(c, e)
	}
	serve, streams, err := s.route(c)
	if err != nil {
		return err
	}
	enter := s.inFlight.enter
	if streams {
		enter = s.streams.enter
	}
	release, err := enter(c)
	if err != nil {
		return err
	}
	defer release()
	defer c.leaveRoom()
	if streams {
		c.liftDeadlines()
	} else if c.Request.Method != http.MethodGet {
		ctx, cancel := context.WithTimeout(c.Context(), c.timeout())
		defer cancel()
		c.Request = c.Request.WithContext(ctx)
	}
	return serve(c)
}

// route authorizes a call, and finds what serves it, and whether that may take as long as it likes.
func (s *Server) route(c *Call) (serve func(*Call) error, streams bool, err error) {
	if s.Divert != nil {
		if serve := s.Divert(c.Request); serve != nil {
			return serve, false, nil
		}
	}
	info := c.Info
	if !info.IsResourceRequest {
		if r, ok := s.Routes[c.Request.Method+" "+info.Path]; ok {
			return r.Serve, r.Streams, nil
		}
	}
	if err := c.Authorize(info.Verb); err != nil {
		return nil, false, err
	}
	if !info.IsResourceRequest {
		return s.serveNonResource, false, nil
	}
	gv := schema.GroupVersion{Group: info.APIGroup, Version: info.APIVersion}
	c.Kind = s.Registry.Catalog.ByGVR(gv.WithResource(info.Resource))
	if s.hides(gv, info.Resource) {
		return nil, false, errNoRoute()
	}
	name := strings.TrimSuffix(info.Resource+"/"+info.Subresource, "/")
	if e := s.endpoints[gv.WithResource(name)]; e != nil {
		if info.Subresource == "proxy" && c.Request.Method == http.MethodOptions { // It has no verb, so only "*" allows it.
			return e.Serve, e.Streams, c.check(e.Namespaced, []string{info.Verb})
		}
		return e.Serve, e.Streams, c.check(e.Namespaced, e.Verbs)
	}
	if c.Kind == nil || len(info.Parts) > 3 {
		return nil, false, errNoRoute()
	}

	verbs := c.Kind.Verbs
	if info.Subresource != "" {
		verbs = c.Kind.SubresourceVerbs(info.Subresource)
		if verbs == nil {
			return nil, false, errNoRoute()
		}
	}
	if err := c.check(c.Kind.Namespaced, verbs); err != nil {
		return nil, false, err
	}
	if c.Kind.Deprecation != "" {
		c.Warn(c.Kind.Deprecation)
	}
	if info.Subresource == "scale" {
		return serveScale, false, nil
	}
	switch info.Verb {
	case "get":
		serve = serveGet
	case "list":
		serve = serveList
	case "watch":
		serve, streams = serveWatch, true
	case "create":
		serve = serveCreate
	case "update":
		serve = serveUpdate
	case "patch":
		serve = servePatch
	case "delete":
		serve = serveDelete
	case "deletecollection":
		serve = serveDeleteCollection
	}
	return serve, streams, nil
}

// check refuses a path or verb that the resource does not have, and settles the
// form of the answer.
func (c *Call) check(namespaced bool, verbs []string) error {
	info := c.Info
	if info.Resource == "namespaces" && info.APIGroup == "" {
		namespaced, c.Namespace = false, "" // its path only looks namespaced
	} else {
		c.Namespace = info.Namespace
	}
	named, collection := len(info.Parts) > 1, info.Verb == "list" || info.Verb == "watch"
	switch {
	case !namespaced && c.Namespace != "", namespaced && c.Namespace == "" && named:
		return errNoRoute()
	case !slices.Contains(verbs, info.Verb),
		namespaced && c.Namespace == "" && !collection,
		info.Verb == "create" && named && info.Subresource == "",
		(info.Verb == "update" || info.Verb == "patch") && !named:
		return errMethodNotAllowed()
	}
	c.negotiate()
	return nil
}
