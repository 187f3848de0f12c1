package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// A copy past one of these limits is not sent, so a slow mirror costs at most 16 MiB, and never a request.
const (
	maxMirrors      = 64
	maxMirroredBody = 256 << 10
	mirrorTimeout   = 10 * time.Second
)

// mirror sends a backend a copy of the request as it now is. One with a body is sent once the request has ended.
func (s *Server) mirror(x *exchange, m *filters.Mirror) {
	if rand.Float64() >= m.Share || x.req.ContentLength > maxMirroredBody || upgradeOf(x.req.Header) != "" {
		return
	}
	s.mu.Lock()
	to := s.backends[m.Backend]
	s.mu.Unlock()
	if to == nil {
		return
	}
	twin := &exchange{
		w: &head{header: http.Header{}}, req: x.req.Clone(context.Background()), port: x.port, client: x.client, secure: x.secure,
		path: x.path, query: x.query, route: &route{Route: &table.Route{}, backend: to},
	}
	twin.req.Header.Del("Expect")
	if x.req.ContentLength == 0 {
		s.sendCopy(twin, nil)
		return
	}
	body := &keptBody{ReadCloser: x.req.Body, conn: conns.From(x.req.Context())}
	x.req = new(*x.req) // net/http looks at the body of its own.
	x.req.Body = body
	x.onEnd = append(x.onEnd, func() {
		if kept, whole := body.take(); whole {
			s.sendCopy(twin, kept)
		}
	})
}

func (s *Server) sendCopy(twin *exchange, body []byte) {
	select {
	case s.mirrors <- struct{}{}:
	default:
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), mirrorTimeout)
		defer func() {
			cancel()
			<-s.mirrors
			if cause := recover(); cause != nil && cause != http.ErrAbortHandler { //nolint:errorlint // It is a panic's value.
				panic(cause)
			}
		}()
		twin.began, twin.req = time.Now(), twin.req.WithContext(ctx)
		twin.req.Body, twin.req.ContentLength, twin.req.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		s.forward(twin)
	}()
}

// keptBody keeps what is read of a body. A transport may go on reading after the request has ended.
type keptBody struct {
	io.ReadCloser
	conn *conns.Conn

	mu            sync.Mutex
	kept          []byte
	release       func() // of the memory for that; nil until the first read
	whole, closed bool
}

func (b *keptBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = b.closed || len(b.kept)+n > maxMirroredBody
	if b.closed {
		return n, err
	}
	if b.release == nil {
		b.release = b.conn.Hold(maxMirroredBody)
	}
	b.kept, b.whole = append(b.kept, p[:n]...), errors.Is(err, io.EOF)
	return n, err
}

func (b *keptBody) take() (kept []byte, whole bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	if b.release != nil {
		b.release()
	}
	return b.kept, b.whole
}
