package images

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// maxTags bounds what every node keeps in its mirror.
	maxTags = 2000
	// pruneGrace spares a push whose deploy has yet to come, unless somebody asks for the prune.
	pruneGrace = time.Hour
)

// retag returns a name's tag once image has been pushed under it. old is nil for the first push.
//
// A revision that has worked keeps the image that it has, so that its new pods and a rollback run
// what was tried. One that has not follows the name: pushing a fix and deploying again must help.
func retag(name string, old *lookup.Tag, image lookup.PushedImage, all []revision) *lookup.Tag {
	if old == nil {
		old = &lookup.Tag{Images: []lookup.PushedImage{{}}}
	}
	next := &lookup.Tag{Name: name, Images: []lookup.PushedImage{image}, Kept: map[string]string{}}
	for _, r := range all {
		if !slices.Contains(namesIn(&r.template.Spec), name) {
			continue
		}
		id, kept := old.Kept[r.key]
		if !kept {
			id = old.Images[0].ID
		}
		switch changed := id != image.ID; {
		case changed && (kept || r.worked) && !r.failed:
			next.Kept[r.key] = id
		case changed && (id != "" || r.worked), slices.Contains(old.Moved, r.key):
			next.Moved = append(next.Moved, r.key)
		}
	}
	next.Images = append(next.Images, needed(old.Images, next.Kept)...)
	return next
}

// needed returns those of images that a revision keeps.
func needed(images []lookup.PushedImage, kept map[string]string) []lookup.PushedImage {
	ids := slices.Collect(maps.Values(kept))
	return slices.DeleteFunc(slices.Clone(images), func(i lookup.PushedImage) bool { return i.ID == "" || !slices.Contains(ids, i.ID) })
}

// setTag makes a name stand for an image, and returns how many revisions keep another.
func (s *Service) setTag(ctx context.Context, name string, image lookup.PushedImage) (kept int, err error) {
	full := func() bool {
		state := s.store.Pending()
		return lookup.PushedTag(state, name) == nil && len(slices.Collect(kinds.PushedImages.List(state, ""))) >= maxTags
	}
	if full() {
		if _, err := s.prune(ctx, pruneGrace); err != nil {
			return 0, err
		}
	}
	s.editing.Lock()
	defer s.editing.Unlock()
	if full() {
		return 0, apistatus.Errorf(http.StatusForbidden, "",
			"the cluster has %d pushed names, which is the limit: run `wherry image prune`", maxTags)
	}
	state := s.store.Pending()
	old := lookup.PushedTag(state, name)
	next := retag(name, old, image, revisions(state, ""))
	if err := s.write(ctx, name, next); err != nil {
		return 0, err
	}
	dropped := func(i lookup.PushedImage) bool {
		return !slices.ContainsFunc(next.Images, func(o lookup.PushedImage) bool { return o.ID == i.ID })
	}
	if old != nil && slices.ContainsFunc(old.Images, dropped) {
		s.tellNodes(ctx, s.reachable())
	}
	return len(next.Kept), nil
}

// write stores a tag, or with nil removes it. The caller holds editing.
func (s *Service) write(ctx context.Context, name string, tag *lookup.Tag) error {
	state, err := s.store.Update(func(tx *store.Tx) error {
		if key := lookup.TagKey(name); tag != nil {
			tx.Put(key, tag.Record())
		} else if old := tx.Get(key); old != nil {
			tx.Delete(key, kinds.Shallow(old))
		}
		return nil
	})
	if err != nil {
		return err
	}
	return state.Wait(ctx)
}

// tellNodes has nodes drop the pushed images that no tag has. One that does not hear
// it does so the next time, which is at the latest when it is short of disk. The caller holds editing.
func (s *Service) tellNodes(ctx context.Context, nodes []string) {
	call := nodeapi.ImageCall{Do: nodeapi.RetainImages, Tags: map[string][]string{}}
	for _, tag := range s.allTags() {
		for _, image := range tag.Images {
			if !slices.Contains(call.Tags[image.ID], tag.Name) {
				call.Tags[image.ID] = append(call.Tags[image.ID], tag.Name)
			}
		}
	}
	askEach[any](ctx, s, nodes, call)
}

// prune removes the names that nothing uses and that are older than grace, and the images whose
// revisions have gone. The nodes are told if that is anything, and those in tell in any case.
func (s *Service) prune(ctx context.Context, grace time.Duration, tell ...string) (removed []imageapi.Row, err error) {
	s.editing.Lock()
	defer s.editing.Unlock()
	state := s.store.Pending()
	used, live := namesInUse(state), map[string]bool{}
	for _, r := range revisions(state, "") {
		live[r.key] = true
	}
	for tag := range lookup.PushedTags(state) {
		before := rowsOf(tag)
		var next *lookup.Tag
		if used[tag.Name] || s.clock.Now().Sub(tag.Images[0].Pushed) < grace {
			maps.DeleteFunc(tag.Kept, func(key, _ string) bool { return !live[key] })
			tag.Images, next = append(tag.Images[:1:1], needed(tag.Images[1:], tag.Kept)...), tag
			before = slices.DeleteFunc(before, func(row imageapi.Row) bool {
				return slices.ContainsFunc(tag.Images, func(i lookup.PushedImage) bool { return i.ID == row.ID })
			})
		}
		if len(before) == 0 {
			continue
		}
		if err := s.write(ctx, tag.Name, next); err != nil {
			return removed, err
		}
		removed = append(removed, before...)
	}
	if len(removed) > 0 {
		tell = s.reachable()
	}
	s.tellNodes(ctx, tell)
	return removed, nil
}

// PruneImages implements nodeapi.ImageSource.
func (s *Service) PruneImages(ctx context.Context, node string) error {
	_, err := s.prune(ctx, pruneGrace, node)
	return err
}

func rowsOf(tag *lookup.Tag) (rows []imageapi.Row) {
	for _, image := range tag.Images {
		rows = append(rows, imageapi.Row{Name: tag.Name, ID: image.ID, Size: image.Size, Source: imageapi.Kept, Added: image.Pushed})
	}
	rows[0].Source = imageapi.Pushed
	return rows
}
