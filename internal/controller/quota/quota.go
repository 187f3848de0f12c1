// Package quota frees the quota of pods whose grace period has run out. Every
// other change in usage comes with a write, and is charged in that write's transaction.
package quota

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	ledger "github.com/wherry-k8s/wherry/internal/admission/quota"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// New returns the controller.
func New() controller.Controller {
	return controller.Controller{
		Name: "resourcequota",
		Watches: []controller.Watch{
			controller.On(kinds.ResourceQuotas, func(w controller.Waker, old, q *corev1.ResourceQuota) {
				if q != nil && (old == nil || !ledger.Equal(old.Spec.Hard, q.Spec.Hard)) {
					w.Add(kinds.ResourceQuotas.KeyOf(q))
				}
			}),
			controller.On(kinds.Pods, func(w controller.Waker, _, pod *corev1.Pod) {
				if pod == nil || pod.DeletionTimestamp == nil {
					return
				}
				for q := range kinds.ResourceQuotas.List(w, pod.Namespace) {
					w.AddAt(kinds.ResourceQuotas.KeyOf(q), pod.DeletionTimestamp.Time)
				}
			}),
		},
		Plan: Plan,
	}
}

// Plan counts a quota's usage afresh, and waits for the next grace period to end.
func Plan(state controller.State, key store.Key) (actions []controller.Action) {
	q := kinds.ResourceQuotas.Get(state, key.Namespace, key.Name)
	if q == nil {
		return nil
	}
	if used := ledger.Count(state, q, state.Now); !ledger.Equal(used, q.Status.Used) {
		actions = append(actions, controller.UpdateStatus(q, func(q *corev1.ResourceQuota) { q.Status.Used = used }))
	}
	var next time.Time
	for pod := range kinds.Pods.List(state, q.Namespace) {
		if end := pod.DeletionTimestamp; end != nil && end.After(state.Now) && (next.IsZero() || end.Time.Before(next)) {
			next = end.Time
		}
	}
	if !next.IsZero() {
		actions = append(actions, controller.WakeAt(next))
	}
	return actions
}
