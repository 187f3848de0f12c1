package testcluster

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/controller/nodes"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/agent"
	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

func (c *Cluster) agent() *agent.Agent { return c.Hub.Local().(*agent.Agent) }

// AddNode returns the name of a new node, once the cluster has settled.
func (c *Cluster) AddNode(ctx context.Context) (string, error) {
	c.nodesMu.Lock()
	defer c.nodesMu.Unlock()
	var node *corev1.Node
	for node == nil || kinds.Nodes.Get(c.Store.Durable(), "", node.Name) != nil { // The test may have registered that name itself.
		c.nodes++
		node = simulated.Numbered(c.nodes)
	}
	c.runtime.AddNode(node)
	c.agent().AddNode(node)
	if err := c.Hub.RegisterLocal(ctx, node); err != nil {
		return "", err
	}
	return node.Name, c.Settle(ctx)
}

func (c *Cluster) checkNode(name string, down bool) error {
	switch {
	case !c.agent().Serves(name):
		return fmt.Errorf("there is no simulated node %q: they are named node-1 and so on", name)
	case c.agent().IsDown(name) && !down:
		return fmt.Errorf("%s is stopped", name)
	case !c.agent().IsDown(name) && down:
		return fmt.Errorf("%s is running already", name)
	}
	return nil
}

// StopNode cuts a node's power, and moves the clock on until the cluster has noticed.
func (c *Cluster) StopNode(ctx context.Context, name string) error {
	c.nodesMu.Lock()
	defer c.nodesMu.Unlock()
	if err := c.checkNode(name, false); err != nil {
		return err
	}
	c.agent().SetDown(name, true)
	if err := c.Settle(ctx); err != nil { // so that no round is in progress
		return err
	}
	c.runtime.PowerOff(name)
	c.Runner.MarkLocal(name, false)
	if err := c.Runner.Signal(name, nodeapi.Signal{Name: nodeapi.Heartbeat}); err != nil {
		return err
	}
	return c.Advance(ctx, nodes.Grace)
}

// StartNode boots a node that was stopped, and registers it again if its Node was deleted.
func (c *Cluster) StartNode(ctx context.Context, name string) error {
	c.nodesMu.Lock()
	defer c.nodesMu.Unlock()
	if err := c.checkNode(name, true); err != nil {
		return err
	}
	number, _ := strconv.Atoi(strings.TrimPrefix(name, "node-")) // The agent has no other names.
	if err := c.Hub.RegisterLocal(ctx, simulated.Numbered(number)); err != nil {
		return err
	}
	c.agent().SetDown(name, false)
	return c.Settle(ctx)
}

// A Container names one. With no Name it is its pod's first.
type Container struct{ Namespace, Pod, Name string }

// Crash ends a running container with the code 1.
func (c *Cluster) Crash(ctx context.Context, of Container) error {
	return c.befall(ctx, of, c.runtime.Crash)
}

// KillForMemory ends a running container as OOMKilled.
func (c *Cluster) KillForMemory(ctx context.Context, of Container) error {
	return c.befall(ctx, of, c.runtime.KillForMemory)
}

// SetReady has a running container pass or fail its readiness, until it is restarted.
func (c *Cluster) SetReady(ctx context.Context, of Container, ready bool) error {
	return c.befall(ctx, of, func(pod types.UID, container string) error { return c.runtime.SetReady(pod, container, ready) })
}

// befall has something happen to a container, with the cluster settled before and after.
func (c *Cluster) befall(ctx context.Context, of Container, mishap func(pod types.UID, container string) error) error {
	if err := c.Settle(ctx); err != nil {
		return err
	}
	pod := kinds.Pods.Get(c.Store.Durable(), of.Namespace, of.Pod)
	if pod == nil {
		return fmt.Errorf("the namespace %q has no pod %q", of.Namespace, of.Pod)
	}
	named := func(container corev1.Container) bool { return container.Name == of.Name }
	if of.Name == "" {
		of.Name = pod.Spec.Containers[0].Name
	} else if !slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), named) {
		return fmt.Errorf("pod %s has no container %q", pod.Name, of.Name)
	}
	if err := mishap(pod.UID, of.Name); err != nil {
		return fmt.Errorf("pod %s: %w", pod.Name, err)
	}
	return c.Settle(ctx)
}
