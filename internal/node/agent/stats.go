package agent

import (
	"maps"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Stats implements nodeapi.Agent.
func (a *Agent) Stats() (stats *nodeapi.Stats) {
	if a.can.Stats != nil {
		a.whileOpen(func() { stats = a.can.Stats() })
	}
	if stats == nil {
		return nil
	}
	for uid, pod := range stats.Pods {
		use := a.diskUse(uid)
		pod.Volumes = map[string]int64{}
		maps.Copy(pod.Volumes, use.EmptyDirs)
		maps.Copy(pod.Volumes, use.Claims)
		for name, container := range pod.Containers {
			container.Disk = use.Containers[name]
			pod.Containers[name] = container
		}
		stats.Pods[uid] = pod
	}
	return stats
}
