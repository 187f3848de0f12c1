// Package local connects an agent to the registry of the server that it runs in.
package local

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// Annotation marks a node that lives in the server's process. It is up whenever
// the server is, so it has no heartbeat.
const Annotation = "wherry/local-node"

const manager = "kubelet"

// Client is a node.Client.
type Client struct {
	Registry *registry.Registry
	// IssueToken serves Token.
	IssueToken func(ctx context.Context, pod *corev1.Pod, audience string, lifetime time.Duration) (string, time.Time, error)
}

// RegisterNodes also deletes the local nodes of an earlier start that are not
// among nodes, since nothing would run their pods.
func (c Client) RegisterNodes(ctx context.Context, nodes []*corev1.Node) error {
	state, wanted := c.Registry.Store.Pending(), map[string]bool{}
	var requests []registry.Request
	for _, n := range nodes {
		wanted[n.Name] = true
		requests = append(requests, c.registration(n, kinds.Nodes.Get(state, "", n.Name))...)
	}
	for n := range kinds.Nodes.List(state, "") {
		if n.Annotations[Annotation] != "" && !wanted[n.Name] {
			requests = append(requests, registry.Request{Verb: registry.Delete, Kind: c.Registry.Catalog.Of(n), Name: n.Name})
		}
	}
	for _, req := range requests {
		req.Manager = manager
		if _, err := c.Registry.Submit(ctx, req); err != nil {
			return err
		}
	}
	return c.Registry.Store.Pending().Wait(ctx)
}

// registration returns the writes that turn old, which may be nil, into the node that an agent describes.
func (c Client) registration(described, old *corev1.Node) []registry.Request {
	n := described.DeepCopy()
	metav1.SetMetaDataAnnotation(&n.ObjectMeta, Annotation, "true")
	for i := range n.Status.Conditions {
		n.Status.Conditions[i].LastHeartbeatTime, n.Status.Conditions[i].LastTransitionTime = c.Registry.Now(), c.Registry.Now()
	}
	if old == nil {
		return []registry.Request{{Verb: registry.Create, Object: n}}
	}
	update := func(subresource string, edit func(*corev1.Node)) registry.Request {
		return registry.Request{
			Verb: registry.Update, Kind: c.Registry.Catalog.Of(n), Name: n.Name, Subresource: subresource,
			Edit: func(current kinds.Object) (kinds.Object, error) {
				next := current.(*corev1.Node).DeepCopy()
				edit(next)
				return next, nil
			},
		}
	}
	return []registry.Request{
		update("", func(next *corev1.Node) {
			next.Labels, next.Annotations = merged(next.Labels, n.Labels), merged(next.Annotations, n.Annotations)
		}),
		update("status", func(next *corev1.Node) {
			s := &next.Status
			s.Addresses, s.NodeInfo = n.Status.Addresses, n.Status.NodeInfo
			s.Capacity, s.Allocatable = merged(s.Capacity, n.Status.Capacity), merged(s.Allocatable, n.Status.Allocatable)
			for _, want := range n.Status.Conditions {
				if i := slices.IndexFunc(s.Conditions, func(c corev1.NodeCondition) bool { return c.Type == want.Type }); i < 0 {
					s.Conditions = append(s.Conditions, want)
				} else if s.Conditions[i].Status != want.Status {
					s.Conditions[i] = want
				}
			}
		}),
	}
}

// merged keeps what users have added, such as labels and extended resources.
func merged[M ~map[K]V, K comparable, V any](base, over M) M {
	out := M{}
	maps.Copy(out, base)
	maps.Copy(out, over)
	return out
}

// SetPodStatus implements node.Client.
func (c Client) SetPodStatus(ctx context.Context, pod *corev1.Pod, status *corev1.PodStatus) error {
	next := kinds.Shallow(pod)
	next.Status = *status
	_, err := c.Registry.Do(ctx, registry.Request{Verb: registry.Update, Subresource: "status", Object: next, Shared: true, Manager: manager})
	return err
}

// DeletePod implements node.Client.
func (c Client) DeletePod(ctx context.Context, pod *corev1.Pod) error {
	_, err := c.Registry.Do(ctx, registry.Request{
		Verb: registry.Delete, Kind: c.Registry.Catalog.Of(pod), Namespace: pod.Namespace, Name: pod.Name,
		DeleteOptions: metav1.DeleteOptions{GracePeriodSeconds: new(int64), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))},
	})
	return err
}

// ReleaseVolume implements node.Client.
func (c Client) ReleaseVolume(ctx context.Context, volume *corev1.PersistentVolume) error {
	next := volume.DeepCopy()
	next.Finalizers = slices.DeleteFunc(next.Finalizers, func(f string) bool { return f == node.DirectoryFinalizer })
	_, err := c.Registry.Do(ctx, registry.Request{Verb: registry.Update, Object: next, Manager: manager})
	return err
}

// RecordEvent drops an event that is refused, as in a namespace that is being deleted.
func (c Client) RecordEvent(ctx context.Context, event *corev1.Event) {
	_, err := c.Registry.Submit(ctx, registry.Request{
		Verb: registry.Update, Kind: c.Registry.Catalog.Of(event), Namespace: event.Namespace, Name: event.Name, Manager: manager,
		Edit: func(current kinds.Object) (kinds.Object, error) {
			next := current.(*corev1.Event).DeepCopy()
			next.Count, next.LastTimestamp = next.Count+1, event.LastTimestamp
			return next, nil
		},
	})
	if apierrors.IsNotFound(err) {
		_, _ = c.Registry.Submit(ctx, registry.Request{Verb: registry.Create, Object: event.DeepCopy(), Manager: manager})
	}
}

// Token implements node.Client.
func (c Client) Token(ctx context.Context, pod *corev1.Pod, audience string, lifetime time.Duration) (string, time.Time, error) {
	if c.IssueToken == nil {
		return "", time.Time{}, fmt.Errorf("this cluster issues no tokens for service account %q", pod.Spec.ServiceAccountName)
	}
	return c.IssueToken(ctx, pod, audience, lifetime)
}
