package replica

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/base/conns"
	"github.com/wherry-k8s/wherry/internal/server/backup"
)

const (
	// clientPatience is how long a client may take none of an answer.
	clientPatience     = time.Minute
	forwardDialTimeout = 2 * time.Second
	// window is how much of an answer the leader may send ahead of its client. Go's default is 4 MiB.
	window = 128 << 10
)

// forwarder passes requests on to the server that leads.
type forwarder struct {
	leader netip.AddrPort
	proxy  httputil.ReverseProxy
	// Only HTTP/1 can be upgraded to a stream.
	plain, upgrading *http.Transport
}

// newForwarder returns a forwarder to the leader at an address.
func newForwarder(leader netip.AddrPort, authority *pki.Authority, log *slog.Logger) *forwarder {
	f := &forwarder{leader: leader, plain: leaderTransport(authority, "h2"), upgrading: leaderTransport(authority, "http/1.1")}
	f.proxy = httputil.ReverseProxy{
		Rewrite: f.rewrite, Transport: f, ModifyResponse: trustClient, ErrorHandler: f.fail,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	return f
}

func leaderTransport(authority *pki.Authority, protocol string) *http.Transport {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "kubernetes", NextProtos: []string{protocol}}
	config.RootCAs.AddCert(authority.Certificate())
	config.GetClientCertificate = authority.Presenting(user.APIServerUser, user.SystemPrivilegedGroup)
	dialer := &tls.Dialer{NetDialer: &net.Dialer{Timeout: forwardDialTimeout}, Config: config}
	return &http.Transport{
		DisableCompression: true, IdleConnTimeout: time.Minute, ForceAttemptHTTP2: true,
		HTTP2: &http.HTTP2Config{SendPingTimeout: 10 * time.Second, PingTimeout: 5 * time.Second, MaxReceiveBufferPerStream: window},
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, unsent{err}
			}
			return conn, nil
		},
	}
}

// unsent is a failure that came before the leader saw the request.
type unsent struct{ error }

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Time{})  // the leader limits how long an answer takes
	if r.URL.Path == "/"+backup.RestoreRoute { // it refuses a stranger at once, and an administrator's upload may take any time
		_ = control.SetReadDeadline(time.Time{})
	}
	f.proxy.ServeHTTP(&relayWriter{w, control, conns.From(r.Context())}, r)
}

func (f *forwarder) rewrite(r *httputil.ProxyRequest) {
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "https", f.leader.String(), r.In.URL.RawQuery
	var chain []byte
	for _, cert := range r.In.TLS.PeerCertificates {
		chain = append(chain, cert.Raw...)
	}
	r.Out.Header.Set(api.ClientHeader, base64.StdEncoding.EncodeToString(chain))
}

// trustClient takes the leader's word that it knows the client, since only the leader can check a token.
func trustClient(answer *http.Response) error {
	if answer.Header.Get(api.AuthenticatedHeader) != "" {
		answer.Header.Del(api.AuthenticatedHeader)
		conns.From(answer.Request.Context()).Trust()
	}
	return nil
}

// RoundTrip sends a rewritten request.
func (f *forwarder) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Get("Upgrade") != "" {
		return f.upgrading.RoundTrip(r)
	}
	return f.plain.RoundTrip(r)
}

func (f *forwarder) fail(w http.ResponseWriter, r *http.Request, err error) {
	if errors.As(err, new(unsent)) || r.Method == http.MethodGet {
		api.Unavailable(w, fmt.Sprintf("the leading server does not answer (%v)", err), true)
	} else {
		why := fmt.Sprintf("the leading server stopped answering (%v): the request may or may not have taken effect", err)
		api.Unavailable(w, why, false)
	}
}

// Close ends the connections that no request is using.
func (f *forwarder) Close() {
	f.plain.CloseIdleConnections()
	f.upgrading.CloseIdleConnections()
}

// relayWriter lets an answer pause for any time, and gives up on a client that takes nothing.
type relayWriter struct {
	http.ResponseWriter
	control *http.ResponseController
	conn    *conns.Conn
}

func (w *relayWriter) Write(data []byte) (n int, err error) {
	err = w.bounded(func() error {
		n, err = w.ResponseWriter.Write(data)
		return err
	})
	return n, err
}

func (w *relayWriter) FlushError() error { return w.bounded(w.control.Flush) }

func (w *relayWriter) bounded(send func() error) error {
	defer w.conn.Hold(window)() // The window fills only while the client is not taking the answer.
	return errors.Join(w.control.SetWriteDeadline(time.Now().Add(clientPatience)), send(), w.control.SetWriteDeadline(time.Time{}))
}

func (w *relayWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
