package images

import (
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

func (s *Service) serveList(c *api.Call) error {
	var rows []imageapi.Row
	for tag := range lookup.PushedTags(s.store.Durable()) {
		rows = append(rows, rowsOf(tag)...)
	}
	pushed := len(rows)
	lists, _ := askEach[[]imageapi.Row](c.Context(), s, s.reachable(), nodeapi.ImageCall{Do: nodeapi.ListImages})
	others := map[[2]string]int{} // places in rows, by name and ID
	for _, node := range slices.Sorted(maps.Keys(lists)) {
		for _, row := range lists[node] {
			for i := range rows[:pushed] {
				if rows[i].ID == row.ID && !slices.Contains(rows[i].Nodes, node) {
					rows[i].Nodes = append(rows[i].Nodes, node)
				}
			}
			if row.Source == imageapi.Pushed {
				continue
			}
			i, seen := others[[2]string{row.Name, row.ID}]
			if !seen {
				row.Nodes = nil
				i, rows = len(rows), append(rows, row)
				others[[2]string{row.Name, row.ID}] = i
			}
			rows[i].Nodes = append(rows[i].Nodes, node)
		}
	}
	return c.SendJSON(rows)
}

func (s *Service) servePrune(c *api.Call) error {
	removed, err := s.prune(c.Context(), 0, s.reachable()...)
	if err != nil {
		return err
	}
	return c.SendJSON(removed)
}

func (s *Service) serveRemove(c *api.Call) error {
	ref := c.Query().Get("name")
	warnings, found, err := s.removePushed(c.Context(), ref)
	if err != nil {
		return err
	}
	if !found {
		removed, failures := askEach[any](c.Context(), s, s.reachable(), nodeapi.ImageCall{Do: nodeapi.RemoveImage, Name: ref})
		failures = slices.DeleteFunc(failures, apierrors.IsNotFound)
		if len(failures) > 0 {
			return failures[0]
		}
		if len(removed) == 0 {
			return apistatus.Errorf(http.StatusNotFound, "", "there is no image %.200q", ref)
		}
	}
	return c.SendJSON(warnings)
}

// removePushed removes a pushed name, or given an ID every one that now stands for it.
func (s *Service) removePushed(ctx context.Context, ref string) (warnings []string, found bool, err error) {
	s.editing.Lock()
	defer s.editing.Unlock()
	state := s.store.Pending()
	name, _ := imageapi.FullName(ref)
	meant := func(i lookup.PushedImage) bool { return imageapi.MatchesID(ref, i.ID) }
	var doomed []string
	for tag := range lookup.PushedTags(state) {
		if slices.ContainsFunc(tag.Images[1:], meant) {
			return nil, false, apistatus.Errorf(http.StatusConflict, "",
				"a revision keeps that image of %s: `wherry image prune` removes it once the revision has gone", tag.Name)
		}
		if tag.Name == name || meant(tag.Images[0]) {
			doomed = append(doomed, tag.Name)
		}
	}
	if doomed == nil {
		return nil, false, nil
	}
	for pod := range kinds.Pods.List(state, "") {
		if !objects.PodFinished(pod) && slices.ContainsFunc(namesIn(&pod.Spec), func(n string) bool { return slices.Contains(doomed, n) }) {
			return nil, false, apistatus.Errorf(http.StatusConflict, "", "a pod uses the image %q: delete the pod first", ref)
		}
	}
	used := namesInUse(state)
	for _, name := range doomed {
		if err := s.write(ctx, name, nil); err != nil {
			return nil, false, err
		}
		if used[name] {
			warnings = append(warnings, fmt.Sprintf("a workload or a revision still names %s, and would now ask its registry", name))
		}
	}
	s.tellNodes(ctx, s.reachable())
	return warnings, true, nil
}

// configOf returns the configuration of the call's image: the pushed one, or else one that a node has pulled or loaded.
func (s *Service) configOf(c *api.Call) ([]byte, imageapi.Config, error) {
	ref, id := c.Query().Get("name"), ""
	if tag := lookup.PushedTag(s.store.Durable(), nameIn(c)); tag != nil {
		id = tag.Images[0].ID
	} else {
		ids, _ := askEach[string](c.Context(), s, s.reachable(), nodeapi.ImageCall{Do: nodeapi.FindImage, Name: ref})
		for _, node := range slices.Sorted(maps.Keys(ids)) {
			id = cmp.Or(id, ids[node])
		}
	}
	if id == "" {
		return nil, imageapi.Config{}, apistatus.Errorf(http.StatusNotFound, "", "there is no image %.200q", ref)
	}
	content, err := s.openAnywhere(c.Context(), id)
	if err != nil {
		return nil, imageapi.Config{}, errNotWhole(ref)
	}
	defer content.Close()
	var raw []byte
	if plain, err := gzip.NewReader(content); err == nil {
		raw, _ = io.ReadAll(io.LimitReader(plain, imageapi.MaxConfigBytes)) // the digest tells
	}
	if fmt.Sprintf("%x", sha256.Sum256(raw)) != id {
		return nil, imageapi.Config{}, apistatus.Errorf(http.StatusBadGateway, "",
			"a node's configuration of %q does not match its digest", ref)
	}
	config, err := imageapi.ParseConfig(raw)
	return raw, config, err
}

func errNotWhole(ref string) error {
	return apistatus.Errorf(http.StatusNotFound, "", "no Ready node can give %q back as it came: simulated nodes keep no layers, "+
		"and earlier versions of Wherry kept only their files", ref)
}

func (s *Service) serveContents(c *api.Call) error {
	raw, config, err := s.configOf(c)
	if err != nil {
		return err
	}
	all, _ := s.takeStock(c.Context(), config.Layers)
	contents := imageapi.Contents{Config: raw}
	for _, digest := range config.Layers {
		size, found := all.find(digest)
		if !found {
			return errNotWhole(c.Query().Get("name"))
		}
		contents.Layers = append(contents.Layers, imageapi.Layer{Digest: digest, Size: size})
	}
	return c.SendJSON(contents)
}

func (s *Service) serveLayer(c *api.Call) error {
	_, config, err := s.configOf(c)
	if err != nil {
		return err
	}
	digest := c.Query().Get("layer")
	if !slices.Contains(config.Layers, digest) { // The right is to this image alone.
		return apistatus.Errorf(http.StatusNotFound, "", "the image has no such layer, and may have been replaced meanwhile")
	}
	content, err := s.openAnywhere(c.Context(), digest)
	if err != nil {
		return err
	}
	defer content.Close()
	return c.SendStream(content)
}
