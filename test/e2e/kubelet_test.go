//go:build linux

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"k8s.io/client-go/rest"
	statsv1alpha1 "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const mib = 1 << 20

// createMeasured starts the pod "measured", which holds 30 MiB of memory, has written 8 MiB to a claim of 64, and is throttled.
func (s *space) createMeasured(node string) {
	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}}`)
	s.create("measured", `{nodeSelector: {kubernetes.io/hostname: `+node+`},
		volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: scratch, emptyDir: {}}],
		containers: [{args: [do, grow /data/file 8 0, grow /scratch/file 2 0, fill 30, mirror], readinessProbe: {tcpSocket: {port: 8080}},
			resources: {limits: {cpu: 100m, memory: 128Mi}},
			volumeMounts: [{name: data, mountPath: /data}, {name: scratch, mountPath: /scratch}]}]}`)
	s.await("measured", "Running ready")
}

// A reading is a series, as its name and some of its labels, and the range that it must be in.
type reading struct {
	name, labels string
	least, most  float64
}

// check finds the one series of a scrape that matches.
func (r reading) check(families map[string]*dto.MetricFamily) error {
	found := slices.DeleteFunc(slices.Clone(families[r.name].GetMetric()), func(m *dto.Metric) bool {
		return slices.ContainsFunc(strings.Fields(r.labels), func(wanted string) bool {
			return !slices.ContainsFunc(m.Label, func(l *dto.LabelPair) bool { return l.GetName()+"="+l.GetValue() == wanted })
		})
	})
	if len(found) != 1 {
		return fmt.Errorf("%d series match %s{%s}", len(found), r.name, r.labels)
	}
	if value := found[0].GetGauge().GetValue() + found[0].GetCounter().GetValue(); value < r.least || value > r.most {
		return fmt.Errorf("%s{%s} is %v, want %v to %v", r.name, r.labels, value, r.least, r.most)
	}
	return nil
}

// kubeletMeasures needs the pods of createMirrors and proxyWakesAPod.
func kubeletMeasures(s *space, node string) {
	s.createMeasured(node)
	s.contains(s.ask(s.config, "PUT", "pods/measured:8080/proxy/answer", strings.Repeat("x", 100<<10)), "200")
	const lots = 1e15
	pod, claim := "namespace="+s.name+" pod=measured", "namespace="+s.name+" persistentvolumeclaim=data"
	container := pod + " container=main"
	for path, readings := range map[string][]reading{
		"metrics": {
			{"kubelet_node_name", "node=" + node, 1, 1},
			{"kubelet_running_pods", "", 4, 4},
			{"kubelet_running_containers", "container_state=running", 3, 3},
			{"kubelet_volume_stats_capacity_bytes", claim, 64 * mib, 64 * mib},
			{"kubelet_volume_stats_used_bytes", claim, 8 * mib, 9 * mib},
			{"kubelet_volume_stats_available_bytes", claim, 55 * mib, 56 * mib},
		},
		"metrics/resource": {
			{"node_cpu_usage_seconds_total", "", 1, lots},
			{"node_memory_working_set_bytes", "", 30 * mib, lots},
			{"pod_memory_working_set_bytes", pod, 30 * mib, 128 * mib},
			{"container_cpu_usage_seconds_total", container, 0.001, 60},
			{"container_start_time_seconds", container, 1.7e9, lots},
		},
		"metrics/cadvisor": {
			{"machine_cpu_cores", "", 1, 4096},
			{"container_memory_working_set_bytes", "id=/", 30 * mib, lots},
			{"container_network_receive_bytes_total", "id=/", 1, lots},
			{"container_memory_working_set_bytes", container + " image=tools:v1", 30 * mib, 128 * mib},
			{"container_memory_rss", container, 30 * mib, 60 * mib},
			{"container_spec_memory_limit_bytes", container, 128 * mib, 128 * mib},
			{"container_spec_memory_limit_bytes", "namespace=" + s.name + " pod=web container=main", 0, 0},
			{"container_cpu_usage_seconds_total", pod + " container=", 0.001, 60},
			{"container_spec_cpu_quota", container, 10_000, 10_000},
			{"container_cpu_cfs_throttled_periods_total", container, 1, lots},
			{"container_threads", container, 2, 100},
			{"container_network_receive_bytes_total", pod + " interface=eth0", 100 << 10, mib},
			{"container_network_transmit_bytes_total", pod + " interface=eth0", 100, 50 << 10},
		},
	} {
		s.eventually(func() error { // The disk is checked now and then.
			text := s.kubectl("get", "--raw", "/api/v1/nodes/"+node+"/proxy/"+path)
			families, err := new(expfmt.NewTextParser(model.LegacyValidation)).TextToMetricFamilies(strings.NewReader(text + "\n"))
			for _, r := range readings {
				err = errors.Join(err, r.check(families))
			}
			return err
		})
	}

	var summary statsv1alpha1.Summary
	s.check(json.Unmarshal([]byte(s.kubectl("get", "--raw", "/api/v1/nodes/"+node+"/proxy/stats/summary")), &summary))
	i := slices.IndexFunc(summary.Pods, func(p statsv1alpha1.PodStats) bool { return p.PodRef.Name == "measured" })
	p, main := summary.Pods[i], summary.Pods[i].Containers[0]
	s.same(fmt.Sprintln(summary.Node.NodeName, summary.Node.CPU.UsageNanoCores != nil, *summary.Node.Fs.UsedBytes > 0),
		fmt.Sprintln(node, true, true))
	s.same(fmt.Sprintln(main.Name, main.CPU.UsageNanoCores != nil, (*main.Memory.WorkingSetBytes+*main.Memory.AvailableBytes)/mib),
		"main true 128\n")
	s.same(fmt.Sprintln(p.VolumeStats[0].PVCRef.Name, *p.VolumeStats[0].UsedBytes/mib, *p.EphemeralStorage.UsedBytes/mib), "data 8 2\n")
	s.contains(s.kubectl("get", "--raw", "/api/v1/nodes/"+node+"/proxy/pods"), `"name": "measured"`)
	s.same(s.kubectl("get", "--raw", "/api/v1/nodes/"+node+"/proxy/healthz"), "ok")
}

// scrape gets a path at a node's kubelet port, from the machine of the tests.
func (s *space) scrape(config *rest.Config, address, path string) string {
	config = rest.CopyConfig(config)
	config.ServerName = "kubernetes"
	client, err := rest.HTTPClientFor(config)
	s.check(err)
	resp, err := client.Get("https://" + address + ":10250" + path)
	s.check(err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	s.check(err)
	return fmt.Sprint(resp.StatusCode, " ", string(body))
}

func kubeletPortIsForTheClusterAlone(s *space, l *lan, own string, w worker) {
	metrics, stats := s.as("default", "get", "nodes/metrics"), s.as("stats", "get", "nodes/stats")
	proxies := s.as("all", "get", "nodes/proxy")
	scrapers := []string{s.scraperOn(own), s.scraperOn(w.name)}
	stranger := l.add("stranger")
	s.apply(`{apiVersion: v1, kind: Service, metadata: {name: claimant},
  spec: {type: LoadBalancer, externalIPs: [` + w.address + `], selector: {app: on-worker}, ports: [{port: 10250, targetPort: 8080}]}}`)
	s.awaitEvents("claimant", "PortInUse")
	for node, address := range map[string]string{own: l.address(1), w.name: w.address} {
		s.same(s.cluster.field("node/"+node, ".status.daemonEndpoints.kubeletEndpoint.Port"), "10250")
		for _, scraper := range scrapers {
			s.contains(s.get(scraper+"/scrape?https://"+address+":10250/metrics", ""), fmt.Sprintf("kubelet_node_name{node=%q} 1", node))
		}
		s.contains(s.scrape(metrics, address, "/metrics/cadvisor"), "200 # TYPE")
		s.contains(s.scrape(stats, address, "/stats/summary"), "200 {", `"nodeName": "`+node)
		s.contains(s.scrape(proxies, address, "/pods"), "200 {", "PodList")
		s.contains(s.scrape(metrics, address, "/stats/summary"), "403 {", "nodes/stats")
		s.contains(s.scrape(metrics, address, "/metrics/../pods"), "403 {", "nodes/proxy")
		s.contains(s.scrape(stats, address, "/metrics"), "403 {", "nodes/metrics")
		s.contains(s.scrape(rest.AnonymousClientConfig(s.config), address, "/healthz"), "401 {")
		s.contains(s.scrape(s.config, address, "/api/v1/secrets"), "404 {")
		s.contains(s.ask(metrics, "GET", "nodes/"+node+"/proxy/metrics"), "403", "nodes/proxy")
		err := stranger.within(func() error {
			conn, err := net.Dial("tcp", address+":10250")
			if err == nil {
				_ = conn.Close()
			}
			return err
		})
		if !errors.Is(err, syscall.ECONNREFUSED) {
			s.Errorf("another machine's connection to %s: %v", node, err)
		}
	}
}

