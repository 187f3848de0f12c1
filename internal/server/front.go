package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync/atomic"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/base/kubeconfig"
)

// Front is what clients see of a server: its address, its certificate and its kubeconfig.
type Front struct {
	*lifetime
	cfg       Config
	listener  net.Listener
	address   netip.AddrPort
	hosts     []string
	authority *pki.Authority
	admin     atomic.Pointer[pki.Pair]
}

// Listen makes every check of cfg that changes nothing, and takes the address.
// Connections wait until Serve.
func Listen(cfg Config) (*Front, error) {
	cfg = cfg.withDefaults()
	ranges, err := cfg.Ranges()
	if err != nil {
		return nil, err
	}
	if err := cfg.CheckControllers(); err != nil {
		return nil, err
	}
	for _, path := range cfg.kubeconfigs() {
		if err := kubeconfig.Check(path); err != nil {
			return nil, err
		}
	}
	f := &Front{lifetime: newLifetime(), cfg: cfg}
	f.hosts = append([]string{
		"localhost", "127.0.0.1", "::1", ranges.APIAddress().String(),
		"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local",
	}, cfg.Hosts...)
	if cfg.NodeIP.IsValid() {
		f.hosts = append(f.hosts, cfg.NodeIP.String())
	}
	if name, err := os.Hostname(); err == nil {
		f.hosts = append(f.hosts, name)
	}
	if err := f.listen(); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (f *Front) listen() (err error) {
	address := cmp.Or(f.cfg.Listen, "127.0.0.1:0")
	if f.listener, err = net.Listen("tcp", address); err != nil {
		var failure *net.OpError
		if errors.As(err, &failure) {
			err = failure.Err
		}
		return fmt.Errorf("cannot listen on %s (%w): stop whatever uses it, or give --listen another HOST:PORT", address, err)
	}
	bound := f.listener.Addr().(*net.TCPAddr).AddrPort()
	f.address = netip.AddrPortFrom(bound.Addr().Unmap(), bound.Port())
	f.onClose(func() { _ = f.listener.Close() }) // the HTTP server has closed it, if it got that far
	return nil
}

// Address returns the address that is listened on.
func (f *Front) Address() netip.AddrPort { return f.address }

// URL returns where clients on this machine reach the server.
func (f *Front) URL() string {
	address := f.address
	if address.Addr().IsUnspecified() {
		address = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), address.Port())
	}
	return "https://" + address.String()
}

// Serve passes requests to handler, in the background. Their contexts derive from ctx.
func (f *Front) Serve(ctx context.Context, authority *pki.Authority, handler http.Handler) {
	f.authority = authority.On(f.cfg.Clock)
	f.running.Go(func() { f.cfg.Clock.Follow(f.life) })
	web := api.HTTPServer(handler, f.cfg.Log)
	web.TLSConfig = &tls.Config{ClientAuth: tls.RequestClientCert, GetCertificate: f.authority.Serving(f.hosts)}
	if c := f.cfg.Certificate; c != nil {
		web.TLSConfig.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c, nil }
	}
	web.BaseContext = func(net.Listener) context.Context { return ctx }
	budget := conns.New(conns.Size(), f.cfg.Log.With("listener", "API"))
	f.running.Go(func() {
		if err := budget.Serve(web, f.listener, api.RequestCost); !errors.Is(err, http.ErrServerClosed) {
			f.cfg.Log.Error("the API stopped listening", "error", err)
		}
	})
	f.running.Go(func() {
		<-f.life.Done()
		_ = web.Close() // it can only report on the listener
	})
}
