package agent

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A pod's projected files are in the node's memory, and a short manifest can name one ConfigMap thousands
// of times. So they may take maxProjected together, and each counts as a page at least.
const maxProjected, pageSize = 64 << 20, 4 << 10

var errProjected = fmt.Errorf("the pod's ConfigMap, Secret and projected volumes come to more than %d MiB", maxProjected>>20)

// token is a service-account token in a volume.
type token struct {
	value string
	renew time.Time
}

// volumes looks up the volumes that the pod's containers mount. It returns
// those that it could, and why not the others.
func (r *round) volumes() ([]runtime.Volume, error) {
	if r.setup != nil {
		r.setup.refresh = time.Time{}
	}
	r.projected = 0
	var volumes []runtime.Volume
	var errs []error
	for i := range r.pod.Spec.Volumes {
		spec := &r.pod.Spec.Volumes[i]
		if spec.Image != nil { // It is found and mounted with each container.
			continue
		}
		v, err := r.volume(spec)
		switch {
		case err == nil:
			volumes = append(volumes, v)
		case errors.Is(err, errProjected):
			return volumes, err
		case r.mounted(spec.Name):
			errs = append(errs, fmt.Errorf("MountVolume.SetUp failed for volume %q : %w", spec.Name, err))
		}
	}
	return volumes, errors.Join(errs...)
}

func (r *round) mounted(volume string) bool {
	return slices.ContainsFunc(r.containers, func(c *container) bool {
		return slices.ContainsFunc(c.spec.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) ||
			slices.ContainsFunc(c.spec.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume })
	})
}

func (r *round) volume(spec *corev1.Volume) (runtime.Volume, error) {
	v := runtime.Volume{Name: spec.Name, EmptyDir: spec.EmptyDir, HostPath: spec.HostPath}
	var sources []corev1.VolumeProjection
	var mode *int32
	switch {
	case spec.EmptyDir != nil, spec.HostPath != nil:
		return v, nil
	case spec.PersistentVolumeClaim != nil:
		v.ReadOnly = spec.PersistentVolumeClaim.ReadOnly
		return v, r.claim(&v, spec.PersistentVolumeClaim.ClaimName, false)
	case spec.Ephemeral != nil:
		return v, r.claim(&v, objects.ClaimOf(r.pod, spec), true)
	case spec.Projected != nil:
		sources, mode = spec.Projected.Sources, spec.Projected.DefaultMode
	case spec.ConfigMap != nil:
		s := spec.ConfigMap
		mode = s.DefaultMode
		sources = []corev1.VolumeProjection{{ConfigMap: &corev1.ConfigMapProjection{
			LocalObjectReference: s.LocalObjectReference, Items: s.Items, Optional: s.Optional,
		}}}
	case spec.Secret != nil:
		s := spec.Secret
		mode = s.DefaultMode
		sources = []corev1.VolumeProjection{{Secret: &corev1.SecretProjection{
			LocalObjectReference: corev1.LocalObjectReference{Name: s.SecretName}, Items: s.Items, Optional: s.Optional,
		}}}
	case spec.DownwardAPI != nil:
		mode = spec.DownwardAPI.DefaultMode
		sources = []corev1.VolumeProjection{{DownwardAPI: &corev1.DownwardAPIProjection{Items: spec.DownwardAPI.Items}}}
	default:
		return v, r.unsupported("this type of volume")
	}
	v.Files, v.ReadOnly = map[string]runtime.File{}, true
	for i := range sources {
		if err := r.project(&v, &sources[i], ptr.Deref(mode, 0o644)); err != nil {
			return v, err
		}
	}
	return v, nil
}

// unsupported refuses storage that a machine cannot provide. A simulated node
// provides none, and so takes any.
func (r *round) unsupported(what string) error {
	if r.can.Mounter == nil {
		return nil
	}
	return fmt.Errorf("this node does not support %s", what)
}

