package images

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/controller/workload"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// namesIn returns the full names of a pod's images, except those by digest.
func namesIn(spec *corev1.PodSpec) (found []string) {
	add := func(image string) {
		if name, err := imageapi.FullName(image); err == nil && !slices.Contains(found, name) {
			found = append(found, name)
		}
	}
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			add(containers[i].Image)
		}
	}
	for i := range spec.EphemeralContainers {
		add(spec.EphemeralContainers[i].Image)
	}
	for i := range spec.Volumes {
		if source := spec.Volumes[i].Image; source != nil {
			add(source.Reference)
		}
	}
	return found
}

// templateOf returns the template of an object that makes pods, or that a rollback would restore, or nil.
func templateOf(obj store.Object) *corev1.PodTemplateSpec {
	if revision, ok := obj.(*appsv1.ControllerRevision); ok {
		return workload.TemplateOf(revision)
	}
	return objects.PodTemplate(obj)
}

// namesInUse returns the names that any pod, workload or revision has.
func namesInUse(state *store.Snapshot) map[string]bool {
	used := map[string]bool{}
	use := func(spec *corev1.PodSpec) {
		for _, name := range namesIn(spec) {
			used[name] = true
		}
	}
	for _, obj := range state.All() {
		if pod, ok := obj.(*corev1.Pod); ok && !objects.PodFinished(pod) {
			use(&pod.Spec)
		} else if template := templateOf(obj); template != nil {
			use(&template.Spec)
		}
	}
	return used
}

// podsRunning counts the pods that go on with the image that a name now stands for.
func podsRunning(state store.Reader, name string) (count int) {
	for pod := range kinds.Pods.List(state, "") {
		if !objects.PodFinished(pod) && keepsImage(pod, name) {
			count++
		}
	}
	return count
}

// keepsImage reports whether a container or a sidecar has started with an image, as its own or in a volume.
func keepsImage(pod *corev1.Pod, name string) bool {
	isName := func(image string) bool {
		full, _ := imageapi.FullName(image)
		return full == name
	}
	holdsImage := func(mount corev1.VolumeMount) bool {
		return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.Name == mount.Name && v.Image != nil && isName(v.Image.Reference)
		})
	}
	runsOnce := func(init corev1.Container) bool {
		return ptr.Deref(init.RestartPolicy, "") != corev1.ContainerRestartPolicyAlways
	}
	sidecars := slices.DeleteFunc(slices.Clone(pod.Spec.InitContainers), runsOnce)
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	return slices.ContainsFunc(slices.Concat(sidecars, pod.Spec.Containers), func(c corev1.Container) bool {
		i := slices.IndexFunc(statuses, func(s corev1.ContainerStatus) bool { return s.Name == c.Name && s.ImageID != "" })
		return i >= 0 && (isName(statuses[i].Image) || slices.ContainsFunc(c.VolumeMounts, holdsImage))
	})
}

// A revision is a ReplicaSet or a ControllerRevision that belongs to a workload.
type revision struct {
	key      string // lookup.RevisionKey
	owner    types.UID
	template *corev1.PodTemplateSpec
	// worked says that it has served. failed says that it was given up, whether it had or not.
	worked, failed bool
}

// revisions returns those of a namespace, or of all.
func revisions(state store.Reader, namespace string) (all []revision) {
	serving := map[string]bool{}
	for pod := range kinds.Pods.List(state, namespace) {
		if objects.PodReady(pod) {
			serving[lookup.RevisionKey(pod)] = true
		}
	}
	add := func(obj store.Object, number string, completed bool) {
		owner, template := metav1.GetControllerOfNoCopy(obj), templateOf(obj)
		if owner == nil || template == nil {
			return
		}
		key, outcome := lookup.RevisionKey(obj), obj.GetLabels()[names.Outcome]
		givenUp := outcome == "failed" || number != "" && obj.GetLabels()[names.RolledBackFrom] == number
		all = append(all, revision{
			key: key, owner: owner.UID, template: template,
			worked: serving[key] || completed || outcome == "completed", failed: givenUp && !serving[key],
		})
	}
	for set := range kinds.ReplicaSets.List(state, namespace) {
		completion := func(c appsv1.ReplicaSetCondition) bool { return c.Type == names.Completed }
		add(set, set.Annotations[objects.RevisionAnnotation], slices.ContainsFunc(set.Status.Conditions, completion))
	}
	// A ControllerRevision does not say how it fared, so every one but the latest is taken to have worked.
	latest := map[types.UID]int64{}
	for rev := range kinds.ControllerRevisions.List(state, namespace) {
		if owner := metav1.GetControllerOfNoCopy(rev); owner != nil {
			latest[owner.UID] = max(latest[owner.UID], rev.Revision)
		}
	}
	for rev := range kinds.ControllerRevisions.List(state, namespace) {
		if owner := metav1.GetControllerOfNoCopy(rev); owner != nil {
			add(rev, strconv.FormatInt(rev.Revision, 10), rev.Revision < latest[owner.UID])
		}
	}
	return all
}

// Warn is the admission step that tells whoever gives a workload the template of an
// earlier revision which image that runs, if its name has been pushed since.
func Warn(_ context.Context, w *registry.Write) error {
	template, before := templateOf(w.New), templateOf(w.Old)
	if w.Subresource != "" || template == nil || before == nil || !lookup.AnyPushed(w.State) || sameTemplate(template, before) {
		return nil
	}
	for _, name := range namesIn(&template.Spec) {
		tag := lookup.PushedTag(w.State, name)
		if tag == nil || len(tag.Kept)+len(tag.Moved) == 0 {
			continue
		}
		for _, r := range revisions(w.State, w.Namespace) {
			switch _, kept := tag.Kept[r.key]; {
			case r.owner != w.New.GetUID() || !sameTemplate(r.template, template):
			case kept:
				w.AddWarning(fmt.Sprintf("this revision runs the image that it had before %s was last pushed; "+
					"`kubectl rollout restart` moves it to the latest", name))
			case slices.Contains(tag.Moved, r.key):
				w.AddWarning(fmt.Sprintf("%s has been pushed since this revision was last tried, and it now runs the new image", name))
			}
		}
	}
	return nil
}

// sameTemplate leaves out the labels, to which a ReplicaSet adds one.
func sameTemplate(a, b *corev1.PodTemplateSpec) bool {
	return equality.Semantic.DeepEqual(&a.Spec, &b.Spec) && equality.Semantic.DeepEqual(a.Annotations, b.Annotations)
}
