package core

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
	"github.com/wherry-k8s/wherry/internal/kinds/volume"
)

func claim() *kinds.Kind {
	type claim = *corev1.PersistentVolumeClaim
	return kinds.Declare(kinds.Declaration[claim, *corev1.PersistentVolumeClaimList]{
		Info: kinds.Info{
			GroupVersion: corev1.SchemeGroupVersion, Name: "PersistentVolumeClaim", Plural: "persistentvolumeclaims",
			ShortNames: []string{"pvc"},
			Namespaced: true, ReturnDeleted: true,
			Columns: table.Columns("Status", "Volume", "Capacity", "Access Modes", "StorageClass", "VolumeAttributesClass", "Age",
				table.Wide, "VolumeMode"),
		},
		Default: volume.DefaultClaim,
		PrepareCreate: func(c claim) {
			c.Status.Phase = corev1.ClaimPending
			reconcileDataSource(&c.Spec)
		},
		PrepareUpdate: func(c, old claim) {
			if c.Spec.DataSourceRef == nil && check.Equal(c.Spec.DataSource, old.Spec.DataSource) {
				c.Spec.DataSourceRef = old.Spec.DataSourceRef
			}
			reconcileDataSource(&c.Spec)
		},
		Validate:       check.Object(func(f check.Field, c claim) { volume.ClaimSpec(f.At("spec"), &c.Spec) }),
		ValidateUpdate: check.Update(validateClaimUpdate),
		Warnings:       claimWarnings,
		Status: &kinds.Status[claim]{
			Prepare:  func(c, _ claim) { c.Status.HealthStatus = nil }, // gated
			Validate: check.Update(validateClaimStatus),
		},
		Row: claimRow,
	})
}

// reconcileDataSource makes the two spellings of a claim's source agree. The
// older one ignores any source but a claim or a snapshot.
func reconcileDataSource(s *corev1.PersistentVolumeClaimSpec) {
	if s.DataSourceRef != nil && ptr.Deref(s.DataSourceRef.Namespace, "") != "" {
		s.DataSourceRef = nil // gated
	}
	switch source, ref := s.DataSource, s.DataSourceRef; {
	case source == nil && ref != nil:
		s.DataSource = &corev1.TypedLocalObjectReference{APIGroup: ref.APIGroup, Kind: ref.Kind, Name: ref.Name}
	case source != nil && ref == nil:
		kind := source.Kind + "." + ptr.Deref(source.APIGroup, "")
		if kind == "PersistentVolumeClaim." || kind == "VolumeSnapshot.snapshot.storage.k8s.io" {
			s.DataSourceRef = &corev1.TypedObjectReference{APIGroup: source.APIGroup, Kind: source.Kind, Name: source.Name}
		} else {
			s.DataSource = nil
		}
	}
}

func validateClaimUpdate(f check.Field, c, old *corev1.PersistentVolumeClaim) {
	spec := f.At("spec")
	volume.ClaimSpec(spec, &c.Spec)

	// Undo every change that is allowed, and see whether any is left.
	rest, was := c.Spec.DeepCopy(), &old.Spec
	if was.VolumeName == "" {
		rest.VolumeName = ""
	}
	annotation, annotated := old.Annotations[corev1.BetaStorageClassAnnotation]
	moved := was.StorageClassName == nil && rest.StorageClassName != nil && (!annotated || *rest.StorageClassName == annotation)
	if moved {
		rest.StorageClassName = nil
	}
	if now, ok := c.Annotations[corev1.BetaStorageClassAnnotation]; now != annotation && (ok || !moved) {
		check.Immutable(f.At("metadata.annotations").At(corev1.BetaStorageClassAnnotation), now, annotation)
	}
	if c.Status.Phase == corev1.ClaimBound {
		if rest.Resources.Requests != nil {
			rest.Resources.Requests[corev1.ResourceStorage] = was.Resources.Requests[corev1.ResourceStorage]
		}
		rest.VolumeAttributesClassName = was.VolumeAttributesClassName
	}
	if !check.Equal(rest, was) {
		spec.Forbidden("spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims\n" +
			difference(was, rest))
	}
	size := c.Spec.Resources.Requests.Storage()
	if size.Cmp(*was.Resources.Requests.Storage()) < 0 && size.Cmp(*old.Status.Capacity.Storage()) <= 0 {
		spec.At("resources.requests.storage").Forbidden("field can not be less than status.capacity")
	}
	check.Immutable(f.At("volumeMode"), c.Spec.VolumeMode, was.VolumeMode)
	spec.ForbidIf("volumeAttributesClassName",
		old.Status.CurrentVolumeAttributesClassName != nil &&
			ptr.Deref(was.VolumeAttributesClassName, "") != "" && ptr.Deref(c.Spec.VolumeAttributesClassName, "") == "",
		"update to nil is forbidden when status.currentVolumeAttributesClassName is not nil")
}

