//go:build linux

package snapshot

import (
	"context"
	"os"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/node/filesystem"
)

const (
	// A file under minCloneBytes is read about as fast as it is cloned.
	minCloneBytes = 4 << 20
	maxClones     = 256
)

// clones are large files that the paused pass has left for later, on a file system that can share blocks.
type clones []clone

type clone struct {
	source *source
	// path has the entries of the file's directories, and then its own.
	path    []archive.Entry
	content *os.File
	old     span
}

// add reports whether it has made a clone of a file that the pass has reached.
func (c *clones) add(p *pass, f *file, content *os.File, old span) bool {
	if f.stat.Size < minCloneBytes || len(*c) == maxClones {
		return false
	}
	var path []archive.Entry
	for depth, d := range append(p.dirs, directory{file: f}) {
		entry, err := d.file.entry(archive.Update, depth)
		if err != nil {
			return false
		}
		path = append(path, entry)
	}
	twin, err := createUnnamed(filesystem.PathOf(p.dirs[0].file.fd))
	if err != nil {
		return false
	}
	if unix.IoctlFileClone(int(twin.Fd()), int(content.Fd())) != nil {
		_ = twin.Close()
		return false
	}
	*c = append(*c, clone{p.source, path, twin, old})
	return true
}

// send writes what has changed in each, as one more pass over its tree.
func (c clones) send(ctx context.Context, out *archive.Writer) error {
	for _, one := range c {
		err := out.Write(one.source.tree)
		for _, entry := range one.path {
			if err == nil {
				err = out.Write(entry)
			}
		}
		if err == nil {
			p := &pass{source: one.source, out: out, last: true}
			_, err = p.writeBlocks(ctx, one.content, one.path[len(one.path)-1].Size, one.old)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *clones) close() {
	for _, one := range *c {
		_ = one.content.Close()
	}
	*c = nil
}
