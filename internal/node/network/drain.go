//go:build linux

package network

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	defaultDrainTimeout = 5 * time.Second
	// drainInterval separates looks at a draining pod's sockets, whose closing
	// raises no event.
	drainInterval = 10 * time.Millisecond
)

// Drain returns when the pod may be told to stop: no node sends it new traffic,
// and the requests and connections that it has are over. It gives up after the
// pod's drain timeout or half its grace period, whichever is less.
//
// The path is the one given to Attach, or empty for a pod on the host's network.
func (n *Network) Drain(ctx context.Context, pod *corev1.Pod, namespace string) {
	timeout, err := drainTimeout(pod)
	if err != nil {
		n.cfg.Log.Warn("ignoring "+names.DrainTimeout, "namespace", pod.Namespace, "pod", pod.Name, "error", err)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	var peers sync.WaitGroup
	if n.cfg.Peers != nil {
		peers.Go(func() { n.cfg.Peers(ctx, pod) })
	}
	n.Release(ctx, pod)
	peers.Wait()
	if err := awaitConnections(ctx, pod, namespace); err != nil && ctx.Err() == nil {
		n.cfg.Log.Warn("cannot wait for a pod's connections", "namespace", pod.Namespace, "pod", pod.Name, "error", err)
	}
}

// drainTimeout returns the default's bound with the error of a bad annotation.
func drainTimeout(pod *corev1.Pod) (timeout time.Duration, err error) {
	timeout = defaultDrainTimeout
	if text, ok := pod.Annotations[names.DrainTimeout]; ok {
		var d time.Duration
		if d, err = time.ParseDuration(text); err == nil {
			timeout = d
		}
	}
	grace := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	grace = min(ptr.Deref(pod.DeletionGracePeriodSeconds, grace), 1<<31)
	return max(0, min(timeout, time.Duration(grace)*time.Second/2)), err
}

// Release is this node's part in draining a pod of any node. It returns once
// the Service rules and the ingress have seen that the pod is terminating, its
// UDP flows are forgotten, and the ingress has no request with it; or when ctx ends.
//
// It waits for the EndpointSlices rather than withdrawing the pod itself,
// because the write that retires a pod also lists the pods that replace it.
//
// A pod that is not terminating is about to start. Then the node only brings its NetworkPolicies
// up to date, so that they do not take the pod for the last one that had its address.
func (n *Network) Release(ctx context.Context, pod *corev1.Pod) {
	if pod.DeletionTimestamp == nil {
		_ = n.edit(n.readShare) // The node reports a failure as its own.
	}
	for pod.DeletionTimestamp != nil {
		n.mu.Lock()
		state, committed, updated := n.state, !n.table.stale, n.updated
		n.mu.Unlock()
		// The rules may be so far behind that they have yet to gain the pod.
		if committed && !offers(state, pod) && !offers(n.cfg.Store.Durable(), pod) {
			break
		}
		select {
		case <-ctx.Done():
			return
		case <-updated:
		}
	}
	if addr, ok := parseIPv4(pod.Status.PodIP); ok {
		n.edge.Drain(ctx, addr)
	}
}

// offers reports whether some Service has the pod as an endpoint in good standing.
func offers(state *store.Snapshot, pod *corev1.Pod) bool {
	for set := range kinds.EndpointSlices.List(state, pod.Namespace) {
		if slices.ContainsFunc(set.Endpoints, func(e discoveryv1.Endpoint) bool {
			isPod := e.TargetRef != nil && e.TargetRef.UID == pod.UID
			return isPod && objects.EndpointReady(&e) && !ptr.Deref(e.Conditions.Terminating, false)
		}) {
			return true
		}
	}
	return false
}

// awaitConnections waits until nobody is connected to a port that the pod
// listens on. It takes two quiet looks in a row, since a connection that the
// old rules sent here may still be on its way at the first.
func awaitConnections(ctx context.Context, pod *corev1.Pod, namespace string) error {
	s, err := openSockets(namespace)
	if err != nil {
		return err
	}
	defer func() { _ = s.conn.Close() }()

	served := map[uint16]bool{}
	if namespace == "" { // the machine's sockets are the pod's only where it says so
		for _, p := range containerPorts(pod) {
			served[uint16(p.ContainerPort)] = true
		}
	} else if served, err = s.ports(listening); err != nil {
		return err
	}
	for quiet := 0; len(served) > 0; {
		connected, err := s.ports(unfinished)
		if err != nil {
			return err
		}
		quiet++
		for port := range connected {
			if served[port] {
				quiet = 0
			}
		}
		if quiet == 2 {
			break
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(drainInterval):
		}
	}
	return nil
}