func validateClaimStatus(f check.Field, c, _ *corev1.PersistentVolumeClaim) {
	f = f.At("status")
	for name, q := range c.Status.Capacity {
		f.At("capacity").Key(string(name)).NonNegativeQuantity(q)
	}
	resourceName := func(f check.Field, name corev1.ResourceName) {
		f.Is(string(name), check.QualifiedName)
		if len(check.QualifiedName(string(name))) == 0 && check.IsNativeResource(name) {
			check.OneOf(f, name, corev1.ResourceStorage)
		}
	}
	for name, q := range c.Status.AllocatedResources {
		resourceName(f.At("allocatedResources"), name)
		f.At("allocatedResources").Key(string(name)).NonNegativeQuantity(q)
	}
	for name, status := range c.Status.AllocatedResourceStatuses {
		resourceName(f.At("allocatedResourceStatuses"), name)
		check.OneOf(f.At("allocatedResourceStatuses"), status,
			corev1.PersistentVolumeClaimControllerResizeInProgress, corev1.PersistentVolumeClaimControllerResizeInfeasible,
			corev1.PersistentVolumeClaimNodeResizeInProgress, corev1.PersistentVolumeClaimNodeResizeInfeasible,
			corev1.PersistentVolumeClaimNodeResizePending)
	}
}

func claimWarnings(c *corev1.PersistentVolumeClaim) (warnings []string) {
	if *c.Spec.VolumeMode == corev1.PersistentVolumeBlock {
		warnings = append(warnings, check.Ignored("spec.volumeMode"))
	}
	if c.Spec.DataSourceRef != nil {
		warnings = append(warnings, check.Ignored("spec.dataSourceRef"))
	}
	if c.Spec.VolumeAttributesClassName != nil {
		warnings = append(warnings, check.Ignored("spec.volumeAttributesClassName"))
	}
	return warnings
}

func claimRow(c *corev1.PersistentVolumeClaim, now time.Time) []any {
	var capacity, modes string
	if c.Spec.VolumeName != "" {
		capacity, modes = c.Status.Capacity.Storage().String(), accessModes(c.Status.AccessModes)
	}
	return []any{
		c.Name, phaseOf(c, c.Status.Phase), c.Spec.VolumeName, capacity, modes, classOf(c, ptr.Deref(c.Spec.StorageClassName, "")),
		table.Or(c.Spec.VolumeAttributesClassName, "<unset>"), table.Age(c, now), table.Or(c.Spec.VolumeMode, "<unset>"),
	}
}

func phaseOf[T ~string](obj metav1.Object, phase T) string {
	if obj.GetDeletionTimestamp() != nil {
		return "Terminating"
	}
	return string(phase)
}

func classOf(obj metav1.Object, field string) string {
	if class, ok := obj.GetAnnotations()[corev1.BetaStorageClassAnnotation]; ok {
		return class
	}
	return field
}

func accessModes(modes []corev1.PersistentVolumeAccessMode) string {
	var short []string
	all := [...]corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce, corev1.ReadOnlyMany, corev1.ReadWriteMany, corev1.ReadWriteOncePod}
	for i, mode := range all {
		if slices.Contains(modes, mode) {
			short = append(short, [...]string{"RWO", "ROX", "RWX", "RWOP"}[i])
		}
	}
	return strings.Join(short, ",")
}

