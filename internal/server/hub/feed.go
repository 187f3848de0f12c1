package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/gateway"
	"github.com/wherry-k8s/wherry/internal/store"
)

// sendTimeout is how long a node may leave a message unread.
const sendTimeout = 30 * time.Second

// A feed keeps one node's copy of the cluster up to date. One stream carries
// every kind, so a node never has a pod without the Secret that existed before it.
type feed struct {
	id      nodeauth.Identity
	catalog *kinds.Catalog
	out     http.ResponseWriter
	watcher *store.Watcher
	uses    nodeapi.Keys // as of the last state sent
	// passwords has what is sent of those Secrets, unless uses gives the node the whole.
	passwords map[store.Key]*corev1.Secret
	// share has the records of the node's share of the NetworkPolicies.
	share  map[store.Key]*corev1.ConfigMap
	runner *controller.Runner
	demand nodeapi.Demand // the last that was sent
}

// serveFeed returns nil however the feed ends: the agent asks for another, and
// hears then what is wrong.
func (h *Hub) serveFeed(c *api.Call, id nodeauth.Identity) error {
	state := h.store.Durable()
	f := &feed{id: id, catalog: h.cfg.Registry.Catalog, out: c.Writer, runner: h.cfg.Runner}
	sources := slices.Concat(nodeapi.Shared(), nodeapi.Private(), []string{kinds.NetworkPolicies.Resource()})
	f.watcher = h.store.Watch(state.Revision(), sources...)
	defer f.watcher.Close()
	ctx, l, disconnect := h.connect(c.Context(), id.Name)
	defer disconnect()

	c.Writer.Header().Set("Content-Type", "application/jsonl")
	err := f.send(nodeapi.Message{ServiceRange: h.cfg.ServiceRange, TrustedProxies: h.cfg.TrustedProxies})
	if err == nil {
		err = f.sendAll(state)
	}
	if err == nil {
		err = f.follow(ctx, l.calls)
	}
	h.cfg.Log.Debug("a node's feed ended", "node", id.Name, "error", err)
	return nil
}

func (f *feed) sendAll(state *store.Snapshot) error {
	if err := f.id.Revoked(state); err != nil {
		return err
	}
	f.uses = nodeapi.Uses(state, f.id.Name)
	keys := maps.Clone(f.uses)
	f.updatePasswords(state, keys)
	f.updateShare(state, keys)
	for _, resource := range nodeapi.Shared() {
		for obj := range state.List(resource, "") {
			keys[store.Key{Resource: resource, Namespace: obj.GetNamespace(), Name: obj.GetName()}] = true
		}
	}
	if err := f.sendObjects(state, keys); err != nil {
		return err
	}
	return f.send(nodeapi.Message{Complete: true})
}

func (f *feed) follow(ctx context.Context, calls <-chan *nodeapi.Call) error {
	pulse := time.NewTicker(nodeapi.Pulse)
	defer pulse.Stop()
	demanded, err := f.sendDemand()
	for err == nil {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-pulse.C:
			err = f.send(nodeapi.Message{})
		case <-f.watcher.Ready():
			err = f.sendChanges()
		case <-demanded:
			demanded, err = f.sendDemand()
		case call := <-calls:
			if err = f.sendChanges(); err == nil {
				err = f.send(nodeapi.Message{Call: call})
			}
		}
	}
	return err
}

// sendDemand tells the node what to measure, if that is news. The channel is closed when there may be more.
func (f *feed) sendDemand() (<-chan struct{}, error) {
	demand, changed := f.runner.Demand(f.id.Name)
	if reflect.DeepEqual(demand, f.demand) {
		return changed, nil
	}
	f.demand = demand
	return changed, f.send(nodeapi.Message{Demand: &demand})
}

func (f *feed) sendChanges() error {
	state, changes, err := f.watcher.Poll()
	if err != nil {
		return err
	}
	if err := f.id.Revoked(state); err != nil {
		return err
	}
	keys, shared := nodeapi.Keys{}, nodeapi.Shared()
	if slices.ContainsFunc(changes, f.mayChangeUses) {
		before := f.uses
		f.uses = nodeapi.Uses(state, f.id.Name)
		for _, key := range differing(before, f.uses) {
			keys[key] = f.uses[key]
		}
	}
	if slices.ContainsFunc(changes, f.mayChangePasswords) {
		f.updatePasswords(state, keys)
	}
	if slices.ContainsFunc(changes, policy.Matters) {
		f.updateShare(state, keys)
	}
	for _, c := range changes {
		if f.uses[c.Key] || slices.Contains(shared, c.Key.Resource) {
			keys[c.Key] = true
		}
	}
	return f.sendObjects(state, keys)
}