// scraperOn starts a pod of the application, and returns its URL.
func (s *space) scraperOn(node string) string {
	s.create("on-"+node, `{nodeName: `+node+`, containers: [{image: "app:v1", readinessProbe: {tcpSocket: {port: 8080}}}]}`)
	return "http://" + s.await("on-"+node, "Running ready").Status.PodIP + ":8080"
}

// apiHasEndpoints needs a pod of scraperOn, which must reach the endpoint and find a valid certificate there.
func apiHasEndpoints(s *space, node, want string) {
	s.same(s.cluster.field("endpoints/kubernetes", ".subsets[*].addresses[*].ip}:{.subsets[*].ports[*].port"), want)
	s.same(s.cluster.field("endpointslice/kubernetes", ".endpoints[*].addresses[*]}:{.ports[*].port"), want)
	scraper := "http://" + s.pod("on-"+node).Status.PodIP + ":8080"
	s.contains(s.get(scraper+"/api?https://"+want+"/api", ""), "APIVersions")
}

// scrapesOnLoopback is for a server that no other machine can reach, as is the default.
func scrapesOnLoopback(s *space) {
	node := s.cluster.field("nodes", ".items[0].metadata.name")
	s.as("default", "get", "nodes/metrics")
	scraper, address := s.scraperOn(node), s.cluster.field("node/"+node, ".status.addresses[0].address")
	s.contains(s.get(scraper+"/scrape?https://"+address+":10250/metrics", ""), "kubelet_node_name")
	s.contains(s.scrape(s.config, address, "/metrics"), "kubelet_node_name")
	apiHasEndpoints(s, node, "10.96.0.1:443")
}
