package server

import (
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds/networking"
	"github.com/wherry-k8s/wherry/internal/store"
)

const serviceCIDRs store.Table[*networkingv1.ServiceCIDR] = "servicecidrs.networking.k8s.io"

// serviceCIDR returns the object that tells clients the range of cluster IPs.
func (p *Plane) serviceCIDR() *networkingv1.ServiceCIDR {
	return &networkingv1.ServiceCIDR{
		ObjectMeta: metav1.ObjectMeta{Name: networking.DefaultServiceCIDR},
		Spec:       networkingv1.ServiceCIDRSpec{CIDRs: []string{p.ranges.CIDR.String()}},
	}
}

// keepServiceCIDR keeps that object there, true and ready. Its spec cannot be changed, so a wrong one is replaced.
func keepServiceCIDR(wanted *networkingv1.ServiceCIDR) controller.Controller {
	return controller.Controller{
		Name: "service-cidr", Required: true, User: user.APIServerUser, Manager: manager,
		Watches: []controller.Watch{controller.Self(serviceCIDRs)},
		Plan: func(state controller.State, key store.Key) []controller.Action {
			switch stored := serviceCIDRs.Get(state, "", key.Name); {
			case key.Name != wanted.Name:
				return nil
			case stored == nil:
				return []controller.Action{controller.Create(wanted.DeepCopy())}
			case stored.DeletionTimestamp != nil:
				return nil
			case !slices.Equal(stored.Spec.CIDRs, wanted.Spec.CIDRs):
				return []controller.Action{controller.Delete(stored)}
			case meta.IsStatusConditionTrue(stored.Status.Conditions, networkingv1.ServiceCIDRConditionReady):
				return nil
			default:
				return []controller.Action{controller.UpdateStatus(stored, func(c *networkingv1.ServiceCIDR) {
					c.Status.Conditions = []metav1.Condition{{
						Type: networkingv1.ServiceCIDRConditionReady, Status: metav1.ConditionTrue, Reason: "Ready",
						Message: "Cluster IPs are assigned from this range", LastTransitionTime: metav1.NewTime(state.Now).Rfc3339Copy(),
					}}
				})}
			}
		},
	}
}
