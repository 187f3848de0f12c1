package archive

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
)

// place is where a reader is, which decides what may come next.
type place struct {
	inTree bool
	// directories counts those that are open, the root included.
	directories int
	// size is that of the regular file that is open, or else 0.
	size int64
}

func (p *place) advance(record Record) error {
	switch r := record.(type) {
	case Entry:
		return p.enter(r)
	case Data:
		return p.checkPiece(r.Offset, int64(len(r.Bytes)))
	case Hole:
		return p.checkPiece(r.Offset, r.Length)
	case Tree:
		*p = place{inTree: true}
		return r.Check()
	case Whole:
		*p = place{}
		return r.Check()
	case Volume:
		*p = place{}
		return Tree{Volume: r.Name}.Check()
	}
	*p = place{}
	return nil
}

func (p *place) enter(e Entry) error {
	root := e.Depth == 0
	switch {
	case !p.inTree, e.Depth > p.directories, root && p.directories > 0:
		return fmt.Errorf("the file %.100q is in no directory", e.Name)
	case root && (e.Name != "" || !e.Is(TypeDir)):
		return errors.New("a tree does not begin with its root")
	case !root && badName(e.Name):
		return fmt.Errorf("a file has the name %.100q", e.Name)
	case e.Action == Link && slices.ContainsFunc(strings.Split(e.Target, "/"), badName):
		return fmt.Errorf("the file %.100q is linked to %.100q", e.Name, e.Target)
	case e.Action == Update && !e.Is(TypeDir) && !e.Is(TypeRegular):
		return fmt.Errorf("the file %.100q has no content to keep", e.Name)
	}
	p.directories, p.size = e.Depth, 0
	if e.Is(TypeDir) {
		p.directories++
	} else if e.Is(TypeRegular) {
		p.size = e.Size
	}
	return nil
}

func (p *place) checkPiece(offset, length int64) error {
	if length == 0 || offset >= p.size || length > p.size-offset {
		return errors.New("data lies outside any file")
	}
	return nil
}

// badName reports whether a name would be anything but one file in its directory.
func badName(name string) bool {
	return name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00")
}

// Check refuses a tree whose name could not be that of its directory.
func (t Tree) Check() error {
	volume := t.Layer == "" && !badName(t.Volume) && t.Volume[0] != '.'
	layer := t.Volume == "" && imageapi.IsDigest(t.Layer)
	if !volume && !layer {
		return fmt.Errorf("a volume or layer has the name %.100q", t.Volume+t.Layer)
	}
	return nil
}
