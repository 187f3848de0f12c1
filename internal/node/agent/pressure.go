package agent

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/queue"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	minCheckDelay, maxCheckDelay = time.Second, 10 * time.Second
	// victimPatience is how long an evicted pod has to give up what it held before another is chosen.
	victimPatience = 10 * time.Second
	victimPoll     = 100 * time.Millisecond
	// pressureHold is how long a condition outlasts the shortage, so that it does not flap.
	pressureHold = 30 * time.Second
)

// The guard's checks. They are apart since measuring the disk is slow, and memory cannot wait.
const (
	memoryCheck = "memory"
	diskCheck   = "disk"
)

// guard keeps a real node alive: it admits pods, and evicts those that would starve the others.
type guard struct {
	*Agent
	name    string // of the node
	limiter runtime.Limiter
	checks  *queue.Queue[string]

	// The memory check owns these, and the disk check disk.
	memory, processes pressure
	refusedForks      map[types.UID]int64
	forksChecked      time.Time
	tasksSeen         runtime.Level
	disk              diskState

	admitting sync.Mutex // held from counting a node's pods to admitting one more

	penaltiesMu sync.Mutex
	penalties   map[string]penalty // by workloadOf
}

// pressure is the state of one resource.
type pressure struct {
	condition       corev1.NodeConditionType
	resource        corev1.ResourceName
	reason, message string

	reported  bool
	lastShort time.Time
	victim    types.UID
	evictedAt time.Time
}

func newGuard(a *Agent) *guard {
	g := &guard{
		Agent: a, name: a.opened.Objects[0].Name, limiter: a.can.Limiter,
		checks: queue.New[string](a.clock), penalties: map[string]penalty{},
		memory: pressure{
			condition: corev1.NodeMemoryPressure, resource: corev1.ResourceMemory,
			reason: "KubeletHasInsufficientMemory", message: "kubelet has insufficient memory available",
		},
		processes: pressure{
			condition: corev1.NodePIDPressure, resource: "pids",
			reason: "KubeletHasInsufficientPID", message: "kubelet has insufficient PID available",
		},
	}
	g.disk.pressure = pressure{
		condition: corev1.NodeDiskPressure, resource: corev1.ResourceEphemeralStorage,
		reason: "KubeletHasDiskPressure", message: "kubelet has disk pressure",
	}
	g.disk.reminded = map[string]time.Time{}
	g.checks.Add(memoryCheck)
	g.checks.Add(diskCheck)
	return g
}

func (g *guard) run(ctx context.Context) {
	g.tasks.Go(func() { g.limiter.WatchMemory(ctx, func() { g.checks.Add(memoryCheck) }) })
	g.checks.Run(ctx, 2, func(check string) {
		next := g.checkMemory
		if check == diskCheck {
			next = g.checkDisk
		}
		delay := next(ctx)
		g.checks.AddAt(check, g.clock.Now().Add(delay))
	})
}

// running returns the pods that have a sandbox, and have not been evicted.
func (g *guard) running() (pods []*corev1.Pod) {
	for pod := range kinds.Pods.Find(g.store.Durable(), kinds.OnNode(g.name)) {
		if p := g.stateOf(pod); p != nil && p.eviction.Load() == nil && g.runtime.Inspect(pod.UID).Up {
			pods = append(pods, pod)
		}
	}
	return pods
}

// checkMemory looks at memory and processes, and returns the time until it should again.
func (g *guard) checkMemory(ctx context.Context) time.Duration {
	memory, tasks := g.limiter.Memory(), g.limiter.Tasks()
	g.report(&g.memory, memory)
	g.report(&g.processes, tasks)
	g.warnOfRefusedForks(ctx, tasks)
	switch {
	case g.awaitsVictim(&g.memory), g.awaitsVictim(&g.processes):
		return victimPoll
	case memory.Spare() < 0:
		g.relieve(&g.memory, memory, g.candidates(func(pod *corev1.Pod, load runtime.Load) candidate {
			return candidate{pod, load.Memory, requestOf(pod, corev1.ResourceMemory)}
		}))
	case tasks.Spare() < 0:
		g.relieve(&g.processes, tasks, g.candidates(func(pod *corev1.Pod, load runtime.Load) candidate {
			return candidate{pod: pod, used: load.Tasks}
		}))
	case memory.Spare() > memory.Threshold:
		return maxCheckDelay // The kernel raises an alert if that changes fast.
	}
	return minCheckDelay
}

