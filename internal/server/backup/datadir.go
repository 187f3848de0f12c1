package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/base/archive"
	"github.com/wherry-k8s/wherry/internal/base/atomicfile"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/store/bolt"
)

// FromFile writes a backup of the store file at path, which no server may have open.
func FromFile(ctx context.Context, w io.Writer, path string, codec store.Codec) error {
	backend, err := bolt.Open(path)
	if err != nil {
		return err
	}
	return FromBackend(ctx, w, backend, codec)
}

// Target is a data directory to restore to.
type Target struct {
	Dir datadir.Dir
	// NodeName, if set, is the name of this machine's node: one of the backup's, or a new one for its server's.
	NodeName string
	// SingleNode brings every node's pods and volumes here.
	SingleNode bool
	// Files is nil on a system that runs no containers.
	Files Files
}

// Files puts volumes and images on this machine. It is package host's Restoration, which a server's tests must not link.
type Files interface {
	Begin(dir datadir.Dir, nodes []string, volumes []archive.Volume) error
	Take(archive.Record) error
	Commit() error
	Close() error
}

// Restored is the outcome of ToDir.
type Restored struct {
	Move
	// Volumes are those that belong here, with their new paths. Missing are those of them that pods will wait for.
	Volumes, Missing []archive.Volume
}

// ToDir makes a cluster in a data directory that has no store. Nothing there changes until
// the backup has been read to its end. The store comes last, so a directory that has one has the rest.
func ToDir(ctx context.Context, r *Reader, t Target) (done Restored, err error) {
	if err := checkNoStore(t.Dir); err != nil {
		return done, err
	}
	if _, err := os.Lstat(string(t.Dir)); err != nil {
		defer syscall.Rmdir(string(t.Dir)) //nolint:errcheck // it stays unless the restore has failed
	}
	if t.Dir, err = t.Dir.Make(); err != nil {
		return done, err
	}
	scratch, err := t.Dir.BeginRestore()
	if err != nil {
		return done, err
	}
	defer os.RemoveAll(scratch)
	d := &dirRestore{Target: t, backup: r, store: datadir.Dir(scratch).Store()}
	if t.Files != nil {
		defer func() { err = errors.Join(err, t.Files.Close()) }()
	}
	if err := d.stage(ctx); err != nil {
		return done, err
	}
	return d.Restored, d.commit()
}

func checkNoStore(dir datadir.Dir) error {
	if _, err := os.Lstat(dir.Store()); err == nil {
		return fmt.Errorf("%s exists: stop the server and move that file aside, or give --data-dir another directory; "+
			"-n and --claim restore a part into a running cluster", dir.Store())
	}
	return nil
}

// dirRestore is one call of ToDir.
type dirRestore struct {
	Target
	Restored
	backup *Reader
	store  string // the file that is being made
	// withFiles says that Files has begun.
	withFiles bool
}

func (d *dirRestore) stage(ctx context.Context) (err error) {
	backend, err := bolt.Open(d.store)
	if err != nil {
		return err
	}
	var s *store.Store
	if _, err = fill(ctx, backend, d.backup.readObjects); err == nil {
		s, err = store.Open(ctx, store.Config{Codec: kinds.NewCatalog(builtin.All()), Backend: backend})
	}
	if err != nil {
		return errors.Join(err, backend.Close())
	}
	defer func() { err = errors.Join(err, s.Close()) }()

	state := s.Durable()
	if d.Move, err = planMove(state, d.Target, d.backup.Node, filepath.ToSlash(d.Dir.Volumes())); err != nil {
		return err
	}
	if d.Volumes, err = d.volumes(state); err != nil {
		return err
	}
	if err := d.stageFiles(ctx); err != nil {
		return err
	}
	for _, v := range d.Volumes {
		pv := kinds.PersistentVolumes.Get(state, "", v.Name)
		if !provisioned(pv) {
			v.Path = pv.Spec.Local.Path // it moves only with its data
		}
		_, restored := d.backup.Wholes[v.Name]
		if _, err := os.Stat(v.Path); err != nil && !restored && !unused(pv) {
			d.Missing = append(d.Missing, v)
		}
	}
	return apply(ctx, s, append(d.edits(state, d.backup.Wholes), recordSuccess(state, d.backup.Contents)...))
}

func (d *dirRestore) stageFiles(ctx context.Context) error {
	d.withFiles = d.backup.Full() && d.Node != ""
	if !d.withFiles {
		return d.backup.readFiles(func(archive.Record) error { return ctx.Err() })
	}
	if d.Files == nil {
		return errors.New("it has volumes and images, which only Linux can hold")
	}
	if err := d.Files.Begin(d.Dir, d.From, d.Volumes); err != nil {
		return err
	}
	return d.backup.readFiles(func(record archive.Record) error { return cmp.Or(ctx.Err(), d.Files.Take(record)) })
}

func (d *dirRestore) commit() error {
	if err := checkNoStore(d.Dir); err != nil { // a server may have been started meanwhile
		return err
	}
	if d.withFiles {
		if err := d.Files.Commit(); err != nil {
			return err
		}
	}
	if d.Node != "" {
		if err := d.Dir.SetNodeName(d.Node); err != nil {
			return err
		}
	}
	if err := os.Link(d.store, d.Dir.Store()); err != nil {
		return err
	}
	atomicfile.SyncName(d.Dir.Store())
	atomicfile.SyncName(string(d.Dir))
	return d.Dir.DropRestores()
}

// recordSuccess corrects the record of the last backup, which was taken while that was running.
func recordSuccess(state store.Reader, c Contents) []edit {
	record := kinds.ConfigMaps.Get(state, metav1.NamespaceSystem, objects.LastBackup)
	if !c.Full() || record == nil || record.Data[objects.BackupOutcome] != objects.BackupUnfinished {
		return nil
	}
	record = record.DeepCopy()
	record.Data[objects.BackupOutcome] = objects.BackupPartial
	if !c.Partial() {
		record.Data[objects.BackupOutcome], record.Data[objects.BackupLastSuccess] = objects.BackupSucceeded, c.Time.Format(time.RFC3339)
	}
	return []edit{{kinds.ConfigMaps.KeyOf(record), record}}
}
