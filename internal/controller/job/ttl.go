package job

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// NewTTL returns the controller that deletes finished Jobs when their time is up.
func NewTTL() controller.Controller {
	return controller.Controller{Name: "ttl-after-finished", Watches: []controller.Watch{controller.Self(kinds.Jobs)}, Plan: PlanTTL}
}

// PlanTTL deletes a Job that has been finished for its ttlSecondsAfterFinished.
func PlanTTL(s controller.State, key store.Key) []controller.Action {
	job := kinds.Jobs.Get(s, key.Namespace, key.Name)
	if job == nil || job.DeletionTimestamp != nil || job.Spec.TTLSecondsAfterFinished == nil || Finished(job) == nil {
		return nil
	}
	if due := Finished(job).LastTransitionTime.Add(workload.Seconds(*job.Spec.TTLSecondsAfterFinished)); s.Now.Before(due) {
		return []controller.Action{controller.WakeAt(due)}
	}
	w := controller.Delete(job)
	w.Options.PropagationPolicy = new(metav1.DeletePropagationForeground)
	return []controller.Action{w}
}
