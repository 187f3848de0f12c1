package ingress

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
)

// An endpoint is a pod's port, and how to speak to it.
type endpoint struct {
	address netip.AddrPort
	h2c     bool
}

// An upstream holds the connections to one endpoint. Server.mu guards its counts.
type upstream struct {
	endpoint
	transport *http.Transport
	requests  int
	routed    bool
}

func newUpstream(e endpoint) *upstream {
	var protocols http.Protocols
	protocols.SetHTTP1(!e.h2c)
	protocols.SetUnencryptedHTTP2(e.h2c)
	return &upstream{endpoint: e, transport: &http.Transport{
		DialContext:         (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
		Protocols:           &protocols,
		DisableCompression:  true,
		MaxIdleConnsPerHost: 128,
		// Common servers close an idle connection after five seconds. Closing
		// first avoids sending a request into one that is being closed.
		IdleConnTimeout: 4 * time.Second,
	}}
}

// publish makes r the routes of every request from now on.
func (s *Server) publish(r *routes) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.routes = r
	for _, u := range s.upstreams {
		u.routed = false
	}
	for _, b := range r.backends {
		for _, e := range b.endpoints {
			if s.upstreams[e] == nil {
				s.upstreams[e] = newUpstream(e)
			}
			s.upstreams[e].routed = true
		}
	}
	for _, u := range s.upstreams {
		s.retireLocked(u)
	}
}

func (s *Server) retireLocked(u *upstream) {
	if !u.routed && u.requests == 0 {
		u.transport.CloseIdleConnections()
		delete(s.upstreams, u.endpoint)
	}
}

// acquire picks an upstream that was not tried yet, or else gives the status to
// answer with. Choosing and counting share the lock with publish, so Drain
// misses no request.
func (s *Server) acquire(req *http.Request, tried []endpoint) (*upstream, int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.routes.find(req.Host, req.URL.Path)
	if b == nil {
		return nil, http.StatusNotFound
	}
	for range b.endpoints {
		b.next = (b.next + 1) % len(b.endpoints)
		if e := b.endpoints[b.next]; !slices.Contains(tried, e) {
			s.upstreams[e].requests++
			return s.upstreams[e], 0
		}
	}
	if len(tried) > 0 {
		return nil, http.StatusBadGateway
	}
	return nil, http.StatusServiceUnavailable
}

func (s *Server) release(u *upstream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if u.requests--; u.requests == 0 {
		s.retireLocked(u)
		s.quiet.Broadcast()
	}
}

// ServeHTTP proxies one request.
func (s *Server) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	const attempts = 3
	// The pod must see the path that chose it, or /public/../admin would reach /admin.
	if clean := resolveDots(req.URL.Path); clean != req.URL.Path {
		req.URL.Path, req.URL.RawPath = clean, ""
	}
	status := http.StatusBadGateway
	for tried := []endpoint(nil); len(tried) < attempts; {
		u, refusal := s.acquire(req, tried)
		if u == nil {
			status = refusal
			break
		}
		err := s.proxy(w, req, u)
		if err == nil {
			return
		}
		s.cfg.Log.Debug("the ingress could not reach a pod", "address", u.address, "error", err)
		// Only a request that was never sent is safe to send to another pod.
		if op := new(net.OpError); !errors.As(err, &op) || op.Op != "dial" {
			break
		}
		tried = append(tried, u.endpoint)
	}
	http.Error(w, http.StatusText(status), status)
}

// proxy relays the request, or an upgraded connection, to its end, and releases u.
func (s *Server) proxy(w http.ResponseWriter, req *http.Request, u *upstream) (err error) {
	defer s.release(u)
	relay := httputil.ReverseProxy{
		Transport:    u.transport,
		BufferPool:   &s.buffers,
		ErrorLog:     slog.NewLogLogger(s.cfg.Log.Handler(), slog.LevelDebug),
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) { err = cause },
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", u.address.String(), r.In.URL.RawQuery
			if r.Out.Body != nil { // a failed attempt must leave it open for the next
				r.Out.Body = io.NopCloser(r.Out.Body)
			}
			r.SetXForwarded() // in place of whatever the client claimed
			r.Out.Header.Set("X-Real-Ip", r.Out.Header.Get("X-Forwarded-For"))
		},
	}
	relay.ServeHTTP(w, req)
	return err
}

// resolveDots removes "." and ".." segments, and leaves other paths as they are.
func resolveDots(p string) string {
	if p == "" {
		return "/"
	}
	if !strings.Contains(p+"/", "/./") && !strings.Contains(p+"/", "/../") {
		return p
	}
	clean := path.Clean("/" + p)
	if strings.HasSuffix(p, "/") && clean != "/" {
		clean += "/"
	}
	return clean
}

// buffers saves allocating a copy buffer for each response.
type buffers struct{ pool sync.Pool }

const bufferSize = 32 << 10

func (b *buffers) Get() []byte {
	if buffer, ok := b.pool.Get().(*[bufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, bufferSize)
}

func (b *buffers) Put(buffer []byte) { b.pool.Put((*[bufferSize]byte)(buffer)) }
