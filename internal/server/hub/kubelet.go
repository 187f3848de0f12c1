package hub

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/server/kubelet"
	"github.com/wherry-k8s/wherry/internal/server/proxy"
)

// Kubelet returns what serves a request that was sent to a node's kubelet port, or nil for any other.
// The client's own node has led it here, and only the Host header says which node it was meant for.
func (h *Hub) Kubelet(r *http.Request) func(*api.Call) error {
	host, ok := strings.CutSuffix(r.Host, ":"+strconv.Itoa(objects.KubeletPort))
	if !ok || h.cfg.Address.Port() == objects.KubeletPort {
		return nil
	}
	for node := range kinds.Nodes.List(h.store.Durable(), "") {
		if at := objects.KubeletAddress(node); at.IsValid() && (host == at.Addr().String() || host == node.Name) {
			return func(c *api.Call) error {
				path := proxy.CleanPath(r.URL.Path)
				if err := authorizeForKubelet(c, node.Name, path); err != nil {
					return err
				}
				return h.serveKubelet(c, node, path)
			}
		}
	}
	return nil
}

// authorizeForKubelet asks for the right that a kubelet would.
func authorizeForKubelet(c *api.Call, node, path string) error {
	if c.User.GetName() == user.Anonymous {
		return apierrors.NewUnauthorized("Unauthorized")
	}
	root, _, _ := strings.Cut(path[1:], "/")
	switch root {
	case "metrics", "stats":
		return c.AuthorizeAs("get", corev1.Resource("nodes/"+root), node)
	case "pods", "healthz":
		if c.AuthorizeAs("get", corev1.Resource("nodes/"+root), node) == nil {
			return nil
		}
	}
	return c.AuthorizeAs("get", corev1.Resource("nodes/proxy"), node)
}

// serveKubelet answers in a kubelet's place. Nothing that a node says is passed on as it is.
func (h *Hub) serveKubelet(c *api.Call, node *corev1.Node, path string) error {
	if m := c.Request.Method; m != http.MethodGet && m != http.MethodHead {
		return apierrors.NewMethodNotSupported(corev1.Resource("nodes/proxy"), m)
	}
	ctx, cancel := context.WithTimeout(c.Context(), measureTimeout)
	defer cancel()
	state := h.store.Durable()
	pods := slices.Collect(kinds.Pods.Find(state, kinds.OnNode(node.Name)))
	var send func(*kubelet.Report) error
	path = strings.TrimSuffix(path, "/")
	switch path {
	case "/pods":
		list := corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}}
		for _, pod := range pods {
			list.Items = append(list.Items, *pod)
		}
		return c.SendJSON(list)
	case "/healthz":
		if !h.Connected(node.Name) {
			return proxy.Unreachable(errUnlinked)
		}
		_, err := io.WriteString(c.Writer, "ok")
		return err
	case "/metrics":
		send = func(r *kubelet.Report) error { return kubelet.Send(c.Writer, r.Metrics()) }
	case "/metrics/resource":
		send = func(r *kubelet.Report) error { return kubelet.Send(c.Writer, r.ResourceMetrics()) }
	case "/metrics/cadvisor":
		send = func(r *kubelet.Report) error { return kubelet.Send(c.Writer, r.CadvisorMetrics()) }
	case "/metrics/probes": // The Prometheus Operator's chart scrapes it, and would count a 404 as a node that is down.
		return kubelet.Send(c.Writer, &kubelet.Families{})
	case "/stats/summary":
		send = func(r *kubelet.Report) error {
			return c.SendJSON(r.Summary(h.nodeMetrics(ctx, []*corev1.Node{node}), h.podMetrics(ctx, pods)))
		}
	default:
		return apistatus.Errorf(http.StatusNotFound, metav1.StatusReasonNotFound,
			"%q is not served for a node: it has /healthz, /pods, /metrics, /metrics/cadvisor, /metrics/resource and /stats/summary", path)
	}
	stats, err := h.stats(ctx, node.Name)
	if err != nil {
		return err
	}
	return send(kubelet.NewReport(state, node, pods, stats))
}

func (h *Hub) stats(ctx context.Context, node string) (stats *nodeapi.Stats, err error) {
	if h.isLocal(node) {
		stats = h.Local().Stats()
	} else if err := h.fetch(ctx, node, nodeapi.StatsPath, &stats); err != nil {
		return nil, proxy.Unreachable(fmt.Errorf("node %q: %w", node, err))
	}
	if stats == nil {
		return nil, apierrors.NewServiceUnavailable(fmt.Sprintf("node %q is simulated, so it has nothing to measure", node))
	}
	return stats, nil
}
