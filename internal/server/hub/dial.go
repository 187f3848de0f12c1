package hub

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// podDialTimeout outlasts the node's own, whose error says more.
	podDialTimeout = podspec.WakeTimeout + 2*dialTimeout
	// directDialTimeout is for an address that the server dials by itself.
	directDialTimeout = 30 * time.Second
)

// ResolveService chooses an endpoint for a TCP port of a Service, for a webhook or an aggregated API. A caller
// can pool connections by its address. Whoever writes the Service decides where that leads, so the caller must verify a certificate.
func (h *Hub) ResolveService(namespace, name string, port int32) (address string, dial func(context.Context) (net.Conn, error), err error) {
	direct := func(ctx context.Context) (net.Conn, error) {
		return (&net.Dialer{Timeout: directDialTimeout}).DialContext(ctx, "tcp", address)
	}
	state := h.store.Pending()
	service := kinds.Services.Get(state, namespace, name)
	if service == nil {
		return "", nil, fmt.Errorf("service %q not found", name)
	}
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return net.JoinHostPort(service.Spec.ExternalName, strconv.Itoa(int(port))), direct, nil
	}
	i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool { return p.Port == port && p.Protocol == corev1.ProtocolTCP })
	if i < 0 {
		return "", nil, fmt.Errorf("no service port %d found for service %q", port, name)
	}
	e, ok := h.choose(servingEndpoints(state, service, service.Spec.Ports[i].Name))
	switch {
	case !ok:
		return "", nil, fmt.Errorf("no endpoints available for service %q", name)
	case e.pod == nil && h.cfg.Routed:
		return e.address.String(), direct, nil
	case e.pod == nil:
		return "", nil, fmt.Errorf("endpoint %s of service %q is not one of its namespace's pods, "+
			"and this server runs no real containers, so it dials no other endpoint: use a url or a Service of type ExternalName",
			e.address, name)
	}
	return e.address.String(), func(ctx context.Context) (net.Conn, error) {
		// A pod outlives its agent, and a server with a route to it need not wait for that.
		if h.cfg.Routed && !h.Connected(e.pod.Spec.NodeName) {
			return direct(ctx)
		}
		conn, err := h.dial(ctx, podPort(e.pod, e.address.Port()))
		if h.cfg.Routed && errors.Is(err, errNoSuchPath) {
			return direct(ctx)
		}
		return conn, err
	}, nil
}

// An endpoint is where a Service takes connections. pod is nil unless a pod of the Service's namespace has the address.
type endpoint struct {
	address netip.AddrPort
	pod     *corev1.Pod
	ready   bool
}

func servingEndpoints(state store.Reader, service *corev1.Service, port string) (endpoints []endpoint) {
	sets := lookup.EndpointSlices(state, service.Namespace, service.Name)
	listed := map[netip.Addr]*discoveryv1.Endpoint{}
	for _, set := range sets {
		for i := range set.Endpoints {
			if addr, ok := objects.EndpointAddress(&set.Endpoints[i]); ok {
				listed[addr] = &set.Endpoints[i]
			}
		}
	}
	for _, address := range objects.ServingEndpoints(sets, port, "") {
		e := endpoint{address: address, ready: objects.EndpointReady(listed[address.Addr()])}
		if ref := listed[address.Addr()].TargetRef; ref != nil && ref.Namespace == service.Namespace {
			if pod := kinds.Pods.Get(state, ref.Namespace, ref.Name); pod != nil && pod.Status.PodIP == address.Addr().String() {
				e.pod = pod
			}
		}
		endpoints = append(endpoints, e)
	}
	return endpoints
}

// choose picks an endpoint at random, but a pod whose agent is away only for want of another.
func (h *Hub) choose(endpoints []endpoint) (_ endpoint, ok bool) {
	if len(endpoints) == 0 {
		return endpoint{}, false
	}
	rand.Shuffle(len(endpoints), func(i, j int) { endpoints[i], endpoints[j] = endpoints[j], endpoints[i] })
	first := slices.IndexFunc(endpoints, func(e endpoint) bool { return e.pod == nil || h.Connected(e.pod.Spec.NodeName) })
	return endpoints[max(first, 0)], true
}

func podPort(pod *corev1.Pod, port uint16) nodeapi.Destination {
	return nodeapi.Destination{Node: pod.Spec.NodeName, Namespace: pod.Namespace, Pod: pod.Name, UID: pod.UID, Port: port}
}

// dial has a node make a connection, which outlasts ctx.
func (h *Hub) dial(ctx context.Context, to nodeapi.Destination) (net.Conn, error) {
	if h.isLocal(to.Node) {
		return h.Local().Dial(ctx, to)
	}
	ctx, cancel := context.WithTimeout(ctx, podDialTimeout)
	defer cancel()
	body, _ := json.Marshal(to) // nothing in it can fail
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://node"+nodeapi.DialPath, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	conn, err := h.tunnel(ctx, to.Node)
	if err == nil {
		conn, err = nodeapi.RequestUpgrade(ctx, conn, req)
	}
	declined, ok := errors.AsType[*nodeapi.Declined](err)
	switch {
	case err == nil:
		return conn, nil
	case ok && declined.Code != http.StatusNotFound:
		return nil, err
	case ok:
		err = errNoSuchPath
	}
	return nil, fmt.Errorf("node %q cannot be reached: %w", to.Node, err)
}
