package logs

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
)

// A run is one execution of a container.
type run struct {
	logapi.Run
	// previous is how the Kubernetes API names a run that is not its container's present one.
	previous bool
	// read is how far its log has been read.
	read cursor
}

type runKey struct {
	pod       types.UID
	container string
	attempt   int32
}

func (r *run) key() runKey { return runKey{r.Pod.UID, r.Container, r.Attempt} }
func (r *run) ended() bool { return !r.End.IsZero() }

// findRuns returns the workload's runs, in the order of their starts.
func (r *reader) findRuns(ctx context.Context) ([]*run, error) {
	pods, err := r.listPods(ctx)
	if err != nil {
		return nil, err
	}
	// These come second, so that a pod that is removed meanwhile is in both lists and not in neither.
	kept, err := r.keptRuns(ctx)
	if err != nil {
		return nil, err
	}
	r.lookUpOwners(ctx)
	found := map[runKey]*run{}
	for i := range pods {
		for _, run := range runsOf(&pods[i]) {
			found[run.key()] = run
		}
	}
	for _, k := range kept {
		if run := (&run{Run: k}); found[run.key()] == nil {
			found[run.key()] = run
		}
	}
	var runs []*run
	for _, run := range found {
		if r.selects(run.Pod) {
			runs = append(runs, run)
		}
	}
	slices.SortFunc(runs, func(a, b *run) int {
		return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(a.Pod.Name, b.Pod.Name),
			cmp.Compare(a.Container, b.Container), cmp.Compare(a.Attempt, b.Attempt))
	})
	return runs, nil
}

func (r *reader) is(kind string) bool { return strings.EqualFold(r.Kind, kind) }

func (r *reader) listOptions() metav1.ListOptions {
	if r.is("Pod") {
		return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", r.Name).String()}
	}
	return metav1.ListOptions{}
}

// listPods asks for one pod by its name, which takes no right to list.
func (r *reader) listPods(ctx context.Context) ([]corev1.Pod, error) {
	if r.is("Pod") {
		pod, err := r.client.Pods(r.Namespace).Get(ctx, r.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		return []corev1.Pod{*pod}, nil
	}
	list, err := r.client.Pods(r.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func (r *reader) keptRuns(ctx context.Context) (runs []logapi.Run, err error) {
	data, err := r.client.RESTClient().Get().AbsPath(logapi.RunsPath).Param("namespace", r.Namespace).Do(ctx).Raw()
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) { // as any other cluster answers
		return nil, nil
	} else if err == nil {
		err = json.Unmarshal(data, &runs)
	}
	if err != nil {
		return nil, fmt.Errorf("list the kept logs: %w", err)
	}
	return runs, nil
}

// runsOf returns the runs that a pod's status tells of: of each container the latest, and before it the one before.
func runsOf(pod *corev1.Pod) (runs []*run) {
	add := func(c *corev1.ContainerStatus, attempt int32, exit *corev1.ContainerStateTerminated, previous bool) {
		r := &run{previous: previous, Run: logapi.Run{
			Node: pod.Spec.NodeName, Pod: logapi.PodOf(pod), Container: c.Name, Attempt: attempt, Start: pod.CreationTimestamp.Time,
		}}
		if exit != nil {
			// A status has whole seconds, and no time at all for a container that was lost.
			r.End = cmp.Or(exit.FinishedAt.Time, time.Now()).Add(time.Second)
			r.ExitCode, r.Reason = exit.ExitCode, exit.Reason
		}
		runs = append(runs, r)
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		last := c.LastTerminationState.Terminated
		if c.State.Running == nil && c.State.Terminated == nil {
			if last != nil {
				add(&c, c.RestartCount, last, true)
			}
			continue
		}
		if last != nil && c.RestartCount > 0 {
			add(&c, c.RestartCount-1, last, true)
		}
		add(&c, c.RestartCount, c.State.Terminated, false)
	}
	return runs
}

// A middle is a kind that stands between a workload and its pods.
type middle struct {
	kind, group, resource string
	// suffix is what the workload's controller adds to its name, to name one.
	suffix string
}

func (r *reader) middle() (middle, bool) {
	switch {
	case r.is("Deployment"):
		return middle{"ReplicaSet", "apps", "replicasets", `^-[a-z0-9]+$`}, true
	case r.is("CronJob"):
		return middle{"Job", "batch", "jobs", `^-[0-9]{8,}$`}, true
	}
	return middle{}, false
}

// lookUpOwners learns which ReplicaSets or Jobs are the workload's, if the user may see them.
func (r *reader) lookUpOwners(ctx context.Context) {
	m, ok := r.middle()
	if !ok {
		return
	}
	data, err := r.client.RESTClient().Get().AbsPath("/apis", m.group, "v1").Namespace(r.Namespace).Resource(m.resource).
		SetHeader("Accept", "application/json").DoRaw(ctx)
	var list metav1.PartialObjectMetadataList
	if err != nil || json.Unmarshal(data, &list) != nil {
		return
	}
	for i := range list.Items {
		owner := metav1.GetControllerOfNoCopy(&list.Items[i])
		r.owned[list.Items[i].Name] = owner != nil && r.is(owner.Kind) && owner.Name == r.Name
	}
}

// selects reports whether a pod is the workload's. A ReplicaSet or a Job that is gone is judged by its name.
func (r *reader) selects(pod logapi.Pod) bool {
	m, indirect := r.middle()
	switch {
	case r.is("Pod"):
		return pod.Name == r.Name
	case !indirect:
		return r.is(pod.OwnerKind) && pod.OwnerName == r.Name
	case pod.OwnerKind != m.kind:
		return false
	}
	if _, known := r.owned[pod.OwnerName]; !known {
		suffix, named := strings.CutPrefix(pod.OwnerName, r.Name)
		r.owned[pod.OwnerName] = named && regexp.MustCompile(m.suffix).MatchString(suffix)
	}
	return r.owned[pod.OwnerName]
}
