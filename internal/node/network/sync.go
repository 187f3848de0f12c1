//go:build linux

package network

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

// edit runs change under the lock, and commits what it did to the tables. What
// the kernel refuses stays wanted, and is tried again.
func (n *Network) edit(change func()) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	policyErr := n.policies.commit() // first, so that no Service leads to a pod that should be closed
	var err error
	if !n.routed {
		err = n.syncPeers(slices.Collect(kinds.Nodes.List(n.state, "")))
	}
	err = errors.Join(err, n.table.commit())
	n.health.set("the Service rules", err)
	n.health.set("the NetworkPolicy rules", policyErr)
	err = errors.Join(err, policyErr)
	if err != nil {
		select {
		case n.failed <- struct{}{}:
		default:
		}
	}
	close(n.updated)
	n.updated = make(chan struct{})
	return err
}

// load writes the rules for the whole of a state.
func (n *Network) load(state *store.Snapshot) error {
	return n.edit(func() {
		n.state = state
		n.readShare()
		n.reservePorts()
		n.setKubelets()
		for svc := range kinds.Services.List(state, "") {
			n.setService(svc.Namespace, svc.Name)
		}
		for pod := range kinds.Pods.Find(state, kinds.OnNode(n.cfg.Node)) {
			if addr, ok := n.pods[pod.UID]; ok {
				n.table.set(podKey(pod.UID), n.cfg.hostPortRules(pod, addr))
			}
		}
	})
}

// SetAPI replaces Config.API, for new connections.
func (n *Network) SetAPI(api netip.AddrPort) {
	err := n.edit(func() {
		n.cfg.setAPI(api)
		n.setKubelets()
		n.setService(metav1.NamespaceDefault, lookup.APIService)
	})
	if err != nil {
		n.cfg.Log.Error("cannot lead the kubernetes Service to another server", "error", err)
	}
}

func (n *Network) setService(namespace, name string) {
	var rules ruleset
	if svc := kinds.Services.Get(n.state, namespace, name); svc != nil {
		rules = n.cfg.serviceRules(svc, lookup.EndpointSlices(n.state, namespace, name))
	}
	n.table.set("service/"+namespace+"/"+name, rules)
	if namespace == metav1.NamespaceDefault && name == lookup.APIService {
		n.reservePorts()
	}
}

// followed returns the resources that the rules are made from.
func followed() []string {
	return []string{kinds.Services.Resource(), kinds.EndpointSlices.Resource(), kinds.Nodes.Resource()}
}

// follow rewrites the rules of the Services that each change concerns.
func (n *Network) follow(ctx context.Context) {
	resources := followed()
	first := true
	n.cfg.Store.Follow(ctx, func(state *store.Snapshot, changes []*store.Change) {
		err := n.edit(func() {
			if first { // Open has written most of it, and some of that may be gone.
				first, changes = false, nil
				for _, resource := range resources {
					changes = append(changes, store.Diff(n.state, state, resource)...)
				}
			}
			n.state = state
			n.apply(changes)
		})
		if err != nil {
			n.cfg.Log.Error("cannot update the network", "error", err)
		}
	}, resources...)
}

func (n *Network) apply(changes []*store.Change) {
	services := map[types.NamespacedName]bool{}
	for _, c := range changes {
		for _, obj := range []store.Object{c.Old, c.New} {
			switch obj := obj.(type) {
			case *corev1.Service:
				services[types.NamespacedName{Namespace: obj.Namespace, Name: obj.Name}] = true
			case *discoveryv1.EndpointSlice:
				services[types.NamespacedName{Namespace: obj.Namespace, Name: obj.Labels[discoveryv1.LabelServiceName]}] = true
			}
		}
		if c.Key.Resource == kinds.Nodes.Resource() && n.cfg.peerOf(c.Old) != n.cfg.peerOf(c.New) {
			n.routed = false
		}
	}
	if slices.ContainsFunc(changes, kubeletMoved) {
		n.setKubelets()
	}
	for svc := range services {
		n.setService(svc.Namespace, svc.Name)
	}
}

// retry repeats an update that failed, until it succeeds.
func (n *Network) retry(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-n.failed:
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
			_ = n.edit(func() {}) // the first failure was reported, and this one comes back here
		}
	}
}
