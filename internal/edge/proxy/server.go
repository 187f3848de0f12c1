// Package proxy is the edge's reverse proxy, which sends each request straight
// to a pod. It counts the requests that each pod has, so a pod can be drained
// while clients keep their connections.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// idleTimeout is how long a client's connection may wait for its next request.
const idleTimeout = 2 * time.Minute

// Config configures a Server.
type Config struct {
	// AccessLog is the path of the file for routes that ask to be logged.
	AccessLog string
	// Control, if set, is given each socket by which the proxy connects to a pod or any other server.
	Control func(syscall.RawConn) error
	Log     *slog.Logger
}

// Server serves a table's hosts and sites.
type Server struct {
	log         *slog.Logger
	budget      *conns.Budget // of all listeners
	accessLog   accessLog
	compressors chan struct{} // a place for each answer being compressed
	mirrors     chan struct{} // and for each copy of a request
	news        chan struct{} // a report is due
	hasSites    atomic.Bool
	trusted     atomic.Pointer[[]netip.Prefix]

	chains    map[string]*chain // Only Apply uses it.
	limits    *limits
	passwords *passwords
	outside   *http.Transport
	control   func(syscall.RawConn) error

	// Only Apply writes the maps, so it alone may read them without the lock.
	mu           sync.Mutex
	hosts        map[string]*host
	sites        map[table.Place]*ruleSet
	addresses    map[netip.Addr]bool // those of the sites
	certificates map[string]*tls.Certificate
	backends     map[string]*backend
	upstreams    map[endpoint]*upstream // those that are routed to or still have requests
	counts       map[table.Owner]*traffic.Counts
	served       served
	trials       map[traffic.Trial]*trial
	failing      map[*upstream]bool
	quiet        *sync.Cond // signalled when an upstream's last request ends
	measured     time.Time  // when Measure was last given a subject
}

// New returns a server with an empty table.
func New(cfg Config) *Server {
	if cfg.Control == nil {
		cfg.Control = func(syscall.RawConn) error { return nil }
	}
	s := &Server{
		log:          cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
		compressors:  make(chan struct{}, max(conns.Size()/(4*compressorCost), 1)),
		mirrors:      make(chan struct{}, maxMirrors),
		sites:        map[table.Place]*ruleSet{},
		chains:       map[string]*chain{},
		limits:       newLimits(),
		passwords:    newPasswords(),
		outside:      newOutside(filters.MayCall, cfg.Control),
		control:      cfg.Control,
		news:         make(chan struct{}, 1),
		trials:       map[traffic.Trial]*trial{},
		failing:      map[*upstream]bool{},
		hosts:        map[string]*host{},
		certificates: map[string]*tls.Certificate{},
		backends:     map[string]*backend{},
		upstreams:    map[endpoint]*upstream{},
		counts:       map[table.Owner]*traffic.Counts{},
		served:       served{time.Now(), map[traffic.Target]*traffic.Answers{}},
	}
	s.accessLog = accessLog{path: cfg.AccessLog, log: s.log}
	s.quiet = sync.NewCond(&s.mu)
	s.budget = conns.New(conns.Size(), s.log.With("listener", "ingress"))
	s.TrustProxies(nil)
	return s
}

// Serve accepts the connections of an entrance from l, until ctx ends or l fails. Each
// connection that is open then is closed after its next answer, or once it has been idle for too long.
func (s *Server) Serve(ctx context.Context, l net.Listener, entrance table.Entrance) error {
	srv := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			s.serve(&exchange{w: w, req: req, port: ctx, entrance: entrance})
		}),
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	if entrance.TLS {
		srv.TLSConfig = &tls.Config{
			MinVersion: tls.VersionTLS12,
			GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
				return s.certificate(hello, entrance.Port), nil // With none, the client is told that the name is not recognised.
			},
		}
	} else {
		srv.Protocols = new(http.Protocols)
		srv.Protocols.SetHTTP1(true)
		srv.Protocols.SetUnencryptedHTTP2(true) // for gRPC
	}
	// Shutdown would close idle connections, and lose any request that is on its way in one.
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	if err := s.budget.Serve(srv, l, requestCost); ctx.Err() == nil {
		return err
	}
	return nil
}

// Connections returns how many clients' connections are open.
func (s *Server) Connections() int { return s.budget.Open() }

// Drain waits until no request is with the pod at addr, and closes the connections to it. It returns early if ctx ends.
func (s *Server) Drain(ctx context.Context, addr netip.Addr) {
	defer context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.quiet.Broadcast()
	})()
	s.mu.Lock()
	defer s.mu.Unlock()
	for ctx.Err() == nil {
		busy := false
		for e, u := range s.upstreams {
			if e.address.Addr() == addr {
				busy = busy || u.requests > 0
				u.transport.closeIdle()
			}
		}
		if !busy {
			return
		}
		s.quiet.Wait()
	}
}
