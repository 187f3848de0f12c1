// Package defaults fills in what depends on the cluster and not on the object
// alone: priorities, tolerations, default classes and protective finalizers.
package defaults

import (
	"context"
	"errors"
	"iter"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Admit is a mutating step. It may run again on its own result.
func Admit(_ context.Context, w *registry.Write) error {
	if w.Subresource != "" {
		return nil
	}
	if w.Verb == registry.Delete && w.Kind.Resource == kinds.PriorityClasses.Resource() && strings.HasPrefix(w.Name, "system-") {
		return registry.Forbidden(w, errors.New("this is a system priority class and cannot be deleted"))
	}
	if class, ok := w.New.(*schedulingv1.PriorityClass); ok {
		return checkOneDefault(w, class)
	}
	if pod, ok := w.New.(*corev1.Pod); ok {
		return admitPod(w, pod)
	}
	if claim, ok := w.New.(*corev1.PersistentVolumeClaim); ok && w.Old != nil {
		return checkGrowth(w, claim, w.Old.(*corev1.PersistentVolumeClaim))
	}
	if w.Verb != registry.Create {
		return nil
	}
	switch obj := w.New.(type) {
	case *certificatesv1.CertificateSigningRequest:
		recordRequester(&obj.Spec, w.User)
	case *corev1.Node:
		taint := corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}
		if !slices.ContainsFunc(obj.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) }) {
			obj.Spec.Taints = append(obj.Spec.Taints, taint)
		}
	case *corev1.PersistentVolume:
		protect(obj, objects.VolumeProtection)
	case *corev1.PersistentVolumeClaim:
		protect(obj, "kubernetes.io/pvc-protection")
		if _, annotated := obj.Annotations[corev1.BetaStorageClassAnnotation]; !annotated && obj.Spec.StorageClassName == nil {
			obj.Spec.StorageClassName = StorageClass(w.State)
		}
	case *networkingv1.Ingress:
		if _, annotated := obj.Annotations["kubernetes.io/ingress.class"]; !annotated && obj.Spec.IngressClassName == nil {
			obj.Spec.IngressClassName = defaultClass(kinds.IngressClasses.List(w.State, ""), networkingv1.AnnotationIsDefaultIngressClass)
		}
	}
	return nil
}

// StorageClass returns the name of the default StorageClass, or nil.
func StorageClass(state store.Reader) *string {
	return defaultClass(kinds.StorageClasses.List(state, ""),
		"storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class")
}

// checkGrowth refuses to enlarge a bound claim unless its class allows that. Validation refuses it for one that is not bound.
func checkGrowth(w *registry.Write, claim, old *corev1.PersistentVolumeClaim) error {
	grows := claim.Spec.Resources.Requests.Storage().Cmp(*old.Spec.Resources.Requests.Storage()) > 0
	class := kinds.StorageClasses.Get(w.State, "", volume.GetPersistentVolumeClaimClass(old))
	if !grows || old.Status.Phase != corev1.ClaimBound || class != nil && ptr.Deref(class.AllowVolumeExpansion, false) {
		return nil
	}
	return registry.Forbidden(w, errors.New(
		"only dynamically provisioned pvc can be resized and the storageclass that provisions the pvc must support resize"))
}

func protect(obj kinds.Object, finalizer string) {
	if !slices.Contains(obj.GetFinalizers(), finalizer) {
		obj.SetFinalizers(append(obj.GetFinalizers(), finalizer))
	}
}

// defaultClass returns the name of the newest class that one of the annotations marks, or nil.
func defaultClass[T kinds.Object](classes iter.Seq[T], annotations ...string) *string {
	var newest kinds.Object
	for class := range classes {
		marked := slices.ContainsFunc(annotations, func(key string) bool { return class.GetAnnotations()[key] == "true" })
		if marked && (newest == nil || class.GetCreationTimestamp().After(newest.GetCreationTimestamp().Time)) {
			newest = class
		}
	}
	if newest == nil {
		return nil
	}
	return new(newest.GetName())
}

// recordRequester says who asks for a certificate, whatever the client claimed.
func recordRequester(s *certificatesv1.CertificateSigningRequestSpec, u user.Info) {
	s.Username, s.UID, s.Groups, s.Extra = u.GetName(), u.GetUID(), u.GetGroups(), map[string]certificatesv1.ExtraValue{}
	for key, values := range u.GetExtra() {
		s.Extra[key] = values
	}
}
