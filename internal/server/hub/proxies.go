package hub

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/server/proxy"
)

// A proxyCall is a request for a proxy subresource, whose name is [SCHEME:]NAME[:PORT].
type proxyCall struct {
	*api.Call
	scheme, name, port string
	// prefix is the request's path up to "proxy", and path is the rest, which may be empty.
	prefix, path string
}

// Proxies returns the proxy subresources of pods, Services and nodes.
func (h *Hub) Proxies() []api.Endpoint {
	endpoint := func(noun, options string, serve func(proxyCall) error) api.Endpoint {
		return api.Endpoint{
			GroupVersion: corev1.SchemeGroupVersion, Streams: true,
			APIResource: metav1.APIResource{
				Name: noun + "s/proxy", Namespaced: noun != "node", Kind: options,
				Verbs: []string{"create", "delete", "get", "patch", "update"},
			},
			Serve: func(c *api.Call) error {
				p, valid := parseProxyCall(c)
				asked := &unstructured.Unstructured{Object: map[string]any{"apiVersion": "v1", "kind": options}}
				if p.path != "" {
					asked.Object["path"] = p.path
				}
				write := &registry.Write{Request: c.WriteRequest(registry.Connect, nil), New: asked}
				if err := h.cfg.Registry.Admit(c.Context(), write); err != nil {
					return err
				}
				if !valid {
					return apierrors.NewBadRequest(fmt.Sprintf("invalid %s request %q", noun, c.Info.Name))
				}
				return serve(p)
			},
		}
	}
	return []api.Endpoint{
		endpoint("pod", "PodProxyOptions", h.proxyPod),
		endpoint("service", "ServiceProxyOptions", h.proxyService),
		endpoint("node", "NodeProxyOptions", h.proxyNode),
	}
}

func parseProxyCall(c *api.Call) (p proxyCall, valid bool) {
	p = proxyCall{Call: c, prefix: "/api/v1"}
	if c.Namespace != "" {
		p.prefix += "/namespaces/" + c.Namespace
	}
	p.prefix = path.Join(p.prefix, c.Info.Resource, c.Info.Name, "proxy")
	rest := c.Info.Parts[3:]
	if strings.HasSuffix(c.Request.URL.Path, "/") {
		rest = slices.Concat(rest, []string{""})
	}
	if len(rest) > 0 {
		p.path = proxy.CleanPath(strings.Join(rest, "/"))
	}
	p.scheme, p.name, p.port, valid = utilnet.SplitSchemeNamePort(c.Info.Name)
	return p, valid
}

// portNumber returns the port that the call names, or usual if it names none.
func (p proxyCall) portNumber(usual uint16) (uint16, error) {
	if p.port == "" {
		return usual, nil
	}
	number, err := strconv.ParseUint(p.port, 10, 16)
	if err != nil || number == 0 {
		return 0, apierrors.NewBadRequest(fmt.Sprintf("%q is not a port number", p.port))
	}
	return uint16(number), nil
}

func (h *Hub) proxyPod(p proxyCall) error {
	pod := kinds.Pods.Get(h.store.Durable(), p.Namespace, p.name)
	if pod == nil {
		return apierrors.NewNotFound(corev1.Resource("pods"), p.name)
	}
	usual := uint16(80)
	if i := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return len(c.Ports) > 0 }); i >= 0 {
		usual = uint16(pod.Spec.Containers[i].Ports[0].ContainerPort)
	} else if p.scheme == "https" {
		usual = 443
	}
	port, err := p.portNumber(usual)
	if err != nil {
		return err
	}
	return h.pass(p, pod.Status.PodIP, podPort(pod, port))
}

func (h *Hub) proxyService(p proxyCall) error {
	state := h.store.Durable()
	service, port := kinds.Services.Get(state, p.Namespace, p.name), p.port
	if service == nil {
		return apierrors.NewNotFound(corev1.Resource("services"), p.name)
	}
	if number, err := strconv.Atoi(port); err == nil {
		i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool { return int(p.Port) == number })
		if i < 0 {
			return apierrors.NewServiceUnavailable(fmt.Sprintf("no service port %d found for service %q", number, p.name))
		}
		port = service.Spec.Ports[i].Name
	}
	if len(service.Spec.Selector) == 0 && len(lookup.EndpointSlices(state, p.Namespace, p.name)) == 0 {
		return apierrors.NewNotFound(corev1.Resource("services"), p.name) // as upstream says of one that has no Endpoints
	}
	// Anybody who may write endpoints can name any address, so only the namespace's own pods count.
	e, ok := h.choose(slices.DeleteFunc(servingEndpoints(state, service, port), func(e endpoint) bool { return e.pod == nil || !e.ready }))
	if !ok {
		return apierrors.NewServiceUnavailable(fmt.Sprintf("no endpoints available for service %q", p.Info.Name))
	}
	return h.pass(p, e.pod.Status.PodIP, podPort(e.pod, e.address.Port()))
}

func (h *Hub) proxyNode(p proxyCall) error {
	node := kinds.Nodes.Get(h.store.Durable(), "", p.name)
	if node == nil {
		return apierrors.NewNotFound(corev1.Resource("nodes"), p.name)
	}
	port, err := p.portNumber(objects.KubeletPort)
	if err != nil {
		return err
	}
	if port == objects.KubeletPort {
		return h.serveKubelet(p.Call, node, p.path)
	}
	return h.pass(p, objects.NodeAddress(node).String(), nodeapi.Destination{Node: node.Name, Port: port})
}

// pass sends a call on. The address is the one in the object's status, and is never dialled.
func (h *Hub) pass(p proxyCall, address string, to nodeapi.Destination) error {
	if addr, _ := netip.ParseAddr(address); !addr.IsGlobalUnicast() {
		return apierrors.NewBadRequest("address not allowed")
	}
	if r := p.Request; p.path == "" && (r.Method == http.MethodGet || r.Method == http.MethodHead) && r.Header.Get("Upgrade") == "" {
		// Without the slash, a page's relative links would miss the proxy.
		p.Writer.Header().Set("Location", (&url.URL{Path: p.prefix + "/", RawQuery: r.URL.RawQuery}).String())
		p.Writer.WriteHeader(http.StatusMovedPermanently)
		return nil
	}
	return proxy.Target{
		URL:    url.URL{Scheme: cmp.Or(p.scheme, "http"), Host: net.JoinHostPort(address, strconv.Itoa(int(to.Port))), Path: p.path},
		Dial:   func(ctx context.Context) (net.Conn, error) { return h.dial(ctx, to) },
		Prefix: p.prefix,
	}.Serve(p.Call, h.cfg.Log)
}
