package podspec

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
)

// Warnings returns what is doubtful in a valid template, and what Wherry will
// not act on. prefix is the template's path with a final dot, and empty for a pod.
func Warnings(prefix string, annotations map[string]string, s *corev1.PodSpec) []string {
	w := warnings{prefix: prefix}
	w.deprecated(annotations, s)
	w.ignored(s)
	w.sleep(annotations, s)
	for i := range s.InitContainers {
		w.container("initContainers", i, &s.InitContainers[i])
	}
	for i := range s.Containers {
		w.container("containers", i, &s.Containers[i])
	}
	var secrets check.Seen[string]
	for i, ref := range s.ImagePullSecrets {
		if ref.Name == "" {
			w.add("spec.imagePullSecrets[%d].name: invalid empty name %q", i, ref.Name)
		}
		if !secrets.Add(ref.Name) {
			w.add("spec.imagePullSecrets[%d].name: duplicate name %q", i, ref.Name)
		}
	}
	if grace := s.TerminationGracePeriodSeconds; grace != nil && *grace < 0 {
		w.add("spec.terminationGracePeriodSeconds: must be >= 0; negative values are invalid and will be treated as 1")
	}
	for i, c := range s.TopologySpreadConstraints {
		if c.LabelSelector == nil {
			w.add("spec.topologySpreadConstraints[%d].labelSelector: a null labelSelector results in matching no pod", i)
		}
	}
	return w.list
}

// TemplateWarnings is Warnings for the template at a workload's spec.template.
func TemplateWarnings(t *corev1.PodTemplateSpec) []string {
	return Warnings("spec.template.", t.Annotations, &t.Spec)
}

type warnings struct {
	prefix string
	list   []string
}

func (w *warnings) add(format string, args ...any) {
	w.list = append(w.list, w.prefix+fmt.Sprintf(format, args...))
}

func (w *warnings) ignore(set bool, path string) {
	if set {
		w.list = append(w.list, check.Ignored(w.prefix+path))
	}
}

func (w *warnings) deprecated(annotations map[string]string, s *corev1.PodSpec) {
	for _, key := range [...]string{"beta.kubernetes.io/arch", "beta.kubernetes.io/os"} {
		if _, ok := s.NodeSelector[key]; ok {
			w.add("spec.nodeSelector[%s]: deprecated since v1.14; use %q instead", key, strings.TrimPrefix(key, "beta."))
		}
	}
	if len(annotations) == 0 {
		return
	}
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		switch {
		case key == corev1.SeccompPodAnnotationKey, strings.HasPrefix(key, corev1.SeccompContainerAnnotationKeyPrefix):
			w.add(`metadata.annotations[%s]: non-functional in v1.27+; use the "seccompProfile" field instead`, key)
		case strings.HasPrefix(key, AppArmorAnnotation):
			w.add(`metadata.annotations[%s]: deprecated since v1.30; use the "appArmorProfile" field instead`, key)
		}
	}
}

func (w *warnings) container(list string, i int, c *corev1.Container) {
	for _, name := range [...]corev1.ResourceName{corev1.ResourceMemory, corev1.ResourceEphemeralStorage} {
		if q, ok := c.Resources.Limits[name]; ok && q.MilliValue()%1000 != 0 {
			w.add("spec.%s[%d].resources.limits[%s]: fractional byte value %q is invalid, must be an integer", list, i, name, text(q))
		}
		if q, ok := c.Resources.Requests[name]; ok && q.MilliValue()%1000 != 0 {
			w.add("spec.%s[%d].resources.requests[%s]: fractional byte value %q is invalid, must be an integer", list, i, name, text(q))
		}
	}
	var names check.Seen[string]
	for j, v := range c.Env {
		if v.ValueFrom != nil && v.ValueFrom.FileKeyRef != nil {
			w.ignore(true, fmt.Sprintf("spec.%s[%d].env[%d].valueFrom.fileKeyRef", list, i, j))
		}
		if !names.Add(v.Name) && !strings.Contains(v.Value, "$("+v.Name+")") {
			w.add("spec.%s[%d].env[%d]: hides previous definition of %q, which may be dropped when using apply", list, i, j, v.Name)
		}
	}
	if len(c.VolumeDevices) > 0 {
		w.ignore(true, fmt.Sprintf("spec.%s[%d].volumeDevices", list, i))
	}
	if c.SecurityContext != nil && c.SecurityContext.WindowsOptions != nil {
		w.ignore(true, fmt.Sprintf("spec.%s[%d].securityContext.windowsOptions", list, i))
	}
}

func (w *warnings) ignored(s *corev1.PodSpec) {
	w.ignore(s.HostUsers != nil && !*s.HostUsers, "spec.hostUsers")
	w.ignore(len(s.ResourceClaims) > 0, "spec.resourceClaims")
	w.ignore(s.SecurityContext != nil && s.SecurityContext.WindowsOptions != nil, "spec.securityContext.windowsOptions")
	for i := range s.Volumes {
		v := s.Volumes[i].VolumeSource
		foreign := v.Projected != nil && slices.ContainsFunc(v.Projected.Sources, func(p corev1.VolumeProjection) bool {
			return p.ClusterTrustBundle != nil || p.PodCertificate != nil
		})
		v.EmptyDir, v.HostPath, v.ConfigMap, v.Secret, v.DownwardAPI, v.Projected = nil, nil, nil, nil, nil, nil
		v.PersistentVolumeClaim, v.Ephemeral, v.Image = nil, nil, nil
		if foreign || v != (corev1.VolumeSource{}) {
			w.add("spec.volumes[%d] is stored, but Wherry's nodes cannot mount this type of volume", i)
		}
	}
}
