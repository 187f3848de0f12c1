//go:build linux

package snapshot

import (
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wherry-k8s/wherry/internal/base/archive"
)

const (
	// tick is more than the step of the clock that stamps files, which is 10 ms at most.
	tick = 100 * time.Millisecond
	// maxLinkBytes bounds the memory for files of which some names are yet to be found.
	maxLinkBytes, linkOverhead = 48 << 20, 64
)

// pass is one walk over a directory, beside the list of what the last one sent.
//
// A pod may be changing the directory. So the walk goes by descriptors, follows
// no link, and opens nothing for reading until it knows what that is.
type pass struct {
	*source
	out *archive.Writer
	// No pass follows the last, so it remembers nothing. For the others, began
	// is a time by which every write that had begun has ended.
	last   bool
	began  time.Time
	clones *clones // nil unless pods are waiting

	previous *listReader
	next     *known // the first of previous that the walk has not reached
	// dirs are the directories that the walk is in. The archive is in the first entered of them.
	dirs    []directory
	entered int

	links     map[inode]*firstName
	linkBytes int
	block     []byte

	sent  int64
	whole archive.Whole
}

// directory is one that the walk is in.
type directory struct {
	file   *file
	action archive.Action
}

// firstName is where a file with several names was first found.
type firstName struct {
	path      string
	remaining uint64
}

func (p *pass) run(ctx context.Context) error {
	p.whole.Tree, p.links, p.previous = p.tree, map[inode]*firstName{}, &listReader{}
	if p.index != nil {
		p.previous = p.index.files.read(p.index.latest)
	}
	p.next = p.previous.file()
	if err := p.visit(ctx, int(p.root.Fd()), ".", p.take()); err != nil {
		return fmt.Errorf("%s: %w", path.Clean(p.root.Name()), err)
	}
	if p.previous.err != nil || p.last {
		return p.previous.err
	}
	return p.index.endPass()
}

func (p *pass) take() *known {
	taken := p.next
	p.next = p.previous.file()
	return taken
}

// skipBelow passes over what the last pass found in a directory that is no longer there.
func (p *pass) skipBelow(depth int) {
	for p.next != nil && p.next.depth > depth {
		p.take()
	}
}

func (p *pass) path(name string) string {
	parts := make([]string, 0, len(p.dirs)+1)
	for _, d := range p.dirs {
		parts = append(parts, d.file.name)
	}
	return path.Join(append(parts, name)...)
}

// visit sends what has become of a name, which was old, or nil if it is new.
func (p *pass) visit(ctx context.Context, parent int, name string, old *known) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if old != nil && old.settled && old.link == "" && old.fileType() != unix.S_IFDIR { // most files cost only this one call
		var stat unix.Stat_t
		if unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Nlink == 1 && stateOf(&stat) == old.state {
			p.remember(*old)
			return nil
		}
	}
	f, err := openFile(parent, name)
	if errors.Is(err, unix.ENOENT) && len(p.dirs) > 0 {
		return p.remove(old)
	} else if err != nil {
		return inFile(p.path(name), err)
	}
	defer f.close()
	now := known{depth: len(p.dirs), name: name, state: stateOf(&f.stat), settled: p.settled(f)}
	if now.depth > archive.MaxDepth {
		return inFile(p.path(name), fmt.Errorf("it is more than %d directories deep", archive.MaxDepth))
	}
	if now.fileType() == unix.S_IFDIR {
		return p.visitDirectory(ctx, f, now, old)
	}
	p.skipBelow(now.depth)
	if err := p.visitFile(ctx, f, now, old); err != nil {
		return inFile(p.path(name), err)
	}
	return nil
}

func (p *pass) settled(f *file) bool {
	margin := tick
	if f.stat.Ctim.Nsec == 0 { // some file systems count whole seconds
		margin += time.Second
	}
	return !p.last && f.stat.Ctim.Nano() < p.began.Add(-margin).UnixNano() && f.stampsEveryChange()
}

