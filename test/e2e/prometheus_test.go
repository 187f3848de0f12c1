//go:build linux && prometheus

package e2e

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// scrapeJobs discover and trust their targets as the default jobs of Prometheus' Helm chart do.
const scrapeJobs = `
global: {scrape_interval: 3s, scrape_timeout: 3s}
scrape_configs:
- job_name: api
  kubernetes_sd_configs: [{role: endpointslice}]
  scheme: https
  tls_config: {ca_file: ACCOUNT/ca.crt}
  bearer_token_file: ACCOUNT/token
  relabel_configs:
  - source_labels: [__meta_kubernetes_namespace, __meta_kubernetes_service_name, __meta_kubernetes_endpointslice_port_name]
    regex: default;kubernetes;https
    action: keep
- job_name: endpoints # as earlier charts find the API
  kubernetes_sd_configs: [{role: endpoints}]
  scheme: https
  tls_config: {ca_file: ACCOUNT/ca.crt}
  bearer_token_file: ACCOUNT/token
  relabel_configs:
  - source_labels: [__meta_kubernetes_namespace, __meta_kubernetes_service_name, __meta_kubernetes_endpoint_port_name]
    regex: default;kubernetes;https
    action: keep
- &node
  job_name: nodes
  kubernetes_sd_configs: [{role: node}]
  scheme: https
  tls_config: {ca_file: ACCOUNT/ca.crt, insecure_skip_verify: true}
  bearer_token_file: ACCOUNT/token
- {<<: *node, job_name: cadvisor, metrics_path: /metrics/cadvisor}
- {<<: *node, job_name: resource, metrics_path: /metrics/resource}
- <<: *node
  job_name: proxied
  tls_config: {ca_file: ACCOUNT/ca.crt}
  relabel_configs:
  - {target_label: __address__, replacement: "kubernetes.default.svc:443"}
  - {source_labels: [__meta_kubernetes_node_name], target_label: __metrics_path__, replacement: /api/v1/nodes/$1/proxy/metrics/cadvisor}
`

func TestPrometheus(t *testing.T) {
	t.Run("on a server that listens on loopback", func(t *testing.T) {
		c := startCluster(t)
		c.loadTools()
		prometheusScrapes(newSpace(t, c, "monitoring"), c.field("nodes", ".items[0].metadata.name"), 1)
	})
	t.Run("on a joined node", func(t *testing.T) {
		l := newLAN(t)
		c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
		w := c.join(l, "worker")
		w.loadTools()
		prometheusScrapes(newSpace(t, c, "monitoring"), w.name, 2)
	})
}

// prometheusScrapes runs the static Prometheus on PATH in a pod on a node, and asks it what dashboards and alerts do.
func prometheusScrapes(s *space, node string, nodes int) {
	path, err := exec.LookPath("prometheus")
	s.check(err)
	path, err = filepath.EvalSymlinks(path)
	s.check(err)
	s.createMeasured(node)
	s.as("default", "get, list, watch", "nodes, nodes/metrics, nodes/proxy, services, endpoints, pods")
	s.kubectl("create", "clusterrole", "more", "--verb=list,watch", "--resource=endpointslices")
	s.kubectl("create", "clusterrolebinding", "more", "--clusterrole=more", "--serviceaccount=monitoring:default")
	s.kubectl("create", "clusterrolebinding", "api", "--clusterrole=system:monitoring", "--serviceaccount=monitoring:default")
	s.kubectl("create", "configmap", "jobs",
		"--from-literal=jobs.yml="+strings.ReplaceAll(scrapeJobs, "ACCOUNT", "/var/run/secrets/kubernetes.io/serviceaccount"))
	s.create("prometheus", fmt.Sprintf(`{nodeName: %s,
		volumes: [{name: program, hostPath: {path: %q}}, {name: jobs, configMap: {name: jobs}}],
		containers: [{command: [/prometheus, --config.file=/jobs/jobs.yml], readinessProbe: {httpGet: {port: 9090, path: /-/ready}},
			volumeMounts: [{name: program, mountPath: /prometheus, readOnly: true}, {name: jobs, mountPath: /jobs}]}]}`, node, path))
	s.await("prometheus", "Running ready")

	s.eventually(func() error {
		// conda-forge's 2.34 reads only a version of EndpointSlices that Kubernetes dropped in 1.25.
		if s.query(`up{job="api"}`) == "api=1" {
			s.Log("the API server is found by its EndpointSlice")
		} else if log := s.logs("prometheus", ""); !strings.Contains(log, "failed to list *v1beta1.EndpointSlice") {
			return fmt.Errorf("the API server is not found by its EndpointSlice:\n%s", log)
		}
		return nil
	})
	const measured = `{job="cadvisor", pod="measured", container!="", image!=""}`
	for _, q := range [][2]string{
		{`sum by (job) (up{job!="api"})`, fmt.Sprintf("cadvisor=%d endpoints=1 nodes=%[1]d proxied=%[1]d resource=%[1]d", nodes)},
		{`sum(rate(apiserver_request_total[1m])) > bool 0`, "1"},
		{`count(machine_memory_bytes > on (job, instance) container_memory_working_set_bytes{job="cadvisor", id="/"})`, fmt.Sprint(nodes)},
		{`sum(rate(container_cpu_usage_seconds_total{job="cadvisor", pod="prometheus", image!=""}[1m])) > bool 0`, "1"},
		{`sum(rate(container_network_receive_bytes_total{job="cadvisor", pod="prometheus"}[1m])) > bool 0`, "1"},
		{`sum(container_memory_working_set_bytes` + measured + ` / container_spec_memory_limit_bytes) > bool 30 / 128`, "1"},
		{`sum(container_cpu_cfs_throttled_periods_total` + measured + ` / container_cpu_cfs_periods_total) > bool 0`, "1"},
		{`sum(round(8 * kubelet_volume_stats_available_bytes / kubelet_volume_stats_capacity_bytes))`, "7"},
	} {
		s.becomes(func() string { return s.query(q[0]) }, q[1])
	}
}

// query returns the values of an instant vector, each after its job if it has one.
func (s *space) query(expression string) string {
	var answer struct {
		Data struct {
			Result []struct {
				Metric struct{ Job string }
				Value  [2]any
			}
		}
	}
	path := "/api/v1/namespaces/" + s.name + "/pods/prometheus:9090/proxy/api/v1/query?query=" + url.QueryEscape(expression)
	s.check(json.Unmarshal([]byte(s.kubectl("get", "--raw", path)), &answer))
	var values []string
	for _, r := range answer.Data.Result {
		values = append(values, strings.TrimPrefix(fmt.Sprint(r.Metric.Job, "=", r.Value[1]), "="))
	}
	slices.Sort(values)
	return strings.Join(values, " ")
}
