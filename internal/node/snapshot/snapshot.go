//go:build linux

// Package snapshot writes directories that are in use to an archive, as they were
// at one instant, and makes directories from an archive.
//
// It walks a directory several times, and each pass sends what has changed since the
// one before. The first passes go to the destination while the pods run. The last
// two go to a local spool, so the destination's speed does not matter, and only
// the very last is made with the pods paused.
//
// A pass reads no file whose inode, size and times are as the last pass found them,
// provided that the file was settled then. Three things could change a file and
// leave its times alone, and a settled file is safe from each:
//
//   - A write in the same tick of the clock as the one before. A settled file last
//     changed well before its pass began.
//   - A write that set the times, and was still copying when the pass read the file.
//     Each pass begins with a pause of no length, which waits for every system call.
//   - A store to a mapped page that is already dirty. A file is written back before it
//     is read, so the next store faults, and sets the times. Only some file systems
//     are known to work so, and on the others no file is ever settled.
//
// What a pass remembers is in files with no name, so memory does not grow with
// a directory, and a process that is killed leaves nothing behind.
package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/archive"
)

const (
	// A pass that sends more than catchUpBytes is followed by another, up to directPasses in all.
	catchUpBytes = 32 << 20
	directPasses = 3
)

// Pause runs during while nothing writes to some directories, and fails unless that
// held throughout. It returns how long any pod stood still.
type Pause func(ctx context.Context, during func(context.Context) error) (time.Duration, error)

// Take writes volumes to out, all as of one instant.
func Take(ctx context.Context, out *archive.Writer, volumes []archive.Volume, scratch Disk, pause Pause) error {
	t := &taking{pause: pause}
	defer t.close()
	for _, v := range volumes {
		s, err := openSource(archive.Tree{Volume: v.Name}, v.Path)
		if err != nil {
			return err
		}
		t.sources = append(t.sources, s)
		if s.index, err = newIndex(scratch); err != nil {
			return err
		}
	}
	for range directPasses {
		sent, err := t.runningPass(ctx, out)
		if err != nil {
			return err
		} else if sent < catchUpBytes {
			break
		}
	}

	spool, err := scratch.create()
	if err != nil {
		return err
	}
	defer spool.Close()
	wholes, err := t.finish(ctx, archive.NewWriter(spool))
	if err != nil {
		return err
	}
	spooled, err := archive.NewReader(io.NewSectionReader(spool, 0, spool.size))
	if err == nil {
		err = spooled.Each(out.Write)
	}
	for _, whole := range wholes {
		if err == nil {
			whole.Pause = t.longest
			err = out.Write(whole)
		}
	}
	return err
}

// Send writes a directory that nothing changes to out.
func Send(ctx context.Context, out *archive.Writer, tree archive.Tree, path string) error {
	s, err := openSource(tree, path)
	if err != nil {
		return err
	}
	defer s.close()
	p := &pass{source: s, out: out, last: true}
	if err := p.run(ctx); err != nil {
		return err
	}
	return out.Write(p.whole)
}

// source is a directory that is being copied.
type source struct {
	tree  archive.Tree
	root  *os.File
	index *index // nil if there is to be one pass
}

func openSource(tree archive.Tree, path string) (*source, error) {
	root, err := os.Open(path + "/") // which only a directory allows
	return &source{tree: tree, root: root}, err
}

func (s *source) close() {
	_ = s.root.Close()
	if s.index != nil {
		s.index.close()
	}
}

// taking is one call of Take.
type taking struct {
	sources []*source
	pause   Pause
	longest time.Duration
	clones  clones
}

func (t *taking) close() {
	t.clones.close()
	for _, s := range t.sources {
		s.close()
	}
}

func (t *taking) paused(ctx context.Context, during func(context.Context) error) error {
	length, err := t.pause(ctx, during)
	t.longest = max(t.longest, length)
	return err
}

// runningPass makes a pass while the pods run, and returns how many bytes of files it sent.
func (t *taking) runningPass(ctx context.Context, out *archive.Writer) (sent int64, err error) {
	began := time.Now()
	if err := t.paused(ctx, func(context.Context) error { return nil }); err != nil {
		return 0, err
	}
	for _, s := range t.sources {
		p := &pass{source: s, out: out, began: began}
		if err := p.run(ctx); err != nil {
			return 0, err
		}
		sent += p.sent
	}
	return sent, nil
}

// finish makes the last two passes, and closes spool.
func (t *taking) finish(ctx context.Context, spool *archive.Writer) (wholes []archive.Whole, err error) {
	if _, err := t.runningPass(ctx, spool); err != nil {
		return nil, err
	}
	err = t.paused(ctx, func(ctx context.Context) error {
		for _, s := range t.sources {
			p := &pass{source: s, out: spool, last: true, clones: &t.clones}
			if err := p.run(ctx); err != nil {
				return err
			}
			wholes = append(wholes, p.whole)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	defer t.clones.close() // each holds on to blocks that its file has given up
	return wholes, errors.Join(t.clones.send(ctx, spool), spool.Close())
}

// inFile says which file an error is about.
func inFile(path string, err error) error { return fmt.Errorf("%.300q: %w", path, err) }
