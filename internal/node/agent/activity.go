package agent

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// lastActivity holds the readings of CPU from which the next Activity counts.
type lastActivity struct {
	mu  sync.Mutex
	at  time.Time
	cpu map[string]time.Duration // by container ID, and the machine's under ""
}

// Activity implements nodeapi.Agent.
func (a *Agent) Activity(ctx context.Context, withPorts bool) (activity *nodeapi.Activity) {
	if a.can.Meter == nil || a.guard == nil {
		return nil
	}
	a.whileOpen(func() {
		activity = a.measureActivity()
		if a.opened.Served != nil {
			activity.Served = a.opened.Served(ctx)
		}
		if withPorts && a.opened.OpenPorts != nil {
			activity.Ports = a.opened.OpenPorts()
		}
	})
	return activity
}

func (a *Agent) measureActivity() *nodeapi.Activity {
	last := &a.lastActivity
	last.mu.Lock()
	defer last.mu.Unlock()
	now, readings := time.Now(), map[string]time.Duration{}
	// add counts all the CPU of a container that has started since the last time.
	add := func(use *nodeapi.Use, id string, started time.Time, usage runtime.Usage) {
		readings[id] = usage.CPU
		use.Memory += usage.Memory
		if before, known := last.cpu[id]; known || !last.at.IsZero() && started.After(last.at) {
			use.CPU += float64(max(usage.CPU-before, 0)) / float64(now.Sub(last.at))
		}
	}

	node := a.opened.Objects[0]
	activity := &nodeapi.Activity{Node: node.Name, Pods: map[types.UID]nodeapi.Use{}}
	if usage, err := a.can.Meter.NodeUsage(); err == nil {
		add(&activity.Machine, "", time.Time{}, usage)
	}
	if available := a.guard.disk.available.Load(); available != nil {
		activity.Machine.Disk = node.Status.Capacity.StorageEphemeral().Value() - *available
	}
	for pod := range kinds.Pods.Find(a.store.Durable(), kinds.OnNode(node.Name)) {
		sandbox := a.runtime.Inspect(pod.UID)
		if !sandbox.Up {
			continue
		}
		use := nodeapi.Use{Claims: a.diskUse(pod.UID).Claims}
		for _, run := range sandbox.Runs {
			if !run.Running() {
				continue
			}
			if usage, err := a.can.Meter.Usage(pod.UID, run.Container); err == nil {
				add(&use, run.ID, run.StartedAt, usage)
			}
		}
		activity.Pods[pod.UID] = use
	}
	last.at, last.cpu = now, readings
	return activity
}
