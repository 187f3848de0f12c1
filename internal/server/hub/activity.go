package hub

import (
	"context"
	"sync"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Activity asks each real node what it has done since the last call. It leaves out those that do not answer soon.
func (h *Hub) Activity(ctx context.Context, withPorts bool) (all []*nodeapi.Activity) {
	ctx, cancel := context.WithTimeout(ctx, trafficTimeout)
	defer cancel()
	path := nodeapi.ActivityPath
	if withPorts {
		path += "?" + nodeapi.WithPorts
	}
	var mu sync.Mutex
	add := func(activity *nodeapi.Activity) {
		mu.Lock()
		defer mu.Unlock()
		if activity != nil {
			all = append(all, activity)
		}
	}
	var asking sync.WaitGroup
	for node := range kinds.Nodes.List(h.store.Durable(), "") {
		if !joined(node) || !h.isLinked(node.Name) {
			continue
		}
		asking.Go(func() {
			var activity nodeapi.Activity
			if err := h.fetch(ctx, node.Name, path, &activity); err != nil {
				h.cfg.Log.Debug("cannot get a node's activity", "node", node.Name, "error", err)
			} else if activity.Node == node.Name { // A node is believed only about itself.
				add(&activity)
			}
		})
	}
	if agent := h.Local(); agent != nil {
		add(agent.Activity(ctx, withPorts))
	}
	asking.Wait()
	return all
}
