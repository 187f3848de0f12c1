package proxy

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

const (
	// attempts is how many pods a request is offered to.
	attempts = 3
	// requestCost is what a request takes in stacks, buffers and its connection to a pod.
	requestCost = 64 << 10
	// statusClientGone is what nginx logs for a client that left before its answer.
	statusClientGone = 499
)

// An exchange is one request on its way through the proxy.
type exchange struct {
	w http.ResponseWriter
	// req's headers are those that the pod will get, and filters edit them in place.
	req      *http.Request
	port     context.Context // ends when the listener that the request came by is closed
	entrance table.Entrance

	path       requestPath
	query      string
	parameters url.Values // nil until a rule asks for one
	client     netip.Addr
	secure     bool // the client used TLS, to the edge or to a trusted proxy
	route      *route
	// onAnswer edits the headers of the final answer, whether a pod's or the proxy's own.
	onAnswer []func(http.Header)
	onEnd    []func()
	// podTokens name the pods that the client would rather have.
	podTokens []string
	// asking marks the edge's own request to an authentication server.
	asking bool
	// admitted says that the request has passed its route's filters.
	admitted bool

	visit    *visit // nil outside a trial
	began    time.Time
	pod      *upstream     // the last that was tried
	watchdog *watchdog     // of that attempt
	status   int           // zero until the answer begins
	latency  time.Duration // until then
	sent     int64         // bytes of the answer's body
}

func (s *Server) serve(x *exchange) {
	req := x.req
	x.began, x.path, x.query = time.Now(), pathOf(req.URL), req.URL.RawQuery
	if req.ProtoMajor == 1 && req.ContentLength != 0 {
		// Afterwards net/http reads what is left of the body, and would wait for it without end.
		control := http.NewResponseController(x.w)
		defer func() { _ = control.SetReadDeadline(time.Now().Add(clientTimeout)) }()
	}
	defer s.record(x)
	removeHopByHop(req.Header, true)
	s.identifyClient(x)
	if answer := s.challengeAnswer(x); answer != "" {
		x.answerChallenge(answer)
		return
	}
	var refusal int
	if x.route, refusal = s.route(x); x.route == nil {
		x.refuse(refusal)
		return
	}
	defer x.end()
	x.admitted = x.passFilters()
	if x.admitted {
		s.forward(x)
	}
}

// passFilters reports false if one of the route's has answered the request.
func (x *exchange) passFilters() bool {
	for _, pass := range x.route.filters {
		if !pass(x) {
			return false
		}
	}
	return true
}

// forward offers the request to pods until one takes it.
func (s *Server) forward(x *exchange) {
	defer s.endVisit(x)
	status := http.StatusBadGateway
	for tried := []*upstream(nil); len(tried) < attempts; {
		u, refusal := s.acquire(x, tried)
		if u == nil {
			status = refusal
			break
		}
		replay := x.mayReplay()
		err := s.attempt(x, u)
		if err == nil {
			return
		}
		s.log.Debug("the ingress could not reach a pod", "address", u.address, "error", err)
		status = statusOf(err)
		// Outside a replay, only a request that was never sent is safe to send to another pod.
		op := new(net.OpError)
		unsent := status == http.StatusBadGateway && errors.As(err, &op) && op.Op == "dial"
		if !unsent && (!replay || !x.visit.diverted) {
			break
		}
		tried = append(tried, u)
	}
	if x.req.ProtoMajor == 1 && (status == http.StatusRequestTimeout || status == http.StatusGatewayTimeout) {
		x.w.Header().Set("Connection", "close") // Or the answer would wait for the rest of the body.
	}
	if status == statusClientGone {
		x.refuse(http.StatusBadGateway) // It may have closed only its own half of the connection.
		x.status = statusClientGone
		return
	}
	x.refuse(status)
}

func statusOf(failure error) int {
	switch {
	case errors.Is(failure, errClientStalled):
		return http.StatusRequestTimeout
	case errors.Is(failure, errBodyTooLarge):
		return http.StatusRequestEntityTooLarge
	case errors.Is(failure, errPodHung):
		return http.StatusGatewayTimeout
	case errors.Is(failure, context.Canceled):
		return statusClientGone
	}
	return http.StatusBadGateway
}

// attempt relays the request, or an upgraded connection, to its end, and releases u. It fails only before the answer has begun.
func (s *Server) attempt(x *exchange, u *upstream) error {
	var failure string
	defer func() { s.release(x, u, x.describe(failure)) }()
	defer conns.From(x.req.Context()).Hold(extraBuffers(x.req, u))()
	x.pod = u
	x.watchdog = watch(x.w, x.req, x.route.timeouts)
	defer x.watchdog.stop()
	out, body := x.outgoing(u)
	answer, err := u.transport.send(out, x)
	x.visit.answered(time.Since(x.began))
	if err != nil {
		failure = failureOfError(x.watchdog.err(), body)
		return cmp.Or(x.watchdog.err(), err)
	}
	defer answer.Body.Close()
	if failure = failureOfAnswer(answer); failure != "" && x.mayReplay() {
		return errReplay
	}
	x.watchdog.follow(answer)
	if answer.StatusCode == http.StatusSwitchingProtocols {
		return x.tunnel(answer)
	}
	if body != nil && x.req.ProtoMajor == 1 {
		// The pod may never take the rest of the body, which must not be read as the next request.
		if !body.ended.Load() {
			x.w.Header().Set("Connection", "close")
		}
		if err := http.NewResponseController(x.w).EnableFullDuplex(); err != nil {
			return err
		}
	}
	if x.route.Compress {
		err = s.compress(x, answer, func() error { return x.relay(answer) })
	} else {
		err = x.relay(answer)
	}
	failure = failureOfAnswer(answer) // now with its trailers
	if errors.Is(err, errPodBroke) {
		failure = cmp.Or(failure, failureOfError(x.watchdog.err(), body))
	}
	if err != nil {
		s.log.Debug("an answer was cut short", "address", u.address, "error", err)
		panic(http.ErrAbortHandler) // Or the client would take what it has for the whole.
	}
	return nil
}

// extraBuffers returns the bytes that a request takes beyond requestCost.
func extraBuffers(req *http.Request, u *upstream) (size int64) {
	if req.ContentLength != 0 {
		size += bufferSize
	}
	if u.protocol.HTTP2 {
		size += podWindow
	}
	return size
}

// requestURI returns the path and the query, as the pod would get them.
func (x *exchange) requestURI() string {
	if x.query == "" {
		return x.path.sent
	}
	return x.path.sent + "?" + x.query
}

// begin readies the headers of the final answer.
func (x *exchange) begin(status int) {
	x.status, x.latency = status, time.Since(x.began)
	for _, edit := range x.onAnswer {
		edit(x.w.Header())
	}
	if x.port.Err() != nil && status != http.StatusSwitchingProtocols {
		x.w.Header().Set("Connection", "close") // In HTTP/2, net/http sends GOAWAY for this.
	}
}

// refuse answers with a status and its phrase.
func (x *exchange) refuse(status int) {
	x.begin(status)
	http.Error(x.w, http.StatusText(status), status)
}

func (x *exchange) redirect(status int, location string) {
	x.w.Header().Set("Location", location)
	x.refuse(status)
}
