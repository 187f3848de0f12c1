package ops

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const oomKilled = "OOMKilled"

// settledRun is how long a container must have run for its readiness probe to tell more than its last exit.
const settledRun = time.Minute

func (s *state) containerObstacle(pod *corev1.Pod, c *corev1.ContainerStatus) *Obstacle {
	spec := containerOf(pod, c.Name)
	isInit := slices.ContainsFunc(pod.Spec.InitContainers, func(init corev1.Container) bool { return init.Name == c.Name })
	mayFinish := isInit || pod.Spec.RestartPolicy != corev1.RestartPolicyAlways
	if c.Ready || mayFinish && c.State.Terminated != nil && c.State.Terminated.ExitCode == 0 {
		return nil
	}
	if w := c.State.Waiting; w != nil {
		switch w.Reason {
		case "", "ContainerCreating", "PodInitializing", "CrashLoopBackOff":
		case evictionBackOff:
			_, why, _ := strings.Cut(w.Message, ": ")
			return evictionObstacle(why)
		case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName":
			why := cmp.Or(s.warningOfContainer(pod, c.Name, "Failed to pull image"), w.Message)
			return imageObstacle(objects.AwaitedImage(w, spec.Image), w.Reason, why)
		default:
			return cmp.Or(missing(w.Message), &Obstacle{
				Reason: "CannotStart", Cause: fmt.Sprintf("container %s cannot start: %s", c.Name, w.Message),
				Remedy: startAdvice.on(w.Message), patience: absencePatience,
			})
		}
	}
	exit, crashes := c.LastTerminationState.Terminated, c.RestartCount
	if c.State.Running == nil {
		exit, crashes = cmp.Or(c.State.Terminated, exit), crashes+1
	}
	unready := s.warningOfContainer(pod, c.Name, "Readiness probe")
	settled := c.State.Running != nil && time.Since(c.State.Running.StartedAt.Time) > settledRun && unready != ""
	switch {
	case exit != nil && !settled && (!objects.EndedByNode(exit) || pod.Status.Phase == corev1.PodFailed):
		o := s.exitObstacle(pod, spec, exit)
		o.crashes, o.fatal = crashes, pod.Status.Phase == corev1.PodFailed
		return o
	case c.State.Running == nil:
	case spec.StartupProbe != nil && c.Started != nil && !*c.Started:
		return probeObstacle(spec, "startup", spec.StartupProbe, s.warningOfContainer(pod, c.Name, "Startup probe"))
	case spec.ReadinessProbe != nil:
		return probeObstacle(spec, "readiness", spec.ReadinessProbe, unready)
	}
	return nil
}

// exitObstacle explains an exit, which may have been the node's doing.
func (s *state) exitObstacle(pod *corev1.Pod, spec *corev1.Container, exit *corev1.ContainerStateTerminated) *Obstacle {
	// Being stopped for a failed probe or hook looks like an exit on request, or by a signal.
	if exit.Reason == oomKilled || exit.ExitCode != 0 && exit.ExitCode != 2 && exit.ExitCode <= 128 {
		return crashObstacle(spec, exit)
	}
	if why := s.warningOfContainer(pod, spec.Name, "Liveness probe"); why != "" {
		return probeObstacle(spec, "liveness", spec.LivenessProbe, why)
	}
	if why := s.warningOfContainer(pod, spec.Name, "Startup probe"); why != "" {
		return probeObstacle(spec, "startup", spec.StartupProbe, why)
	}
	if s.warningOfContainer(pod, spec.Name, "PostStartHook failed") != "" {
		return &Obstacle{
			Reason: crashing, Cause: fmt.Sprintf("container %s was stopped, because its postStart hook failed", spec.Name),
			Remedy: "correct the hook, or remove it; it runs at once, when the program may not be up yet",
		}
	}
	return crashObstacle(spec, exit)
}

// restartNote ends a summary with the latest exit of a container that has been started again. The first restart is
// immediate, so a pod can be ready although it has just run out of memory.
func (s *state) restartNote() string {
	if s.current == nil {
		return ""
	}
	var restarts int32
	for _, pod := range s.current.pods {
		restarts += restartsOf(pod)
	}
	if restarts == 0 {
		return ""
	}
	note := ", after " + terminal.Count(restarts, "restart")
	last, at := s.lastExit()
	if last == nil || at.IsZero() {
		return note
	}
	if last.container.LastTerminationState.Terminated.Reason == oomKilled {
		last.Cause += ", so " + last.Remedy
	}
	return fmt.Sprintf("%s; at %s %s", note, moment(at), last.Cause)
}

func restartsOf(pod *corev1.Pod) (n int32) {
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		n += c.RestartCount
	}
	return n
}

