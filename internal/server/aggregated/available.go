package aggregated

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/apiregistration"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	checkTask = "check"
	// A server that passes is checked again after checkInterval. One that fails is after
	// firstRetry, which doubles with each failure up to 8 s.
	checkInterval, firstRetry, maxDoublings = 30 * time.Second, 250 * time.Millisecond, 5
	// tolerated is how many checks in a row an available server may fail, since each tries one endpoint.
	tolerated = 2
)

// Controller returns the controller that keeps each APIService's Available condition.
func (s *Servers) Controller() controller.Controller {
	wake := func(w controller.Waker, namespace, name string) {
		for service := range kinds.APIServices.List(w, "") {
			if ref := service.Spec.Service; ref != nil && ref.Namespace == namespace && ref.Name == name {
				w.Add(kinds.APIServices.KeyOf(service))
			}
		}
	}
	return controller.Controller{
		Name: "apiservice", Required: true, User: user.APIServerUser, Manager: "kube-apiserver",
		Watches: []controller.Watch{
			controller.Self(kinds.APIServices),
			controller.OnEither(kinds.Services, func(w controller.Waker, svc *corev1.Service) { wake(w, svc.Namespace, svc.Name) }),
			controller.OnEither(kinds.EndpointSlices, func(w controller.Waker, set *discoveryv1.EndpointSlice) {
				wake(w, set.Namespace, set.Labels[discoveryv1.LabelServiceName])
			}),
		},
		Plan: s.plan,
	}
}

// serverCheck is the work of asking a server what it offers. Its outcome is a checked.
type serverCheck struct {
	servers *Servers
	service *apiService
	// failures is how many checks in a row had failed before it.
	failures int
}

type checked struct{ err error }

func (c serverCheck) Do(ctx context.Context) any {
	b, err := c.servers.backend(c.service.Name)
	if err == nil {
		err = b.refresh(ctx)
	}
	return checked{err}
}

func (s *Servers) plan(state controller.State, key store.Key) []controller.Action {
	service, forget := kinds.APIServices.Get(state, "", key.Name), []controller.Action{controller.Forget(checkTask)}
	switch {
	case service == nil:
		return forget
	case service.Spec.Service == nil:
		return append(forget, report(state, service, true, "Local", "Local APIServices are always available")...)
	case s.reserved(service):
		return append(forget, report(state, service, false, "BuiltIn", "the group version is built in, and is not passed on")...)
	}
	if reason, message := obstacle(state, service.Spec.Service); reason != "" {
		return append(forget, report(state, service, false, reason, message)...)
	}

	task, next := state.Tasks[checkTask], serverCheck{servers: s, service: service}
	last, known := task.Work.(serverCheck)
	if task.Running() {
		return nil
	} else if !known || !sameServer(last.service, service) {
		return []controller.Action{controller.Start{Name: checkTask, Work: next}}
	}
	outcome, ended := task.Outcome.(checked)
	if !ended {
		outcome.err = errors.New("the check panicked")
	}
	var actions []controller.Action
	due := task.Ended.Add(checkInterval)
	if outcome.err == nil {
		actions = report(state, service, true, "Passed", "all checks passed")
	} else {
		due, next.failures = task.Ended.Add(firstRetry<<min(last.failures, maxDoublings)), last.failures+1
		if next.failures > tolerated || !apiregistration.Available(service) {
			ref := service.Spec.Service
			actions = report(state, service, false, "FailedDiscoveryCheck", fmt.Sprintf(
				"failing or missing response from service/%s in %q: %v", ref.Name, ref.Namespace, outcome.err))
		}
	}
	if state.Now.Before(due) {
		return append([]controller.Action{controller.WakeAt(due)}, actions...)
	}
	return append(actions, controller.Start{Name: checkTask, Work: next})
}

// obstacle says why there is no server to ask, if the store shows that.
func obstacle(state store.Reader, ref *registrationv1.ServiceReference) (reason, message string) {
	service, name := kinds.Services.Get(state, ref.Namespace, ref.Name), fmt.Sprintf("service/%s in %q", ref.Name, ref.Namespace)
	if service == nil {
		return "ServiceNotFound", name + " is not present"
	}
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return "", ""
	}
	i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool {
		return p.Port == *ref.Port && p.Protocol == corev1.ProtocolTCP
	})
	if i < 0 {
		return "ServicePortError", fmt.Sprintf("%s is not listening on port %d", name, *ref.Port)
	}
	sets, port := lookup.EndpointSlices(state, ref.Namespace, ref.Name), service.Spec.Ports[i].Name
	switch {
	case len(sets) == 0:
		return "EndpointsNotFound", "cannot find endpointslices for " + name
	case len(objects.ServingEndpoints(sets, port, "")) == 0:
		return "MissingEndpoints", fmt.Sprintf("endpointslices for %s have no addresses with port name %q", name, port)
	}
	return "", ""
}

func report(state controller.State, service *apiService, available bool, reason, message string) []controller.Action {
	stored := apiregistration.Availability(service)
	c := registrationv1.APIServiceCondition{
		Type: registrationv1.Available, Status: registrationv1.ConditionFalse, Reason: reason, Message: message,
		LastTransitionTime: stored.LastTransitionTime,
	}
	if available {
		c.Status = registrationv1.ConditionTrue
	}
	if c == stored {
		return nil
	} else if c.Status != stored.Status {
		c.LastTransitionTime = workload.Stamp(state.Now)
	}
	return []controller.Action{controller.UpdateStatus(service, func(service *apiService) {
		others := slices.DeleteFunc(slices.Clone(service.Status.Conditions), func(old registrationv1.APIServiceCondition) bool {
			return old.Type == c.Type
		})
		service.Status.Conditions = append(others, c)
	})}
}
