package ops

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	podresource "k8s.io/component-helpers/resource"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A misfit is a pod that no node can take. The scheduler's message says which checks
// the nodes fail, and a look at the nodes adds who is in the way.
type misfit struct {
	*state
	pod *corev1.Pod
	// old holds the pods of the workload's other revisions that have not been told to stop.
	old map[types.UID]bool

	// lines say what each node lacks. The rest is of the nodes that the pod's selector allows.
	lines               []string
	cordoned, unwell    string // a node
	taint               string // as `kubectl taint` takes it, after the node's name
	portHolder          *corev1.Pod
	oldPodsHoldTheRoom  bool
	someNodeIsBigEnough bool
}

// explainMisfit gives an unschedulable pod's obstacle its details and remedy.
func (c *Client) explainMisfit(ctx context.Context, s *state, o *Obstacle) {
	m := &misfit{state: s, pod: o.pod, old: map[types.UID]bool{}}
	for _, r := range s.revisions {
		for _, pod := range r.pods {
			if r != s.current && pod.DeletionTimestamp == nil && !objects.PodFinished(pod) {
				m.old[pod.UID] = true
			}
		}
	}
	c.surveyNodes(ctx, m)
	claims, claimRemedy := c.unboundPVCs(ctx, o.pod)
	o.Details = append(claims, m.lines...)

	// The checks that a scheduler makes last come first, since a node that fails only those is the nearest to fitting.
	var remedies []string
	for _, entry := range []struct{ pattern, remedy string }{
		{`persistentvolumeclaim "[^"]+" not found`, "create the PVC, or correct its name"},
		{`persistentvolumeclaim "[^"]+" is being deleted`, "let the PVC go, and then create it again"},
		{`unbound immediate|non-existent persistentvolume|available persistent volumes`,
			cmp.Or(claimRemedy, "see to its PVC: `wherry why pvc/NAME` says what it lacks")},
		{`ReadWriteOncePod`, m.ifOld(m.oldPodSharesClaim(), "has the PVC", "run one pod for each such PVC, as a StatefulSet does")},
		{`anti-affinity`, m.ifOld(m.oldPodIsRepelled(), "is one that it must keep away from",
			"run fewer replicas, add a node, or make the podAntiAffinity preferred instead of required")},
		{`pod affinity`, "start the pods that its podAffinity asks for, or make that preferred instead of required"},
		{`missing required label`, "give the nodes the label of its topologyKey"},
		{`spread constraints([^ ]| [^(]|$)`,
			"add room where it has the fewest pods, raise maxSkew, or use whenUnsatisfiable: ScheduleAnyway"},
		{`free ports`, m.portRemedy()},
		{`Insufficient|Too many pods`, m.roomRemedy(o.Cause)},
		{`were unschedulable`, "kubectl uncordon " + cmp.Or(m.cordoned, "NODE")},
		{`untolerated taint`, m.taintRemedy(o.Cause)},
		{`PersistentVolume's node affinity|volume node affinity`, "its volume stays on one node, so make room on that, or bring it back"},
		{`node affinity/selector`, "correct its nodeSelector or affinity, or give a node those labels"},
		{`no nodes available`, "add a node: `wherry token` prints the command"},
	} {
		if says(o.Cause, entry.pattern) {
			remedies = append(remedies, entry.remedy)
		}
	}
	o.Remedy = cmp.Or(strings.Join(remedies, "; or "), o.Remedy)
}

// ifOld chooses between the remedy for a rollout that waits for itself, and another.
func (m *misfit) ifOld(blocks bool, how, otherwise string) string {
	if !blocks {
		return otherwise
	}
	remedy := "its own old pod " + how + ", so let that stop first, with maxSurge: 0 and maxUnavailable: 1"
	if m.Kind == "Deployment" {
		remedy += " or the strategy Recreate"
	}
	return remedy
}

func (m *misfit) anyOldPod(test func(*corev1.Pod) bool) bool {
	return slices.ContainsFunc(m.revisions, func(r *revision) bool {
		return slices.ContainsFunc(r.pods, func(pod *corev1.Pod) bool { return m.old[pod.UID] && test(pod) })
	})
}

func (m *misfit) oldPodSharesClaim() bool {
	return m.anyOldPod(func(old *corev1.Pod) bool {
		return slices.ContainsFunc(objects.ClaimsOf(old), func(name string) bool { return slices.Contains(objects.ClaimsOf(m.pod), name) })
	})
}

func (m *misfit) oldPodIsRepelled() bool {
	a := m.pod.Spec.Affinity
	return a != nil && a.PodAntiAffinity != nil && m.anyOldPod(func(old *corev1.Pod) bool {
		return slices.ContainsFunc(a.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution, func(t corev1.PodAffinityTerm) bool {
			selector, err := metav1.LabelSelectorAsSelector(t.LabelSelector)
			return err == nil && selector.Matches(labels.Set(old.Labels))
		})
	})
}

