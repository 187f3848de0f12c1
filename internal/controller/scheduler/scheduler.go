// Package scheduler assigns pods to nodes.
//
// One plan places a batch of pods, in order of priority. It adds up a node's pods
// the first time that it looks at the node, and then keeps the totals as it places;
// and pods that ask for the same thing share the work of reading their request.
//
// A pod that fits nowhere may preempt pods of lower priority. It is then nominated
// to their node, in its status, and that is all that later plans need to keep its room.
package scheduler

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/storage/volume"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// freshNumbers is how many of the pods that do not fit have the numbers in their
// message kept up to date. The rest are rewritten only when the reasons change.
const freshNumbers = 20

// New returns the scheduler. It has a single key.
func New() controller.Controller {
	wake := func(w controller.Waker, _ *store.Change) {
		for range w.Find(kinds.Pods.Resource(), kinds.OnNode("")) {
			w.Add(store.Key{Resource: kinds.Pods.Resource()})
			return
		}
	}
	return controller.Controller{
		Name: "scheduler", User: user.KubeScheduler, Manager: "kube-scheduler", Component: corev1.DefaultSchedulerName,
		Watches: []controller.Watch{
			controller.On(kinds.Pods, func(w controller.Waker, old, pod *corev1.Pod) {
				if pod != nil && pod.Spec.NodeName == "" && pod.Spec.SchedulerName != corev1.DefaultSchedulerName {
					return // It waits for another scheduler, and takes no room.
				}
				if old == nil || pod == nil || old.Generation != pod.Generation || old.Spec.NodeName != pod.Spec.NodeName ||
					objects.PodFinished(old) != objects.PodFinished(pod) || !maps.Equal(old.Labels, pod.Labels) ||
					old.Status.NominatedNodeName != pod.Status.NominatedNodeName {
					wake(w, nil)
				}
			}),
			controller.On(kinds.Nodes, func(w controller.Waker, old, node *corev1.Node) {
				if !workload.SamePlacement(old, node) || !equality.Semantic.DeepEqual(old.Status.Allocatable, node.Status.Allocatable) {
					wake(w, nil)
				}
			}),
			{Resource: kinds.Namespaces.Resource(), Wake: wake},
			{Resource: kinds.PersistentVolumeClaims.Resource(), Wake: wake},
			{Resource: kinds.PersistentVolumes.Resource(), Wake: wake},
			{Resource: kinds.StorageClasses.Resource(), Wake: wake},
		},
		Plan: Plan,
	}
}

// Plan binds the waiting pods that fit. It tells the others why they do not, and makes room for those that may preempt.
func Plan(s controller.State, _ store.Key) []controller.Action {
	queue := waiting(s)
	if len(queue) == 0 {
		return nil
	}
	c := newCluster(s)
	// A plan may add up every node, so the batch grows with the cluster to keep that share fixed.
	batch := max(controller.MaxBatch, len(c.nodes)) + len(s.Refusals)

	var actions []controller.Action
	var r *request
	misfits, unplaced := map[string]misfit{}, 0
	for i, pod := range queue {
		if len(actions) >= batch {
			break
		}
		if i == 0 || priority(pod) != priority(queue[i-1]) {
			c.reserveForPeers(queue[i:])
		}
		class := classOf(pod)
		m, nominated := misfits[class], c.release(pod)
		var p *preemption
		if !m.hopeless || nominated != nil {
			if r == nil || r.class != class {
				r = c.read(pod, class)
			}
			var n *node
			switch {
			case nominated != nil && r.volumes.problem == "" && c.objection(r, nominated) == "":
				n = nominated
			case m.why == "":
				n = c.choose(r)
			}
			if n != nil {
				actions = append(actions, c.bind(r, pod, n))
				continue
			}
			if m.why == "" {
				m.why = c.explain(r)
			}
			p = c.findRoom(r, nominated)
			m.hopeless = p == nil
			misfits[class] = m
		}
		unplaced++
		actions = append(actions, reportMisfit(s, pod, m.why, p, unplaced <= freshNumbers)...)
		if p != nil {
			actions = append(actions, c.preempt(pod, p)...)
		}
	}
	return actions
}

// misfit is what a plan knows of a class of pods that fit nowhere.
type misfit struct {
	why      string
	hopeless bool // preemption does not help either
}

// waiting returns the pods to place, the most important and then the oldest first.
func waiting(s controller.State) []*corev1.Pod {
	var pods []*corev1.Pod
	for pod := range kinds.Pods.Find(s, kinds.OnNode("")) {
		if pod.Spec.SchedulerName == corev1.DefaultSchedulerName && len(pod.Spec.SchedulingGates) == 0 && workload.Active(pod) {
			pods = append(pods, pod)
		}
	}
	slices.SortStableFunc(pods, func(a, b *corev1.Pod) int {
		byPriority := cmp.Compare(priority(b), priority(a))
		return cmp.Or(byPriority, a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	return pods
}

func priority(pod *corev1.Pod) int32 { return schedulinghelpers.PodPriority(pod) }

// bind places a pod, and tells the claims that were waiting for it where it went.
func (c *cluster) bind(r *request, pod *corev1.Pod, n *node) controller.Action {
	c.place(r, pod, n)
	scheduled := controller.Normal(pod, "Scheduled", "Successfully assigned %s/%s to %s", pod.Namespace, pod.Name, n.Name)
	w := controller.Bind(pod, n.Name).Then(scheduled)
	w = w.Else(controller.Warning(pod, "FailedScheduling", "Binding rejected: "))
	w.Holds = func(now store.Reader) bool { return workload.SamePlacement(n.Node, kinds.Nodes.Get(now, "", n.Name)) }
	writes := controller.Atomic{w}
	for _, claim := range r.volumes.undecided {
		if key := kinds.PersistentVolumeClaims.KeyOf(claim); c.selected[key] == "" {
			c.selected[key] = n.Name
			writes = append(writes, controller.Update(claim, func(claim *corev1.PersistentVolumeClaim) {
				metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volume.AnnSelectedNode, n.Name)
			}))
		}
	}
	return writes
}

// reportMisfit writes why a pod does not fit, and the node of its preemption, which may be nil.
func reportMisfit(s controller.State, pod *corev1.Pod, message string, p *preemption, exact bool) []controller.Action {
	var nominated string
	if p != nil {
		nominated = p.node.Name
	}
	c := objects.PodCondition(pod, corev1.PodScheduled)
	if c != nil && c.Reason == corev1.PodReasonUnschedulable && pod.Status.NominatedNodeName == nominated {
		reasons, _, _ := strings.Cut(message, detailMark)
		if c.Message == message || !exact && strings.HasPrefix(c.Message, reasons) {
			return nil
		}
	}
	condition := corev1.PodCondition{
		Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable, Message: message,
	}
	w := workload.SetCondition(pod, condition, s.Now)
	w.Object.(*corev1.Pod).Status.NominatedNodeName = nominated
	return []controller.Action{w.Then(controller.Warning(pod, "FailedScheduling", "%s", message))}
}