func (f *feed) mayChangeUses(c *store.Change) bool {
	switch c.Key.Resource {
	case kinds.Pods.Resource():
		return c.Object().(*corev1.Pod).Spec.NodeName == f.id.Name
	case kinds.PersistentVolumeClaims.Resource():
		return f.uses[c.Key]
	case kinds.ConfigMaps.Resource():
		return objects.IsOrderRecord(c.Key.Namespace, c.Key.Name)
	case kinds.Secrets.Resource():
		return f.uses[c.Key] || c.Object().(*corev1.Secret).Data[corev1.TLSPrivateKeyKey] != nil
	case kinds.PersistentVolumes.Resource(), kinds.Ingresses.Resource(), kinds.IngressClasses.Resource():
		return true
	case kinds.Namespaces.Resource(): // Its labels may admit a ListenerSet.
		return true
	case gateway.HTTPRoutes, gateway.GRPCRoutes:
		return false
	}
	return slices.Contains(gateway.Resources(), c.Key.Resource)
}

func (f *feed) mayChangePasswords(c *store.Change) bool {
	_, named := f.passwords[c.Key]
	return named || c.Key.Resource == kinds.Ingresses.Resource() || c.Key.Resource == kinds.IngressClasses.Resource()
}

// updatePasswords adds those that have changed to keys.
func (f *feed) updatePasswords(state *store.Snapshot, keys nodeapi.Keys) {
	before := f.passwords
	f.passwords = nodeapi.Passwords(state)
	for _, key := range differing(before, f.passwords) {
		keys[key] = f.uses[key]
	}
}

// updateShare adds the records that have changed to keys.
func (f *feed) updateShare(state *store.Snapshot, keys nodeapi.Keys) {
	before := f.share
	f.share = policy.Compile(state, f.id.Name).Records()
	for _, key := range differing(before, f.share) {
		keys[key] = f.share[key] != nil
	}
}

// differing returns the keys whose values have come, gone or changed. The last are listed twice.
func differing[V any](before, after map[store.Key]V) (keys []store.Key) {
	for _, either := range []map[store.Key]V{before, after} {
		for key := range either {
			if !reflect.DeepEqual(before[key], after[key]) {
				keys = append(keys, key)
			}
		}
	}
	return keys
}

// visible returns what the node is to have under a key, or nil.
func (f *feed) visible(state *store.Snapshot, key store.Key, whole bool) store.Object {
	switch {
	case f.share[key] != nil:
		return f.share[key]
	case whole:
		return state.Get(key)
	case f.passwords[key] != nil:
		return f.passwords[key]
	}
	return nil
}

// sendObjects sends the objects whose keys are true, and the removal of the others, or of all but their passwords' hashes.
func (f *feed) sendObjects(state *store.Snapshot, keys nodeapi.Keys) error {
	// The node acts on each message as it comes, so a pod follows what it uses, and its policies.
	turn := func(key store.Key) int {
		switch {
		case !keys[key] && f.passwords[key] == nil:
			return 2
		case key.Resource == kinds.Pods.Resource():
			return 1
		}
		return 0
	}
	var m nodeapi.Message
	var size int
	for _, key := range slices.SortedFunc(maps.Keys(keys), func(a, b store.Key) int { return cmp.Or(turn(a)-turn(b), a.Compare(b)) }) {
		change := nodeapi.Change{Key: key.String()}
		if obj := f.visible(state, key, keys[key]); obj != nil {
			obj = kinds.Shallow(obj)
			obj.SetManagedFields(nil)
			var err error
			if change.Value, err = f.catalog.Encode(key, obj); err != nil {
				return err
			}
		}
		// Half the limit leaves room for the node's own, perhaps longer, versions.
		if len(m.Changes) == store.MaxTxObjects || size > 0 && size+len(change.Value) > store.MaxTxBytes/2 {
			if err := f.send(m); err != nil {
				return err
			}
			m, size = nodeapi.Message{}, 0
		}
		m.Changes, size = append(m.Changes, change), size+len(change.Value)
	}
	if m.Changes == nil {
		return nil
	}
	return f.send(m)
}

func (f *feed) send(m nodeapi.Message) error {
	control := http.NewResponseController(f.out)
	_ = control.SetWriteDeadline(time.Now().Add(sendTimeout)) // fails only if the write will
	if err := json.NewEncoder(f.out).Encode(m); err != nil {
		return err
	}
	return control.Flush()
}
