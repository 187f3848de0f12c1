package kubelet

import (
	"maps"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Metrics returns the kubelet's own: what runs, and how full the claims are.
func (r *Report) Metrics() *Families {
	f, containers := newFamilies(), 0
	seen := map[[2]string]bool{} // Pods may share a claim.
	for _, p := range r.pods {
		containers += len(p.containers)
		for _, v := range p.volumes {
			key := [2]string{p.pod.Namespace, v.claim}
			if v.claim == "" || seen[key] {
				continue
			}
			seen[key] = true
			l := labels{}.with("namespace", p.pod.Namespace, "persistentvolumeclaim", v.claim)
			f.add("kubelet_volume_stats_capacity_bytes", l, float64(v.Capacity))
			f.add("kubelet_volume_stats_available_bytes", l, float64(v.Available))
			f.add("kubelet_volume_stats_used_bytes", l, float64(v.Used))
			f.add("kubelet_volume_stats_inodes", l, float64(v.Inodes))
			f.add("kubelet_volume_stats_inodes_free", l, float64(v.FreeInodes))
			f.add("kubelet_volume_stats_inodes_used", l, float64(v.Inodes-v.FreeInodes))
		}
	}
	f.add("kubelet_node_name", labels{}.with("node", r.node.Name), 1)
	f.add("kubelet_running_pods", nil, float64(len(r.pods)))
	f.add("kubelet_running_containers", labels{}.with("container_state", "running"), float64(containers))
	f.add("kubernetes_build_info", labels{}.with("git_version", r.node.Status.NodeInfo.KubeletVersion), 1)
	return f
}

// ResourceMetrics returns what metrics-server reads, which needs timestamps.
func (r *Report) ResourceMetrics() *Families {
	f := newFamilies()
	f.timestamp = new(r.stats.Time.UnixMilli())
	use := func(of string, l labels, c nodeapi.Counters) {
		f.add(of+"_cpu_usage_seconds_total", l, c.CPU.Seconds())
		f.add(of+"_memory_working_set_bytes", l, float64(c.WorkingSet))
	}
	use("node", nil, r.stats.Machine)
	for _, p := range r.pods {
		pod := labels{}.with("namespace", p.pod.Namespace, "pod", p.pod.Name)
		use("pod", pod, p.stats.Counters)
		for _, c := range p.containers {
			l := labels{}.with("container", c.name, "namespace", p.pod.Namespace, "pod", p.pod.Name)
			use("container", l, c.Counters)
			f.add("container_start_time_seconds", l, seconds(c.Started))
		}
	}
	f.add("resource_scrape_error", nil, 0)
	return f
}

// CadvisorMetrics returns the counters of the machine, of each pod as a whole, and of each container.
func (r *Report) CadvisorMetrics() *Families {
	f := newFamilies()
	capacity := r.node.Status.Capacity
	f.add("machine_cpu_cores", nil, new(capacity.Cpu().DeepCopy()).AsApproximateFloat64())
	f.add("machine_memory_bytes", nil, float64(capacity.Memory().Value()))
	disk := func(l labels, used int64) {
		l = l.with("device", r.stats.Disk.Device)
		f.add("container_fs_usage_bytes", l, float64(used))
		f.add("container_fs_limit_bytes", l, float64(r.stats.Disk.Capacity))
	}

	machine := labels{}.with("container", "", "id", "/", "image", "", "name", "", "namespace", "", "pod", "")
	f.addCounters(machine, r.stats.Machine)
	f.addInterface(machine, r.stats.Network)
	disk(machine, r.stats.Disk.Used)
	for _, p := range r.pods {
		group := func(container, id, image, name string) labels {
			return labels{}.with("container", container, "id", id, "image", image, "name", name,
				"namespace", p.pod.Namespace, "pod", p.pod.Name)
		}
		f.addCounters(group("", p.stats.Cgroup, "", ""), p.stats.Counters)
		// Upstream counts traffic for the pod's pause container, and many queries ask for an image and a name.
		f.addInterface(group("", p.stats.Cgroup, "pause", string(p.pod.UID)), p.stats.Network)
		for _, c := range p.containers {
			l := group(c.name, c.Cgroup, c.Image, c.ID[strings.LastIndex(c.ID, "/")+1:])
			f.addCounters(l, c.Counters)
			disk(l, c.Disk)
			f.add("container_spec_cpu_shares", l, float64(c.CPUShares))
			f.add("container_start_time_seconds", l, seconds(c.Started))
			f.add("container_last_seen", l, seconds(r.stats.Time))
		}
	}
	return f
}

func (f *Families) addCounters(l labels, c nodeapi.Counters) {
	f.add("container_cpu_usage_seconds_total", l.with("cpu", "total"), c.CPU.Seconds())
	f.add("container_cpu_user_seconds_total", l, c.UserCPU.Seconds())
	f.add("container_cpu_system_seconds_total", l, c.SystemCPU.Seconds())
	if q := c.Quota; q != nil {
		f.add("container_spec_cpu_quota", l, float64(q.Limit.Microseconds()))
		f.add("container_spec_cpu_period", l, float64(q.Period.Microseconds()))
		f.add("container_cpu_cfs_periods_total", l, float64(q.Periods))
		f.add("container_cpu_cfs_throttled_periods_total", l, float64(q.ThrottledPeriods))
		f.add("container_cpu_cfs_throttled_seconds_total", l, q.Throttled.Seconds())
	}
	f.add("container_memory_usage_bytes", l, float64(c.Memory))
	f.add("container_memory_working_set_bytes", l, float64(c.WorkingSet))
	f.add("container_memory_rss", l, float64(c.RSS))
	f.add("container_memory_cache", l, float64(c.Cache))
	f.add("container_memory_swap", l, float64(c.Swap))
	f.add("container_spec_memory_limit_bytes", l, float64(c.MemoryLimit))
	f.add("container_oom_events_total", l, float64(c.OOMKills))
	f.add("container_threads", l, float64(c.Threads))
	for _, device := range slices.Sorted(maps.Keys(c.IO)) {
		io, l := c.IO[device], l.with("device", device)
		f.add("container_fs_reads_total", l, float64(io.Reads))
		f.add("container_fs_writes_total", l, float64(io.Writes))
		f.add("container_fs_reads_bytes_total", l, float64(io.ReadBytes))
		f.add("container_fs_writes_bytes_total", l, float64(io.WrittenBytes))
	}
}

func (f *Families) addInterface(l labels, link *nodeapi.Interface) {
	if link == nil {
		return
	}
	l = l.with("interface", link.Name)
	add := func(prefix string, flow nodeapi.Flow) {
		f.add(prefix+"_bytes_total", l, float64(flow.Bytes))
		f.add(prefix+"_packets_total", l, float64(flow.Packets))
		f.add(prefix+"_errors_total", l, float64(flow.Errors))
		f.add(prefix+"_packets_dropped_total", l, float64(flow.Dropped))
	}
	add("container_network_receive", link.Received)
	add("container_network_transmit", link.Transmitted)
}
