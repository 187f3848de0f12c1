package ops

import (
	"fmt"
	"regexp"
	"time"
)

// advice pairs what a cluster may say with what to do about it. The patterns ignore case, and cover
// the words of upstream's components as well as Wherry's.
type advice []struct{ pattern, remedy string }

func says(message, pattern string) bool {
	return regexp.MustCompile("(?i)" + pattern).MatchString(message)
}

// on returns the remedy of the first pattern that a message has. Each table ends with one that any message has.
func (a advice) on(message string) string {
	for _, entry := range a {
		if says(message, entry.pattern) {
			return entry.remedy
		}
	}
	return ""
}

const (
	diskRemedy     = "free room on the node's disk"
	platformRemedy = "build the image for the node's architecture (`kubectl get nodes -L kubernetes.io/arch`); a script needs a #! line"
	schedulerHint  = ", or leave nodeName out so that the scheduler chooses"
)

// failedPodAdvice is for a pod that its node has failed or turned away.
var failedPodAdvice = advice{
	{`have enough resource`, "ask for less" + schedulerHint},
	{`resource: memory|MemoryPressure`, "give it a memory request and limit that the node has room for, or use less"},
	{`resource: pids|PIDPressure`, "find what starts processes without end"},
	{`resource: ephemeral-storage|DiskPressure`, diskRemedy + ", and have it write less"},
	{`specified deadline`, "find what it waits for, or raise its activeDeadlineSeconds"},
	{`exceed`, "raise that limit, or write less"},
	{`NodePorts`, "choose another hostPort" + schedulerHint},
	{`NodeAffinity`, "give the node the labels that the pod asks for" + schedulerHint},
	{`TaintToleration|taint manager`, "tolerate the node's taint, or remove it"},
	{`preempt`, "give it a higher priority, or add room; then run it again"},
	{`shutdown|eviction API`, "run it again; a Deployment or a Job would do that itself"},
	{``, "run it again; `kubectl describe` shows its events"},
}

// setupAdvice is for a pod whose volumes or sandbox cannot be made.
var setupAdvice = advice{
	{`volume's directory`, "put the directory back, or make an empty one with that command"},
	{`hostPath type check`, "make that path on the node, or correct the hostPath's type; DirectoryOrCreate makes a directory"},
	{`does not support`, "use a PVC of the default StorageClass, an emptyDir or a hostPath"},
	{`is on another node`, "run the pod on the volume's node" + schedulerHint},
	{`was not created for this pod`, "delete that PVC, or rename the volume"},
	{`Multi-Attach`, "let the pod that has the volume stop first, with the strategy Recreate"},
	{`persistentvolume|claim is not bound`, "see to the PVC: `wherry why pvc/NAME` says what it lacks"},
	{`fetch token`, "check that the pod's service account exists, and that the node can reach a server"},
	{`hostPort|hostIP`, "change the container's hostPort or hostIP, or stop what has that port on the node"},
	{`no free address|no IP addresses`, "run fewer pods on this node, or add a node"},
	{`FQDN`, "shorten the pod's hostname, its subdomain or its namespace, or drop setHostnameAsFQDN"},
	{`sandbox`, "see to the node: `wherry why node/NAME` and its log say more"},
	{``, "correct the volume in the pod template"},
}

// startAdvice is for a container whose process never began.
var startAdvice = advice{
	{`exec format error`, platformRemedy},
	{`no command specified`, "give the container a command, or the image an ENTRYPOINT"},
	{`runAsNonRoot|non-root policy`, "set runAsUser to a number other than 0, or drop runAsNonRoot"},
	{`RuntimeClass`, "remove runtimeClassName"},
	{`encode it`, "encode the value, or mount it as a file"},
	{`missing value for`, "define that variable in the container's env"},
	{`volume's directory`, "put the directory back, or make an empty one with that command"},
	{`MountVolume`, "put that path back on the node"},
	{`subPath`, "make the subPath name something inside its volume"},
	{`AppArmor|seccomp`, "put the profile on the node, or use the profile RuntimeDefault"},
	{`capability|sysctl`, "correct that, or remove it from the securityContext"},
	{`this node (does not|cannot|runs)`, "remove that from the pod template, or run it on a node that has it"},
	{`overlayfs`, "move the data directory to such a file system"},
	{`OOM-killed|cannot allocate memory|memory limit`, "raise its memory limit, which is too low to start a process"},
	{`not a directory|is a directory`, "mount a file on a file and a directory on a directory: check mountPath and subPath"},
	{`permission denied`, "make the file executable for the container's user"},
	{`not found|no such file`, "correct its command, or put that file in the image, with its interpreter or C library"},
	{``, "correct the container in the pod template, or its image"},
}

