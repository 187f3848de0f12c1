package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"sync"
	"syscall"
	"time"
)

const (
	dialTimeout = 5 * time.Second
	// podIdleTimeout is under the five seconds after which common servers close an idle
	// connection. Closing first avoids sending a request into one that is being closed.
	podIdleTimeout = 4 * time.Second
	maxIdlePerPod  = 128
	// continueTimeout is how long a pod has to say whether a client that asks first may send its body.
	continueTimeout = time.Second
	// maxAnswerHead bounds an answer's headers, with any informational answers before it.
	maxAnswerHead = 1 << 20
	// podWindow is how much a pod that speaks HTTP/2 may send ahead of each client. Go's default is 4 MiB.
	podWindow = 64 << 10
)

// A transport sends requests to one endpoint.
type transport interface {
	// send passes informational answers to x, and never after it has returned. It obeys x's watchdog.
	send(req *http.Request, x *exchange) (*http.Response, error)
	closeIdle()
}

func newTransport(e endpoint, control func(syscall.RawConn) error) transport {
	dial := func(ctx context.Context) (net.Conn, error) {
		dialer := net.Dialer{
			Timeout: cmp.Or(e.protocol.ConnectTimeout, dialTimeout),
			Control: func(_, _ string, socket syscall.RawConn) error { return control(socket) },
		}
		return dialer.DialContext(ctx, "tcp", e.address.String())
	}
	idleTimeout := cmp.Or(e.protocol.IdleTimeout, podIdleTimeout)
	if !e.protocol.HTTP2 && !e.protocol.TLS {
		return &pool{dial: dial, idleTimeout: idleTimeout}
	}
	var protocols http.Protocols
	protocols.SetHTTP1(!e.protocol.HTTP2)
	protocols.SetHTTP2(e.protocol.HTTP2 && e.protocol.TLS)
	protocols.SetUnencryptedHTTP2(e.protocol.HTTP2 && !e.protocol.TLS)
	return libraryTransport{&http.Transport{
		DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		Protocols:              &protocols,
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
		TLSHandshakeTimeout:    dialTimeout,
		DisableCompression:     true,
		MaxIdleConnsPerHost:    maxIdlePerPod,
		MaxResponseHeaderBytes: maxAnswerHead,
		HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: podWindow},
		ExpectContinueTimeout:  continueTimeout,
		IdleConnTimeout:        idleTimeout,
	}}
}

// libraryTransport is for HTTP/2 and TLS.
type libraryTransport struct{ *http.Transport }

func (t libraryTransport) closeIdle() { t.CloseIdleConnections() }

func (t libraryTransport) send(req *http.Request, x *exchange) (*http.Response, error) {
	var mu sync.Mutex // The trace is called from another goroutine, even after a failure.
	returned := false
	defer func() {
		mu.Lock()
		defer mu.Unlock()
		returned = true
	}()
	trace := &httptrace.ClientTrace{Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
		mu.Lock()
		defer mu.Unlock()
		if !returned {
			x.inform(status, http.Header(header))
		}
		return nil
	}}
	return t.RoundTrip(req.WithContext(httptrace.WithClientTrace(x.watchdog.context(), trace)))
}