func (p *pass) remember(k known) {
	if k.fileType() != unix.S_IFDIR {
		p.whole.Files++
	}
	if k.fileType() == unix.S_IFREG && k.link == "" {
		p.whole.Bytes += k.size
	}
	if !p.last {
		p.index.files.addFile(k)
	}
}

func (p *pass) visitDirectory(ctx context.Context, f *file, now known, old *known) error {
	action := archive.Create
	if old != nil && old.fileType() == unix.S_IFDIR {
		action = archive.Update
	}
	p.remember(now)
	p.dirs = append(p.dirs, directory{f, action})
	defer func() {
		p.dirs = p.dirs[:now.depth]
		p.entered = min(p.entered, now.depth)
	}()
	if old == nil || !old.settled || old.state != now.state {
		if err := p.enter(); err != nil {
			return inFile(p.path(""), err)
		}
	}
	inside := func() bool { return p.next != nil && p.next.depth > now.depth }
	for name, err := range f.names() {
		if err != nil {
			return inFile(p.path(""), err)
		}
		for inside() && p.next.name < name {
			if err := p.remove(p.take()); err != nil {
				return err
			}
		}
		var was *known
		if inside() && p.next.name == name {
			was = p.take()
		}
		if err := p.visit(ctx, f.fd, name, was); err != nil {
			return err
		}
	}
	for inside() {
		if err := p.remove(p.take()); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) visitFile(ctx context.Context, f *file, now known, old *known) (err error) {
	if now.link, err = p.earlierName(f, now); err != nil {
		return err
	}
	same := old != nil && old.inode == now.inode && old.fileType() == now.fileType() && old.link == now.link
	switch {
	case same && now.link != "" && now.fileType() == unix.S_IFREG: // it shares whatever happens to its first name
	case same && now.link == "" && old.settled && old.state == now.state:
		now = *old
	case now.link != "":
		err = p.write(archive.Entry{Action: archive.Link, Depth: now.depth, Name: now.name, Target: now.link})
	case now.fileType() != unix.S_IFREG:
		err = p.writeFile(f, archive.Create)
	case same:
		now.blocks, err = p.writeRegular(ctx, f, archive.Update, old.blocks, now.settled)
	default:
		now.blocks, err = p.writeRegular(ctx, f, archive.Create, span{}, now.settled)
	}
	p.remember(now)
	return err
}

// earlierName returns the path at which this pass has found the file before, or "".
func (p *pass) earlierName(f *file, now known) (string, error) {
	if f.stat.Nlink < 2 {
		return "", nil
	}
	if first := p.links[now.inode]; first != nil {
		first.remaining--
		if first.remaining == 0 {
			delete(p.links, now.inode)
			p.linkBytes -= len(first.path) + linkOverhead
		}
		return first.path, nil
	}
	first := &firstName{p.path(now.name), uint64(f.stat.Nlink) - 1} //nolint:unconvert // Nlink differs between architectures
	p.links[now.inode] = first
	p.linkBytes += len(first.path) + linkOverhead
	if p.linkBytes > maxLinkBytes {
		return "", fmt.Errorf("%d files with hard links are more than a backup can follow", len(p.links))
	}
	return "", nil
}

func (p *pass) remove(old *known) error {
	if old == nil {
		return nil
	}
	p.skipBelow(old.depth)
	return p.write(archive.Entry{Action: archive.Remove, Depth: old.depth, Name: old.name})
}

func (p *pass) writeFile(f *file, action archive.Action) error {
	entry, err := f.entry(action, len(p.dirs))
	if err != nil {
		return err
	}
	return p.write(entry)
}

func (p *pass) write(entry archive.Entry) error {
	if err := p.enter(); err != nil {
		return err
	}
	return p.out.Write(entry)
}

// enter takes the archive to the directory that the walk is in. One in which nothing has changed is never written.
func (p *pass) enter() error {
	if p.entered == 0 {
		if err := p.out.Write(p.tree); err != nil {
			return err
		}
	}
	for ; p.entered < len(p.dirs); p.entered++ {
		d := p.dirs[p.entered]
		entry, err := d.file.entry(d.action, p.entered)
		if err == nil {
			err = p.out.Write(entry)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
