package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// status returns the pod's status as it now is. What others write there, such
// as their own conditions, is kept.
func (r *round) status() *corev1.PodStatus {
	s := r.pod.Status
	s.ObservedGeneration = r.pod.Generation
	s.NominatedNodeName = ""
	s.HostIP = runtime.Address(r.openedNode(r.pod.Spec.NodeName))
	s.HostIPs = []corev1.HostIP{{IP: s.HostIP}}
	if ip := r.address(); ip != "" {
		s.PodIP, s.PodIPs = ip, []corev1.PodIP{{IP: ip}}
	}
	if s.StartTime == nil {
		s.StartTime = new(runtime.Stamp(r.startedAt))
	}
	s.Phase = r.phase()
	if r.over() {
		s.Reason, s.Message = r.ending.reason, r.ending.message
	}

	blockingInit := r.blockingInit()
	var uninitialized, unready []string
	s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses = nil, nil, nil
	for i, c := range r.containers {
		status := r.containerStatus(c)
		switch c.role {
		case initial, sidecar:
			s.InitContainerStatuses = append(s.InitContainerStatuses, status)
			if blockingInit >= 0 && i >= blockingInit {
				uninitialized = append(uninitialized, status.Name)
			}
		case regular:
			s.ContainerStatuses = append(s.ContainerStatuses, status)
		case ephemeral:
			s.EphemeralContainerStatuses = append(s.EphemeralContainerStatuses, status)
		}
		if !status.Ready && (c.role == sidecar || c.role == regular) {
			unready = append(unready, status.Name)
		}
	}
	slices.SortFunc(s.ContainerStatuses, func(a, b corev1.ContainerStatus) int { return strings.Compare(a.Name, b.Name) })
	r.setConditions(&s, uninitialized, unready)
	if e := r.eviction.Load(); e != nil && r.over() {
		e.describe(&s, r.now)
	}
	return &s
}

// address returns the pod's IP address, or "" if it has none now.
func (r *round) address() string {
	if r.pod.Spec.HostNetwork {
		return runtime.Address(r.openedNode(r.pod.Spec.NodeName))
	}
	return r.sandbox.IP
}

// over reports whether the pod has ended and holds nothing but its logs.
func (r *round) over() bool { return r.ending != nil && r.ending.released }

func (r *round) phase() corev1.PodPhase {
	begun, succeeded := true, true
	for _, c := range r.containers {
		if c.role == regular {
			begun = begun && c.run != nil
			succeeded = succeeded && c.run != nil && c.run.Exit != nil && c.run.Exit.ExitCode == 0
		}
	}
	switch {
	case r.over() && succeeded && r.ending.reason == "":
		return corev1.PodSucceeded
	case r.over():
		return corev1.PodFailed
	case begun:
		return corev1.PodRunning
	}
	return corev1.PodPending
}

func (r *round) containerStatus(c *container) corev1.ContainerStatus {
	s := corev1.ContainerStatus{Name: c.spec.Name, Image: c.spec.Image, Ready: c.ready && c.role != ephemeral}
	if c.role != ephemeral {
		s.Started, s.AllocatedResources = new(c.started), c.spec.Resources.Requests
	}
	for _, m := range c.spec.VolumeMounts {
		mount := corev1.VolumeMountStatus{Name: m.Name, MountPath: m.MountPath, ReadOnly: m.ReadOnly}
		if m.ReadOnly {
			mount.RecursiveReadOnly = new(corev1.RecursiveReadOnlyDisabled)
			if ptr.Deref(m.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled) != corev1.RecursiveReadOnlyDisabled {
				mount.RecursiveReadOnly = new(corev1.RecursiveReadOnlyEnabled)
			}
		}
		s.VolumeMounts = append(s.VolumeMounts, mount)
	}
	var waiting *corev1.ContainerStateWaiting
	if c.trouble != nil && !r.over() {
		waiting = c.trouble.waiting
	}
	run := c.run
	if run == nil {
		switch {
		case waiting != nil:
			s.State.Waiting = waiting
		case r.over() && (c.role != regular || r.blockingInit() < 0) && r.pod.DeletionTimestamp != nil:
			s.State.Terminated = runtime.UnknownExit(&runtime.Run{}, time.Time{})
		case len(r.pod.Spec.InitContainers) > 0:
			s.State.Waiting = &corev1.ContainerStateWaiting{Reason: "PodInitializing"}
		default:
			s.State.Waiting = &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}
		}
		return s
	}
	s.Image, s.ImageID, s.ContainerID, s.RestartCount, s.User = run.Image, run.ImageID, run.ID, run.Attempt, run.User
	s.Resources, s.LastTerminationState.Terminated = run.Resources, run.Previous
	switch {
	case run.Asleep && r.looksReady():
		s.Ready, s.Started = true, new(true)
		fallthrough
	case run.Running():
		s.State.Running = &corev1.ContainerStateRunning{StartedAt: runtime.Stamp(run.StartedAt)}
	case run.Asleep && !r.over():
		s.State.Waiting = cmp.Or(waiting, &corev1.ContainerStateWaiting{Reason: "ContainerCreating"})
	case waiting != nil:
		s.State.Waiting, s.LastTerminationState.Terminated = waiting, run.Exit
	default:
		s.State.Terminated = run.Exit
	}
	if c.role == initial {
		s.Ready = r.succeeded(c)
	}
	return s
}

