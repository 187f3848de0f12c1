package hub

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/streams"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// Streams returns the part of the API that leads to a pod's logs and processes.
func (h *Hub) Streams() []api.Endpoint {
	r := h.cfg.Registry
	stream := func(subresource, kind string, verbs ...string) api.Endpoint {
		return api.Endpoint{
			GroupVersion: corev1.SchemeGroupVersion, Streams: true,
			APIResource: metav1.APIResource{Name: "pods/" + subresource, Namespaced: true, Kind: kind, Verbs: verbs},
			Serve: func(c *api.Call) error {
				if subresource != "log" {
					if err := admitConnection(r, c, kind); err != nil {
						return err
					}
				}
				if node := h.nodeForStream(c); joined(node) {
					return h.relay(c, node.Name)
				}
				if local := h.Local(); local != nil {
					local.ServeHTTP(c.Writer, c.Request)
				} else {
					streams.Handler(r.Store, nil).ServeHTTP(c.Writer, c.Request)
				}
				return nil
			},
		}
	}
	return []api.Endpoint{
		stream("log", "Pod", "get"),
		stream("attach", "PodAttachOptions", "create", "get"),
		stream("exec", "PodExecOptions", "create", "get"),
		stream("portforward", "PodPortForwardOptions", "create", "get"),
	}
}

// admitConnection shows admission what a client asks to connect to.
func admitConnection(r *registry.Registry, c *api.Call, kind string) error {
	// A WebSocket opens with a GET, but is no mere read.
	if err := c.Authorize("create"); err != nil {
		return err
	}
	if len(c.Info.Parts) != 3 {
		return apierrors.NewNotFound(corev1.Resource("pods"), c.Info.Name)
	}
	options := &unstructured.Unstructured{Object: map[string]any{"apiVersion": "v1", "kind": kind}}
	query := c.Query()
	for _, name := range []string{"stdin", "stdout", "stderr", "tty"} {
		if streams.Flag(query, name) {
			options.Object[name] = true
		}
	}
	if name := query.Get("container"); name != "" {
		options.Object["container"] = name
	}
	var ports []any
	for _, text := range query["ports"] {
		if port, err := strconv.ParseInt(text, 10, 32); err == nil {
			ports = append(ports, port)
		}
	}
	if ports != nil {
		options.Object["ports"] = ports
	}
	if command := query["command"]; command != nil {
		_ = unstructured.SetNestedStringSlice(options.Object, command, "command")
	}
	return r.Admit(c.Context(), &registry.Write{Request: c.WriteRequest(registry.Connect, nil), New: options})
}

// relay passes a call for a pod's log or streams to the joined node that has the pod.
func (h *Hub) relay(c *api.Call, name string) (err error) {
	(&httputil.ReverseProxy{
		Transport: h.transport(c.Context(), name), FlushInterval: -1,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", name
			// A node is to learn nothing by which it could act as the caller.
			maps.DeleteFunc(r.Out.Header, func(header string, _ []string) bool {
				return header != "Connection" && header != "Upgrade" && header != "X-Stream-Protocol-Version" &&
					!strings.HasPrefix(header, "Sec-Websocket-")
			})
		},
		ModifyResponse: func(resp *http.Response) error {
			if resp.Header.Get("Location") != "" { // the client would follow with its credentials
				return errors.New("its agent answered with a redirect")
			}
			api.Confine(resp)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) {
			err = apierrors.NewServiceUnavailable(fmt.Sprintf("node %q cannot be reached: %v", name, failure))
		},
		ErrorLog: slog.NewLogLogger(h.cfg.Log.Handler(), slog.LevelDebug),
	}).ServeHTTP(c.Writer, c.Request)
	return err
}

// nodeForStream returns the node that a call for a pod's log or streams goes to: that of the run which it names, or else the pod's.
func (h *Hub) nodeForStream(c *api.Call) *corev1.Node {
	state, name := h.store.Durable(), ""
	if c.Info.Subresource == "log" && c.Query().Has(logapi.UIDParam) {
		name = c.Query().Get(logapi.NodeParam)
	} else if pod := kinds.Pods.Get(state, c.Namespace, c.Info.Name); pod != nil {
		name = pod.Spec.NodeName
	}
	return kinds.Nodes.Get(state, "", name)
}
