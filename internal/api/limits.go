package api

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/base/weight"
)

// The limits that docs/api-limits.md states.
const (
	maxBodyBytes    = 3 << 20
	maxHeaderBytes  = 256 << 10
	maxDepth        = weight.MaxDepth
	maxMessageBytes = 256 << 10
	maxWarnings     = 50
	maxWarningBytes = 1024

	// These are for a large machine. One user can take half of each, so a flood leaves room for the others.
	maxRequests     = 800
	maxRequestBytes = 64 << 20

	headerTimeout  = 10 * time.Second
	requestTimeout = 60 * time.Second
	writeTimeout   = 34 * time.Second
)

// RequestCost is what a request or a watch takes in its stack and buffers, besides its body and large answers.
const RequestCost = 48 << 10

// The library has only this process-wide way to stop "copy" operations from doubling a document.
func init() { jsonpatch.AccumulatedCopySizeLimit = maxBodyBytes }

// inFlight counts the requests being served, and the bytes of their bodies.
type inFlight struct {
	limit load

	mu     sync.Mutex
	total  load
	byUser map[string]load
}

type load struct{ requests, bytes int64 }

func (l load) plus(requests, bytes int64) load { return load{l.requests + requests, l.bytes + bytes} }

func (l load) exceeds(limit load) bool { return l.requests > limit.requests || l.bytes > limit.bytes }

// newInFlight fits the limits to the API's budget. Any user has room for one body of the largest size.
func newInFlight(budget int64) *inFlight {
	limit := load{requests: min(maxRequests, budget/4/RequestCost), bytes: min(maxRequestBytes, max(budget/2, 2*maxBodyBytes))}
	return &inFlight{limit: limit, byUser: map[string]load{}}
}

func (f *inFlight) enter(c *Call) (release func(), err error) {
	size := c.Request.ContentLength
	if size > maxBodyBytes {
		return nil, errBodyTooLarge()
	} else if size < 0 {
		size = maxBodyBytes
	}
	if c.anonymous() && !c.forwarded() {
		// As one user, a flood would take the places of health checks and joining nodes. The budget of connections tells them apart.
		return conns.From(c.Context()).Hold(size), nil
	}
	who := c.User.GetName()

	f.mu.Lock()
	defer f.mu.Unlock()
	total, own := f.total.plus(1, size), f.byUser[who].plus(1, size)
	if total.exceeds(f.limit) || own.exceeds(load{f.limit.requests / 2, f.limit.bytes / 2}) {
		return nil, errTooManyRequests()
	}
	f.total, f.byUser[who] = total, own
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.total, f.byUser[who] = f.total.plus(-1, -size), f.byUser[who].plus(-1, -size)
		if f.byUser[who].requests == 0 {
			delete(f.byUser, who)
		}
	}, nil
}

// streams counts watches, logs and sessions by what they are charged in the API's budget. They can
// have half of it, so that a new one is refused before any connection has to be closed.
type streams struct {
	limit int64

	mu     sync.Mutex
	total  int64
	byUser map[string]int64
}

func newStreams(budget int64) *streams {
	return &streams{limit: budget / 2, byUser: map[string]int64{}}
}

func (s *streams) enter(c *Call) (release func(), err error) {
	if !c.Info.IsResourceRequest {
		return func() {}, nil // A node's feed, its tunnels and a backup are never kept out by watches.
	}
	who, cost := c.User.GetName(), int64(RequestCost)
	if c.Request.ProtoMajor == 1 {
		cost += conns.TLSCost // It has the connection to itself.
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	// The last quarter is kept for users who have few.
	total, own := s.total+cost, s.byUser[who]+cost
	if total > s.limit || total > s.limit/4*3 && own > s.limit/8 {
		return nil, apierrors.NewTooManyRequests("Too many watches and streams are open, please try again later.", 1)
	}
	s.total, s.byUser[who] = total, own
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.total -= cost
		s.byUser[who] -= cost
		if s.byUser[who] == 0 {
			delete(s.byUser, who)
		}
	}, nil
}

func errTooManyRequests() error {
	return apierrors.NewTooManyRequests("Too many requests, please try again later.", 1)
}

func errBodyTooLarge() error {
	return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("limit is %d", maxBodyBytes))
}

func (c *Call) readBody() ([]byte, error) {
	body := bytes.NewBuffer(make([]byte, 0, max(c.Request.ContentLength, 0)+bytes.MinRead))
	_, err := body.ReadFrom(http.MaxBytesReader(c.Writer, c.Request.Body, maxBodyBytes))
	switch {
	case err == nil:
		return body.Bytes(), nil
	case errors.As(err, new(*http.MaxBytesError)):
		return nil, errBodyTooLarge()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, apierrors.NewTimeoutError(fmt.Sprintf("the request's body did not arrive within %s", requestTimeout), 1)
	}
	return nil, apierrors.NewBadRequest("reading the request's body: " + err.Error())
}
