package hub

import (
	"context"
	"maps"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// registerLocal writes as the server itself, which cannot start without its nodes. It also
// deletes the local nodes of an earlier start that are not among nodes,
// since nothing would run their pods.
func (h *Hub) registerLocal(ctx context.Context, nodes []*corev1.Node) error {
	state, wanted := h.store.Pending(), map[string]bool{}
	var requests []registry.Request
	for _, n := range nodes {
		wanted[n.Name] = true
		requests = append(requests, h.registration(n, kinds.Nodes.Get(state, "", n.Name))...)
	}
	for n := range kinds.Nodes.List(state, "") {
		if n.Annotations[names.LocalNode] != "" && !wanted[n.Name] {
			requests = append(requests, registry.Request{Verb: registry.Delete, Kind: h.cfg.Registry.Catalog.Of(n), Name: n.Name})
		}
	}
	return h.submitAtStart(ctx, requests)
}

func (h *Hub) submitAtStart(ctx context.Context, requests []registry.Request) error {
	for _, req := range requests {
		req.Manager, req.Starting = nodeapi.Manager, true
		if _, err := h.cfg.Registry.Submit(ctx, req); err != nil {
			return err
		}
	}
	return h.store.Pending().Wait(ctx)
}

// RegisterLocal registers a node that the local agent has taken up since its start.
func (h *Hub) RegisterLocal(ctx context.Context, n *corev1.Node) error {
	h.cfg.Runner.MarkLocal(n.Name, true)
	return h.submitAtStart(ctx, h.registration(n, kinds.Nodes.Get(h.store.Pending(), "", n.Name)))
}

// registration returns the writes that turn old, which may be nil, into the node that an agent describes.
func (h *Hub) registration(described, old *corev1.Node) []registry.Request {
	own := editNode(h.cfg.Registry, described, "", func(n *corev1.Node) {
		metav1.SetMetaDataAnnotation(&n.ObjectMeta, names.LocalNode, "true")
		delete(n.Annotations, names.NodeKey)
		// Admission taints every new node until it is ready, which this one is.
		n.Spec.Taints = slices.DeleteFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeNotReady })
	})
	if old != nil { // The registry would store no unchanged node either, but only after admitting and validating each of thousands.
		return slices.DeleteFunc(append(nodeUpdates(h.cfg.Registry, described), own), func(req registry.Request) bool {
			edited, err := req.Edit(old)
			return err == nil && reflect.DeepEqual(edited, old)
		})
	}
	n := described.DeepCopy()
	n.Status.Conditions = dated(n.Status.Conditions, h.cfg.Registry.Now())
	return []registry.Request{{Verb: registry.Create, Object: n}, own}
}

// nodeUpdates returns the writes that bring a stored Node into line with what its agent describes.
func nodeUpdates(r *registry.Registry, described *corev1.Node) []registry.Request {
	return []registry.Request{
		editNode(r, described, "", func(n *corev1.Node) {
			delete(n.Annotations, names.EnforcesPolicies) // The agent may have gone back to an earlier version.
			n.Labels, n.Annotations = merged(n.Labels, described.Labels), merged(n.Annotations, described.Annotations)
		}),
		editNode(r, described, "status", func(n *corev1.Node) {
			s, is := &n.Status, described.Status.DeepCopy()
			s.Addresses, s.NodeInfo, s.DaemonEndpoints = is.Addresses, is.NodeInfo, is.DaemonEndpoints
			s.Capacity, s.Allocatable = merged(s.Capacity, is.Capacity), merged(s.Allocatable, is.Allocatable)
			for _, want := range dated(is.Conditions, r.Now()) {
				switch have := objects.NodeCondition(n, want.Type); {
				case have == nil:
					s.Conditions = append(s.Conditions, want)
				case have.Status != want.Status:
					*have = want
				default:
					have.Reason, have.Message = want.Reason, want.Message
				}
			}
		}),
	}
}

func editNode(r *registry.Registry, n *corev1.Node, subresource string, change func(*corev1.Node)) registry.Request {
	return registry.Request{
		Verb: registry.Update, Kind: r.Catalog.Of(n), Name: n.Name, Subresource: subresource, Manager: nodeapi.Manager,
		Edit: func(current kinds.Object) (kinds.Object, error) {
			next := current.(*corev1.Node).DeepCopy()
			change(next)
			return next, nil
		},
	}
}

func dated(conditions []corev1.NodeCondition, now metav1.Time) []corev1.NodeCondition {
	for i := range conditions {
		conditions[i].LastHeartbeatTime, conditions[i].LastTransitionTime = now, now
	}
	return conditions
}

// merged keeps what users have added, such as labels and extended resources.
func merged[M ~map[K]V, K comparable, V any](base, over M) M {
	out := M{}
	maps.Copy(out, base)
	maps.Copy(out, over)
	return out
}

// updateNode stores a node's description of itself.
func (h *Hub) updateNode(ctx context.Context, described *corev1.Node, as user.Info) error {
	requests := nodeUpdates(h.cfg.Registry, described)
	for i := range requests {
		requests[i].User = as
	}
	return h.cfg.Registry.DoEach(ctx, requests, func(error) bool { return false })
}