func persistentVolume() *kinds.Kind {
	type pv = *corev1.PersistentVolume
	return kinds.Declare(kinds.Declaration[pv, *corev1.PersistentVolumeList]{
		Info: kinds.Info{
			GroupVersion: corev1.SchemeGroupVersion, Name: "PersistentVolume", Plural: "persistentvolumes", ShortNames: []string{"pv"},
			ReturnDeleted: true,
			Columns: table.Columns("Capacity", "Access Modes", "Reclaim Policy", "Status", "Claim", "StorageClass", "VolumeAttributesClass",
				"Reason", "Age", table.Wide, "VolumeMode"),
		},
		Default: func(v pv) {
			fill.Zero(&v.Status.Phase, corev1.VolumePending)
			fill.Zero(&v.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
			fill.Nil(&v.Spec.VolumeMode, corev1.PersistentVolumeFilesystem)
			fill.Millis(v.Spec.Capacity)
			volume.DefaultPersistentSource(&v.Spec.PersistentVolumeSource)
		},
		PrepareCreate: func(v pv) {
			v.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumePending, LastPhaseTransitionTime: new(v.CreationTimestamp)}
		},
		Validate:       check.Object(func(f check.Field, v pv) { volume.PersistentSpec(f.At("spec"), &v.Spec, v.Name) }),
		ValidateUpdate: check.Update(validateVolumeUpdate),
		Warnings: func(v pv) []string {
			if v.Spec.HostPath == nil && v.Spec.Local == nil {
				return []string{"spec is stored, but Wherry's nodes can mount only hostPath and local volumes"}
			}
			return nil
		},
		Status: &kinds.Status[pv]{Prepare: stampPhase},
		Row:    volumeRow,
	})
}

// stampPhase records when a volume's phase changed, unless the client did.
func stampPhase(v, old *corev1.PersistentVolume) {
	s, was := &v.Status, &old.Status
	if s.LastPhaseTransitionTime == nil {
		s.LastPhaseTransitionTime = was.LastPhaseTransitionTime
	}
	if s.Phase != was.Phase && s.LastPhaseTransitionTime.Equal(was.LastPhaseTransitionTime) {
		s.LastPhaseTransitionTime = new(metav1.Now().Rfc3339Copy())
	}
}

func validateVolumeUpdate(f check.Field, v, old *corev1.PersistentVolume) {
	volume.PersistentSpec(f.At("spec"), &v.Spec, v.Name)
	source, was := v.Spec.PersistentVolumeSource.DeepCopy(), &old.Spec.PersistentVolumeSource
	if source.CSI != nil && was.CSI != nil && was.CSI.ControllerExpandSecretRef == nil {
		source.CSI.ControllerExpandSecretRef = nil // it may be added later
	}
	if !check.Equal(source, was) {
		f.At("spec.persistentvolumesource").Forbidden("spec.persistentvolumesource is immutable after creation\n" + difference(was, source))
	}
	check.Immutable(f.At("volumeMode"), v.Spec.VolumeMode, old.Spec.VolumeMode)
	if old.Spec.NodeAffinity != nil {
		check.Immutable(f.At("nodeAffinity"), v.Spec.NodeAffinity, old.Spec.NodeAffinity)
	}
	f.ForbidIf("spec.volumeAttributesClassName", old.Spec.VolumeAttributesClassName != nil && v.Spec.VolumeAttributesClassName == nil,
		"update from non-nil value to nil is forbidden")
}

func volumeRow(v *corev1.PersistentVolume, now time.Time) []any {
	s := &v.Spec
	var claim string
	if s.ClaimRef != nil {
		claim = s.ClaimRef.Namespace + "/" + s.ClaimRef.Name
	}
	return []any{
		v.Name, s.Capacity.Storage().String(), accessModes(s.AccessModes), string(s.PersistentVolumeReclaimPolicy),
		phaseOf(v, v.Status.Phase),
		claim, classOf(v, s.StorageClassName), table.Or(s.VolumeAttributesClassName, "<unset>"), v.Status.Reason,
		table.Age(v, now), table.Or(s.VolumeMode, "<unset>"),
	}
}
