package recorder

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

// Routes returns the routes of package history. Whoever may use `kubectl top` on a subject may read its past.
func (r *Recorder) Routes() map[string]api.Route {
	return map[string]api.Route{
		"GET " + history.WorkloadsPath: {Serve: r.serveWorkloads},
		"GET " + history.NodesPath:     {Serve: r.serveNodes},
	}
}

func (r *Recorder) serveWorkloads(c *api.Call) error {
	query := c.Query()
	namespace, kind, name := query.Get("namespace"), query.Get("kind"), query.Get("name")
	if err := c.AuthorizeIn(namespace, "list", metricsv1beta1.Resource("pods")); err != nil {
		return err
	}
	report, _, err := r.report(c, func(s history.Subject) bool {
		wanted := history.Subject{Kind: cmp.Or(kind, s.Kind), Namespace: cmp.Or(namespace, s.Namespace), Name: cmp.Or(name, s.Name)}
		return s.Namespace != "" && s == wanted
	})
	if err != nil {
		return err
	}
	return c.SendJSON(report)
}

func (r *Recorder) serveNodes(c *api.Call) error {
	if err := c.AuthorizeAs("list", metricsv1beta1.Resource("nodes"), ""); err != nil {
		return err
	}
	report, listening, err := r.report(c, func(s history.Subject) bool { return s.Namespace == "" })
	if err != nil {
		return err
	}
	state := r.cfg.Store.Durable()
	ports := []lookup.Port{}
	for _, number := range slices.Compact(slices.Sorted(slices.Values(listening))) {
		ports = append(ports, lookup.Port{Protocol: corev1.ProtocolTCP, Number: int32(number)})
	}
	if len(slices.Collect(kinds.Nodes.List(state, ""))) > 1 {
		ports = append(ports, lookup.Port{Protocol: corev1.ProtocolUDP, Number: lookup.TunnelPort})
	}
	holders := lookup.ReservedPorts(state)
	for _, p := range ports {
		report.Ports = append(report.Ports, history.Port{Protocol: string(p.Protocol), Number: p.Number, Holder: holders[p]})
	}
	return c.SendJSON(report)
}

// report returns the history of some subjects up to this moment, and the ports that the nodes listen on.
func (r *Recorder) report(c *api.Call, wanted func(history.Subject) bool) (history.Report, []uint16, error) {
	text := cmp.Or(c.Query().Get(history.SpanParameter), "1h")
	span, err := time.ParseDuration(text)
	if err != nil || span <= 0 || span > history.MaxSpan {
		return history.Report{}, nil, apierrors.NewBadRequest(fmt.Sprintf("the span %q is not a time of up to 168h", text))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.read) >= freshFor {
		r.sampleLocked(context.WithoutCancel(c.Context()), true) // A node gives its requests only once.
	} else {
		r.forgetLocked()
	}
	return r.history.Report(time.Now(), span, wanted), r.ports, nil
}
