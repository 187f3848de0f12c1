// Package server runs a cluster in this process: a Plane, which is the control
// plane and the nodes that live beside it, behind a Front, which listens.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"net/netip"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wherry-k8s/wherry/internal/admission/addresses"
	"github.com/wherry-k8s/wherry/internal/admission/webhook"
	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Config configures a Server. Its zero value is an in-memory cluster with no
// nodes, on a free loopback port.
type Config struct {
	// DataDir holds the store. Empty means memory.
	DataDir string
	// Backend, if set, is used in place of the one in DataDir.
	Backend store.Backend
	Listen  string
	// Hosts are further names and addresses by which clients reach the server.
	Hosts []string
	// Kubeconfig, if set, is where to keep the administrator's, besides the data directory.
	Kubeconfig string

	ServiceCIDR, NodePorts string
	// Controllers selects controllers by name; see controller.Select.
	Controllers []string
	// Extra, if set, makes controllers that a test's cluster must not link. They may use the Plane once they run.
	Extra func(*Plane) []controller.Controller
	// Nodes makes the local nodes. Nil means none.
	Nodes runtime.Factory
	// TrustedProxies may tell any node's edge whose requests they pass on.
	TrustedProxies []netip.Prefix
	// NodeName and NodeIP, if set, are those of this machine's node.
	NodeName string
	NodeIP   netip.Addr
	// Routed says that this process reaches real pods at their addresses.
	Routed bool
	// Metrics has the API offer what nodes measure, as `kubectl top` needs, and the server keep a history of it.
	Metrics bool

	// The next five let the server stand in for upstream's.

	// Certificate, if set, is served in place of one from the cluster's authority.
	Certificate *tls.Certificate
	// ClientCAs are trusted besides that authority.
	ClientCAs []*x509.Certificate
	// Without names the built-in admission steps to leave out, as upstream names them.
	Without []string
	// With names those to add, of the steps that upstream leaves off.
	With []string
	// Unserved, if set, says which built-in resources clients are not to see.
	Unserved func(schema.GroupVersionResource) bool

	// The next two are for a test's cluster.

	Intercept api.Interceptor
	Webhooks  webhook.Detours

	Clock *clock.Clock
	Log   *slog.Logger
}

func (cfg Config) withDefaults() Config {
	cfg.Clock = cmp.Or(cfg.Clock, &clock.Clock{})
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	return cfg
}

// selectControllers returns those of the standard controllers and the extra ones that are to run.
func (cfg Config) selectControllers(p *Plane, standard []controller.Controller) ([]controller.Controller, error) {
	standard = append(standard, p.controllers()...)
	if cfg.Extra != nil {
		standard = append(standard, cfg.Extra(p)...)
	}
	return controller.Select(standard, cfg.Controllers)
}

// CheckControllers refuses a selection that names a controller which there is not.
func (cfg Config) CheckControllers() error {
	_, err := cfg.selectControllers(&Plane{}, Controllers(nil, nil, nil, nil))
	return err
}

// Ranges returns the addresses and ports that Services are given.
func (cfg Config) Ranges() (addresses.Ranges, error) {
	return addresses.ParseRanges(cmp.Or(cfg.ServiceCIDR, addresses.DefaultCIDR), cmp.Or(cfg.NodePorts, addresses.DefaultNodePorts))
}

// Server is a running cluster.
type Server struct {
	*Front
	*Plane
}

// Start returns a cluster that is ready. It runs until Close; ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	cfg = cfg.withDefaults()
	front, err := Listen(cfg)
	if err != nil {
		return nil, err
	}
	plane, err := StartPlane(ctx, cfg, front.Address())
	if err != nil {
		return nil, errors.Join(err, front.Close())
	}
	s := &Server{front, plane}
	front.Serve(plane.life, plane.Authority, plane)
	if err := errors.Join(plane.ForgetServers(ctx), front.IssueAdmin()); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close stops the cluster, and returns once all its goroutines have. Real containers keep running.
func (s *Server) Close() error { return errors.Join(s.Front.Close(), s.Plane.Close()) }
