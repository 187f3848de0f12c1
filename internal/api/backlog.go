package api

import (
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxBacklogBytes is how much of large answers may wait for clients to take it.
	maxBacklogBytes = 32 << 20
	// largeAnswer is the size of object from which an answer counts.
	largeAnswer = 32 << 10
	// stallTimeout is how long a client has to take one while the backlog is full.
	stallTimeout = 2 * time.Second
)

// backlog bounds the memory that clients hold by not reading. While it is full,
// the users who have a part in it wait before more is encoded for them, and the
// connections that have stalled longest are closed. Other users do not notice.
type backlog struct {
	bytes atomic.Int64
	// encoders has a token for each encoding under way. They are few, since their size is not yet known.
	encoders chan struct{}

	mu     sync.Mutex
	writes []*pendingWrite // oldest first
	shrunk chan struct{}   // closed when one ends; nil if nobody waits
}

type pendingWrite struct {
	user  string
	conn  net.Conn
	size  int64
	began time.Time
}

// hold counts a write of size bytes to the call's client, until release.
func (c *Call) hold(size int) (release func()) {
	if size < largeAnswer || c.User == nil {
		return func() {}
	}
	b := &c.server.backlog
	w := &pendingWrite{c.User.GetName(), c.Context().Value(connKey{}).(net.Conn), int64(size), time.Now()}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.writes = append(b.writes, w)
	b.bytes.Add(w.size)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.writes = slices.DeleteFunc(b.writes, func(other *pendingWrite) bool { return other == w })
		if b.bytes.Add(-w.size); b.shrunk != nil {
			close(b.shrunk)
			b.shrunk = nil
		}
	}
}

// encode calls f, which encodes an object for the call's client, once there is room.
func (c *Call) encode(f func() ([]byte, error)) ([]byte, error) {
	b := &c.server.backlog
	for {
		b.encoders <- struct{}{}
		oldest, shrunk := b.obstacle(c.User.GetName())
		if oldest == nil {
			break
		}
		<-b.encoders
		select {
		case <-shrunk:
		case <-time.After(time.Until(oldest.began.Add(stallTimeout))):
			// Nothing less ends a write to an HTTP/2 connection that has stalled as a whole.
			_ = oldest.conn.Close()
			<-shrunk
		}
	}
	defer func() { <-b.encoders }()
	return f()
}

// obstacle returns the oldest write, unless user need not wait.
func (b *backlog) obstacle(user string) (oldest *pendingWrite, shrunk <-chan struct{}) {
	if b.bytes.Load() <= maxBacklogBytes {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.ContainsFunc(b.writes, func(w *pendingWrite) bool { return w.user == user }) {
		return nil, nil
	}
	if b.shrunk == nil {
		b.shrunk = make(chan struct{})
	}
	return b.writes[0], b.shrunk
}

// answerWriter writes to a call's client, within the backlog.
type answerWriter struct{ *Call }

func (w answerWriter) Write(data []byte) (int, error) {
	defer w.hold(len(data))()
	return w.Writer.Write(data)
}