// lastExit explains the latest exit of a container that has been started again, or returns nil.
func (s *state) lastExit() (last *Obstacle, at time.Time) {
	if s.current == nil {
		return nil, at
	}
	for _, pod := range s.current.pods {
		for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			if exit := c.LastTerminationState.Terminated; exit != nil && !exit.FinishedAt.Time.Before(at) {
				last, at = s.exitObstacle(pod, containerOf(pod, c.Name), exit), exit.FinishedAt.Time
				last.pod, last.container = pod, &c
			}
		}
	}
	return last, at
}

func imageObstacle(image, reason, message string) *Obstacle {
	for _, prefix := range []string{"Failed to pull image %q: ", "Back-off pulling image %q: ErrImagePull: "} {
		message = strings.TrimPrefix(message, fmt.Sprintf(prefix, image))
	}
	o := &Obstacle{Reason: "Image", Cause: fmt.Sprintf("image %q cannot be pulled: %s", image, message), fatal: true}
	switch {
	case reason == "ErrImageNeverPull":
		o.Remedy = "load the image onto the node, or change imagePullPolicy"
	case says(message, `platform`):
		o.Remedy = platformRemedy
	case reason == "InvalidImageName", says(message, `not ?found|(manifest|name)[ _]unknown|no match`):
		o.Remedy = "correct the image's name or tag, or push it"
	case says(message, `denied|unauthori[sz]ed|forbidden`):
		o.Remedy = "correct the image's name, or add imagePullSecrets if it is private"
	default:
		o.Remedy, o.fatal, o.patience = pullAdvice.on(message), false, absencePatience
	}
	return o
}

func crashObstacle(spec *corev1.Container, exit *corev1.ContainerStateTerminated) *Obstacle {
	o := &Obstacle{
		Reason: crashing,
		Cause:  fmt.Sprintf("container %s exited with code %d", spec.Name, exit.ExitCode),
		Remedy: "fix the program or its configuration",
	}
	switch known, limit := exitAdvice[exit.ExitCode], spec.Resources.Limits.Memory(); {
	case exit.Reason == oomKilled && !limit.IsZero():
		o.Cause, o.Remedy = fmt.Sprintf("%s: it ran out of memory (limit %s)", o.Cause, limit), "raise its memory limit, or use less"
	case exit.Reason == oomKilled:
		o.Cause += ": it ran out of memory: the node had no more to give"
		o.Remedy = "give it a memory request and limit, or use less"
	case exit.Reason == "StartError", exit.Reason == "ContainerCannotRun":
		o.Cause, o.Remedy = fmt.Sprintf("container %s cannot start: %s", spec.Name, exit.Message), startAdvice.on(exit.Message)
	case objects.EndedByNode(exit):
		o.Cause, o.Remedy = fmt.Sprintf("container %s was ended by its node (%s)", spec.Name, exit.Reason), failedPodAdvice.on("shutdown")
	case known.remedy != "":
		o.Cause, o.Remedy = strings.TrimSuffix(o.Cause+": "+known.meaning, ": "), known.remedy
	}
	return o
}

func probeObstacle(spec *corev1.Container, name string, probe *corev1.Probe, event string) *Obstacle {
	what, port := "a command", ""
	switch {
	case probe == nil:
	case probe.HTTPGet != nil:
		port = probe.HTTPGet.Port.String()
		what = fmt.Sprintf("GET %s on port %s", probe.HTTPGet.Path, port)
	case probe.TCPSocket != nil:
		port = probe.TCPSocket.Port.String()
		what = "TCP on port " + port
	case probe.GRPC != nil:
		port = fmt.Sprint(probe.GRPC.Port)
		what = "gRPC on port " + port
	}
	o := &Obstacle{
		Reason: "Probe", Cause: fmt.Sprintf("container %s has not passed its %s probe (%s)", spec.Name, name, what),
		Remedy: probeAdvice.on(event), showLog: event != "",
	}
	if _, why, ok := strings.Cut(event, ": "); ok {
		o.Cause = fmt.Sprintf("container %s fails its %s probe (%s): %s", spec.Name, name, what, strings.TrimSpace(why))
	} else if probe != nil && probe.InitialDelaySeconds > 0 {
		o.Remedy = fmt.Sprintf("it is first tried %ds after the start: wait, or lower initialDelaySeconds", probe.InitialDelaySeconds)
	}
	if port != "" && len(spec.Ports) > 0 && !hasPort(spec.Ports, port) {
		o.Remedy = fmt.Sprintf("correct the probe's port: the container declares %s", portList(spec.Ports))
	}
	return o
}

func hasPort(ports []corev1.ContainerPort, port string) bool {
	return slices.ContainsFunc(ports, func(p corev1.ContainerPort) bool { return p.Name == port || fmt.Sprint(p.ContainerPort) == port })
}

func portList(ports []corev1.ContainerPort) string {
	var list []string
	for _, p := range ports {
		list = append(list, strings.TrimSuffix(fmt.Sprintf("%d (%s)", p.ContainerPort, p.Name), " ()"))
	}
	slices.Sort(list)
	return strings.Join(slices.Compact(list), ", ")
}
