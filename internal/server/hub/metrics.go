package hub

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

// measureTimeout is how long a list of metrics waits for a node before it leaves it out.
const measureTimeout = 10 * time.Second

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

func (h *Hub) podMetrics(ctx context.Context, pods []*corev1.Pod) (items []metricsv1beta1.PodMetrics) {
	if agent := h.Local(); agent != nil {
		items = agent.PodMetrics(ctx, pods)
	}
	return gather(ctx, h, items, nodeapi.PodMetricsPath, pods, func(pod *corev1.Pod) string { return pod.Spec.NodeName })
}

func (h *Hub) nodeMetrics(ctx context.Context, nodes []*corev1.Node) (items []metricsv1beta1.NodeMetrics) {
	if agent := h.Local(); agent != nil {
		items = agent.NodeMetrics(ctx, nodes)
	}
	return gather(ctx, h, items, nodeapi.NodeMetricsPath, nodes, (*corev1.Node).GetName)
}

// gather adds to items what joined nodes have measured of objects, and believes each only about its own.
func gather[T store.Object, M any, PM interface {
	*M
	metav1.Object
}](ctx context.Context, h *Hub, items []M, path string, objects []T, nodeOf func(T) string) []M {
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()
	keyOf := func(obj metav1.Object) store.Key {
		return store.Key{Namespace: obj.GetNamespace(), Name: obj.GetName()}
	}
	homes := map[store.Key]string{}
	for _, obj := range objects {
		homes[keyOf(obj)] = nodeOf(obj)
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, name := range slices.Compact(slices.Sorted(maps.Values(homes))) {
		if !joined(kinds.Nodes.Get(h.store.Durable(), "", name)) || !h.isLinked(name) {
			continue
		}
		asking.Go(func() {
			var measured []M
			if err := h.fetch(ctx, name, path, &measured); err != nil {
				h.cfg.Log.Debug("cannot get a node's metrics", "node", name, "error", err)
			}
			mu.Lock()
			defer mu.Unlock()
			items = append(items, slices.DeleteFunc(measured, func(m M) bool { return homes[keyOf(PM(&m))] != name })...)
		})
	}
	asking.Wait()
	slices.SortFunc(items, func(a, b M) int { return keyOf(PM(&a)).Compare(keyOf(PM(&b))) })
	return items
}
