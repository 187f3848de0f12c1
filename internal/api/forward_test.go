package api

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/lru"
)

func TestTheBacklogCanCutOffAForwardedClient(t *testing.T) {
	conn, other := net.Pipe()
	defer other.Close()
	r := httptest.NewRequestWithContext(withPeer(t.Context(), conn), http.MethodGet, "/", nil)
	r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{}}}
	r.Header.Set(clientHeader, "")
	sender := r.Context().Value(peerKey{}).(*peer)
	sender.once.Do(func() { sender.user = &user.DefaultInfo{Groups: []string{user.SystemPrivilegedGroup}} })

	s := &Server{forwarded: lru.New(1)}
	c := &Call{Request: s.unforward(r), User: &user.DefaultInfo{Name: "reader"}, server: s}
	defer c.hold(maxBacklogBytes + 1)()
	if oldest, _ := s.backlog.obstacle("reader"); Forwarded(c.Request) || oldest.conn != conn {
		t.Errorf("the write is on %v, want the forwarding server's connection", oldest.conn)
	}
}
