// Package hub is the server's end of its nodes. It admits those that join, feeds
// each the objects that it may read, and carries the server's requests to a
// node, whether that lives in this process or on another machine.
package hub

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/netip"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/auth/tokens"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/registry/events"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxBodyBytes bounds what a node, or a stranger who would be one, may post.
const maxBodyBytes = 256 << 10

// Config configures a Hub.
type Config struct {
	Registry  *registry.Registry
	Events    *events.Recorder
	Authority *pki.Authority
	Tokens    *tokens.Issuer
	// Runner is given the nodes' signals.
	Runner       *controller.Runner
	ServiceRange netip.Prefix
	// TrustedProxies is passed on to joined nodes.
	TrustedProxies []netip.Prefix
	// Address is where the API listens.
	Address netip.AddrPort
	// Hosts are further names and addresses by which clients reach the server.
	Hosts []string
	// Routed says that this process reaches real pods at their addresses.
	Routed bool
	// Images is passed the nodes' calls.
	Images nodeapi.ImageSource
	Log    *slog.Logger
}

// Hub has no goroutines: it works within the requests that it serves.
type Hub struct {
	cfg   Config
	store *store.Store
	// local is the agent in this process. It is set before attached is closed.
	local    nodeapi.Agent
	attached chan struct{}

	mu     sync.Mutex
	links  map[string]*link // by node
	linked chan struct{}    // closed and replaced when a node connects
}

// New returns a hub to which no agent has come yet.
func New(cfg Config) *Hub {
	return &Hub{cfg: cfg, store: cfg.Registry.Store, attached: make(chan struct{}), links: map[string]*link{}, linked: make(chan struct{})}
}

// Routes returns the routes of packages nodeapi and logapi.
func (h *Hub) Routes() map[string]api.Route {
	return map[string]api.Route{
		"GET " + nodeapi.AuthorityPath:  {Serve: h.serveAuthority},
		"GET " + nodeapi.InvitationPath: {Serve: h.serveInvitation},
		"POST " + nodeapi.JoinPath:      {Serve: h.serveJoin},
		"GET " + nodeapi.FeedPath:       {Serve: h.forNodes(h.serveFeed), Streams: true},
		"POST " + nodeapi.RegisterPath:  {Serve: h.forNodes(h.serveRegister)},
		"POST " + nodeapi.EventPath:     {Serve: h.forNodes(h.serveEvent)},
		"POST " + nodeapi.SignalsPath:   {Serve: h.forNodes(h.serveSignals)},
		"POST " + nodeapi.DrainPath:     {Serve: h.forNodes(h.serveDrain), Streams: true},
		"POST " + nodeapi.AnswerPath:    {Serve: h.forNodes(h.serveAnswer), Streams: true},
		"GET " + nodeapi.ContentPath:    {Serve: h.forNodes(h.serveContent), Streams: true},
		"POST " + nodeapi.PrunePath:     {Serve: h.forNodes(h.servePrune)},
		"GET " + logapi.RunsPath:        {Serve: h.serveLoggedRuns},
	}
}

// forNodes keeps a route to joined nodes in good standing.
func (h *Hub) forNodes(serve func(*api.Call, nodeauth.Identity) error) func(*api.Call) error {
	return func(c *api.Call) error {
		id, _ := nodeauth.Identify(c.User)
		if id.Key == "" {
			return apistatus.Errorf(http.StatusForbidden, metav1.StatusReasonForbidden,
				"%q is not a node that has joined", c.User.GetName())
		}
		if err := revoked(h.store.Durable(), id); err != nil {
			return err
		}
		return serve(c, id)
	}
}

func revoked(state store.Reader, id nodeauth.Identity) error {
	if err := id.Revoked(state); err != nil {
		return apistatus.Errorf(http.StatusForbidden, nodeapi.Revoked, "%v", err)
	}
	return nil
}

func (h *Hub) serveRegister(c *api.Call, id nodeauth.Identity) error {
	var described corev1.Node
	if err := decode(c, &described); err != nil {
		return err
	}
	described.Name = id.Name
	return h.updateNode(c.Context(), &described, c.User)
}

func (h *Hub) serveSignals(c *api.Call, id nodeauth.Identity) error {
	var signals []nodeapi.Signal
	if err := decode(c, &signals); err != nil {
		return err
	}
	if err := h.cfg.Runner.Signal(id.Name, signals...); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	return nil
}

func (h *Hub) serveEvent(c *api.Call, id nodeauth.Identity) error {
	var sent corev1.Event
	if err := decode(c, &sent); err != nil {
		return err
	}
	h.cfg.Events.Merge(c.Context(), events.Source{Manager: nodeapi.Manager, User: c.User}, &corev1.Event{
		InvolvedObject: sent.InvolvedObject, Type: sent.Type, Reason: sent.Reason, Message: sent.Message,
		Source: corev1.EventSource{Component: nodeapi.Manager, Host: id.Name},
	})
	return nil
}

func decode(c *api.Call, into any) error {
	if err := json.NewDecoder(http.MaxBytesReader(c.Writer, c.Request.Body, maxBodyBytes)).Decode(into); err != nil {
		return apierrors.NewBadRequest("reading the request's body: " + err.Error())
	}
	return nil
}

var errUnlinked = errors.New("its agent is not connected")
