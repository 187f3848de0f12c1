// Package local connects an agent to the registry of the server that it runs in.
package local

import (
	"context"
	"maps"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/auth/tokens"
	"github.com/wherry-k8s/wherry/internal/events"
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
	Events   *events.Recorder
	Tokens   *tokens.Issuer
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
		req.Manager, req.Starting = manager, true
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
	object := update("", func(next *corev1.Node) {
		next.Labels, next.Annotations = merged(next.Labels, n.Labels), merged(next.Annotations, n.Annotations)
		// Admission taints every new node until it is ready, which this one is.
		next.Spec.Taints = slices.DeleteFunc(next.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeNotReady })
	})
	if old == nil {
		return []registry.Request{{Verb: registry.Create, Object: n.DeepCopy()}, object}
	}
	return []registry.Request{
		object,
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

// RecordEvent implements node.Client.
func (c Client) RecordEvent(ctx context.Context, event *corev1.Event) {
	c.Events.Merge(ctx, events.Source{Manager: manager}, event)
}

// Token implements node.Client.
func (c Client) Token(_ context.Context, pod *corev1.Pod, audience string, lifetime time.Duration) (string, time.Time, error) {
	req := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: new(int64(lifetime.Seconds())),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}}
	if audience != "" {
		req.Spec.Audiences = []string{audience}
	}
	err := c.Tokens.Issue(c.Registry.Store.Durable(), pod.Namespace, pod.Spec.ServiceAccountName, req)
	return req.Status.Token, req.Status.ExpirationTimestamp.Time, err
}
