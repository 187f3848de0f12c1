package nodeapi

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"

	"k8s.io/apimachinery/pkg/types"
)

// DialPath is served in a tunnel. It takes a Destination, and upgrades the tunnel to a connection to that.
// An agent that cannot connect answers 502 with the reason, and one that predates the route 404.
const DialPath = "/dial"

// Destination is a TCP port of a pod or, if it names none, of a node. It has no address: the node knows that best.
type Destination struct {
	Node      string    `json:"node"`
	Namespace string    `json:"namespace,omitempty"`
	Pod       string    `json:"pod,omitempty"`
	UID       types.UID `json:"uid,omitempty"`
	Port      uint16    `json:"port"`
}

// RequestUpgrade sends req over conn, and asks to go on in TunnelProtocol. If the
// other end declines, the error is a *Declined. conn is closed after any failure.
func RequestUpgrade(ctx context.Context, conn net.Conn, req *http.Request) (_ net.Conn, err error) {
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer func() {
		if !keep() {
			err = ctx.Err()
		} else if err != nil {
			_ = conn.Close()
		}
	}()
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {TunnelProtocol}}
	if err := req.Write(conn); err != nil {
		return nil, err
	}
	// The limit is for the answer's head. Upgraded reads past it, from conn itself.
	upgraded := Upgraded{Conn: conn, Reader: bufio.NewReader(io.LimitReader(conn, maxDeclineBytes))}
	resp, err := http.ReadResponse(upgraded.Reader, req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusSwitchingProtocols {
		reason, _ := io.ReadAll(resp.Body) // as much as there is
		return nil, &Declined{Code: resp.StatusCode, Reason: string(reason)}
	}
	return upgraded, nil
}

const maxDeclineBytes = 16 << 10

// Declined is an answer that is not the upgrade that was asked for.
type Declined struct {
	Code   int
	Reason string
}

func (d *Declined) Error() string { return d.Reason }

// AcceptUpgrade takes over the connection of a request that RequestUpgrade sent.
func AcceptUpgrade(w http.ResponseWriter) (net.Conn, error) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	_, err = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+TunnelProtocol+"\r\n\r\n")
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return Upgraded{Conn: conn, Reader: buffered.Reader}, nil
}
