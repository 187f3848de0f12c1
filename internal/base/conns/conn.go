package conns

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
)

const (
	// progressBytes is how much a request must move to count as progress, so that a trickle is none.
	progressBytes = 1 << 10
	// parsedSize is the most that one byte of a request's head takes once it is parsed:
	// a header line of five bytes becomes an entry of a hundred in a map.
	parsedSize = 20
	// parsedCertificateSize is the same for a client's certificates, which stay as long as the connection.
	parsedCertificateSize = 8
)

// Listener returns l with its connections in the budget, each at cost bytes to begin with. They must be TCP.
func (b *Budget) Listener(l net.Listener, cost int64) net.Listener {
	return &listener{Listener: l, budget: b, cost: max(cost, b.minCost)}
}

type listener struct {
	net.Listener
	budget *Budget
	cost   int64
}

func (l *listener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	b := l.budget
	c := &Conn{tcp: accepted.(tcp), budget: b, source: sourceOf(accepted.RemoteAddr())}
	c.progress()
	b.mu.Lock()
	b.conns[c] = struct{}{}
	b.mu.Unlock()
	b.update(c, func() { c.fixed = l.cost })
	return c, nil
}

// sourceOf returns what counts as one address. In IPv6 a machine has a whole /64 to choose from.
func sourceOf(remote net.Addr) netip.Prefix {
	address := remote.(*net.TCPAddr).AddrPort().Addr().Unmap()
	source, _ := address.Prefix(min(address.BitLen(), 64)) // The length fits the address.
	return source
}

// tcp is the part of a *net.TCPConn by which no byte can pass uncounted.
type tcp interface {
	net.Conn
	CloseWrite() error
	SetLinger(seconds int) error
}

// Conn is a connection in a budget. Trust and Hold do nothing to a nil one.
type Conn struct {
	tcp
	budget *Budget
	source netip.Prefix

	asked   sync.Once
	dialled netip.Addr

	// These are read without the budget's lock, and written with it.
	trusted atomic.Bool
	busy    atomic.Bool // a request is in progress
	parsing atomic.Bool // what is read may pile up in the server

	negotiated atomic.Bool // the TLS handshake has been accounted for
	hijacked   atomic.Bool
	cancel     atomic.Pointer[context.CancelFunc] // ends its requests; nil outside HTTP
	moved      atomic.Int64                       // bytes, since the last progress
	progressed atomic.Int64                       // by the budget's clock

	// The budget's lock guards the rest.
	fixed       int64 // the charge for being open
	requests    int
	requestCost int64
	held        int64
	unparsed    int64   // bytes read that have not yet become a request
	maxUnparsed int64   // the most that those can cost
	multiplexed bool    // HTTP/2
	waste       float64 // its charge times its time without progress, as of the last sort
}

func (c *Conn) chargeLocked() int64 {
	return c.fixed + c.requestCost + c.held + min(c.unparsed*parsedSize, c.maxUnparsed)
}

// update changes what the connection is charged for.
func (c *Conn) update(change func()) {
	c.budget.update(c, func() {
		change()
		c.busy.Store(c.requests > 0)
		c.parsing.Store(c.maxUnparsed > 0 && !c.trusted.Load() && (c.requests == 0 || c.multiplexed))
	})
}

// Dialled returns the IPv4 address that the client connected to, before any translation. It is zero if that is not known.
func (c *Conn) Dialled() netip.Addr {
	if c == nil {
		return netip.Addr{}
	}
	c.asked.Do(func() { c.dialled = originalDestination(c.tcp) })
	return c.dialled
}

// Trust marks a connection whose client has proved who it is. It is closed only after the others.
func (c *Conn) Trust() {
	if c != nil && !c.trusted.Load() {
		c.update(func() {
			c.trusted.Store(true)
			c.unparsed = 0
		})
	}
}

// Hold charges the connection for a buffer of size bytes, until release.
func (c *Conn) Hold(size int64) (release func()) {
	if c == nil || size == 0 {
		return func() {}
	}
	c.update(func() { c.held += size })
	return func() { c.update(func() { c.held -= size }) }
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.tcp.Read(p)
	c.count(n)
	if n > 0 && c.parsing.Load() {
		c.update(func() { c.unparsed += int64(n) })
	}
	return n, err
}

func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.tcp.Write(p)
	c.count(n)
	return n, err
}

// count notes bytes that have moved. Those of a head that never ends are no progress.
func (c *Conn) count(n int) {
	if c.busy.Load() && c.moved.Add(int64(n)) >= progressBytes {
		c.progress()
	}
}

func (c *Conn) progress() {
	c.moved.Store(0)
	c.progressed.Store(c.budget.clock.Add(1))
}

// Close closes the connection, and gives its charge back.
func (c *Conn) Close() error {
	c.budget.mu.Lock()
	c.budget.removeLocked(c)
	c.budget.mu.Unlock()
	return c.tcp.Close()
}

// reset ends a connection that has left the budget, with its requests and whatever the kernel has yet to send.
func (c *Conn) reset() {
	_ = c.SetLinger(0) // These fail only if it is closed already.
	_ = c.tcp.Close()
	c.endRequests()
}

func (c *Conn) endRequests() {
	if cancel := c.cancel.Load(); cancel != nil {
		(*cancel)()
	}
}
