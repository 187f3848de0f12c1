package kubelet

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsv1alpha1 "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Summary returns /stats/summary. Its rates of CPU use are those of the metrics API, since a rate takes two readings.
func (r *Report) Summary(nodeRates []metricsv1beta1.NodeMetrics, podRates []metricsv1beta1.PodMetrics) statsv1alpha1.Summary {
	var nodeRate *uint64
	for _, m := range nodeRates {
		nodeRate = new(nanoCores(m.Usage))
	}
	rates := map[[3]string]*uint64{}
	for _, pod := range podRates {
		for _, c := range pod.Containers {
			rates[[3]string{pod.Namespace, pod.Name, c.Name}] = new(nanoCores(c.Usage))
		}
	}
	out := statsv1alpha1.Summary{
		Node: statsv1alpha1.NodeStats{
			NodeName: r.node.Name, StartTime: metav1.NewTime(r.stats.Boot), CPU: r.cpu(r.stats.Machine, nodeRate),
			Memory: r.memory(r.stats.Machine), Network: r.network(r.stats.Network), Fs: r.fileSystem(r.stats.Disk),
		},
		Pods: []statsv1alpha1.PodStats{},
	}
	for _, p := range r.pods {
		out.Pods = append(out.Pods, r.podSummary(p, func(container string) *uint64 {
			return rates[[3]string{p.pod.Namespace, p.pod.Name, container}]
		}))
	}
	return out
}

func (r *Report) podSummary(p podReport, rateOf func(container string) *uint64) statsv1alpha1.PodStats {
	out := statsv1alpha1.PodStats{
		PodRef:    statsv1alpha1.PodReference{Namespace: p.pod.Namespace, Name: p.pod.Name, UID: string(p.pod.UID)},
		StartTime: ptr.Deref(p.pod.Status.StartTime, metav1.Time{}),
		Memory:    r.memory(p.stats.Counters), Network: r.network(p.stats.Network),
		Containers: []statsv1alpha1.ContainerStats{},
	}
	var rate uint64
	var ephemeral int64
	for _, c := range p.containers {
		out.Containers = append(out.Containers, statsv1alpha1.ContainerStats{
			Name: c.name, StartTime: metav1.NewTime(c.Started), CPU: r.cpu(c.Counters, rateOf(c.name)), Memory: r.memory(c.Counters),
			Rootfs: r.partOfDisk(c.Disk),
		})
		rate, ephemeral = rate+ptr.Deref(rateOf(c.name), 0), ephemeral+c.Disk
	}
	for _, v := range p.volumes {
		volume := statsv1alpha1.VolumeStats{Name: v.name, FsStats: *r.fileSystem(v.FileSystem)}
		if v.claim != "" {
			volume.PVCRef = &statsv1alpha1.PVCReference{Namespace: p.pod.Namespace, Name: v.claim}
		} else {
			volume.FsStats, ephemeral = *r.partOfDisk(v.Used), ephemeral+v.Used
		}
		out.VolumeStats = append(out.VolumeStats, volume)
	}
	out.CPU, out.EphemeralStorage = r.cpu(p.stats.Counters, &rate), r.partOfDisk(ephemeral)
	return out
}

func nanoCores(usage corev1.ResourceList) uint64 {
	return uint64(usage.Cpu().ScaledValue(resource.Nano))
}

func count(n int64) *uint64 { return new(uint64(max(n, 0))) }

func (r *Report) time() metav1.Time { return metav1.NewTime(r.stats.Time) }

func (r *Report) cpu(c nodeapi.Counters, rate *uint64) *statsv1alpha1.CPUStats {
	return &statsv1alpha1.CPUStats{Time: r.time(), UsageNanoCores: rate, UsageCoreNanoSeconds: count(c.CPU.Nanoseconds())}
}

func (r *Report) memory(c nodeapi.Counters) *statsv1alpha1.MemoryStats {
	out := &statsv1alpha1.MemoryStats{
		Time: r.time(), UsageBytes: count(c.Memory), WorkingSetBytes: count(c.WorkingSet), RSSBytes: count(c.RSS),
		PageFaults: count(c.PageFaults), MajorPageFaults: count(c.MajorFaults),
	}
	if c.MemoryLimit > 0 {
		out.AvailableBytes = count(c.MemoryLimit - c.WorkingSet)
	}
	return out
}

func (r *Report) network(link *nodeapi.Interface) *statsv1alpha1.NetworkStats {
	if link == nil {
		return nil
	}
	counts := statsv1alpha1.InterfaceStats{
		Name: link.Name, RxBytes: &link.Received.Bytes, RxErrors: &link.Received.Errors,
		TxBytes: &link.Transmitted.Bytes, TxErrors: &link.Transmitted.Errors,
	}
	return &statsv1alpha1.NetworkStats{Time: r.time(), InterfaceStats: counts, Interfaces: []statsv1alpha1.InterfaceStats{counts}}
}

func (r *Report) fileSystem(fs nodeapi.FileSystem) *statsv1alpha1.FsStats {
	return &statsv1alpha1.FsStats{
		Time: r.time(), CapacityBytes: count(fs.Capacity), AvailableBytes: count(fs.Available), UsedBytes: count(fs.Used),
		Inodes: count(fs.Inodes), InodesFree: count(fs.FreeInodes), InodesUsed: count(fs.Inodes - fs.FreeInodes),
	}
}

// partOfDisk describes files on the node's disk, whose inodes nothing counts.
func (r *Report) partOfDisk(used int64) *statsv1alpha1.FsStats {
	out := r.fileSystem(r.stats.Disk)
	out.UsedBytes, out.InodesUsed = count(used), nil
	return out
}
