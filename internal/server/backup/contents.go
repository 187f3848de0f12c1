package backup

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Contents is what a backup holds.
type Contents struct {
	// Header is zero for a plain backup, which has only objects.
	archive.Header
	Objects int
	Volumes []archive.Volume
	// Wholes has the volumes whose data are there, by name.
	Wholes map[string]archive.Whole
	Images []archive.Image
	Gaps   []archive.Gap
}

// Full reports whether the backup is a full one.
func (c *Contents) Full() bool { return c.StoreFormat != 0 }

// Partial reports whether it lacks something that it was meant to have.
func (c *Contents) Partial() bool {
	return slices.ContainsFunc(c.Gaps, func(g archive.Gap) bool { return !g.Expected })
}

// maxListed bounds the volumes, images and gaps that a reader keeps in memory, and maxListedBytes their text.
const maxListed, maxListedBytes = 100_000, 32 << 20

// Reader reads a backup of either kind: its objects first, and then its files.
type Reader struct {
	// Contents grows as the backup is read.
	Contents
	// Entering, if set, is told what the files that come next belong to.
	Entering func(what string)

	plain       *bufio.Reader
	full        *archive.Reader
	listedBytes int
}

// NewReader reads as far as the list of volumes.
func NewReader(stream io.Reader) (*Reader, error) {
	r := &Reader{plain: bufio.NewReader(stream), Contents: Contents{Wholes: map[string]archive.Whole{}}}
	if !archive.Begins(r.plain) {
		return r, nil
	}
	var err error
	if r.full, err = archive.NewReader(r.plain); err != nil {
		return nil, err
	}
	err = readRun(r.full, func(h archive.Header) error {
		r.Header = h
		return checkFormat(h.StoreFormat)
	})
	if err != nil {
		return nil, err
	} else if !r.Full() {
		return nil, errors.New("it is not a Wherry backup")
	}
	return r, readRun(r.full, func(v archive.Volume) error {
		r.Volumes = append(r.Volumes, v)
		return r.list(v.Name, v.Node, v.Path, v.Namespace, v.Claim)
	})
}

// readRun reads records for as long as they are of one type.
func readRun[T archive.Record](in *archive.Reader, each func(T) error) error {
	for {
		record, err := in.Peek()
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		one, ok := record.(T)
		if !ok {
			return nil
		}
		_, _ = in.Next() // it is the one just seen
		if err := each(one); err != nil {
			return err
		}
	}
}

func (r *Reader) list(texts ...string) error {
	for _, text := range texts {
		r.listedBytes += len(text)
	}
	if len(r.Volumes)+len(r.Images)+len(r.Gaps) > maxListed || r.listedBytes > maxListedBytes {
		return fmt.Errorf("its list of volumes and images is over %d entries or %d MiB", maxListed, maxListedBytes>>20)
	}
	return nil
}

// readObjects passes on each object, and returns the revision.
func (r *Reader) readObjects(each func(store.Record) error) (revision uint64, err error) {
	count := func(record store.Record) error {
		r.Objects++
		return each(record)
	}
	if !r.Full() {
		return Read(r.plain, count)
	}
	return r.Revision, readRun(r.full, func(o archive.Object) error {
		key, ok := store.ParseKey(o.Key)
		if !ok || len(o.Value) > store.MaxTxBytes {
			return fmt.Errorf("%w: the object %.100q is not valid", archive.ErrDamaged, o.Key)
		}
		return count(store.Record{Key: key, Value: append([]byte{}, o.Value...)})
	})
}

// readFiles passes on each record after the objects. Only a nil error says that the backup was complete.
func (r *Reader) readFiles(take func(archive.Record) error) error {
	if !r.Full() {
		return nil
	}
	return r.full.Each(func(record archive.Record) error {
		if err := r.note(record); err != nil {
			return err
		}
		return take(record)
	})
}

func (r *Reader) note(record archive.Record) error {
	switch record := record.(type) {
	case archive.Header, archive.Volume, archive.Object:
		return fmt.Errorf("%w: an object comes after files", archive.ErrDamaged)
	case archive.Tree:
		delete(r.Wholes, record.Volume)
		what := "the images of node " + record.Node
		if v, listed := r.volume(record.Volume); listed {
			what = v.String()
		}
		if r.Entering != nil {
			r.Entering(what)
		}
	case archive.Whole:
		if _, listed := r.volume(record.Volume); listed {
			r.Wholes[record.Volume] = record
		}
	case archive.Image:
		r.Images = append(r.Images, archive.Image{Node: record.Node, Names: record.Names})
		return r.list(record.Node, string(record.Index), fmt.Sprint(record.Names))
	case archive.Gap:
		r.Gaps = append(r.Gaps, record)
		return r.list(record.What, record.Why)
	}
	return nil
}

func (c *Contents) volume(name string) (archive.Volume, bool) {
	if i := slices.IndexFunc(c.Volumes, func(v archive.Volume) bool { return v.Name == name }); i >= 0 {
		return c.Volumes[i], true
	}
	return archive.Volume{}, false
}

// Verify reads the backup to its end, and keeps only its Contents.
func (r *Reader) Verify() error {
	if _, err := r.readObjects(func(store.Record) error { return nil }); err != nil {
		return err
	}
	return r.readFiles(func(archive.Record) error { return nil })
}
