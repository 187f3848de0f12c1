package wherrytest

import (
	"context"

	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// AddNode adds a simulated node, and returns its name once the cluster has settled.
func (c *Cluster) AddNode() string {
	c.t.Helper()
	name, err := c.inner.AddNode(context.Background())
	c.must(err)
	return name
}

// StopNode cuts a node's power, and advances the clock by the 50 seconds that a cluster takes to notice. The node is then
// NotReady and tainted, and its pods are not ready. Five minutes later they are evicted, unless every node is
// down, and stay terminating until the node is started or its Node is deleted.
func (c *Cluster) StopNode(name string) {
	c.t.Helper()
	c.must(c.inner.StopNode(context.Background(), name))
}

// StartNode boots a node that was stopped. The pods that it still has restart their containers.
func (c *Cluster) StartNode(name string) {
	c.t.Helper()
	c.must(c.inner.StartNode(context.Background(), name))
}

// Crash ends a running container with the code 1. An empty container means the pod's first.
// Its restarts back off as they do anywhere, by the cluster's clock.
func (c *Cluster) Crash(namespace, pod, container string) {
	c.t.Helper()
	c.must(c.inner.Crash(context.Background(), testcluster.Container{Namespace: namespace, Pod: pod, Name: container}))
}

// KillForMemory is Crash with the reason OOMKilled, and the code 137.
func (c *Cluster) KillForMemory(namespace, pod, container string) {
	c.t.Helper()
	c.must(c.inner.KillForMemory(context.Background(), testcluster.Container{Namespace: namespace, Pod: pod, Name: container}))
}

// SetReady turns a running container's readiness off or on, until it restarts. An empty container means the pod's first.
func (c *Cluster) SetReady(namespace, pod, container string, ready bool) {
	c.t.Helper()
	c.must(c.inner.SetReady(context.Background(), testcluster.Container{Namespace: namespace, Pod: pod, Name: container}, ready))
}
