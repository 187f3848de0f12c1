package agent

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	// The disk is checked again before this many bytes a second could use up what is spare.
	fastestWriting = 1 << 30
	// Unless the disk is short, measuring the pods takes no more than one part in this many of the time.
	measuringShare = 100
	// leastGrowth keeps a pod that writes a little from being blamed for a disk that something else has filled.
	leastGrowth = 4 << 20
	// claimReminder is how often a full PVC is told of, so that the event outlasts its hour.
	claimReminder = 30 * time.Minute
)

// diskState is what the disk check remembers.
type diskState struct {
	pressure
	// written is the limiter's figure at the last measurement, and next the earliest time for another.
	written        int64
	measured, next time.Time
	// before holds what each pod had when the disk last had room, or when another was evicted.
	// It is nil until the first measurement.
	before map[types.UID]int64
	// reminded holds when each PVC's UID, with a reason, was last warned of.
	reminded map[string]time.Time
	// These are the last measurements of each pod and of the disk. Unlike the rest, anybody may read them.
	latest    atomic.Pointer[map[types.UID]runtime.DiskUse]
	available atomic.Pointer[int64]
}

// diskUse returns what a pod had when the disk check last measured it.
func (a *Agent) diskUse(pod types.UID) (use runtime.DiskUse) {
	if a.guard == nil {
		return use
	}
	if latest := a.guard.disk.latest.Load(); latest != nil {
		use = (*latest)[pod]
	}
	return use
}

// checkDisk enforces the pods' limits on disk and relieves pressure. It returns the time until it should again.
func (g *guard) checkDisk(ctx context.Context) time.Duration {
	d, now := &g.disk, g.clock.Now()
	level, written := g.limiter.Disk()
	g.report(&d.pressure, level)
	d.available.Store(new(level.Available))
	if g.awaitsVictim(&d.pressure) {
		return victimPoll
	}
	if level.Spare() < 0 && written != d.written {
		g.limiter.FreeDisk()
		level, written = g.limiter.Disk()
	}
	short := level.Spare() < 0
	reminderDue := len(d.reminded) > 0 && now.Sub(d.measured) >= claimReminder
	if (written != d.written || reminderDue) && (short || !now.Before(d.next)) {
		d.written, d.measured = written, now
		g.measurePods(ctx, level)
		d.next = now.Add(max(maxCheckDelay/2, measuringShare*g.clock.Now().Sub(now)))
	}
	if short && !g.awaitsVictim(&d.pressure) {
		g.limiter.SpendReserve() // No pod is growing, so none will take it.
	}
	took := g.clock.Now().Sub(now)
	return min(max(seconds(level.Spare()/fastestWriting), minCheckDelay, took), maxCheckDelay)
}

func (g *guard) measurePods(ctx context.Context, level runtime.Level) {
	d := &g.disk
	maps.DeleteFunc(d.reminded, func(_ string, at time.Time) bool { return g.clock.Now().Sub(at) >= claimReminder })
	var growing []candidate
	totals, uses := map[types.UID]int64{}, map[types.UID]runtime.DiskUse{}
	for _, pod := range g.running() {
		use := g.limiter.PodDisk(ctx, pod.UID)
		totals[pod.UID], uses[pod.UID] = use.Total, use
		g.warnOfClaims(ctx, pod, use)
		if why := overLimit(pod, use); why != "" && priority(pod) < criticalPriority {
			g.evict(pod, eviction{reason: evicted, message: why})
			d.victim, d.evictedAt = pod.UID, g.clock.Now()
		} else if d.before != nil && use.Total-d.before[pod.UID] >= max(level.Threshold/8, leastGrowth) {
			growing = append(growing, candidate{pod, use.Total, requestOf(pod, corev1.ResourceEphemeralStorage)})
		}
	}
	d.latest.Store(&uses)
	if level.Spare() < 0 && !g.awaitsVictim(&d.pressure) {
		// A large database that grows slowly is not what is filling the disk.
		growth := func(c candidate) int64 { return c.used - d.before[c.pod.UID] }
		var fastest int64
		for _, c := range growing {
			fastest = max(fastest, growth(c))
		}
		g.relieve(&d.pressure, level, slices.DeleteFunc(growing, func(c candidate) bool { return growth(c) < fastest/2 }))
	}
	if level.Spare() >= 0 || len(growing) > 0 || d.before == nil {
		d.before = totals
	}
}

// overLimit returns, in a kubelet's words, which limit of its own on disk a pod has passed.
func overLimit(pod *corev1.Pod, use runtime.DiskUse) string {
	if use.Exempt {
		return ""
	}
	var total int64
	for _, v := range pod.Spec.Volumes {
		size := use.EmptyDirs[v.Name]
		total += size
		if v.EmptyDir != nil && v.EmptyDir.SizeLimit != nil && v.EmptyDir.SizeLimit.Sign() > 0 && size > v.EmptyDir.SizeLimit.Value() {
			return fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. ", v.Name, new(v.EmptyDir.SizeLimit.DeepCopy()))
		}
	}
	for _, size := range use.Containers {
		total += size
	}
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	if limit := limits[corev1.ResourceEphemeralStorage]; limit.Sign() > 0 && total > limit.Value() {
		return fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", &limit)
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if limit := c.Resources.Limits[corev1.ResourceEphemeralStorage]; limit.Sign() > 0 && use.Containers[c.Name] > limit.Value() {
			return fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. ", c.Name, &limit)
		}
	}
	return ""
}

// warnOfClaims tells of PVCs that near or pass their size. Nothing enforces that, since it would lose data.
func (g *guard) warnOfClaims(ctx context.Context, pod *corev1.Pod, use runtime.DiskUse) {
	for _, v := range pod.Spec.Volumes {
		used, measured := use.Claims[v.Name]
		claim := kinds.PersistentVolumeClaims.Get(g.store.Durable(), pod.Namespace, objects.ClaimOf(pod, &v))
		if !measured || claim == nil {
			continue
		}
		size, reason := claim.Status.Capacity[corev1.ResourceStorage], "VolumeNearlyFull"
		if used > size.Value() {
			reason = "VolumeOverSize"
		}
		topic := fmt.Sprint(claim.UID, reason, size.Value())
		if _, told := g.disk.reminded[topic]; told || used < size.Value()/10*9 {
			continue
		}
		g.disk.reminded[topic] = g.clock.Now()
		g.warn(ctx, "PersistentVolumeClaim", &claim.ObjectMeta, reason, fmt.Sprintf("The volume holds %s of its %s", amount(used), &size))
	}
}