func (r *round) setConditions(s *corev1.PodStatus, uninitialized, unready []string) {
	sandbox := corev1.PodCondition{Type: corev1.PodReadyToStartContainers, Status: corev1.ConditionTrue}
	if !r.sandbox.Up {
		sandbox.Status = corev1.ConditionFalse
	}
	initialized := condition(corev1.PodInitialized, "ContainersNotInitialized", "containers with incomplete status: ", uninitialized)
	if was := findCondition(s.Conditions, corev1.PodInitialized); was != nil && was.Status == corev1.ConditionTrue {
		initialized = condition(corev1.PodInitialized, "", "", nil)
	}
	containers := condition(corev1.ContainersReady, "ContainersNotReady", "containers with unready status: ", unready)
	switch s.Phase {
	case corev1.PodSucceeded:
		initialized.Reason = "PodCompleted"
		containers.Reason, containers.Message = "PodCompleted", ""
	case corev1.PodFailed:
		containers.Reason, containers.Message = "PodFailed", ""
	}
	ready := containers
	ready.Type = corev1.PodReady
	if closed := r.closedGates(); ready.Status == corev1.ConditionTrue && closed != "" {
		ready.Status, ready.Reason, ready.Message = corev1.ConditionFalse, "ReadinessGatesNotReady", closed
	}
	own := []corev1.PodCondition{sandbox, initialized, ready, containers, condition(corev1.PodScheduled, "", "", nil)}
	if asleep := r.sleepCondition(); asleep != nil {
		own = append(own, *asleep)
	}
	for i := range own {
		c := &own[i]
		c.ObservedGeneration, c.LastTransitionTime = r.pod.Generation, runtime.Stamp(r.now)
		if was := findCondition(s.Conditions, c.Type); was != nil && was.Status == c.Status {
			c.LastTransitionTime = was.LastTransitionTime
		}
	}
	others := slices.DeleteFunc(slices.Clone(s.Conditions), func(c corev1.PodCondition) bool { return findCondition(own, c.Type) != nil })
	s.Conditions = slices.Concat(others, own)
}

// condition is true unless some containers are lacking.
func condition(kind corev1.PodConditionType, reason, prefix string, lacking []string) corev1.PodCondition {
	if len(lacking) == 0 {
		return corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue}
	}
	return corev1.PodCondition{Type: kind, Status: corev1.ConditionFalse, Reason: reason, Message: prefix + fmt.Sprint(lacking)}
}

func findCondition(conditions []corev1.PodCondition, kind corev1.PodConditionType) *corev1.PodCondition {
	if i := slices.IndexFunc(conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return &conditions[i]
	}
	return nil
}

// closedGates describes the readiness gates that are not true.
func (r *round) closedGates() string {
	var closed []string
	for _, gate := range r.pod.Spec.ReadinessGates {
		if c := findCondition(r.pod.Status.Conditions, gate.ConditionType); c == nil {
			closed = append(closed, fmt.Sprintf("corresponding condition of pod readiness gate %q does not exist.", gate.ConditionType))
		} else if c.Status != corev1.ConditionTrue {
			closed = append(closed,
				fmt.Sprintf("the status of pod readiness gate %q is not \"True\", but %v", gate.ConditionType, c.Status))
		}
	}
	return strings.Join(closed, ", ")
}