func (r *round) claim(v *runtime.Volume, name string, owned bool) error {
	key := kinds.PersistentVolumeClaims.Key(r.pod.Namespace, name)
	claim := lookUp(r, kinds.PersistentVolumeClaims, key.Namespace, name)
	switch {
	case claim == nil:
		return r.waitFor(key, fmt.Errorf("persistentvolumeclaim %q not found", name))
	case owned && !metav1.IsControlledBy(claim, r.pod):
		return r.waitFor(key, fmt.Errorf("persistentvolumeclaim %q was not created for this pod", name))
	case claim.Status.Phase == corev1.ClaimPending && claim.DeletionTimestamp == nil:
		return r.waitFor(key, errBinding)
	case claim.Status.Phase != corev1.ClaimBound:
		return r.waitFor(key, fmt.Errorf("persistentvolumeclaim %q is not bound", name))
	case claim.DeletionTimestamp != nil && len(r.sandbox.Runs) == 0 && !r.sandbox.Up:
		return r.waitFor(key, fmt.Errorf("persistentvolumeclaim %q is being deleted", name))
	}
	key = kinds.PersistentVolumes.Key("", claim.Spec.VolumeName)
	pv := lookUp(r, kinds.PersistentVolumes, "", key.Name)
	if pv == nil || !volume.IsVolumeBoundToClaim(pv, claim) {
		return r.waitFor(key, fmt.Errorf("persistentvolume %q is missing or belongs to another claim", key.Name))
	}
	node := cmp.Or(kinds.Nodes.Get(r.store.Durable(), "", r.pod.Spec.NodeName), r.openedNode(r.pod.Spec.NodeName))
	if volume.CheckNodeAffinity(pv, node.Labels) != nil {
		return r.waitFor(key, fmt.Errorf("persistentvolume %q is on another node", pv.Name))
	}
	switch {
	case ptr.Deref(pv.Spec.VolumeMode, corev1.PersistentVolumeFilesystem) != corev1.PersistentVolumeFilesystem:
		return r.unsupported("block volumes")
	case pv.Spec.HostPath != nil:
		v.HostPath = pv.Spec.HostPath
	case pv.Spec.Local != nil:
		v.HostPath = &corev1.HostPathVolumeSource{Path: pv.Spec.Local.Path, Type: new(corev1.HostPathDirectory)}
		v.Local, v.Provisioned = true, slices.Contains(pv.Finalizers, names.DirectoryFinalizer)
		v.Unused = pv.Annotations[names.VolumeUsed] == "false"
	default:
		return r.unsupported("the type of persistentvolume " + pv.Name)
	}
	return nil
}

// errBinding is no fault: the claim of a new pod is bound once the pod has a node.
var errBinding = errors.New("the claim is not bound yet")

// project adds the files of one source to v.
func (r *round) project(v *runtime.Volume, p *corev1.VolumeProjection, mode int32) error {
	var src source
	var items []corev1.KeyToPath
	var err error
	switch {
	case p.ConfigMap != nil:
		items = p.ConfigMap.Items
		src, err = r.configMap(p.ConfigMap.Name, p.ConfigMap.Optional)
	case p.Secret != nil:
		items = p.Secret.Items
		src, err = r.secret(p.Secret.Name, p.Secret.Optional)
	case r.can.Mounter == nil:
		return nil
	case p.DownwardAPI != nil:
		return r.projectFields(v, p.DownwardAPI.Items, mode)
	case p.ServiceAccountToken != nil:
		return r.projectToken(v, p.ServiceAccountToken, mode)
	default:
		return r.unsupported("this type of projected source")
	}
	if err != nil {
		return err
	}
	if len(items) == 0 {
		for key, data := range src.all() {
			if err := r.addFile(v, key, runtime.File{Data: data, Mode: mode}); err != nil {
				return r.waitFor(src.key, err)
			}
		}
	}
	for _, item := range items {
		if data, ok := src.get(item.Key); ok {
			err = r.addFile(v, item.Path, runtime.File{Data: data, Mode: ptr.Deref(item.Mode, mode)})
		} else if !src.optional {
			err = fmt.Errorf("%s %s references non-existent key: %s", src.kind, src.key.Name, item.Key)
		}
		if err != nil {
			return r.waitFor(src.key, err)
		}
	}
	return nil
}

func (r *round) addFile(v *runtime.Volume, name string, f runtime.File) error {
	r.projected += max(len(f.Data), pageSize)
	if r.projected > maxProjected {
		return errProjected
	}
	v.Files[path.Clean(name)] = f
	return nil
}

func (r *round) projectFields(v *runtime.Volume, items []corev1.DownwardAPIVolumeFile, mode int32) error {
	for _, item := range items {
		var value string
		var err error
		if item.FieldRef != nil {
			value, err = r.field(item.FieldRef.FieldPath)
		} else if item.ResourceFieldRef != nil {
			value, err = r.resourceField("", item.ResourceFieldRef)
		}
		if err == nil {
			err = r.addFile(v, item.Path, runtime.File{Data: []byte(value), Mode: ptr.Deref(item.Mode, mode)})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// projectToken adds a token, and renews it after four fifths of its life or a day.
func (r *round) projectToken(v *runtime.Volume, p *corev1.ServiceAccountTokenProjection, mode int32) error {
	s, key := r.setUp(), v.Name+"/"+p.Path
	t := s.tokens[key]
	if !t.renew.After(r.now) {
		lifetime := seconds(ptr.Deref(p.ExpirationSeconds, 3600))
		value, expires, err := r.link.Token(r.ctx, r.pod, p.Audience, lifetime)
		if err != nil {
			r.refreshAt(r.now.Add(firstBackOff))
			return fmt.Errorf("failed to fetch token: %w", err)
		}
		t = token{value, r.now.Add(max(min(min(lifetime, expires.Sub(r.now))/5*4, 24*time.Hour), firstBackOff))}
		if s.tokens == nil {
			s.tokens = map[string]token{}
		}
		s.tokens[key] = t
	}
	r.refreshAt(t.renew)
	return r.addFile(v, p.Path, runtime.File{Data: []byte(t.value), Mode: mode, Token: true})
}
