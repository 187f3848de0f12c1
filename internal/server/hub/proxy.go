package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// measureTimeout is how long a list of metrics waits for a node before it leaves it out.
	measureTimeout  = 10 * time.Second
	maxFetchedBytes = 4 << 20
)

// proxy passes a call for a pod's log or streams to the joined node that has the pod.
func (h *Hub) proxy(c *api.Call, name string) (err error) {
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

var errNoSuchPath = errors.New("its agent is of an earlier version")

func (h *Hub) fetch(ctx context.Context, name, path string, into any) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+name+path, nil)
	if err != nil {
		return err
	}
	resp, err := h.transport(ctx, name).RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusOK:
		return json.NewDecoder(io.LimitReader(resp.Body, maxFetchedBytes)).Decode(into)
	case http.StatusNotFound:
		return errNoSuchPath
	}
	return fmt.Errorf("its agent answered with the status %d", resp.StatusCode)
}