// pullAdvice is for a pull whose failure may pass.
var pullAdvice = advice{
	{`toomanyrequests|too many requests|rate limit`, "wait out the registry's rate limit, or log in with imagePullSecrets"},
	{`x509|certificate|HTTP response to HTTPS`, "give the registry a certificate that the node trusts"},
	{`pushed image`, "bring back a node that has the image, or push it again"},
	{``, "check the image's name, and that the node can reach its registry"},
}

// probeAdvice is for a probe's last failure.
var probeAdvice = advice{
	{`connection refused`, "have the program listen on that port of 0.0.0.0, and not of localhost; or give it more time to start"},
	{`statuscode: 40[45]`, "correct the probe's path"},
	{`statuscode: 4`, "probe a path that needs no login, or send what it needs in httpHeaders"},
	{`statuscode: 5|unhealthy`, "the program itself says that it is unwell: mend it, or what it depends on"},
	{`deadline exceeded|timed out|timeout`, "raise the probe's timeoutSeconds, or give the program more CPU"},
	{`HTTP response to HTTPS|malformed HTTP|tls:`, "correct the probe's scheme"},
	{`executable file|no such file`, "correct the probe's command, or put that program in the image"},
	{``, "correct the probe, or give the program more time to start"},
}

// exitAdvice is for the exit codes that shells and signals give a meaning.
var exitAdvice = map[int32]struct{ meaning, remedy string }{
	0:   {"", "keep the program in the foreground, or run it as a Job"},
	126: {"a shell could not execute a command", "make the file executable for the container's user"},
	127: {"a shell did not find a command", "correct its command, or put that program in the image"},
	132: {"it met an illegal instruction", "use a build that suits the node's processor"},
	137: {"it was killed, and not for its memory limit", "find what sends it SIGKILL; the node's `dmesg` shows the kernel's kills"},
	139: {"it had a segmentation fault", "fix the program, or use another version of it"},
}

// metricAdvice is for an autoscaler that cannot compute a size.
var metricAdvice = advice{
	{`missing request|request for .* is zero`, "give every container that request, or use a target of the type AverageValue"},
	{`no pod has a container named|container .* not present`, "correct the metric's container"},
	{`no Ingress leads`, "put an Ingress or an HTTPRoute in front of its Service, since only the edge counts requests; or scale by cpu"},
	{`node \S+ does not report`, "see to that node: `wherry why node/NAME`; a simulated one measures nothing"},
	{`only cpu and memory`, "scale by cpu or memory"},
	{`no labels for a selector`, "remove the metric's selector"},
	{`(custom|external) metrics API`, "scale by cpu, memory or a built-in request metric, or install an adapter that serves this one"},
	{`metrics.k8s.io`, "install metrics-server"},
	{`might be unready|no pods returned|no metrics returned`, "wait for the target's pods to be ready and measured"},
	{``, "if this lasts, supply the metric or choose another"},
}

// nodeAdvice is for a node's condition, as condition.String gives it.
var nodeAdvice = advice{
	{`^Ready is Unknown`, "check that the machine is up, that its agent runs (`systemctl status wherry`) and that it can reach a server; " +
		"if it is gone for good, `kubectl delete node NAME`"},
	{`^MemoryPressure`, "lower what its pods use, or give them memory limits: `kubectl top pods -A --sort-by memory` shows the largest"},
	{`^DiskPressure`, diskRemedy + ": `wherry image prune` removes unused images, and PVCs and other programs share that disk"},
	{`^PIDPressure`, "find the pod that starts processes without end"},
	{`^NetworkUnavailable.*in use`, "stop the program that has that port on the node; the node tries again by itself"},
	{`^NetworkUnavailable`, "mend that on the node, which tries again by itself; its log says more"},
	{``, "read the log of the node's agent"},
}

// moment returns a time of day, with its date unless it is recent.
func moment(t time.Time) string {
	if time.Since(t) < 12*time.Hour {
		return t.Local().Format(time.TimeOnly)
	}
	return t.Local().Format(time.DateTime)
}

// waiting returns the obstacle of something that is under way.
func waiting(remedy, format string, args ...any) *Obstacle {
	return &Obstacle{Reason: starting, Cause: fmt.Sprintf(format, args...), Remedy: remedy}
}
