package recorder

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// workloadResources has the kinds whose pods are added up.
var workloadResources = map[string]string{
	"Deployment": kinds.Deployments.Resource(), "StatefulSet": kinds.StatefulSets.Resource(), "DaemonSet": kinds.DaemonSets.Resource(),
	"ReplicaSet": kinds.ReplicaSets.Resource(), "ReplicationController": kinds.ReplicationControllers.Resource(),
	"CronJob": kinds.CronJobs.Resource(), "Job": kinds.Jobs.Resource(),
}

// A workload is a pod's last controller of those kinds, or else the pod itself.
type workload struct {
	kind string
	store.Object
}

// sampling adds up what nodes say of pods and Services.
type sampling struct {
	state   *store.Snapshot
	samples map[history.Subject]*history.Sample
	// counted has each claim that is in a workload's disk use already, since its pods may share one.
	counted map[[2]history.Subject]bool
}

// samplesOf believes a node only about its own pods, and about requests for Services that exist.
func samplesOf(state *store.Snapshot, activities []*nodeapi.Activity) map[history.Subject]*history.Sample {
	s := &sampling{state, map[history.Subject]*history.Sample{}, map[[2]history.Subject]bool{}}
	for _, a := range activities {
		node := s.of(history.Subject{Kind: "Node", Name: a.Node})
		node.CPU, node.Memory, node.Disk = a.Machine.CPU, float64(a.Machine.Memory), float64(a.Machine.Disk)
		for pod := range kinds.Pods.Find(state, kinds.OnNode(a.Node)) {
			if use, measured := a.Pods[pod.UID]; measured {
				s.addPod(pod, use)
			}
		}
		if a.Served.Length <= 0 {
			continue
		}
		for i := range a.Served.Targets[:min(len(a.Served.Targets), traffic.MaxTargets)] {
			answers, seconds := &a.Served.Targets[i], a.Served.Length.Seconds()
			addAnswers(node, answers, seconds)
			if w, found := s.answerer(answers.Target); found {
				addAnswers(s.ofWorkload(w), answers, seconds)
			}
		}
	}
	return s.samples
}

func (s *sampling) of(subject history.Subject) *history.Sample {
	if s.samples[subject] == nil {
		s.samples[subject] = &history.Sample{Owner: ownerOf(s.state, subject.Namespace)}
	}
	return s.samples[subject]
}

func (w workload) subject() history.Subject {
	return history.Subject{Kind: w.kind, Namespace: w.GetNamespace(), Name: w.GetName()}
}

func (s *sampling) ofWorkload(w workload) *history.Sample {
	sample := s.of(w.subject())
	if sample.Revisions.UID == "" {
		sample.Revisions = s.revisions(w)
	}
	return sample
}

func (s *sampling) addPod(pod *corev1.Pod, use nodeapi.Use) {
	w := s.workloadOf(pod)
	sample := s.ofWorkload(w)
	sample.CPU += use.CPU
	sample.Memory += float64(use.Memory)
	for i := range pod.Spec.Volumes {
		size, measured := use.Claims[pod.Spec.Volumes[i].Name]
		claim := history.Subject{Kind: "PersistentVolumeClaim", Namespace: pod.Namespace, Name: objects.ClaimOf(pod, &pod.Spec.Volumes[i])}
		if pair := [2]history.Subject{w.subject(), claim}; measured && claim.Name != "" && !s.counted[pair] {
			s.counted[pair] = true
			s.of(claim).Disk = float64(size)
			sample.Disk += float64(size)
		}
	}
}

func addAnswers(sample *history.Sample, answers *traffic.Answers, seconds float64) {
	if sample.Latencies == nil {
		sample.Latencies = &traffic.Histogram{}
	}
	sample.Latencies.Merge(&answers.Latencies)
	sample.Requests += float64(answers.Latencies.Total) / seconds
	sample.Failures += float64(answers.Failures) / seconds
}

func (s *sampling) workloadOf(pod *corev1.Pod) workload {
	w := workload{"Pod", pod}
	for range 2 { // A Deployment and a CronJob are each two steps from their pods.
		ref := metav1.GetControllerOfNoCopy(w)
		if ref == nil {
			break
		}
		owner := s.state.Get(store.Key{Resource: workloadResources[ref.Kind], Namespace: pod.Namespace, Name: ref.Name})
		if owner == nil || owner.GetUID() != ref.UID {
			break
		}
		w = workload{ref.Kind, owner}
	}
	return w
}

// answerer returns the workload that requests were for. If their pod has gone, or the Service had none,
// that is one which the Service selects: of several, the one whose name the pod's most resembles.
func (s *sampling) answerer(t traffic.Target) (best workload, found bool) {
	svc := kinds.Services.Get(s.state, t.Namespace, t.Service)
	if svc == nil {
		return best, false
	}
	if pod := kinds.Pods.Get(s.state, t.Namespace, t.Pod); pod != nil {
		return s.workloadOf(pod), true
	}
	if len(svc.Spec.Selector) == 0 {
		return best, false
	}
	selector := labels.ValidatedSetSelector(svc.Spec.Selector)
	for _, kind := range []string{"Deployment", "StatefulSet", "DaemonSet", "ReplicationController"} {
		for obj := range s.state.List(workloadResources[kind], t.Namespace) {
			template := objects.PodTemplate(obj)
			if template == nil || !selector.Matches(labels.Set(template.Labels)) {
				continue
			}
			if !found || strings.HasPrefix(t.Pod, obj.GetName()+"-") { // Of two such names the longer is listed later.
				best, found = workload{kind, obj}, true
			}
		}
	}
	return best, found
}

func (s *sampling) revisions(w workload) history.Revisions {
	all := history.Revisions{UID: string(w.GetUID())}
	for set := range kinds.ReplicaSets.Find(s.state, kinds.OwnedBy(w.GetUID())) {
		number, _ := strconv.ParseInt(set.Annotations[objects.RevisionAnnotation], 10, 64) // 0 is no revision
		all.Rollouts = append(all.Rollouts, history.Rollout{At: set.CreationTimestamp.Unix(), Revision: number})
	}
	for stored := range kinds.ControllerRevisions.Find(s.state, kinds.OwnedBy(w.GetUID())) {
		all.Rollouts = append(all.Rollouts, history.Rollout{At: stored.CreationTimestamp.Unix(), Revision: stored.Revision})
	}
	slices.SortFunc(all.Rollouts, func(a, b history.Rollout) int { return cmp.Compare(a.Revision, b.Revision) })
	return all
}
