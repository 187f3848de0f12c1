package ops

import (
	"encoding/json"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/objects"
)

// A condition is a status condition of any kind of object.
type condition struct {
	Type    string `json:"type"`
	Status  string `json:"status"`
	Reason  string `json:"reason"`
	Message string `json:"message"`

	ObservedGeneration int64 `json:"observedGeneration"`
}

// A workload is any object that runs pods. The built-in kinds use the same names
// for the same things, so one type reads them all.
type workload struct {
	Kind              string `json:"kind"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Replicas        *int32                 `json:"replicas"`
		Selector        selector               `json:"selector"`
		Template        corev1.PodTemplateSpec `json:"template"`
		MinReadySeconds int32                  `json:"minReadySeconds"`
		Paused          bool                   `json:"paused"`
		Suspend         bool                   `json:"suspend"`
		// The first of these is a Deployment's, and the second a Job's.
		ProgressDeadlineSeconds *int64 `json:"progressDeadlineSeconds"`
		TTLSecondsAfterFinished *int64 `json:"ttlSecondsAfterFinished"`
		// Only a Job has these.
		Parallelism *int32  `json:"parallelism"`
		ManagedBy   *string `json:"managedBy"`

		UpdateStrategy struct {
			Type          string `json:"type"`
			RollingUpdate struct {
				Partition int32 `json:"partition"`
			} `json:"rollingUpdate"`
		} `json:"updateStrategy"`
	} `json:"spec"`
	Status struct {
		ObservedGeneration int64       `json:"observedGeneration"`
		Conditions         []condition `json:"conditions"`
		Replicas           int32       `json:"replicas"`
		Updated            int32       `json:"updatedReplicas"`
		Available          int32       `json:"availableReplicas"`
		// Only a StatefulSet has these.
		CurrentRevision string `json:"currentRevision"`
		UpdateRevision  string `json:"updateRevision"`
		// Only a DaemonSet has these.
		Nodes          int32 `json:"desiredNumberScheduled"`
		NodesUpdated   int32 `json:"updatedNumberScheduled"`
		NodesAvailable int32 `json:"numberAvailable"`
	} `json:"status"`
}

// selector reads a LabelSelector, or the bare labels that a ReplicationController has.
type selector struct{ metav1.LabelSelector }

func (s *selector) UnmarshalJSON(data []byte) error {
	var bare map[string]string
	if json.Unmarshal(data, &bare) == nil {
		s.MatchLabels = bare
		return nil
	}
	return json.Unmarshal(data, &s.LabelSelector)
}

func (s *selector) parsed() labels.Selector {
	parsed, err := metav1.LabelSelectorAsSelector(&s.LabelSelector)
	if err != nil {
		return labels.Nothing()
	}
	return parsed
}

// keepsPods reports whether a kind keeps a number of pods running.
func (k kind) keepsPods() bool {
	return k.hasRevisions() || k.is("apps", "ReplicaSet") || k.is("", "ReplicationController")
}

func (k kind) hasRevisions() bool {
	return k.is("apps", "Deployment") || k.is("apps", "StatefulSet") || k.is("apps", "DaemonSet")
}

func (k kind) runsPods() bool { return k.keepsPods() || k.is("batch", "Job") || k.is("", "Pod") }

func (w *workload) desired() int32 {
	if w.Kind == "DaemonSet" {
		return w.Status.Nodes
	}
	return ptr.Deref(w.Spec.Replicas, 1)
}

// observed reports whether the status is of the present spec.
func (w *workload) observed() bool {
	return w.Status.ObservedGeneration >= w.Generation || w.Kind == "Pod" || w.Kind == "Job"
}

func (w *workload) condition(name string) condition {
	for _, c := range w.Status.Conditions {
		if c.Type == name {
			return c
		}
	}
	return condition{}
}

func (w *workload) failedJob() bool { return w.Kind == "Job" && w.condition("Failed").Status == "True" }

// toUpdate is how many pods the controller will itself bring to the present template.
func (w *workload) toUpdate() int32 {
	if w.Spec.UpdateStrategy.Type == "OnDelete" {
		return 0
	}
	return max(w.desired()-w.Spec.UpdateStrategy.RollingUpdate.Partition, 0)
}

// complete reports whether the controller says that it has nothing left to do.
func (w *workload) complete() bool {
	s, n := &w.Status, w.desired()
	switch {
	case !w.observed():
		return false
	case w.Kind == "Pod":
		return w.condition("Ready").Status == "True" || w.condition("Ready").Reason == "PodCompleted"
	case w.Kind == "Job":
		return w.condition("Complete").Status == "True"
	case w.Kind == "DaemonSet":
		return s.NodesAvailable >= n && s.NodesUpdated >= w.toUpdate()
	case w.Kind == "Deployment" && !w.Spec.Paused, w.Kind == "StatefulSet":
		return s.Replicas == n && s.Available >= n && s.Updated >= w.toUpdate()
	}
	return s.Replicas == n && s.Available >= n
}

// A tracker follows a workload and all that bears on it.
type tracker struct {
	ref
	self                *cache[workload]
	sets                *cache[appsv1.ReplicaSet]
	controllerRevisions *cache[appsv1.ControllerRevision]
	pods                *cache[corev1.Pod]
	*namespaceCaches
}

// namespaceCaches are what the workloads of a namespace share. They only improve
// explanations, so those that the user may not read stay empty.
type namespaceCaches struct {
	events *cache[corev1.Event]
	quotas *cache[corev1.ResourceQuota]
}

func (c *Client) track(v *view, refs ...ref) (trackers []*tracker, err error) {
	shared := map[string]*namespaceCaches{}
	for _, r := range refs {
		if shared[r.namespace] == nil {
			s := &namespaceCaches{}
			warnings := metav1.ListOptions{FieldSelector: "type=Warning"}
			s.events, _ = newCache[corev1.Event](v, c.api(builtin("", "Event"), r.namespace), warnings)
			s.quotas, _ = newCache[corev1.ResourceQuota](v, c.api(builtin("", "ResourceQuota"), r.namespace), metav1.ListOptions{})
			shared[r.namespace] = s
		}
		t := &tracker{ref: r, namespaceCaches: shared[r.namespace]}
		if t.self, err = newCache[workload](v, c.at(r), named(r.name)); err != nil {
			return nil, err
		}
		found := t.self.all()
		if len(found) == 0 {
			return nil, fmt.Errorf("%s not found in namespace %s", r, r.namespace)
		}
		selected := metav1.ListOptions{LabelSelector: found[0].Spec.Selector.parsed().String()}
		switch {
		case r.kind.is("", "Pod"):
			selected = named(r.name)
		case r.kind.is("apps", "Deployment"):
			t.sets, err = newCache[appsv1.ReplicaSet](v, c.api(builtin("apps", "ReplicaSet"), r.namespace), selected)
		case r.kind.hasRevisions():
			api := c.api(builtin("apps", "ControllerRevision"), r.namespace)
			t.controllerRevisions, err = newCache[appsv1.ControllerRevision](v, api, selected)
		}
		if err == nil {
			t.pods, err = newCache[corev1.Pod](v, c.api(builtin("", "Pod"), r.namespace), selected)
		}
		if err != nil {
			return nil, err
		}
		trackers = append(trackers, t)
	}
	return trackers, nil
}

// A state is a workload at one moment.
type state struct {
	*workload
	ref ref
	// revisions are oldest first. A kind without any has one, numbered 0, for its pods.
	revisions []*revision
	// current is the revision of the present template, or nil until the controller has made it.
	current *revision
	events  []*corev1.Event
	quotas  []*corev1.ResourceQuota
}

func (t *tracker) state() (*state, error) {
	found := t.self.all()
	if len(found) == 0 {
		return nil, fmt.Errorf("%s was deleted", t.ref)
	}
	s := &state{workload: found[0], ref: t.ref, events: t.events.all(), quotas: t.quotas.all()}
	s.readRevisions(t.sets.all(), t.controllerRevisions.all())
	for _, pod := range t.pods.all() {
		i := slices.IndexFunc(s.revisions, func(r *revision) bool { return s.belongsTo(r, pod) })
		if i >= 0 {
			s.revisions[i].pods = append(s.revisions[i].pods, pod)
		}
	}
	return s, nil
}

// done reports whether the rollout is complete, by the pods as well as by the
// controller, whose count can be older than a crash.
func (s *state) done() bool {
	if s.onTrial() {
		return false
	}
	if !s.complete() || s.current == nil {
		return s.complete() && s.Spec.Paused
	}
	if !s.ref.kind.keepsPods() {
		return true
	}
	n := s.current.tally()
	updated := n.ready >= s.toUpdate() && s.oldPods() <= s.desired()-s.toUpdate()
	return n.starting == 0 && (s.Spec.Paused || updated)
}

// oldPods counts the pods of other revisions that have not been told to stop.
func (s *state) oldPods() (old int32) {
	for _, r := range s.revisions {
		if n := r.tally(); r != s.current {
			old += n.ready + n.starting
		}
	}
	return old
}

// A tally counts pods that have not finished.
type tally struct{ ready, starting, draining int32 }

func (r *revision) tally() (n tally) {
	for _, pod := range r.pods {
		switch {
		case objects.PodFinished(pod):
		case pod.DeletionTimestamp != nil:
			n.draining++
		case objects.PodReady(pod):
			n.ready++
		default:
			n.starting++
		}
	}
	return n
}

func podCondition(pod *corev1.Pod, t corev1.PodConditionType) corev1.PodCondition {
	return ptr.Deref(objects.PodCondition(pod, t), corev1.PodCondition{})
}
