package agent

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

func (a *Agent) boundPods(state *store.Snapshot) []*corev1.Pod {
	var pods []*corev1.Pod
	for pod := range kinds.Pods.List(state, "") {
		if a.Serves(pod.Spec.NodeName) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// list marks everything dirty, and watches from there. pods are the state's boundPods.
func (a *Agent) list(state *store.Snapshot, pods []*corev1.Pod) {
	a.watcher = a.store.Watch(state.Revision(), kinds.Pods.Resource(), kinds.ConfigMaps.Resource(), kinds.Secrets.Resource(),
		kinds.PersistentVolumeClaims.Resource(), kinds.PersistentVolumes.Resource(), kinds.PushedImages.Resource())
	for _, pod := range pods {
		a.track(pod.UID, pod)
	}
	for volume := range kinds.PersistentVolumes.List(state, "") {
		a.dirtyVolumes.Add(volume.Name)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, p := range a.pods {
		p.sourcesChanged.Store(true)
		a.dirtyPods.Add(p)
	}
}

func (a *Agent) follow(ctx context.Context) {
	defer func() { a.watcher.Close() }()
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.watcher.Ready():
		}
		a.following.Lock()
		_, changes, err := a.watcher.Poll()
		if errors.Is(err, store.ErrExpired) {
			a.watcher.Close()
			state := a.store.Durable()
			a.list(state, a.boundPods(state))
		}
		for _, c := range changes {
			a.notice(c)
		}
		a.following.Unlock()
		if errors.Is(err, store.ErrClosed) {
			return
		}
	}
}

func (a *Agent) notice(c *store.Change) {
	switch obj := c.Object().(type) {
	case *corev1.Pod:
		// A joined node may see one pod give way to another of its name in a single change.
		if c.Old != nil && (c.New == nil || c.Old.GetUID() != obj.UID) {
			a.wake(c.Old.GetUID())
		}
		if c.New != nil && a.Serves(obj.Spec.NodeName) {
			a.dirtyPods.Add(a.track(obj.UID, obj))
		}
		return
	case *corev1.PersistentVolume:
		a.dirtyVolumes.Add(obj.Name)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for p := range a.dependents[c.Key] {
		p.sourcesChanged.Store(true)
		a.dirtyPods.Add(p)
	}
}

// track returns the state of a pod, which is nil if only the runtime knows it.
func (a *Agent) track(uid types.UID, pod *corev1.Pod) *podState {
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.pods[uid]
	if p == nil {
		p = &podState{uid: uid, pod: pod}
		a.pods[uid] = p
	}
	return p
}

func (a *Agent) wake(uid types.UID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if p := a.pods[uid]; p != nil {
		a.dirtyPods.Add(p)
	}
}

// depend has p woken whenever the object at key changes.
func (a *Agent) depend(p *podState, key store.Key) (added bool) {
	if slices.Contains(p.sources, key) {
		return false
	}
	p.sources = append(p.sources, key)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.dependents[key] == nil {
		a.dependents[key] = map[*podState]struct{}{}
	}
	a.dependents[key][p] = struct{}{}
	return true
}

func (a *Agent) forget(p *podState) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.pods[p.uid] == p {
		delete(a.pods, p.uid)
	}
	for _, key := range p.sources {
		delete(a.dependents[key], p)
		if len(a.dependents[key]) == 0 {
			delete(a.dependents, key)
		}
	}
	p.sources = nil
}
