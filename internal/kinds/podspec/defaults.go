// Package podspec holds the defaults, rules and warnings of a pod's spec, which
// pods share with the template of every workload.
package podspec

import (
	"iter"
	"regexp"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/volume"
)

// Containers yields every container of s: init, regular, then ephemeral.
func Containers(s *corev1.PodSpec) iter.Seq[*corev1.Container] {
	return func(yield func(*corev1.Container) bool) {
		for _, list := range [...][]corev1.Container{s.InitContainers, s.Containers} {
			for i := range list {
				if !yield(&list[i]) {
					return
				}
			}
		}
		for i := range s.EphemeralContainers {
			if !yield(asContainer(&s.EphemeralContainers[i])) {
				return
			}
		}
	}
}

func asContainer(c *corev1.EphemeralContainer) *corev1.Container {
	return (*corev1.Container)(&c.EphemeralContainerCommon)
}

// IsSidecar reports whether an init container keeps running beside the others.
func IsSidecar(c *corev1.Container) bool {
	return c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// Default sets the defaults that pods and templates share, and drops the
// fields whose feature gates are off.
func Default(s *corev1.PodSpec) {
	fill.Zero(&s.DNSPolicy, corev1.DNSClusterFirst)
	fill.Zero(&s.RestartPolicy, corev1.RestartPolicyAlways)
	fill.Zero(&s.SchedulerName, corev1.DefaultSchedulerName)
	fill.Nil(&s.SecurityContext, corev1.PodSecurityContext{})
	fill.Nil(&s.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	fill.Zero(&s.ServiceAccountName, s.DeprecatedServiceAccount)
	s.DeprecatedServiceAccount = s.ServiceAccountName
	fill.Millis(s.Overhead)
	if s.Resources != nil {
		fill.Millis(s.Resources.Limits, s.Resources.Requests)
	}
	for c := range Containers(s) {
		defaultContainer(c)
	}
	for i := range s.Volumes {
		defaultVolume(&s.Volumes[i].VolumeSource)
	}
	dropGated(s)
}

func defaultContainer(c *corev1.Container) {
	defaultPullPolicy(&c.ImagePullPolicy, c.Image)
	fill.Zero(&c.TerminationMessagePath, corev1.TerminationMessagePathDefault)
	fill.Zero(&c.TerminationMessagePolicy, corev1.TerminationMessageReadFile)
	fill.Millis(c.Resources.Limits, c.Resources.Requests)
	for i := range c.Ports {
		fill.Zero(&c.Ports[i].Protocol, corev1.ProtocolTCP)
	}
	for i := range c.Env {
		if from := c.Env[i].ValueFrom; from != nil {
			defaultFieldRef(from.FieldRef)
			if from.FileKeyRef != nil {
				fill.Nil(&from.FileKeyRef.Optional, false)
			}
		}
	}
	for _, p := range probes(c) {
		if p == nil {
			continue
		}
		fill.Zero(&p.TimeoutSeconds, 1)
		fill.Zero(&p.PeriodSeconds, 10)
		fill.Zero(&p.SuccessThreshold, 1)
		fill.Zero(&p.FailureThreshold, 3)
		defaultHTTPGet(p.HTTPGet)
		if p.GRPC != nil {
			fill.Nil(&p.GRPC.Service, "")
		}
	}
	for _, h := range hooks(c) {
		if h != nil {
			defaultHTTPGet(h.HTTPGet)
		}
	}
}

func probes(c *corev1.Container) [3]*corev1.Probe {
	return [...]*corev1.Probe{c.LivenessProbe, c.ReadinessProbe, c.StartupProbe}
}

func hooks(c *corev1.Container) (both [2]*corev1.LifecycleHandler) {
	if c.Lifecycle != nil {
		both[0], both[1] = c.Lifecycle.PostStart, c.Lifecycle.PreStop
	}
	return both
}

func defaultHTTPGet(get *corev1.HTTPGetAction) {
	if get != nil {
		fill.Zero(&get.Path, "/")
		fill.Zero(&get.Scheme, corev1.URISchemeHTTP)
	}
}

func defaultFieldRef(ref *corev1.ObjectFieldSelector) {
	if ref != nil {
		fill.Zero(&ref.APIVersion, "v1")
	}
}

// latestImage matches the well-formed references to an image's latest tag,
// whether they name it or name no version at all.
var latestImage = sync.OnceValue(func() *regexp.Regexp {
	const (
		label     = `[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?`
		registry  = `(?:` + label + `(?:\.` + label + `)*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?`
		component = `[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*`
	)
	return regexp.MustCompile(`^(?:` + registry + `/)?` + component + `(?:/` + component + `)*(?::latest(?:@sha256:[a-f0-9]{64})?)?$`)
})

func defaultPullPolicy(policy *corev1.PullPolicy, image string) {
	if *policy != "" {
		return
	}
	*policy = corev1.PullIfNotPresent
	name, _, _ := strings.Cut(image, "@")
	if len(strings.TrimSuffix(name, ":latest")) <= 255 && latestImage().MatchString(image) {
		*policy = corev1.PullAlways
	}
}

func defaultVolume(v *corev1.VolumeSource) {
	const mode = 0o644
	if *v == (corev1.VolumeSource{}) {
		v.EmptyDir = &corev1.EmptyDirVolumeSource{}
	}
	volume.DefaultExternal(v)
	if v.Secret != nil {
		fill.Nil(&v.Secret.DefaultMode, mode)
	}
	if v.ConfigMap != nil {
		fill.Nil(&v.ConfigMap.DefaultMode, mode)
	}
	if v.DownwardAPI != nil {
		fill.Nil(&v.DownwardAPI.DefaultMode, mode)
		defaultDownwardFiles(v.DownwardAPI.Items)
	}
	if v.Image != nil {
		defaultPullPolicy(&v.Image.PullPolicy, v.Image.Reference)
	}
	if v.Projected == nil {
		return
	}
	fill.Nil(&v.Projected.DefaultMode, mode)
	for _, source := range v.Projected.Sources {
		if source.DownwardAPI != nil {
			defaultDownwardFiles(source.DownwardAPI.Items)
		}
		if source.ServiceAccountToken != nil {
			fill.Nil(&source.ServiceAccountToken.ExpirationSeconds, 3600)
		}
	}
}

func defaultDownwardFiles(files []corev1.DownwardAPIVolumeFile) {
	for i := range files {
		defaultFieldRef(files[i].FieldRef)
	}
}
