package agent

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// dialTimeout leaves time for a sleeping pod, which the connection wakes as any other does.
const dialTimeout = podspec.WakeTimeout + 10*time.Second

// Dial implements nodeapi.Agent.
func (a *Agent) Dial(ctx context.Context, to nodeapi.Destination) (net.Conn, error) {
	address, err := a.addressOf(to)
	if err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", netip.AddrPortFrom(address, to.Port).String())
	if err != nil {
		return nil, err
	}
	if now, _ := a.addressOf(to); now != address { // Another pod may have been given the address, and answered.
		return nil, errors.Join(errors.New("the pod has stopped"), conn.Close())
	}
	return conn, nil
}

// addressOf asks the runtime for an address, since users can write the status of a pod or a node.
func (a *Agent) addressOf(to nodeapi.Destination) (netip.Addr, error) {
	if !a.Serves(to.Node) || a.can.Executor == nil {
		return netip.Addr{}, errors.New("the node is simulated, so it has no process to connect to")
	}
	address := runtime.Address(a.openedNode(to.Node))
	if to.Pod != "" {
		var sandbox runtime.Sandbox
		a.whileOpen(func() { sandbox = a.runtime.Inspect(to.UID) })
		pod := kinds.Pods.Get(a.store.Durable(), to.Namespace, to.Pod)
		if pod == nil || pod.UID != to.UID || !sandbox.Up {
			return netip.Addr{}, errors.New("the pod is not running")
		}
		if !pod.Spec.HostNetwork {
			address = sandbox.IP
		}
	}
	addr, _ := netip.ParseAddr(address)
	if !addr.IsGlobalUnicast() {
		return netip.Addr{}, errors.New("address not allowed")
	}
	return addr, nil
}
