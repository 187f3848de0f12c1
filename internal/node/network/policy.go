//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/store"
)

// peersTimeout is how long a new pod waits for other nodes to forget who had its address. One that is dead counts as Ready for a while.
const peersTimeout = 2 * time.Second

// readShare brings the policy table's wanted state up to the store's. The caller holds n.mu.
func (n *Network) readShare() {
	share, err := policy.Read(n.cfg.Store.Durable(), n.cfg.Node)
	switch {
	case err == nil:
		n.share = share
	case n.share == nil:
		n.share = &policy.Share{} // It knows no pod, and so cuts off all. Otherwise the last one stands.
	}
	n.health.set("the NetworkPolicies", err)
	n.policies.want(n.cfg.policyRules(n.share, n.pods))
}

// followPolicies keeps the policy table in step with the store.
func (n *Network) followPolicies(ctx context.Context) {
	for {
		state := n.cfg.Store.Durable()
		w := n.cfg.Store.Watch(state.Revision(), policy.Sources(state)...)
		if err := n.edit(n.readShare); err != nil {
			n.cfg.Log.Error("cannot enforce the NetworkPolicies", "error", err)
		}
		err := awaitChange(ctx, w, policy.Matters)
		w.Close()
		if err != nil && !errors.Is(err, store.ErrExpired) {
			return
		}
	}
}

func awaitChange(ctx context.Context, w *store.Watcher, matters func(*store.Change) bool) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.Ready():
		}
		if _, changes, err := w.Poll(); err != nil || slices.ContainsFunc(changes, matters) {
			return err
		}
	}
}

// isolate puts a pod's rules in force before it has a link, and takes from its address whatever an earlier pod was allowed.
// A joined node has a pod's Share no later than the pod.
func (n *Network) isolate(pod *corev1.Pod, addr netip.Addr) error {
	var anyPolicy, filtering bool
	err := n.edit(func() {
		n.readShare()
		anyPolicy, filtering = n.share != nil, n.policies.wanted.filters()
	})
	if err != nil || !anyPolicy || pod.Status.PodIP == addr.String() {
		return err
	}
	if n.cfg.Peers != nil {
		ctx, cancel := context.WithTimeout(context.Background(), peersTimeout)
		defer cancel()
		n.cfg.Peers(ctx, pod)
	}
	if !filtering {
		return nil
	}
	// The rules pass every reply, so the earlier pod's flows must go.
	if err := forgetFlows(flowsOf(addr)); err != nil {
		return fmt.Errorf("forget the flows of %s: %w", addr, err)
	}
	return nil
}

// flowsOf matches the flows that a pod began or answered.
type flowsOf netip.Addr

func (f flowsOf) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	return toAddr(flow.Forward.SrcIP) == netip.Addr(f) || toAddr(flow.Reverse.SrcIP) == netip.Addr(f)
}
