package remote

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

// tunnels is a net.Listener of the connections that the node itself has made to
// a server. Both ends have shown their certificates, so whatever comes through is
// a server's request, which that has authorized.
type tunnels struct {
	opened chan net.Conn
	closed chan struct{}
	close  func()
}

func newTunnels() *tunnels {
	t := &tunnels{opened: make(chan net.Conn), closed: make(chan struct{})}
	t.close = sync.OnceFunc(func() { close(t.closed) })
	return t
}

// open makes a tunnel, which may outlast ctx.
func (t *tunnels) open(ctx context.Context, s *server, path string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+s.host+path, nil)
	if err != nil {
		return err
	}
	conn, err := (&tls.Dialer{Config: s.tls}).DialContext(ctx, "tcp", s.host)
	if err != nil {
		return err
	}
	tunnel, err := nodeapi.RequestUpgrade(ctx, conn, req)
	if err != nil {
		return err
	}
	select {
	case t.opened <- tunnel:
	case <-ctx.Done():
		return tunnel.Close()
	}
	return nil
}

func (t *tunnels) Accept() (net.Conn, error) {
	select {
	case conn := <-t.opened:
		return conn, nil
	case <-t.closed:
		return nil, net.ErrClosed
	}
}

func (t *tunnels) Close() error {
	t.close()
	return nil
}

func (*tunnels) Addr() net.Addr { return &net.TCPAddr{} }

// serve answers through the tunnels until ctx ends.
func (t *tunnels) serve(ctx context.Context, mirror *store.Store, pods nodeapi.Agent) {
	mux := http.NewServeMux()
	mux.Handle("/", pods)
	routeBackups(mux, pods)
	mux.Handle("POST "+nodeapi.DialPath, serveDial(ctx, pods))
	mux.Handle("POST "+nodeapi.ImagesPath, serveImages(pods))
	inJSON := func(path string, answer func(*http.Request) any) {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) { _ = json.NewEncoder(w).Encode(answer(r)) })
	}
	inJSON(nodeapi.PodMetricsPath, func(r *http.Request) any {
		return pods.PodMetrics(r.Context(), slices.Collect(kinds.Pods.List(mirror.Durable(), "")))
	})
	inJSON(nodeapi.NodeMetricsPath, func(r *http.Request) any {
		return pods.NodeMetrics(r.Context(), slices.Collect(kinds.Nodes.List(mirror.Durable(), "")))
	})
	inJSON(nodeapi.StatsPath, func(*http.Request) any { return pods.Stats() })
	inJSON(nodeapi.TrafficPath, func(r *http.Request) any { return pods.Traffic(r.Context()) })
	inJSON(logapi.RunsPath, func(r *http.Request) any { return pods.LoggedRuns(r.URL.Query().Get("namespace")) })
	inJSON(nodeapi.ActivityPath, func(r *http.Request) any { return pods.Activity(r.Context(), r.URL.Query().Has(nodeapi.WithPorts)) })
	web := &http.Server{
		Handler:           mux,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: time.Minute, IdleTimeout: time.Minute,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug),
	}
	context.AfterFunc(ctx, t.close)
	_ = web.Serve(t) // until the listener is closed
	_ = web.Close()
}
