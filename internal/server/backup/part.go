package backup

import (
	"errors"
	"fmt"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Part is a namespace of a full backup, or one claim in it.
type Part struct {
	// Volumes are those of its claims that are directories.
	Volumes []archive.Volume

	backup  *Reader
	objects []store.Record
}

// Select reads a backup's objects, and keeps those of a namespace, or if claim is set only that claim.
func Select(r *Reader, namespace, claim string) (*Part, error) {
	if !r.Full() {
		if err := r.Verify(); err != nil {
			return nil, err
		}
		return nil, errors.New("it holds no volumes: only a backup made with --full can be restored in part")
	}
	p, catalog := &Part{backup: r}, kinds.NewCatalog(builtin.All())
	wanted := kinds.Namespaces.Key("", namespace)
	if claim != "" {
		wanted = kinds.PersistentVolumeClaims.Key(namespace, claim)
	}
	keys := map[store.Key]bool{wanted: true, kinds.Namespaces.Key("", namespace): true}
	_, err := r.readObjects(func(record store.Record) error {
		if !keys[record.Key] && (claim != "" || record.Key.Namespace != namespace) {
			return nil
		}
		p.objects = append(p.objects, record)
		obj, err := catalog.Decode(record)
		if c, ok := obj.(*corev1.PersistentVolumeClaim); ok {
			keys[kinds.PersistentVolumes.Key("", c.Spec.VolumeName)] = true // volumes sort after claims
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(p.objects, func(record store.Record) bool { return record.Key == wanted }) {
		if claim != "" {
			return nil, fmt.Errorf("it has no claim %q in the namespace %q: --verify lists those that it has", claim, namespace)
		}
		return nil, fmt.Errorf("it has no namespace %q", namespace)
	}
	for _, v := range r.Volumes {
		if v.Namespace == namespace && (claim == "" || v.Claim == claim) {
			p.Volumes = append(p.Volumes, v)
		}
	}
	return p, nil
}

// Write writes a backup of the part alone. That is complete only if the whole backup turns out to be.
func (p *Part) Write(w io.Writer) error {
	out := archive.NewWriter(w)
	front := []archive.Record{p.backup.Header}
	for _, v := range p.Volumes {
		front = append(front, v)
	}
	for _, record := range p.objects {
		front = append(front, archive.Object{Key: record.Key.String(), Value: record.Value})
	}
	for _, record := range front {
		if err := out.Write(record); err != nil {
			return err
		}
	}
	router := router{routes: map[string]*archive.Writer{}}
	for _, v := range p.Volumes {
		router.routes[v.Name] = out
	}
	if err := p.backup.readFiles(router.take); err != nil {
		return err
	}
	return out.Close()
}

// router passes on the records of some volumes, and drops all others.
type router struct {
	// routes are by the volume's name.
	routes  map[string]*archive.Writer
	current *archive.Writer
}

func (r *router) take(record archive.Record) error {
	switch record := record.(type) {
	case archive.Entry, archive.Data, archive.Hole:
	case archive.Tree:
		r.current = r.routes[record.Volume]
	case archive.Whole:
		r.current = r.routes[record.Volume]
	default:
		r.current = nil
	}
	if r.current == nil {
		return nil
	}
	return r.current.Write(record)
}
