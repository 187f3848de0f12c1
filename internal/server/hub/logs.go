package hub

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
)

// serveLoggedRuns lists the runs whose logs the nodes have. That shows no more than a list of
// pods would, and each log is then read, and authorized, as that of a pod.
func (h *Hub) serveLoggedRuns(c *api.Call) error {
	namespace := c.Query().Get("namespace")
	if namespace == "" {
		return apierrors.NewBadRequest("the parameter namespace is required")
	}
	if err := c.AuthorizeIn(namespace, "list", corev1.Resource("pods")); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.Context(), measureTimeout)
	defer cancel()
	nodes := slices.Collect(kinds.Nodes.List(h.store.Durable(), ""))
	answers, failures := make([][]logapi.Run, len(nodes)), make([]error, len(nodes))
	var asking sync.WaitGroup
	for i, node := range nodes {
		if joined(node) {
			asking.Go(func() { answers[i], failures[i] = h.loggedRunsOf(ctx, node.Name, namespace) })
		}
	}
	runs := []logapi.Run{}
	if local := h.Local(); local != nil {
		runs = append(runs, local.LoggedRuns(namespace)...)
	}
	asking.Wait()
	for i, node := range nodes {
		if failures[i] != nil {
			c.Warn(fmt.Sprintf("the logs that node %s keeps are left out: %v", node.Name, failures[i]))
		}
		runs = append(runs, answers[i]...)
	}
	return c.SendJSON(runs)
}

func (h *Hub) loggedRunsOf(ctx context.Context, node, namespace string) (runs []logapi.Run, err error) {
	err = h.fetch(ctx, node, logapi.RunsPath+"?namespace="+url.QueryEscape(namespace), &runs)
	if errors.Is(err, errNoSuchPath) { // It is of a version that keeps none.
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	for i := range runs {
		runs[i].Node = node
	}
	return runs, nil
}
