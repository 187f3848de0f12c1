//go:build linux

package images

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
)

// Export writes the images that were loaded or pushed, since no registry need have them. The store
// has only unpacked layers, so it has sendLayer write each one's directory, and those of the originals.
func (s *Store) Export(out *archive.Writer, sendLayer func(layer string) error) error {
	w, err := s.begin("")
	if err != nil {
		return err
	}
	defer w.end()
	images, err := s.List()
	if err != nil {
		return err
	}
	images = slices.DeleteFunc(images, func(i Image) bool { return !i.Loaded })
	for _, image := range images {
		if err := w.keep(append([]string{image.ID}, image.Layers...)); err != nil {
			return err
		}
	}
	sent := map[string]bool{}
	for _, image := range images {
		for _, dir := range s.directoriesOf(image) {
			if sent[dir] {
				continue
			}
			sent[dir] = true
			if slices.Contains(image.Layers, dir) {
				markImplied(s.LayerDir(dir))
			}
			if err := sendLayer(dir); err != nil {
				return err
			}
		}
		index, err := json.Marshal(image)
		if err != nil {
			return err
		}
		exported := archive.Image{Index: index}
		for _, row := range image.Rows() {
			exported.Names = append(exported.Names, row.Name)
		}
		if err := out.Write(exported); err != nil {
			return err
		}
	}
	return nil
}

// directoriesOf returns the names of an image's layers, and of those originals that the store has.
func (s *Store) directoriesOf(image Image) []string {
	dirs := slices.Clone(image.Layers)
	for _, digest := range append([]string{image.ID}, image.Layers...) {
		if _, err := os.Lstat(s.original(digest, "")); err == nil {
			dirs = append(dirs, originalName(digest))
		}
	}
	return dirs
}

// Parse returns the image that Export has described.
func Parse(exported archive.Image) (image Image, err error) {
	err = json.Unmarshal(exported.Index, &image)
	notDigest := func(text string) bool { return !imageapi.IsDigest(text) } // each becomes a file's name
	if err != nil || notDigest(image.ID) || len(image.Layers) > maxLayers || slices.ContainsFunc(image.Layers, notDigest) {
		return Image{}, fmt.Errorf("the description of the image %.100q is not valid", exported.Names)
	}
	return image, nil
}

// Import adds images whose layers have been put in place. Of those that have one name, the first keeps it.
func (s *Store) Import(imported []Image) error {
	return s.edit(func(images []Image) ([]Image, error) {
		var taken []string
		for _, image := range imported {
			for _, layer := range image.Layers {
				if _, err := os.Lstat(s.LayerDir(layer)); err != nil {
					return nil, fmt.Errorf("image %.12s lacks a layer: %w", image.ID, err)
				}
			}
			image.Names = without(image.Names, taken...)
			images, taken = add(images, image), append(taken, image.Names...)
		}
		return images, nil
	})
}
