package agent

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// role is the part that a container plays in its pod.
type role uint8

const (
	initial role = iota // runs to completion before the next starts
	sidecar
	regular
	ephemeral
)

// container is what the agent remembers of one of a pod's containers.
type container struct {
	role   role
	spec   *corev1.Container
	target string // of an ephemeral container

	run *runtime.Run // the latest, or nil
	runState

	// launching hides a new run until its postStart hook is done.
	launching bool
	pulling   bool
	trouble   *trouble       // nil until something fails
	image     *runtime.Image // for the next run
	imageOf   string         // the name that image, the pull and its back-off are about
}

// runState starts afresh with each run.
type runState struct {
	started, ready bool
	// mustRestart has the container run again whatever its restart policy, and
	// superseded adds that the whole pod is starting over.
	mustRestart, superseded bool
	counted                 bool // its exit has been added to the back-off
	probes                  *probes
	stop                    *stop
}

// trouble is why a container is not running, and when to try again.
type trouble struct {
	waiting               *corev1.ContainerStateWaiting
	crash, pull, creation backOff
	// pullSecrets and pushed are what the last pull failed with. Others get a try at once.
	pullSecrets []*corev1.Secret
	pushed      string
}

func (c *container) troubled() *trouble {
	if c.trouble == nil {
		c.trouble = &trouble{}
	}
	return c.trouble
}

func (c *container) wait(reason, message string) {
	c.troubled().waiting = &corev1.ContainerStateWaiting{Reason: reason, Message: message}
}

// current reports whether the container has run since the pod last started over or slept.
func (c *container) current() bool {
	return c.run != nil && !c.run.Earlier && !c.run.Asleep && !c.superseded
}

func (c *container) fieldPath() string {
	list := [...]string{initial: "initContainers", sidecar: "initContainers", regular: "containers", ephemeral: "ephemeralContainers"}
	return "spec." + list[c.role] + "{" + c.spec.Name + "}"
}

// observeContainers brings the containers up to date with the spec and the runtime.
func (r *round) observeContainers() {
	n := 0
	see := func(spec *corev1.Container, role role) *container {
		if n == len(r.containers) {
			r.containers = append(r.containers, &container{role: role})
		}
		c := r.containers[n]
		n++
		c.spec = spec
		if c.pulling && c.imageOf != spec.Image {
			r.cancelStart()
		}
		if !c.launching {
			r.observeRun(c)
		}
		return c
	}
	spec := &r.pod.Spec
	for i := range spec.InitContainers {
		if p := spec.InitContainers[i].RestartPolicy; p != nil && *p == corev1.ContainerRestartPolicyAlways {
			see(&spec.InitContainers[i], sidecar)
		} else {
			see(&spec.InitContainers[i], initial)
		}
	}
	for i := range spec.Containers {
		see(&spec.Containers[i], regular)
	}
	for i := range spec.EphemeralContainers {
		e := &spec.EphemeralContainers[i]
		see((*corev1.Container)(&e.EphemeralContainerCommon), ephemeral).target = e.TargetContainerName
	}
}

func (r *round) observeRun(c *container) {
	run, reported := r.sandbox.Find(c.spec.Name), objects.ContainerStatus(r.pod, c.spec.Name)
	if run == nil {
		// The runtime's files may be lost, as after a restore from backup.
		run = r.lost(cmp.Or(c.run, runtime.ReportedRun(reported)))
	}
	if run == nil {
		return
	}
	if c.run == nil || c.run.Attempt != run.Attempt {
		c.endRun()
		c.runState = runState{}
		if reported != nil && reported.ContainerID == run.ID { // the agent has restarted
			c.started, c.ready = reported.Started != nil && *reported.Started, reported.Ready
		}
	}
	c.run = run
	if !run.Running() {
		c.started, c.ready = false, false
		c.endRun()
	} else if !run.EndsAt.IsZero() && r.due(run.EndsAt) {
		r.again = true
	}
}

// endRun cancels the probes and hooks of the latest run.
func (c *container) endRun() {
	if c.stop != nil && c.stop.cancelHook != nil {
		c.stop.cancelHook()
	}
	if c.probes != nil {
		c.probes.cancel()
	}
}

// lost returns a run that the runtime does not have as one that has ended.
func (r *round) lost(run *runtime.Run) *runtime.Run {
	if run == nil || run.Earlier && run.Exit != nil {
		return run
	}
	ended := *run
	ended.Earlier = true
	if run.Exit == nil {
		ended.Exit = runtime.UnknownExit(run, r.now)
	}
	return &ended
}

// rule returns the action of the first restart rule that the container's exit matches.
func (c *container) rule() corev1.ContainerRestartRuleAction {
	for _, rule := range c.spec.RestartPolicyRules {
		if on := rule.ExitCodes; on != nil &&
			slices.Contains(on.Values, c.run.Exit.ExitCode) == (on.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

func (r *round) restartPolicy(c *container) corev1.RestartPolicy {
	switch {
	case c.role == ephemeral:
		return corev1.RestartPolicyNever
	case c.spec.RestartPolicy != nil:
		return corev1.RestartPolicy(*c.spec.RestartPolicy)
	case c.role == initial && r.pod.Spec.RestartPolicy == corev1.RestartPolicyAlways:
		return corev1.RestartPolicyOnFailure
	}
	return r.pod.Spec.RestartPolicy
}

// done reports whether a container has ended and its policy is to leave it so.
func (r *round) done(c *container) bool {
	if c.run == nil || c.run.Running() || c.run.Asleep || c.mustRestart || c.rule() != "" {
		return false
	}
	policy := r.restartPolicy(c)
	return policy == corev1.RestartPolicyNever || policy == corev1.RestartPolicyOnFailure && c.run.Exit.ExitCode == 0
}

// checkRunning looks after a running container of a pod that is to go on.
func (r *round) checkRunning(c *container) {
	if c.launching {
		return
	}
	resize, restart := c.resizing()
	if c.stop == nil && c.role != ephemeral && (restart || c.run.Image != c.spec.Image) {
		c.mustRestart = true
		r.beginStop(c, r.gracePeriod(nil), "Container "+c.spec.Name+" definition changed, will be restarted")
	}
	if c.stop != nil {
		r.continueStop(c, false)
	} else if resize {
		if err := r.runtime.ResizeContainer(r.pod, c.spec); err != nil {
			r.event(c, corev1.EventTypeWarning, "ResizeError", err.Error())
			r.due(r.now.Add(firstBackOff))
		} else {
			r.again = true
		}
	}
	r.probe(c)
}

// resizing reports whether the spec asks for other resources than the run has,
// and whether the container must restart to get them.
func (c *container) resizing() (resize, restart bool) {
	has, wants := c.run.Resources, &c.spec.Resources
	if has == nil {
		has = &corev1.ResourceRequirements{}
	}
	differs := func(name corev1.ResourceName) bool {
		return !has.Requests[name].Equal(wants.Requests[name]) || !has.Limits[name].Equal(wants.Limits[name])
	}
	if !differs(corev1.ResourceCPU) && !differs(corev1.ResourceMemory) {
		return false, false
	}
	return true, slices.ContainsFunc(c.spec.ResizePolicy, func(p corev1.ContainerResizePolicy) bool {
		return p.RestartPolicy == corev1.RestartContainer && differs(p.ResourceName)
	})
}
