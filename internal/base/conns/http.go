package conns

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
)

// What an open HTTP connection takes in stacks and buffers.
const (
	PlainCost = 32 << 10
	TLSCost   = 64 << 10
)

type connKey struct{}

// From returns the connection that a request came by, or nil if its server has no budget.
func From(ctx context.Context) *Conn {
	c, _ := ctx.Value(connKey{}).(*Conn)
	return c
}

// Serve runs srv on l within the budget, with TLS if srv has a TLSConfig. A request
// is charged for its headers, and requestCost besides. The server must have a
// Handler and a MaxHeaderBytes. Its ConnState is replaced.
func (b *Budget) Serve(srv *http.Server, l net.Listener, requestCost int64) error {
	if srv.HTTP2 == nil {
		srv.HTTP2 = &http.HTTP2Config{}
	}
	// A frame's whole buffer is allocated on the word of its first nine bytes.
	srv.HTTP2.MaxReadFrameSize = 16 << 10
	window := int(min(max(b.size/256, 64<<10), 1<<20))
	srv.HTTP2.MaxReceiveBufferPerConnection, srv.HTTP2.MaxReceiveBufferPerStream = window, window

	head, inner := int64(srv.MaxHeaderBytes), srv.ConnContext
	srv.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		if inner != nil {
			ctx = inner(ctx, conn)
		}
		c := unwrap(conn)
		// The server would not notice that a connection is gone while its handler waits for something else.
		ctx, cancel := context.WithCancel(context.WithValue(ctx, connKey{}, c))
		c.cancel.Store(&cancel)
		c.update(func() { c.maxUnparsed = head * parsedSize })
		return ctx
	}
	multiplexedBuffers := int64(window) + 2*head
	srv.ConnState = func(conn net.Conn, state http.ConnState) { changeState(conn, state, multiplexedBuffers) }
	srv.Handler = charging{srv.Handler, requestCost, multiplexedBuffers}
	if srv.TLSConfig != nil {
		return srv.ServeTLS(b.Listener(l, TLSCost), "", "")
	}
	return srv.Serve(b.Listener(l, PlainCost))
}

// unwrap finds the Conn beneath what net/http passes to its hooks.
func unwrap(conn net.Conn) *Conn {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return conn.(*Conn)
}

// changeState follows a connection's state. An HTTP/2 connection buffers at most multiplexedBuffers outside its handlers.
func changeState(conn net.Conn, state http.ConnState, multiplexedBuffers int64) {
	c := unwrap(conn)
	switch state {
	case http.StateActive:
		secure, ok := conn.(*tls.Conn)
		if !ok || c.negotiated.Swap(true) {
			return
		}
		handshake := secure.ConnectionState()
		c.update(func() {
			for _, cert := range handshake.PeerCertificates {
				c.fixed += int64(len(cert.Raw)) * parsedCertificateSize
			}
			if handshake.NegotiatedProtocol == "h2" {
				c.multiplexed, c.maxUnparsed = true, multiplexedBuffers
			}
		})
	case http.StateIdle:
		if c.parsing.Load() {
			c.update(func() { c.unparsed = 0 })
		}
	case http.StateHijacked:
		c.hijacked.Store(true)
		c.update(func() { c.requests++ }) // It is in use until it is closed, even if its handler returns.
	case http.StateClosed:
		c.endRequests()
	}
}

// charging charges each request to its connection.
type charging struct {
	next                     http.Handler
	cost, multiplexedBuffers int64
}

func (h charging) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c, cost := From(r.Context()), h.cost+headSize(r)
	if r.ProtoMajor == 2 && r.TLS == nil && !c.negotiated.Swap(true) { // No handshake has said so.
		c.update(func() { c.multiplexed, c.maxUnparsed = true, h.multiplexedBuffers })
	}
	c.progress()
	c.update(func() { c.requests, c.requestCost, c.unparsed = c.requests+1, c.requestCost+cost, 0 })
	end := func() {
		c.progress()
		c.update(func() { c.requests, c.requestCost = c.requests-1, c.requestCost-cost })
	}
	defer func() {
		if c.hijacked.Load() {
			c.endRequests()
		}
		if r.ProtoMajor == 1 || c.trusted.Load() {
			end()
			return
		}
		// An HTTP/2 stream outlives its handler until the client takes the end of the answer.
		closed := w.(http.CloseNotifier).CloseNotify() // The request's context ends before the stream does.
		go func() {
			<-closed
			end()
		}()
	}()
	h.next.ServeHTTP(w, r)
}

// headSize estimates a request's parsed head, and the copy that a proxy makes.
func headSize(r *http.Request) int64 {
	const entry = 128
	size := 4 * len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			size += 2 * (entry + len(name) + len(value))
		}
	}
	return int64(size + 2*entry*len(r.Trailer))
}