func (g *guard) candidates(describe func(*corev1.Pod, runtime.Load) candidate) (all []candidate) {
	for _, pod := range g.running() {
		all = append(all, describe(pod, g.limiter.PodLoad(pod.UID)))
	}
	return all
}

// report keeps a resource's condition up to date.
func (g *guard) report(p *pressure, level runtime.Level) {
	now := g.clock.Now()
	if level.Spare() < 0 {
		p.lastShort = now
	}
	short := now.Sub(p.lastShort) < pressureHold
	if short == p.reported {
		return
	}
	p.reported = short
	c := *objects.NodeCondition(g.openedNode(g.name), p.condition)
	if short {
		c.Status, c.Reason, c.Message = corev1.ConditionTrue, p.reason, p.message
	}
	g.setCondition(g.name, c)
}

func (g *guard) awaitsVictim(p *pressure) bool {
	return g.clock.Now().Sub(p.evictedAt) < victimPatience && g.runtime.Inspect(p.victim).Up
}

// relieve evicts one of the candidates. Those that hold next to nothing are spared,
// since their end would not help a machine that something else has filled.
func (g *guard) relieve(p *pressure, level runtime.Level, candidates []candidate) {
	victim, found := chooseVictim(slices.DeleteFunc(candidates, func(c candidate) bool { return c.used < level.Threshold/8 }))
	if !found {
		return
	}
	show := amount
	if p == &g.processes {
		show = func(n int64) string { return fmt.Sprint(n) }
	}
	message := fmt.Sprintf("The node was low on resource: %s. Threshold quantity: %s, available: %s. The pod was using %s, request is %s.",
		p.resource, show(level.Threshold), show(level.Available), show(victim.used), show(victim.request))
	g.log.Warn("evicting a pod", "pod", victim.pod.Namespace+"/"+victim.pod.Name, "why", message)
	g.evict(victim.pod, eviction{reason: evicted, message: message, disruption: true})
	p.victim, p.evictedAt = victim.pod.UID, g.clock.Now()
}

// warnOfRefusedForks tells of the pods that have met their limit on processes.
// It reads the pods only when their number of processes has changed, which on an idle node it does not.
func (g *guard) warnOfRefusedForks(ctx context.Context, tasks runtime.Level) {
	if tasks == g.tasksSeen || g.clock.Now().Sub(g.forksChecked) < maxCheckDelay/2 {
		return
	}
	g.tasksSeen, g.forksChecked = tasks, g.clock.Now()
	refused := map[types.UID]int64{}
	for _, pod := range g.running() {
		load := g.limiter.PodLoad(pod.UID)
		refused[pod.UID] = load.RefusedForks
		if load.RefusedForks > g.refusedForks[pod.UID] && load.TaskLimit > 0 {
			g.warn(ctx, "Pod", &pod.ObjectMeta, "ProcessLimitReached",
				fmt.Sprintf("The pod was refused a process or thread at its limit of %d", load.TaskLimit))
		}
	}
	g.refusedForks = refused
}

func (g *guard) warn(ctx context.Context, kind string, about *metav1.ObjectMeta, reason, message string) {
	g.link.RecordEvent(ctx, &corev1.Event{
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: kind, Namespace: about.Namespace, Name: about.Name, UID: about.UID},
		Type:           corev1.EventTypeWarning, Reason: reason, Message: message,
		Source: corev1.EventSource{Component: nodeapi.Manager, Host: g.name},
	})
}
