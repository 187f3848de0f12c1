package disruption

import (
	"context"
	"fmt"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Eviction returns the subresource pods/eviction. It deletes the pod, or refuses with 429
// if a budget forbids that. The budget is worked out from the pods inside the
// deletion's transaction, so no number of concurrent evictions can overspend it.
func Eviction() registry.ActingSubresource {
	return registry.ActingSubresource{
		Resource:    kinds.Pods.Resource(),
		Subresource: "eviction",
		Kind:        policyv1.SchemeGroupVersion.WithKind("Eviction"),
		New:         func() kinds.Object { return &policyv1.Eviction{} },
		Run:         evict,
	}
}

func evict(ctx context.Context, reg *registry.Registry, req registry.Request) (kinds.Object, error) {
	options := ptr.Deref(req.Object.(*policyv1.Eviction).DeleteOptions, metav1.DeleteOptions{})
	if errs := validation.ValidateDeleteOptions(&options); len(errs) > 0 {
		return nil, apierrors.NewInvalid(metav1.SchemeGroupVersion.WithKind("DeleteOptions").GroupKind(), "", errs)
	}
	if p := options.Preconditions; p != nil && ptr.Deref(p.ResourceVersion, "") == "" {
		p.ResourceVersion = nil // in an eviction, an empty one means any
	}
	_, err := reg.Do(ctx, registry.Request{
		Verb: registry.Delete, Kind: req.Kind, Namespace: req.Namespace, Name: req.Name, User: req.User, Warn: req.Warn,
		DeleteOptions: options, DryRun: req.DryRun || len(options.DryRun) > 0,
		Verbatim: true, // it has been admitted, as an eviction
		Require: func(now store.Reader) error {
			state := controller.State{Snapshot: now.(*store.Tx).Snapshot, Catalog: reg.Catalog}
			return permit(state, kinds.Pods.Get(now, req.Namespace, req.Name))
		},
		// The pod is marked before it is deleted, or its Job could see it fail and not know why.
		Edit: func(pod kinds.Object) (kinds.Object, error) {
			mark, _ := workload.Disrupt(pod.(*corev1.Pod), "EvictionByEvictionAPI", "Eviction API: evicting", reg.Clock.Now())
			objects.PodCondition(mark.Object.(*corev1.Pod), corev1.DisruptionTarget).ObservedGeneration = 0 // an eviction observes no spec
			return mark.Object, nil
		},
	})
	return nil, err
}

// permit refuses an eviction that the pod's budget has no room for.
func permit(s controller.State, pod *corev1.Pod) error {
	budgets := Covering(s, pod)
	if len(budgets) == 0 || !workload.Active(pod) || pod.Status.Phase == corev1.PodPending {
		return nil
	}
	if len(budgets) > 1 {
		return apistatus.Errorf(http.StatusInternalServerError, "",
			"This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.")
	}
	budget := budgets[0]
	status, err := assess(s, budget)
	met := status.DesiredHealthy > 0 && status.CurrentHealthy >= status.DesiredHealthy
	unhealthyMayGo := met || ptr.Deref(budget.Spec.UnhealthyPodEvictionPolicy, "") == policyv1.AlwaysAllow
	if status.DisruptionsAllowed > 0 || !healthy(pod) && unhealthyMayGo {
		return nil
	}
	why := fmt.Sprintf("The disruption budget %s needs %d healthy pods and has %d currently",
		budget.Name, status.DesiredHealthy, status.CurrentHealthy)
	if err != nil {
		why = fmt.Sprintf("The disruption budget %s does not allow evicting pods currently because it failed sync: %v", budget.Name, err)
	}
	refusal := apierrors.NewTooManyRequests("Cannot evict pod as it would violate the pod's disruption budget.", 0)
	refusal.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: why}}
	return refusal
}
