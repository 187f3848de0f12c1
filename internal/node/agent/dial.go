package agent

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// dialTimeout leaves time for a sleeping pod, which the connection wakes as any other does.
const dialTimeout = podspec.WakeTimeout + 10*time.Second

var errNotRunning = errors.New("the pod is not running")

// DialPod implements nodeapi.Agent.
func (a *Agent) DialPod(ctx context.Context, to nodeapi.PodPort) (net.Conn, error) {
	pod := kinds.Pods.Get(a.store.Durable(), to.Namespace, to.Name)
	if pod == nil || pod.UID != to.UID || !a.Serves(pod.Spec.NodeName) {
		return nil, errNotRunning
	}
	if a.can.Executor == nil {
		return nil, errors.New("the pod is simulated, so it has no process to connect to")
	}
	address := a.addressOf(pod)
	if !address.IsGlobalUnicast() {
		return nil, errNotRunning
	}
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", netip.AddrPortFrom(address, to.Port).String())
	if err == nil && a.addressOf(pod) != address { // It has stopped meanwhile, so another pod may have answered.
		return nil, errors.Join(errNotRunning, conn.Close())
	}
	return conn, err
}

// addressOf returns a running pod's address. It asks the runtime, since users can write a pod's status.
func (a *Agent) addressOf(pod *corev1.Pod) (address netip.Addr) {
	a.whileOpen(func() {
		switch sandbox := a.runtime.Inspect(pod.UID); {
		case !sandbox.Up:
		case pod.Spec.HostNetwork:
			address, _ = netip.ParseAddr(runtime.Address(a.openedNode(pod.Spec.NodeName)))
		default:
			address, _ = netip.ParseAddr(sandbox.IP)
		}
	})
	return address
}
