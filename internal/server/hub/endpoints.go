package hub

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/streams"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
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
					return h.proxy(c, node.Name)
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

// Metrics returns the part of the API that tells what pods and nodes use.
func (h *Hub) Metrics() []api.Endpoint {
	return []api.Endpoint{
		metrics(h.store, kinds.Pods, "PodMetrics", h.podMetrics, func(items []metricsv1beta1.PodMetrics) runtime.Object {
			return &metricsv1beta1.PodMetricsList{Items: items}
		}),
		metrics(h.store, kinds.Nodes, "NodeMetrics", h.nodeMetrics, func(items []metricsv1beta1.NodeMetrics) runtime.Object {
			return &metricsv1beta1.NodeMetricsList{Items: items}
		}),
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

// metrics serves the measurements M of a table's objects.
func metrics[T store.Object, M any, PM interface {
	*M
	runtime.Object
}](s *store.Store, table store.Table[T], kind string, measure func(context.Context, []T) []M, list func([]M) runtime.Object) api.Endpoint {
	version := metricsv1beta1.SchemeGroupVersion
	return api.Endpoint{
		GroupVersion: version,
		APIResource: metav1.APIResource{
			Name: table.Resource(), Namespaced: table.Resource() == kinds.Pods.Resource(), Kind: kind, Verbs: []string{"get", "list"},
		},
		Serve: func(c *api.Call) error {
			byLabel, labelErr := labels.Parse(c.Query().Get("labelSelector"))
			byField, fieldErr := fields.ParseSelector(c.Query().Get("fieldSelector"))
			if err := errors.Join(labelErr, fieldErr); err != nil {
				return apierrors.NewBadRequest(err.Error())
			}
			one := c.Info.Verb == "get"
			items := measure(c.Context(), slices.DeleteFunc(slices.Collect(table.List(s.Durable(), c.Namespace)), func(obj T) bool {
				return one && obj.GetName() != c.Info.Name || !byLabel.Matches(labels.Set(obj.GetLabels())) ||
					!byField.Matches(fields.Set{"metadata.name": obj.GetName(), "metadata.namespace": obj.GetNamespace()})
			}))
			answer, gvk := list(append([]M{}, items...)), version.WithKind(kind+"List")
			if one && len(items) == 0 {
				return apierrors.NewNotFound(version.WithResource(table.Resource()).GroupResource(), c.Info.Name)
			} else if one {
				answer, gvk = PM(&items[0]), version.WithKind(kind)
			}
			answer.GetObjectKind().SetGroupVersionKind(gvk)
			return c.Reply(http.StatusOK, answer)
		},
	}
}
