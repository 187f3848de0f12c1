package volume

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
)

// DefaultClaim sets the defaults of a claim, alone or in a StatefulSet.
func DefaultClaim(c *corev1.PersistentVolumeClaim) {
	defaultClaimSpec(&c.Spec)
	fill.Zero(&c.Status.Phase, corev1.ClaimPending)
	fill.Millis(c.Status.Capacity, c.Status.AllocatedResources)
}

// defaultClaimSpec sets the defaults of a claim's spec.
func defaultClaimSpec(s *corev1.PersistentVolumeClaimSpec) {
	fill.Nil(&s.VolumeMode, corev1.PersistentVolumeFilesystem)
	fill.Millis(s.Resources.Limits, s.Resources.Requests)
}

// ClaimSpec checks the spec of a claim.
func ClaimSpec(f check.Field, s *corev1.PersistentVolumeClaimSpec) {
	if len(s.AccessModes) == 0 {
		f.At("accessModes").Required("at least 1 access mode is required")
	}
	f.At("selector").Selector(s.Selector)
	accessModes(f.At("accessModes"), s.AccessModes)
	storage := f.At("resources").Key("storage")
	if q, ok := s.Resources.Requests[corev1.ResourceStorage]; ok {
		storage.PositiveQuantity(q)
	} else {
		storage.Required("")
	}
	f.At("storageClassName").Optional(ptr.Deref(s.StorageClassName, ""), check.DNSSubdomain)
	volumeMode(f, s.VolumeMode)
	source, ref := s.DataSource, s.DataSourceRef
	if source != nil {
		dataSource(f.At("dataSource"), source.APIGroup, source.Kind, source.Name)
	}
	if ref != nil {
		dataSource(f.At("dataSourceRef"), ref.APIGroup, ref.Kind, ref.Name)
		f.At("dataSourceRef.namespace").Optional(ptr.Deref(ref.Namespace, ""), check.DNSLabel)
	}
	switch {
	case source == nil || ref == nil:
	case ptr.Deref(ref.Namespace, "") != "":
		f.Invalid("dataSource", "may not be specified when dataSourceRef.namespace is specified")
	case !ptr.Equal(source.APIGroup, ref.APIGroup) || source.Kind != ref.Kind || source.Name != ref.Name:
		f.Invalid("dataSource", "must match dataSourceRef")
	}
	f.At("volumeAttributesClassName").Optional(ptr.Deref(s.VolumeAttributesClassName, ""), check.DNSSubdomain)
}

func accessModes(f check.Field, modes []corev1.PersistentVolumeAccessMode) {
	shared := false
	for _, m := range modes {
		check.OneOf(f, m, corev1.ReadOnlyMany, corev1.ReadWriteMany, corev1.ReadWriteOnce, corev1.ReadWriteOncePod)
		shared = shared || m == corev1.ReadOnlyMany || m == corev1.ReadWriteMany || m == corev1.ReadWriteOnce
	}
	if shared && slices.Contains(modes, corev1.ReadWriteOncePod) {
		f.Forbidden("may not use ReadWriteOncePod with other access modes")
	}
}

func volumeMode(f check.Field, mode *corev1.PersistentVolumeMode) {
	check.OptionalOneOf(f.At("volumeMode"), mode, corev1.PersistentVolumeBlock, corev1.PersistentVolumeFilesystem)
}

func dataSource(f check.Field, group *string, kind, name string) {
	f.At("name").Present(name)
	f.At("kind").Present(kind)
	if ptr.Deref(group, "") != "" {
		f.At("apiGroup").Is(*group, check.DNSSubdomain)
	} else if kind != "PersistentVolumeClaim" {
		f.Invalid(kind, "must be 'PersistentVolumeClaim' when referencing the default apiGroup")
	}
}
