package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	helper "k8s.io/component-helpers/storage/volume"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

// claimRestore is the plan for one claim of a backup.
type claimRestore struct {
	// claim and volume are the backup's. The second is nil if the claim was not bound.
	claim  *corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
	// target has the backup's name for the volume, and the place that its data go to. It is zero if that was no directory.
	target archive.Volume
	// placed is the volume that leads there. It is nil if the cluster's does already.
	placed *corev1.PersistentVolume
}

func (c *claimRestore) String() string {
	return archive.Volume{Namespace: c.claim.Namespace, Claim: c.claim.Name}.String()
}

// planClaims takes the claims and volumes out of the objects, and decides where data go.
func (r *partRestore) planClaims(directories []archive.Volume) error {
	state := r.Registry.Store.Durable()
	for _, key := range slices.SortedFunc(maps.Keys(r.objects), store.Key.Compare) {
		switch obj := r.objects[key].(type) {
		case *corev1.Namespace:
			if live := state.Get(key); live != nil && live.GetDeletionTimestamp() != nil {
				return fmt.Errorf("the namespace %s is being deleted: wait until it has gone", key.Name)
			}
		case *corev1.PersistentVolume:
			delete(r.objects, key) // its claim came first
		case *corev1.PersistentVolumeClaim:
			delete(r.objects, key)
			if owner := metav1.GetControllerOfNoCopy(obj); owner != nil && owner.Kind == "Pod" {
				continue // it is ephemeral
			}
			c := &claimRestore{claim: obj}
			c.volume, _ = r.objects[kinds.PersistentVolumes.Key("", obj.Spec.VolumeName)].(*corev1.PersistentVolume)
			r.claims = append(r.claims, c)
			i := slices.IndexFunc(directories, func(v archive.Volume) bool { return v.Name == obj.Spec.VolumeName })
			if i < 0 || c.volume == nil || c.volume.Spec.Local == nil {
				continue
			}
			if err := r.place(state, c, directories[i]); err != nil {
				return fmt.Errorf("%s: %w", c, err)
			}
		}
	}
	return nil
}

// place sends a claim's data to the volume that it has now. If it has none, it gets a new one, so that no other data are lost.
func (r *partRestore) place(state store.Reader, c *claimRestore, was archive.Volume) error {
	c.target = was
	live := kinds.PersistentVolumeClaims.Get(state, c.claim.Namespace, c.claim.Name)
	name, node := "pvc-"+string(uuid.NewUUID()), cmp.Or(r.node, was.Node)
	var volume *corev1.PersistentVolume
	if live != nil {
		name, volume = cmp.Or(live.Spec.VolumeName, name), kinds.PersistentVolumes.Get(state, "", live.Spec.VolumeName)
	}
	switch {
	case live != nil && live.DeletionTimestamp != nil:
		return errors.New("it is being deleted: wait until it has gone")
	case volume == nil:
		volume = c.volume.DeepCopy()
		volume.Name = name
	case volume.Spec.Local == nil || !helper.IsVolumeBoundToClaim(volume, live):
		return fmt.Errorf("its volume %s is not a local one that is bound to it", name)
	default:
		now := describe(state, volume)
		if home := machine(state, now.Node); home != nil {
			node = now.Node
			if !provisioned(volume) || path.Dir(now.Path) == home.Annotations[names.VolumeRoot] {
				c.target.Node, c.target.Path = now.Node, now.Path
				return nil
			}
		}
	}

	home := machine(state, node)
	if all := machines(state); home == nil && r.node == "" && len(all) > 0 {
		home = all[0]
	}
	if home == nil {
		return fmt.Errorf("there is no node %s that has storage", node)
	}
	c.placed = onNode(volume, home, true)
	c.target.Node, c.target.Path = home.Name, c.placed.Spec.Local.Path
	return nil
}

// writeClaims makes each claim lead to its data, which are still staged.
func (r *partRestore) writeClaims(ctx context.Context, wholes map[string]archive.Whole) {
	for _, c := range r.claims {
		_, hasData := wholes[c.target.Name]
		var err error
		switch {
		case hasData:
			err = r.bind(ctx, c, c.placed)
		case c.target.Name != "" && !unused(c.volume):
			err = errors.New("the backup lacks its data")
		case r.Registry.Store.Durable().Get(kinds.PersistentVolumeClaims.KeyOf(c.claim)) != nil:
		case c.volume == nil || c.volume.Annotations[helper.AnnDynamicallyProvisioned] == names.Provisioner:
			err = r.bind(ctx, c, nil)
		default:
			err = r.rebind(ctx, c)
		}
		if err != nil {
			r.problem(c.String(), err)
		} else if hasData {
			r.Volumes = append(r.Volumes, c.target)
		}
		if err != nil && hasData { // a directory that no volume leads to would never be erased
			_ = r.uploads[c.target.Node].Write(archive.Tree{Volume: c.target.Name}) // now it is not whole; commit reports a failure
		}
	}
}

// rebind is for a missing claim whose data no backup holds, and which may be where they were.
func (r *partRestore) rebind(ctx context.Context, c *claimRestore) error {
	volume := cmp.Or(kinds.PersistentVolumes.Get(r.Registry.Store.Durable(), "", c.volume.Name), c.volume)
	if ref := volume.Spec.ClaimRef; ref != nil && (ref.Namespace != c.claim.Namespace || ref.Name != c.claim.Name) {
		return fmt.Errorf("its volume %s now belongs to another claim", volume.Name)
	}
	return r.bind(ctx, c, volume.DeepCopy())
}

// bind stores a volume, unless that is nil, together with a claim that names it.
func (r *partRestore) bind(ctx context.Context, c *claimRestore, volume *corev1.PersistentVolume) error {
	state := r.Registry.Store.Durable()
	live := kinds.PersistentVolumeClaims.Get(state, c.claim.Namespace, c.claim.Name)
	var requests []registry.Request
	claim := asNew(c.claim)
	claim.Spec.VolumeName = ""
	for _, note := range []string{helper.AnnBindCompleted, helper.AnnBoundByController, helper.AnnSelectedNode} {
		delete(claim.Annotations, note)
	}
	if live != nil {
		claim = live.DeepCopy()
	}
	if volume != nil {
		claim.Spec.VolumeName = volume.Name
		volume.Spec.ClaimRef = &corev1.ObjectReference{
			APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID,
		}
		if kinds.PersistentVolumes.Get(state, "", volume.Name) == nil {
			requests = append(requests, registry.Request{Verb: registry.Create, Object: asNew(volume), Manager: manager})
		} else { // no client may move a volume
			requests = append(requests, registry.Request{Verb: registry.Update, Object: volume, Verbatim: true})
		}
	}
	if live == nil {
		requests = append(requests, registry.Request{Verb: registry.Create, Object: claim, Manager: manager})
	} else if claim.Spec.VolumeName != live.Spec.VolumeName {
		requests = append(requests, registry.Request{Verb: registry.Update, Object: claim, Manager: manager})
	}
	if _, err := r.Registry.Submit(ctx, requests...); err != nil {
		return err
	}
	if live == nil {
		r.Created, r.written = r.Created+1, append(r.written, c.claim)
	}
	return r.Registry.Store.Pending().Wait(ctx)
}
