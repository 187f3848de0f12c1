//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// crowd starts a cluster with a neighbour on it, which has to keep its process to the end of the test.
func (c *cluster) crowd(t *testing.T) *space {
	c.startContainers()
	c.loadTools()
	s := newSpace(t, c, "crowd")
	s.create("neighbour", `containers: [{args: [do, fill 20, sleep]}]`)
	before := s.await("neighbour", "Running ready").Status.ContainerStatuses[0].ContainerID
	s.Cleanup(func() {
		s.same(s.kubectl("get", "pod", "neighbour", "-o", "jsonpath={.status.containerStatuses[0]['containerID','ready']}"), before+" true")
	})
	return s
}

func (s *space) deploy(name, spec string) {
	s.Helper()
	s.apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: %[1]s},
  spec: {selector: {matchLabels: {app: %[1]s}}, template: {metadata: {labels: {app: %[1]s}}, spec: %s}}}`, name, spec))
}

// awaitFailure returns a pod with the label app that has failed for a reason.
func (s *space) awaitFailure(app, reason string) (failed *corev1.Pod) {
	s.Helper()
	s.eventually(func() error {
		list, err := s.core.Pods(s.name).List(s.Context(), metav1.ListOptions{LabelSelector: "app=" + app})
		s.check(err)
		for _, pod := range list.Items {
			if pod.Status.Phase == corev1.PodFailed && pod.Status.Reason == reason {
				failed = &pod
				return nil
			}
		}
		return fmt.Errorf("no pod of %s has failed as %s", app, reason)
	})
	return failed
}

// awaitWhy waits until `wherry why` has something to say of an object.
func (s *space) awaitWhy(object, pattern string) {
	s.Helper()
	s.eventually(func() error {
		out, err := s.cluster.run("", program(s, "wherry"), "why", "-n", s.name, object)
		if said := fmt.Sprint(out, err); !regexp.MustCompile(pattern).MatchString(said) {
			return fmt.Errorf("why %s lacks %s:\n%s", object, pattern, said)
		}
		return nil
	})
}

func (s *space) awaitTaint(key string) {
	s.Helper()
	s.becomes(func() string { return s.cluster.field("nodes", ".items[0].spec.taints[0].key") }, key)
}

// startSmall starts a cluster whose pods' cgroup is capped at about 256 MiB.
func startSmall(t *testing.T, flags ...string) *space {
	var machine syscall.Sysinfo_t
	c := newCluster(t, flags...)
	c.must("", syscall.Sysinfo(&machine))
	c.flags = append(c.flags, fmt.Sprint("--system-reserved=memory=", int64(machine.Totalram)*int64(machine.Unit)-256<<20))
	s := c.crowd(t)
	if room := c.field("nodes", ".items[0].status.allocatable.memory"); room != "256Mi" {
		t.Fatalf("the pods have %s of memory", room)
	}
	return s
}

func TestAPodThatEatsMemorySuffersAlone(t *testing.T) {
	s := startSmall(t)
	s.create("entitled", `containers: [{args: [do, fill 120, echo full, sleep], resources: {requests: {memory: 140Mi}}}]`)
	s.awaitLog("entitled", "full")

	// It grows slowly enough for the agent to choose, and has no request.
	s.deploy("leak", `{tolerations: [{operator: Exists}], containers: [{name: c, image: "tools:v1", args: [leak, "1000", "20"]}]}`)
	pod := s.awaitFailure("leak", "Evicted")
	s.contains(pod.Status.Message, "The node was low on resource: memory.")
	s.contains(fmt.Sprint(pod.Status.Conditions), "DisruptionTarget", "TerminationByKubelet")
	s.awaitTaint(corev1.TaintNodeMemoryPressure)
	s.awaitWhy("deployment/leak", "low on resource: memory")
	s.awaitWhy("node/"+pod.Spec.NodeName, "MemoryPressure")
	s.contains(s.kubectl("get", "pods"), "EvictionBackOff")
	s.kubectl("delete", "deployment", "leak")

	// This one may be too quick for the agent, and then the kernel ends it.
	s.create("glutton", `{restartPolicy: Never, containers: [{args: [do, fill 1000, sleep], resources: {requests: {memory: 10Mi}}}]}`)
	s.kubectl("wait", "pod/glutton", "--for=jsonpath={.status.phase}=Failed", "--timeout=1m")
	s.awaitWhy("pod/glutton", "low on resource: memory|the node had no more to give")
	s.await("entitled", "Running ready")
}

func TestAPodThatForksSuffersAlone(t *testing.T) {
	s := startSmall(t, "--pod-max-pids=64")
	s.create("forker", `containers: [{args: [do, try fork 200, sleep]}]`)
	s.awaitLog("forker", "resource temporarily unavailable")
	s.awaitEvents("forker", "ProcessLimitReached: The pod was refused a process or thread at its limit of 64")
	s.awaitWhy("pod/forker", "limit on processes")
	s.same(s.exec("neighbour", "fork 20", "echo forked"), "forked")
}

func TestTheNodeAdmitsOnlyWhatFits(t *testing.T) {
	s := startSmall(t)
	node := s.pod("neighbour").Spec.NodeName
	s.create("first", `containers: [{ports: [{containerPort: 80, hostPort: 8081}], resources: {requests: {memory: 200Mi}}}]`)
	s.await("first", "Running ready")
	for reason, spec := range map[string]string{
		"OutOfmemory":  `containers: [{resources: {requests: {memory: 100Mi}}}]`,
		"NodePorts":    `containers: [{ports: [{containerPort: 80, hostPort: 8081}]}]`,
		"NodeAffinity": "nodeSelector: {disk: ssd}\ncontainers: [{}]",
	} {
		name := strings.ToLower(reason)
		s.create(name, "nodeName: "+node+"\n"+spec)
		s.contains(s.awaitFailure(name, reason).Status.Message, "Pod was rejected: ")
	}
	s.awaitWhy("pod/outofmemory", "enough resource: memory, requested: 104857600, used: 209715200, capacity: 268435456")

	// What runs stays, though a restart leaves less for pods than they have asked for.
	c := s.cluster
	var reserved uint64
	_, err := fmt.Sscanf(c.flags[len(c.flags)-1], "--system-reserved=memory=%d", &reserved)
	s.check(err)
	c.stop()
	c.flags[len(c.flags)-1] = fmt.Sprint("--system-reserved=memory=", reserved+128<<20)
	c.start()
	s.create("late", "nodeName: "+node+"\ncontainers: [{resources: {requests: {memory: 1Mi}}}]")
	s.awaitFailure("late", "OutOfmemory")
	s.await("first", "Running ready")
}

// startOnSmallDisk starts a cluster on a disk of 200 MiB, of which 32 are the reserve.
func startOnSmallDisk(t *testing.T) *space {
	c := newCluster(t, "--system-reserved=ephemeral-storage=32Mi")
	c.must("", os.Mkdir(c.dataDir, 0o700))
	c.must("", syscall.Mount("tmpfs", c.dataDir, "tmpfs", 0, "size=200m,mode=700"))
	t.Cleanup(func() { c.must("", syscall.Unmount(c.dataDir, 0)) })
	return c.crowd(t)
}

func TestAPodThatFillsTheDiskSuffersAlone(t *testing.T) {
	s := startOnSmallDisk(t)
	c := s.cluster

	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Mi}}}}`)
	s.create("database", `{volumes: [{name: v, persistentVolumeClaim: {claimName: data}}],
  containers: [{args: [do, grow /v/rows 40 0, sleep], volumeMounts: [{name: v, mountPath: /v}]}]}`)
	s.create("scratch", `{volumes: [{name: v, emptyDir: {sizeLimit: 2Mi}}],
  containers: [{args: [do, grow /v/file 3 0, sleep], volumeMounts: [{name: v, mountPath: /v}]}]}`)
	s.create("layer", `containers: [{args: [do, grow /file 3 0, sleep], resources: {limits: {ephemeral-storage: 2Mi}}}]`)
	s.contains(s.awaitFailure("scratch", "Evicted").Status.Message, `Usage of EmptyDir volume "v" exceeds the limit "2Mi"`)
	s.contains(s.awaitFailure("layer", "Evicted").Status.Message, "exceeds the total limit of containers 2Mi")
	s.awaitEvents("data", "VolumeOverSize: The volume holds 40Mi of its 10Mi")
	s.awaitWhy("pvc/data", "holds 40Mi of its 10Mi")

	s.deploy("writer", `{containers: [{name: c, image: "tools:v1", args: [do, grow /file 2000 5, sleep]}]}`)
	pod := s.awaitFailure("writer", "Evicted")
	s.contains(pod.Status.Message, "The node was low on resource: ephemeral-storage.")
	s.awaitTaint(corev1.TaintNodeDiskPressure)
	s.awaitWhy("deployment/writer", "low on resource: ephemeral-storage")
	s.awaitWhy("node/"+pod.Spec.NodeName, "DiskPressure")
	s.kubectl("delete", "deployment", "writer")

	s.await("database", "Running ready")
	rows, _ := filepath.Glob(c.dataDir + "/*/*/rows")
	if len(rows) != 1 {
		t.Fatalf("the volume's files are %v", rows)
	}
	if info, err := os.Stat(rows[0]); err != nil || info.Size() != 40<<20 {
		t.Errorf("the volume has lost data: %v, %v", info, err)
	}
}
