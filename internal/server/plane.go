package server

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"sync"

	"github.com/wherry-k8s/wherry/internal/admission/addresses"
	"github.com/wherry-k8s/wherry/internal/admission/webhook"
	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/auth/tokens"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/node/agent"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/registry/events"
	"github.com/wherry-k8s/wherry/internal/server/aggregated"
	"github.com/wherry-k8s/wherry/internal/server/hub"
	"github.com/wherry-k8s/wherry/internal/server/images"
	"github.com/wherry-k8s/wherry/internal/server/recorder"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/bolt"
)

// Plane is a control plane: a store, the write path with its admission, the
// controllers, the nodes in this process, and the handler of the API. It has no listener.
type Plane struct {
	Store     *store.Store
	Registry  *registry.Registry
	Events    *events.Recorder
	Authority *pki.Authority
	Tokens    *tokens.Issuer
	Runner    *controller.Runner
	Hub       *hub.Hub
	Images    *images.Service
	API       *api.Server

	*lifetime
	cfg      Config
	address  netip.AddrPort
	endpoint netip.AddrPort // by which pods reach it
	ranges   addresses.Ranges
	webhooks *webhook.Client
	recorder *recorder.Recorder // nil unless nodes may measure
	requests sync.RWMutex       // held for reading by each request

	frontProxy *pki.Authority
	extensions *aggregated.Servers
}

// OpenPlane loads the stored state, and adds what every cluster has. Nothing acts on
// it yet, though the controllers collect changes from here on. address is where the API listens.
func OpenPlane(ctx context.Context, cfg Config, address netip.AddrPort) (*Plane, error) {
	p := &Plane{lifetime: newLifetime(), cfg: cfg.withDefaults(), address: address}
	if err := p.open(ctx); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// StartPlane is OpenPlane, after which it starts the local nodes and then the controllers. ctx bounds only the start.
func StartPlane(ctx context.Context, cfg Config, address netip.AddrPort) (*Plane, error) {
	p, err := OpenPlane(ctx, cfg, address)
	if err != nil {
		return nil, err
	}
	// The store stays open until the last request has left it.
	p.running.Go(func() {
		<-p.life.Done()
		p.webhooks.Close() // conversions would outlast their requests
		p.requests.Lock()
		defer p.requests.Unlock()
	})
	if err := p.startNodes(ctx); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	p.running.Go(func() { p.Runner.Run(p.life) }) // Its first plans, for every object, would hold the nodes up.
	if p.recorder != nil {
		p.running.Go(func() { p.recorder.Run(p.life) })
	}
	return p, nil
}

// open makes each part from those above it.
func (p *Plane) open(ctx context.Context) (err error) {
	cfg, catalog := p.cfg, kinds.NewCatalog(builtin.All())
	if p.ranges, err = cfg.Ranges(); err != nil {
		return err
	}
	if p.Store, err = cfg.openStore(ctx, catalog); err != nil {
		return err
	}
	p.undo = append(p.undo, p.Store.Close)
	if err := p.ranges.Check(p.Store.Durable()); err != nil {
		return err
	}
	if err := p.loadKeys(); err != nil {
		return err
	}

	p.webhooks = webhook.NewClient(p.resolveService)
	p.webhooks.Detours = cfg.Webhooks
	p.onClose(p.webhooks.Close)
	p.Registry = registry.New(p.Store, catalog, cfg.Clock)
	p.Registry.Admission = p.admission() // some steps follow the registry's own objects
	p.Events = events.NewRecorder(p.Registry)
	p.extensions = p.followExtensions()
	p.onClose(p.extensions.Close)

	p.endpoint = p.ownEndpoint()
	controllers, err := cfg.selectControllers(p, Controllers(p.Authority.Cert, p.Tokens.ForSecret, p.apiService(), p.extensions))
	if err != nil {
		return err
	}
	if err := p.bootstrap(ctx, controllers); err != nil {
		return err
	}
	p.Runner = controller.NewRunner(p.Registry, p.Events, cfg.Log, controllers...)
	p.onClose(func() { p.Runner.Close() })

	p.Images = images.New(p.Store, cfg.Clock)
	p.Hub = hub.New(hub.Config{
		Registry: p.Registry, Events: p.Events, Authority: p.Authority, Tokens: p.Tokens, Runner: p.Runner,
		ServiceRange: p.ranges.CIDR, TrustedProxies: p.cfg.TrustedProxies, Address: p.address, Log: cfg.Log,
		Hosts: cfg.Hosts, Routed: cfg.Routed, Images: p.Images,
	})
	p.Images.Hub = p.Hub
	if cfg.Metrics {
		p.recorder = recorder.New(recorder.Config{Store: p.Store, Activity: p.Hub.Activity, Dir: datadir.Dir(cfg.DataDir), Log: cfg.Log})
	}
	p.API = p.newAPI()
	return p.Store.Pending().Wait(ctx)
}

func (cfg Config) openStore(ctx context.Context, codec store.Codec) (*store.Store, error) {
	backend := cfg.Backend
	if dir := datadir.Dir(cfg.DataDir); backend == nil && dir != "" {
		if err := dir.PrepareServer(); err != nil {
			return nil, err
		}
		file, err := bolt.Open(dir.Store())
		if errors.Is(err, bolt.ErrLocked) {
			return nil, dir.Locked()
		} else if err != nil {
			return nil, err
		}
		backend = file
	}
	opened, err := store.Open(ctx, store.Config{Codec: codec, Backend: backend, Log: cfg.Log})
	if err != nil && backend != nil {
		return nil, errors.Join(err, backend.Close())
	}
	return opened, err
}

// startNodes returns once the local nodes, if there are any, are registered.
func (p *Plane) startNodes(ctx context.Context) error {
	if p.cfg.Nodes == nil {
		return nil
	}
	var failure error
	ended := make(chan struct{})
	p.running.Go(func() {
		defer close(ended)
		failure = agent.Run(p.life, agent.Config{Link: p.Hub.Link(), Nodes: p.cfg.Nodes, Environment: runtime.Environment{
			Store: p.Store, Name: p.cfg.NodeName, Address: p.cfg.NodeIP,
			ServiceRange: p.ranges.CIDR, TrustedProxies: p.cfg.TrustedProxies, API: p.address, Clock: p.cfg.Clock, Log: p.cfg.Log,
		}})
	})
	select {
	case <-p.Hub.Attached():
		p.undo = append(p.undo, func() error { return failure })
		return nil
	case <-ended:
		return failure
	case <-ctx.Done():
		return ctx.Err()
	}
}

// ServeHTTP answers a request of the API. Close waits for it, so the caller ends long ones.
func (p *Plane) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.requests.RLock()
	defer p.requests.RUnlock()
	p.API.ServeHTTP(w, r)
}

// Idle reports whether the controllers and local nodes have nothing left to do but wait for the clock.
func (p *Plane) Idle() bool {
	state, local := p.Store.Pending(), p.Hub.Local()
	return state == p.Store.Durable() && p.Runner.Idle() && (local == nil || local.Idle()) && state == p.Store.Pending()
}

// Close stops the plane, and returns once all its goroutines have. Real containers keep running.
func (p *Plane) Close() error { return p.lifetime.Close() }
