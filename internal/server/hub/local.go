package hub

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/registry/events"
)

// Link returns the link for the one agent in the server's own process.
func (h *Hub) Link() nodeapi.Link { return localLink{h} }

// Attached is closed once that agent's nodes are registered.
func (h *Hub) Attached() <-chan struct{} { return h.attached }

// Local returns that agent, or nil if none has attached.
func (h *Hub) Local() nodeapi.Agent {
	select {
	case <-h.attached:
		return h.local
	default:
		return nil
	}
}

func (h *Hub) isLocal(node string) bool {
	agent := h.Local()
	return agent != nil && agent.Serves(node)
}

// localLink writes straight to the registry. Admission sees each write as its node's, as with a joined one.
type localLink struct{ *Hub }

func nodeUser(name string) user.Info { return nodeauth.Identity{Name: name}.User() }

func (l localLink) Attach(ctx context.Context, agent nodeapi.Agent) error {
	nodes := agent.Nodes()
	for _, n := range nodes {
		l.cfg.Runner.MarkLocal(n.Name, true)
	}
	if err := l.registerLocal(ctx, nodes); err != nil {
		return err
	}
	l.local = agent
	close(l.attached)
	return nil
}

func (l localLink) UpdateNode(ctx context.Context, node *corev1.Node) error {
	return l.updateNode(ctx, node, nodeUser(node.Name))
}

func (l localLink) Signal(_ context.Context, node string, signals ...nodeapi.Signal) error {
	return l.cfg.Runner.Signal(node, signals...)
}

func (l localLink) Demand(node string) (nodeapi.Demand, <-chan struct{}) {
	return l.cfg.Runner.Demand(node)
}

func (l localLink) write(ctx context.Context, node string, req registry.Request) error {
	req.User, req.Manager = nodeUser(node), nodeapi.Manager
	_, err := l.cfg.Registry.Do(ctx, req)
	return err
}

func (l localLink) SetPodStatus(ctx context.Context, pod *corev1.Pod, status *corev1.PodStatus) error {
	next := kinds.Shallow(pod)
	next.Status = *status
	return l.write(ctx, pod.Spec.NodeName, registry.Request{Verb: registry.Update, Subresource: "status", Object: next, Shared: true})
}

func (l localLink) DeletePod(ctx context.Context, pod *corev1.Pod) error {
	return l.write(ctx, pod.Spec.NodeName, registry.Request{
		Verb: registry.Delete, Kind: l.cfg.Registry.Catalog.Of(pod), Namespace: pod.Namespace, Name: pod.Name,
		DeleteOptions: nodeapi.FinalDeletion(pod),
	})
}

func (l localLink) ReleaseVolume(ctx context.Context, volume *corev1.PersistentVolume) error {
	return l.write(ctx, volume.Annotations[names.VolumeNode], registry.Request{Verb: registry.Update, Object: nodeapi.Released(volume)})
}

func (l localLink) RecordEvent(ctx context.Context, event *corev1.Event) {
	l.cfg.Events.Merge(ctx, events.Source{Manager: nodeapi.Manager, User: nodeUser(event.Source.Host)}, event)
}

func (l localLink) Token(_ context.Context, pod *corev1.Pod, audience string, lifetime time.Duration) (string, time.Time, error) {
	req := nodeapi.TokenRequest(pod, audience, lifetime)
	err := l.cfg.Tokens.Issue(l.store.Durable(), pod.Namespace, pod.Spec.ServiceAccountName, req)
	return req.Status.Token, req.Status.ExpirationTimestamp.Time, err
}
