package hub

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// Drain returns once every Ready node but the pod's own has stopped sending it
// traffic, or when ctx ends.
func (h *Hub) Drain(ctx context.Context, pod *corev1.Pod) {
	var others sync.WaitGroup
	defer others.Wait()
	if local := h.Local(); local != nil && !local.Serves(pod.Spec.NodeName) {
		others.Go(func() { local.Release(ctx, pod) })
	}
	// Other nodes have no right to the rest of the pod.
	outline := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, DeletionTimestamp: pod.DeletionTimestamp},
		Status:     corev1.PodStatus{PodIP: pod.Status.PodIP},
	}
	h.callAll(ctx, nodeapi.Call{Release: outline}, pod.Spec.NodeName)
}

// SyncEdges returns once the edge of every Ready node serves what is now durable, or when ctx ends.
func (h *Hub) SyncEdges(ctx context.Context) {
	if local := h.Local(); local != nil {
		local.SyncEdge(ctx)
	}
	h.callAll(ctx, nodeapi.Call{SyncEdge: true}, "")
}

// callAll waits for the answers of the joined nodes that are Ready, except for one.
func (h *Hub) callAll(ctx context.Context, call nodeapi.Call, except string) {
	var calls sync.WaitGroup
	defer calls.Wait()
	for n := range kinds.Nodes.List(h.store.Durable(), "") {
		if n.Name != except && joined(n) && objects.NodeReady(n) {
			calls.Go(func() {
				if conn, _ := h.call(ctx, n.Name, call); conn != nil {
					_ = conn.Close()
				}
			})
		}
	}
}

// serveDrain lasts until the node, which bounds the drain, gives up.
func (h *Hub) serveDrain(c *api.Call, id nodeauth.Identity) error {
	var ref corev1.ObjectReference
	if err := decode(c, &ref); err != nil {
		return err
	}
	pod := kinds.Pods.Get(h.store.Durable(), ref.Namespace, ref.Name)
	if pod == nil || pod.UID != ref.UID || pod.Spec.NodeName != id.Name {
		return apierrors.NewNotFound(corev1.Resource("pods"), ref.Name)
	}
	h.Drain(c.Context(), pod)
	return c.Context().Err()
}