func (m *misfit) portRemedy() string {
	sharesPort := func(other *corev1.Pod) bool {
		return other.Spec.NodeName != "" && objects.SharedHostPort(m.pod, other) != 0
	}
	otherwise := "choose another hostPort, or stop the pod that has it"
	switch {
	case m.current != nil && slices.ContainsFunc(m.current.pods, sharesPort):
		otherwise = "a node has room for only one of its pods, so run fewer replicas, or publish them with a Service instead of a hostPort"
	case m.portHolder != nil && m.portHolder.DeletionTimestamp != nil:
		otherwise = "wait for pod " + key(m.portHolder) + " to stop"
	case m.portHolder != nil:
		otherwise = "choose another hostPort, or stop pod " + key(m.portHolder)
	}
	return m.ifOld(m.anyOldPod(sharesPort), "holds the host port", otherwise)
}

func (m *misfit) roomRemedy(message string) string {
	otherwise := "ask for less, lower what other pods ask for, or add a node"
	switch {
	case !strings.Contains(message, "Insufficient"):
		otherwise = "run fewer pods, or add a node"
	case len(m.lines) > 0 && !m.someNodeIsBigEnough:
		otherwise = "ask for less, or add a node that has that much, since none would have room even if it were empty"
	}
	return m.ifOld(m.oldPodsHoldTheRoom, "has the room that it needs", otherwise)
}

// conditionTaint begins the keys of the taints that follow from a node's conditions.
const conditionTaint = "node.kubernetes.io/"

func (m *misfit) taintRemedy(message string) string {
	if m.unwell != "" || m.taint == "" && strings.Contains(message, conditionTaint) {
		return "see to the node: `wherry why node/" + cmp.Or(m.unwell, "NAME") + "` says what is wrong"
	}
	return "give the pod a toleration, or remove the taint: kubectl taint node " + cmp.Or(m.taint, "NODE KEY") + "-"
}

// surveyNodes looks at the first nodes, if the user may see them.
func (c *Client) surveyNodes(ctx context.Context, m *misfit) {
	nodes, err := c.core.Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	for i := range nodes.Items[:min(len(nodes.Items), maxListed)] {
		node := &nodes.Items[i]
		onNode := metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName=" + node.Name}
		neighbours, err := c.core.Pods("").List(ctx, onNode)
		if err != nil {
			neighbours = &corev1.PodList{} // a request for more than the whole node can still be reported
		}
		lacks := []string{"does not match the pod's nodeSelector or affinity"}
		if fits, _ := nodeaffinity.GetRequiredNodeAffinity(m.pod).Match(node); fits {
			lacks = slices.Concat(m.barriers(node), m.takenPorts(neighbours.Items), m.missingRoom(node, neighbours.Items))
		}
		if len(lacks) > 0 {
			m.lines = append(m.lines, node.Name+" "+strings.Join(lacks, "; "))
		}
	}
	if more := len(nodes.Items) - maxListed; more > 0 {
		m.lines, m.someNodeIsBigEnough = append(m.lines, "and "+terminal.Count(more, "more node")), true
	}
}

func (m *misfit) barriers(node *corev1.Node) []string {
	bars := func(t *corev1.Taint) bool { return t.Effect != corev1.TaintEffectPreferNoSchedule }
	taint, barred := scheduling.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, m.pod.Spec.Tolerations, bars, true)
	switch {
	case node.Spec.Unschedulable:
		m.cordoned = node.Name
		return []string{"is cordoned"}
	case !barred:
		return nil
	case strings.HasPrefix(taint.Key, conditionTaint):
		m.unwell = node.Name
	default:
		m.taint = node.Name + " " + taint.Key
	}
	return []string{"has the taint " + taint.ToString()}
}

func (m *misfit) takenPorts(neighbours []corev1.Pod) (lacks []string) {
	for i := range neighbours {
		if port := objects.SharedHostPort(m.pod, &neighbours[i]); port != 0 {
			m.portHolder = &neighbours[i]
			lacks = append(lacks, fmt.Sprintf("has given port %d to pod %s", port, key(m.portHolder)))
		}
	}
	return lacks
}

func requestsOf(pod *corev1.Pod) corev1.ResourceList {
	requests := podresource.PodRequests(pod, podresource.PodResourcesOptions{})
	requests[corev1.ResourcePods] = resource.MustParse("1")
	return requests
}

func (m *misfit) missingRoom(node *corev1.Node, neighbours []corev1.Pod) (lacks []string) {
	need := requestsOf(m.pod)
	fitsAlone, fitsWithoutOld := true, true
	for _, name := range slices.Sorted(maps.Keys(need)) {
		wanted, free, heldByOld := need[name], node.Status.Allocatable[name].DeepCopy(), resource.Quantity{}
		fitsAlone = fitsAlone && wanted.Cmp(free) <= 0
		for i := range neighbours {
			taken := requestsOf(&neighbours[i])[name]
			free.Sub(taken)
			if m.old[neighbours[i].UID] {
				heldByOld.Add(taken)
			}
		}
		if !wanted.IsZero() && wanted.Cmp(free) > 0 {
			lacks = append(lacks, fmt.Sprintf("has %s %s free, and the pod needs %s", &free, name, &wanted))
			free.Add(heldByOld)
			fitsWithoutOld = fitsWithoutOld && wanted.Cmp(free) <= 0
		}
	}
	m.someNodeIsBigEnough = m.someNodeIsBigEnough || fitsAlone
	m.oldPodsHoldTheRoom = m.oldPodsHoldTheRoom || len(lacks) > 0 && fitsWithoutOld
	return lacks
}
