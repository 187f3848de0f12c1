package ops

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A Machine is a node, with its measurements and what it has in all: cores, and bytes.
type Machine struct {
	history.Series
	Ready  bool    `json:"ready"`
	CPU    float64 `json:"cpu"`
	Memory int64   `json:"memory"`
	Disk   int64   `json:"disk,omitempty"`
}

// Backup is how the last full backup went. Its Outcome is "None" if there has been none.
type Backup struct {
	Outcome     string    `json:"outcome"`
	Message     string    `json:"message,omitempty"`
	Started     time.Time `json:"started,omitzero"`
	LastSuccess time.Time `json:"lastSuccess,omitzero"`
}

// measurements are a report's series by subject. The frame is nil if there was no report.
type measurements struct {
	frame  *history.Frame
	series map[history.Subject]history.Series
}

// readHistory asks only a Wherry, since another cluster would refuse the route as if the user lacked a right.
func (c *Client) readHistory(ctx context.Context, in *inventory, path string, span time.Duration) (m measurements) {
	if !version.IsWherry(in.version) || !slices.ContainsFunc(c.kinds, metricsKind("PodMetrics", "pods").same) {
		return m
	}
	request := c.core.RESTClient().Get().AbsPath(path).Param(history.SpanParameter, cmp.Or(span, defaultSpan).String())
	body, err := request.Param("namespace", in.namespace).DoRaw(ctx)
	var report history.Report
	if err == nil {
		err = json.Unmarshal(body, &report)
	}
	if err != nil {
		in.omit("measurements", err)
		return m
	}
	m = measurements{&report.Frame, map[history.Subject]history.Series{}}
	for _, s := range report.Series {
		m.series[s.Subject] = s
	}
	in.listening = append(in.listening, report.Ports...)
	return m
}

func metricsKind(name, resource string) kind {
	version := metricsv1beta1.SchemeGroupVersion
	return kind{APIResource: metav1.APIResource{
		Group: version.Group, Version: version.Version, Kind: name, Name: resource, Namespaced: resource == "pods",
	}}
}

func (k kind) same(other kind) bool { return k.is(other.Group, other.Kind) }

// readMetrics returns what `kubectl top` would show, for a cluster that has no history.
func readMetrics[T any](ctx context.Context, c *Client, in *inventory, k kind) []*T {
	list, err := c.quietly(k, in.namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		in.omit("measurements", err)
		return nil
	}
	return allAs[T](list.Items)
}

func addUsage(to *history.Series, usage corev1.ResourceList) {
	to.Now = cmp.Or(to.Now, &history.Point{At: time.Now().Unix()})
	to.Now.CPU += float32(usage.Cpu().AsApproximateFloat64())
	to.Now.Memory += float32(usage.Memory().Value())
}

// measure gives applications their measurements.
func (c *Client) measure(ctx context.Context, in *inventory, span time.Duration, applications []*Application) measurements {
	m := c.readHistory(ctx, in, history.WorkloadsPath, span)
	byPod := map[string]*Application{}
	for _, app := range applications {
		if s, found := m.series[app.Subject]; found {
			app.Series = s
		}
		for _, pod := range app.pods {
			byPod[key(pod)] = app
		}
	}
	if m.frame != nil {
		return m
	}
	for _, pod := range readMetrics[metricsv1beta1.PodMetrics](ctx, c, in, metricsKind("PodMetrics", "pods")) {
		for _, container := range pod.Containers {
			if app := byPod[key(pod)]; app != nil {
				addUsage(&app.Series, container.Usage)
			}
		}
	}
	return m
}

func (c *Client) machines(ctx context.Context, in *inventory, span time.Duration) (machines []Machine) {
	m := c.readHistory(ctx, in, history.NodesPath, span)
	usage := map[string]corev1.ResourceList{}
	if m.frame == nil {
		for _, node := range readMetrics[metricsv1beta1.NodeMetrics](ctx, c, in, metricsKind("NodeMetrics", "nodes")) {
			usage[node.Name] = node.Usage
		}
	}
	for _, node := range in.nodes {
		subject, has := history.Subject{Kind: "Node", Name: node.Name}, node.Status.Capacity
		machine := Machine{
			Series: m.series[subject], Ready: objects.NodeReady(node),
			CPU: has.Cpu().AsApproximateFloat64(), Memory: has.Memory().Value(), Disk: has.StorageEphemeral().Value(),
		}
		machine.Subject = subject
		if usage[node.Name] != nil {
			addUsage(&machine.Series, usage[node.Name])
		}
		machines = append(machines, machine)
	}
	return machines
}

// lastBackup returns nil if there has been none, unless the cluster is one that should have them.
func (c *Client) lastBackup(ctx context.Context, in *inventory, expected bool) *Backup {
	list, err := c.core.ConfigMaps(metav1.NamespaceSystem).List(ctx, named(objects.LastBackup))
	switch {
	case err != nil && expected:
		in.omit("the last backup", err)
		return nil
	case err != nil, len(list.Items) == 0 && !expected:
		return nil
	case len(list.Items) == 0:
		return &Backup{Outcome: "None"}
	}
	record := list.Items[0].Data
	b := &Backup{Outcome: record[objects.BackupOutcome], Message: record[objects.BackupMessage]}
	b.Started, _ = time.Parse(time.RFC3339, record[objects.BackupStarted]) // A time that is missing stays zero.
	b.LastSuccess, _ = time.Parse(time.RFC3339, record[objects.BackupLastSuccess])
	return b
}
