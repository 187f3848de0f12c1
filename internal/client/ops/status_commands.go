package ops

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// commands fills in each pattern with the object, and adds its namespace. Neither can hold anything that a shell acts on.
func (r ref) commands(patterns ...string) (lines []string) {
	for _, pattern := range patterns {
		line := fmt.Sprintf(pattern, r)
		if r.namespace != "" {
			line += " -n " + r.namespace
		}
		lines = append(lines, line)
	}
	return lines
}

// commands returns those that carry out the remedy for a workload's obstacle, or else lead to it.
func (s *state) commands(o *Obstacle) []string {
	editable := s.ref.kind.keepsPods() || s.Kind == "CronJob"
	switch {
	case o.Reason == "Canary":
		return s.ref.commands("wherry promote %s", "wherry rollback %s")
	case o.Reason == "Paused" && s.Kind == "Deployment":
		return s.ref.commands("kubectl rollout resume %s")
	case o.Reason == "Paused":
		return s.ref.commands(`kubectl patch %s -p '{"spec":{"suspend":false}}'`)
	case o.underWay():
		return s.ref.commands("wherry logs %s -f")
	}
	var patterns []string
	if s.lastGood() != nil {
		patterns = append(patterns, "wherry rollback %s")
	}
	if limit := o.exhaustedLimit(); limit != nil && editable {
		twice := resource.NewQuantity(2*limit.Value(), limit.Format)
		patterns = append(patterns, fmt.Sprintf("kubectl set resources %%s -c %s --limits=memory=%s", o.container.Name, twice))
	} else if editable {
		patterns = append(patterns, "kubectl edit %s")
	}
	if s.Kind == "CronJob" {
		patterns = append(patterns, "kubectl create job "+s.Name+"-again --from=%s")
	}
	if o.crashes > 0 || o.showLog || !s.ref.kind.keepsPods() {
		patterns = append(patterns, "wherry logs %s")
	} else {
		patterns = append(patterns, "kubectl describe %s")
	}
	return s.ref.commands(patterns...)
}

// exhaustedLimit returns the limit on memory at which the obstacle's container was killed, or nil.
func (o *Obstacle) exhaustedLimit() *resource.Quantity {
	if o.pod == nil || o.container == nil {
		return nil
	}
	killed := func(exit *corev1.ContainerStateTerminated) bool { return exit != nil && exit.Reason == oomKilled }
	if !killed(o.container.State.Terminated) && !killed(o.container.LastTerminationState.Terminated) {
		return nil
	}
	if limit := containerOf(o.pod, o.container.Name).Resources.Limits.Memory(); !limit.IsZero() {
		return limit
	}
	return nil
}
