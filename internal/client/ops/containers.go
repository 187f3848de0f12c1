package ops

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
)

const oomKilled = "OOMKilled"

func (s *state) containerObstacle(pod *corev1.Pod, c *corev1.ContainerStatus) *Obstacle {
	all := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	i := slices.IndexFunc(all, func(spec corev1.Container) bool { return spec.Name == c.Name })
	mayFinish := i < len(pod.Spec.InitContainers) || pod.Spec.RestartPolicy != corev1.RestartPolicyAlways
	if i < 0 || c.Ready || mayFinish && c.State.Terminated != nil && c.State.Terminated.ExitCode == 0 {
		return nil
	}
	spec := &all[i]
	about := func(prefix string) string {
		return s.warningAbout(pod.UID, func(e *corev1.Event) bool {
			return strings.HasSuffix(e.InvolvedObject.FieldPath, "{"+c.Name+"}") && strings.HasPrefix(e.Message, prefix)
		})
	}
	if w := c.State.Waiting; w != nil {
		switch w.Reason {
		case "", "ContainerCreating", "PodInitializing", "CrashLoopBackOff":
		case evictionBackOff:
			_, why, _ := strings.Cut(w.Message, ": ")
			return evictionObstacle(why)
		case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName":
			return imageObstacle(spec.Image, w.Reason, cmp.Or(about("Failed to pull image"), w.Message))
		default:
			return cmp.Or(missing(w.Message), &Obstacle{
				Reason: "CannotStart", Cause: fmt.Sprintf("container %s cannot start: %s", c.Name, w.Message),
				Remedy: "correct the container in the pod template", patience: absencePatience,
			})
		}
	}
	exit, crashes := c.LastTerminationState.Terminated, c.RestartCount
	if c.State.Running == nil {
		exit, crashes = cmp.Or(c.State.Terminated, exit), crashes+1
	}
	switch {
	case exit != nil && (!objects.EndedByNode(exit) || pod.Status.Phase == corev1.PodFailed):
		o := crashObstacle(spec, exit)
		// Being killed for a failed probe looks like an exit on request, or by a signal.
		if exit.Reason != oomKilled && (exit.ExitCode == 0 || exit.ExitCode > 128 || exit.ExitCode == 2) {
			if why := about("Liveness probe"); why != "" {
				o = probeObstacle(spec, "liveness", spec.LivenessProbe, why)
			} else if why := about("Startup probe"); why != "" {
				o = probeObstacle(spec, "startup", spec.StartupProbe, why)
			}
		}
		o.crashes, o.fatal = crashes, pod.Status.Phase == corev1.PodFailed
		return o
	case c.State.Running == nil:
	case spec.StartupProbe != nil && c.Started != nil && !*c.Started:
		return probeObstacle(spec, "startup", spec.StartupProbe, about("Startup probe"))
	case spec.ReadinessProbe != nil:
		return probeObstacle(spec, "readiness", spec.ReadinessProbe, about("Readiness probe"))
	}
	return nil
}

func imageObstacle(image, reason, message string) *Obstacle {
	for _, prefix := range []string{"Failed to pull image %q: ", "Back-off pulling image %q: ErrImagePull: "} {
		message = strings.TrimPrefix(message, fmt.Sprintf(prefix, image))
	}
	o := &Obstacle{Reason: "Image", Cause: fmt.Sprintf("image %q cannot be pulled: %s", image, message), fatal: true}
	has := func(pattern string) bool { return regexp.MustCompile("(?i)" + pattern).MatchString(message) }
	switch {
	case reason == "ErrImageNeverPull":
		o.Remedy = "load the image onto the node, or change imagePullPolicy"
	case reason == "InvalidImageName", has(`not ?found|(manifest|name)[ _]unknown|no match`):
		o.Remedy = "correct the image's name or tag, or push it"
	case has(`denied|unauthori[sz]ed|forbidden`):
		o.Remedy = "correct the image's name, or add imagePullSecrets if it is private"
	default:
		o.Remedy, o.fatal, o.patience = "check the image's name, and that the node can reach its registry", false, absencePatience
	}
	return o
}

func crashObstacle(spec *corev1.Container, exit *corev1.ContainerStateTerminated) *Obstacle {
	o := &Obstacle{
		Reason: crashing,
		Cause:  fmt.Sprintf("container %s exited with code %d", spec.Name, exit.ExitCode),
		Remedy: "fix the program or its configuration",
	}
	switch {
	case exit.Reason == oomKilled:
		o.Cause, o.Remedy = o.Cause+": it ran out of memory", "raise its memory limit, or use less"
		if limit := spec.Resources.Limits.Memory(); !limit.IsZero() {
			o.Cause += fmt.Sprintf(" (limit %s)", limit)
		} else {
			o.Cause, o.Remedy = o.Cause+": the node had no more to give", "give it a memory request and limit, or use less"
		}
	case exit.Reason == "StartError", exit.Reason == "ContainerCannotRun":
		o.Cause, o.Remedy = fmt.Sprintf("container %s cannot start: %s", spec.Name, exit.Message), "correct its command, or the image"
	case exit.ExitCode == 0:
		o.Remedy = "keep the program in the foreground, or run it as a Job"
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
		Remedy: "correct the probe, or give the program more time to start",
	}
	if _, why, ok := strings.Cut(event, ": "); ok {
		o.Cause = fmt.Sprintf("container %s fails its %s probe (%s): %s", spec.Name, name, what, strings.TrimSpace(why))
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
