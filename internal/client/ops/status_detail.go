package ops

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// maxDetails bounds each list of a Detail.
const maxDetails = 100

// Detail is all that there is to say of one application. It holds nothing of a pod's spec but its images.
type Detail struct {
	Application *Application   `json:"application"`
	History     *history.Frame `json:"history,omitempty"`
	Problems    []Problem      `json:"problems,omitempty"`
	Trial       *Trial         `json:"trial,omitempty"`
	// These three have the newest first.
	Revisions []Revision `json:"revisions,omitempty"`
	Pods      []PodLine  `json:"pods,omitempty"`
	Events    []Event    `json:"events,omitempty"`
	Volumes   []Volume   `json:"volumes,omitempty"`
	Omitted   []string   `json:"omitted,omitempty"`
}

// Trial is a canary that is under way. Its Lines are its step, and then its figures.
type Trial struct {
	Revision int64    `json:"revision"`
	Stable   int64    `json:"stable"`
	Share    int      `json:"share"`
	Lines    []string `json:"lines"`
}

// PodLine is a pod as `kubectl get` would show it.
type PodLine struct {
	Name     string    `json:"name"`
	State    string    `json:"state"`
	Healthy  bool      `json:"healthy"`
	Restarts int32     `json:"restarts"`
	Revision int64     `json:"revision,omitempty"`
	Node     string    `json:"node,omitempty"`
	Created  time.Time `json:"created"`
}

// Event is one about an application, its revisions or its pods.
type Event struct {
	At      time.Time `json:"at"`
	Warning bool      `json:"warning,omitempty"`
	Object  string    `json:"object"`
	Reason  string    `json:"reason"`
	Message string    `json:"message"`
	Count   int32     `json:"count,omitempty"`
}

// Volume is a PersistentVolumeClaim of an application's pods, in bytes. Used is nil if it has not been measured.
type Volume struct {
	Name string   `json:"name"`
	Size int64    `json:"size"`
	Used *float32 `json:"used,omitempty"`
}

// Detail looks at one application. After a first Status, several calls may run at a time.
func (c *Client) Detail(ctx context.Context, of history.Subject, span time.Duration) (*Detail, error) {
	in, err := c.takeInventory(ctx, of.Namespace)
	if err != nil {
		return nil, err
	}
	found := slices.DeleteFunc(in.applications(), func(app *Application) bool { return app.Subject != of })
	if len(found) == 0 {
		return nil, apistatus.Errorf(http.StatusNotFound, metav1.StatusReasonNotFound,
			"the namespace %s has no %s named %s", of.Namespace, of.Kind, of.Name)
	}
	app, m := found[0], c.measure(ctx, in, span, found)
	d := &Detail{Application: app, History: m.frame, Pods: app.podLines(), Events: c.eventsOf(ctx, in, app), Volumes: in.volumesOf(app, m)}
	d.Problems = c.judge(ctx, in, found, in.around(app))
	if s := app.state; s.ref.kind.hasRevisions() {
		d.Revisions = s.history()
		slices.Reverse(d.Revisions)
	}
	if t := app.state.trial(); t != nil && t.Phase != objects.TrialFailed {
		d.Trial = &Trial{t.Revision, t.StableRevision, t.Share, app.state.trialLines()}
	}
	d.Omitted = in.omitted
	return d, ctx.Err()
}

// around returns the other objects that bear on an application: its claims, and the Ingresses and routes that lead to it.
func (in *inventory) around(app *Application) (refs []ref) {
	for _, claim := range in.claims {
		if app.mounts(claim.Name) {
			refs = append(refs, ref{in.kinds["PersistentVolumeClaim"], claim.Namespace, claim.Name})
		}
	}
	for _, ingress := range in.ingresses {
		leads := func(svc *corev1.Service) bool { return app.selectedBy(svc) && len(urlsOf(ingress, svc.Name)) > 0 }
		if slices.ContainsFunc(in.services, leads) {
			refs = append(refs, ref{in.kinds["Ingress"], ingress.Namespace, ingress.Name})
		}
	}
	for _, r := range in.routes {
		if slices.ContainsFunc(in.services, func(svc *corev1.Service) bool { return app.selectedBy(svc) && len(r.leadsTo(svc)) > 0 }) {
			refs = append(refs, ref{in.kinds[r.Kind], r.Namespace, r.Name})
		}
	}
	return refs
}

func (a *Application) mounts(claim string) bool {
	return slices.ContainsFunc(a.pods, func(pod *corev1.Pod) bool { return slices.Contains(objects.ClaimsOf(pod), claim) })
}

func (in *inventory) volumesOf(app *Application, m measurements) (volumes []Volume) {
	for _, claim := range in.claims {
		if !app.mounts(claim.Name) {
			continue
		}
		size := cmp.Or(claim.Status.Capacity.Storage().Value(), claim.Spec.Resources.Requests.Storage().Value())
		v := Volume{Name: claim.Name, Size: size}
		if now := m.series[history.Subject{Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name}].Now; now != nil {
			v.Used = &now.Disk
		}
		volumes = append(volumes, v)
	}
	return volumes
}

func (a *Application) podLines() (lines []PodLine) {
	for _, pod := range a.pods {
		line := PodLine{Name: pod.Name, Restarts: restartsOf(pod), Node: pod.Spec.NodeName, Created: pod.CreationTimestamp.Time}
		line.State, line.Healthy = podState(pod)
		if r := a.state.latest(func(r *revision) bool { return slices.Contains(r.pods, pod) }); r != nil {
			line.Revision = r.number
		}
		lines = append(lines, line)
	}
	slices.SortStableFunc(lines, func(a, b PodLine) int { return b.Created.Compare(a.Created) })
	return lines[:min(len(lines), maxDetails)]
}

func podState(pod *corev1.Pod) (word string, healthy bool) {
	switch {
	case pod.DeletionTimestamp != nil:
		return "Terminating", true
	case pod.Status.Phase == corev1.PodSucceeded:
		return string(Completed), true
	case objects.PodAsleep(pod):
		return string(Asleep), true
	case objects.PodReady(pod):
		return string(Ready), true
	case pod.Status.Reason != "":
		return pod.Status.Reason, false
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := c.State.Waiting; waiting != nil && waiting.Reason != "" {
			return waiting.Reason, false
		} else if exit := c.State.Terminated; exit != nil && exit.ExitCode != 0 {
			return cmp.Or(exit.Reason, "Error"), false
		}
	}
	if pod.Status.Phase == corev1.PodRunning {
		return "NotReady", false
	}
	return string(pod.Status.Phase), false
}

func (c *Client) eventsOf(ctx context.Context, in *inventory, app *Application) (events []Event) {
	list, err := c.core.Events(app.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		in.omit("events", err)
		return nil
	}
	about := map[types.UID]bool{app.state.UID: true}
	for _, w := range in.workloads {
		about[w.UID] = about[w.UID] || metav1.IsControlledBy(w, app.state)
	}
	for _, pod := range app.pods {
		about[pod.UID] = true
	}
	for _, e := range slices.Backward(list.Items) {
		if about[e.InvolvedObject.UID] {
			events = append(events, Event{
				At: cmp.Or(e.LastTimestamp.Time, e.EventTime.Time), Warning: e.Type == corev1.EventTypeWarning,
				Object: e.InvolvedObject.Name, Reason: e.Reason, Message: e.Message, Count: e.Count,
			})
		}
	}
	slices.SortStableFunc(events, func(a, b Event) int { return b.At.Compare(a.At) })
	return events[:min(len(events), maxDetails)]
}
