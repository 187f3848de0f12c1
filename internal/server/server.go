// Package server runs a cluster in this process: a control plane behind a
// listener, and the nodes that live beside it.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"sync"

	"github.com/wherry-k8s/wherry/internal/admission/addresses"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/clock"
	"github.com/wherry-k8s/wherry/internal/controlplane"
	"github.com/wherry-k8s/wherry/internal/kubeconfig"
	"github.com/wherry-k8s/wherry/internal/node"
	"github.com/wherry-k8s/wherry/internal/node/local"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/bolt"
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
	Controllers            []string
	// Nodes makes the local nodes. Nil means none.
	Nodes NodeFactory

	// These three let the server stand in for upstream's; see controlplane.Config.
	Certificate *tls.Certificate
	ClientCAs   []*x509.Certificate
	Without     []string

	Clock *clock.Clock
	Log   *slog.Logger
}

// StoreFile returns the path of the store in a data directory.
func StoreFile(dataDir string) string { return filepath.Join(dataDir, "store.db") }

// KubeconfigFile returns the path of the kubeconfig that every data directory has.
func KubeconfigFile(dataDir string) string { return filepath.Join(dataDir, "kubeconfig") }

// Server is a running cluster.
type Server struct {
	*controlplane.Plane
	cfg     Config
	address netip.AddrPort
	agent   *node.Agent // nil without local nodes
	admin   pki.Pair

	stop    context.CancelFunc
	running sync.WaitGroup
	undo    []func() error // in the order taken
	closing sync.Once
	closed  error
}

// Start returns a cluster that is ready. It runs until Close; ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	cfg.Clock = cmp.Or(cfg.Clock, &clock.Clock{})
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	s := &Server{cfg: cfg}
	var life context.Context
	life, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err := s.start(ctx, life); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// start makes every check that it can before it changes anything.
func (s *Server) start(ctx, life context.Context) error {
	cfg := s.cfg
	ranges, err := addresses.ParseRanges(cmp.Or(cfg.ServiceCIDR, addresses.DefaultCIDR), cmp.Or(cfg.NodePorts, addresses.DefaultNodePorts))
	if err != nil {
		return err
	}
	if err := controlplane.CheckNames(cfg.Controllers); err != nil {
		return err
	}
	for _, path := range cfg.kubeconfigs() {
		if err := kubeconfig.Check(path); err != nil {
			return err
		}
	}
	listener, err := s.listen()
	if err != nil {
		return err
	}
	backend, err := s.openBackend()
	if err != nil {
		return err
	}
	s.Plane, err = controlplane.Open(ctx, controlplane.Config{
		Backend: backend, Ranges: ranges, Controllers: cfg.Controllers, Address: s.address,
		ClientCAs: cfg.ClientCAs, Without: cfg.Without, Clock: cfg.Clock, Log: cfg.Log,
	})
	if err != nil {
		return err
	}
	s.undo = append(s.undo, s.Plane.Close)
	s.running.Go(func() { s.Runner.Run(life) })
	if cfg.Nodes != nil {
		if err := s.startNodes(ctx, life, ranges); err != nil {
			return err
		}
	}
	s.serve(life, listener, ranges)
	return s.issueAdmin(life)
}

func (s *Server) listen() (net.Listener, error) {
	address := cmp.Or(s.cfg.Listen, "127.0.0.1:0")
	listener, err := net.Listen("tcp", address)
	if err != nil {
		var failure *net.OpError
		if errors.As(err, &failure) {
			err = failure.Err
		}
		return nil, fmt.Errorf("cannot listen on %s (%w): stop whatever uses it, or give --listen another HOST:PORT", address, err)
	}
	bound := listener.Addr().(*net.TCPAddr).AddrPort()
	s.address = netip.AddrPortFrom(bound.Addr().Unmap(), bound.Port())
	s.undo = append(s.undo, func() error {
		_ = listener.Close() // the HTTP server has closed it, if it got that far
		return nil
	})
	return listener, nil
}

func (s *Server) openBackend() (store.Backend, error) {
	dir := s.cfg.DataDir
	if s.cfg.Backend != nil || dir == "" {
		return s.cfg.Backend, nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("%w: give --data-dir a directory that you can write to", err)
	}
	backend, err := bolt.Open(StoreFile(dir))
	if errors.Is(err, bolt.ErrLocked) {
		return nil, fmt.Errorf("the data directory %s is locked by another Wherry: stop that one, or give --data-dir another directory", dir)
	}
	return backend, err
}

func (s *Server) serve(life context.Context, listener net.Listener, ranges addresses.Ranges) {
	hosts := append([]string{
		"localhost", "127.0.0.1", "::1", ranges.APIAddress().String(),
		"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local",
	}, s.cfg.Hosts...)
	if name, err := os.Hostname(); err == nil {
		hosts = append(hosts, name)
	}
	web := s.API(local.Endpoints(s.Registry, s.agent)...).HTTPServer()
	web.TLSConfig = &tls.Config{ClientAuth: tls.RequestClientCert, GetCertificate: s.Authority.Serving(hosts)}
	if c := s.cfg.Certificate; c != nil {
		web.TLSConfig.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c, nil }
	}
	web.BaseContext = func(net.Listener) context.Context { return life }
	// The store stays open until the last request has left it.
	var requests sync.RWMutex
	handler := web.Handler
	web.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.RLock()
		defer requests.RUnlock()
		handler.ServeHTTP(w, r)
	})
	s.running.Go(func() {
		if err := web.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
			s.cfg.Log.Error("the API stopped listening", "error", err)
		}
	})
	s.running.Go(func() {
		<-life.Done()
		s.Webhooks.Close() // conversions would outlast their requests
		_ = web.Close()    // it can only report on the listener
		requests.Lock()
		defer requests.Unlock()
	})
}

// Idle reports whether the controllers and local nodes have nothing left to do but wait for the clock.
func (s *Server) Idle() bool {
	state := s.Store.Pending()
	return state == s.Store.Durable() && s.Runner.Idle() && (s.agent == nil || s.agent.Idle()) && state == s.Store.Pending()
}

// Close stops the cluster, and returns once all its goroutines have. Real containers keep running.
func (s *Server) Close() error {
	s.closing.Do(func() {
		s.stop()
		s.running.Wait()
		for i := len(s.undo) - 1; i >= 0; i-- {
			s.closed = errors.Join(s.closed, s.undo[i]())
		}
	})
	return s.closed
}
