// Package accounts gives each new pod its service account, with that account's
// token and pull secrets.
package accounts

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

const (
	defaultAccount = "default"
	volumePrefix   = "kube-api-access-"
	mountPath      = "/var/run/secrets/kubernetes.io/serviceaccount"
)

// Admit is a mutating step. It may run again on its own result.
func Admit(_ context.Context, w *registry.Write) error {
	pod, ok := w.New.(*corev1.Pod)
	if !ok || w.Verb != registry.Create {
		return nil
	}
	if _, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]; mirror {
		return nil
	}
	spec := &pod.Spec
	spec.ServiceAccountName = cmp.Or(spec.ServiceAccountName, defaultAccount)
	spec.DeprecatedServiceAccount = spec.ServiceAccountName
	account := kinds.ServiceAccounts.Get(w.State, w.Namespace, spec.ServiceAccountName)
	switch {
	case account != nil:
	case spec.ServiceAccountName == defaultAccount:
		account = &corev1.ServiceAccount{} // every namespace is about to get one
	default:
		why := fmt.Errorf("error looking up service account %s/%s: %w",
			w.Namespace, spec.ServiceAccountName, apierrors.NewNotFound(corev1.Resource("serviceaccount"), spec.ServiceAccountName))
		return registry.RefuseUntil(w, kinds.ServiceAccounts.Key(w.Namespace, spec.ServiceAccountName), registry.Forbidden(w, why))
	}
	if len(spec.ImagePullSecrets) == 0 {
		spec.ImagePullSecrets = slices.Clone(account.ImagePullSecrets)
	}
	if ptr.Deref(cmp.Or(spec.AutomountServiceAccountToken, account.AutomountServiceAccountToken), true) {
		mountToken(spec, volumeName(pod))
	}
	return nil
}

// volumeName is the same for the pods of one template, so that they can share the memory of their containers and volumes.
func volumeName(pod *corev1.Pod) string {
	sum := crc32.ChecksumIEEE([]byte(cmp.Or(pod.GenerateName, pod.Name)))
	return volumePrefix + rand.SafeEncodeString(fmt.Sprintf("%05x", sum>>12))
}

func mountToken(spec *corev1.PodSpec, name string) {
	existing := slices.IndexFunc(spec.Volumes, func(v corev1.Volume) bool { return strings.HasPrefix(v.Name, volumePrefix) })
	if existing >= 0 {
		name = spec.Volumes[existing].Name
	}
	mounted := false
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			c := &containers[i]
			if !slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == mountPath }) {
				c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: name, ReadOnly: true, MountPath: mountPath})
				mounted = true
			}
		}
	}
	if mounted && existing < 0 {
		spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{Projected: credentials()}})
	}
}

func credentials() *corev1.ProjectedVolumeSource {
	return &corev1.ProjectedVolumeSource{
		DefaultMode: new(corev1.ProjectedVolumeSourceDefaultMode),
		Sources: []corev1.VolumeProjection{
			{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Path: "token", ExpirationSeconds: new(int64(3607))}},
			{ConfigMap: &corev1.ConfigMapProjection{
				LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"},
				Items:                []corev1.KeyToPath{{Key: "ca.crt", Path: "ca.crt"}},
			}},
			{DownwardAPI: &corev1.DownwardAPIProjection{Items: []corev1.DownwardAPIVolumeFile{
				{Path: "namespace", FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.namespace"}},
			}}},
		},
	}
}
