// Package bolt keeps a store in one bbolt file.
//
// The "meta" bucket holds the format and the revision, in decimal. The "objects"
// bucket maps each key to the CRC-32C of that key and its value, and then the value:
// bbolt itself would not notice a damaged one.
package bolt

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	metaBucket, objectsBucket = "meta", "objects"
	formatKey, revisionKey    = "format", "revision"
	countKey                  = "count"
)

// ErrLocked means that another process has the file open.
var ErrLocked = errors.New("in use by another process")

// Backend is a store.Backend and a store.Reserver.
type Backend struct {
	path string
	db   *bbolt.DB // nil after a failed commit, until Load
	// unsynced is the revision of a failed commit. The kernel may show it all the
	// same, from a cached page that it has given up writing.
	unsynced uint64

	space           space
	renamed         string // the file's real path, from a shrink until its name is synced
	shrinkDelay     int    // in commits; zero unless the last shrink failed
	commitsToShrink int
}

// Open opens the file at path, or creates it. A file that is damaged, or of a
// later format, is refused and left as it is.
func Open(path string) (*Backend, error) {
	if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) {
		if err := create(path); err != nil {
			return nil, fmt.Errorf("creating %s: %w", path, err)
		}
	}
	b := &Backend{path: path}
	if err := b.open(); err != nil {
		return b, err
	}
	// A process that was killed in a commit has left it in the kernel's cache.
	if err := b.db.Sync(); err != nil {
		return b, errors.Join(fmt.Errorf("syncing %s: %w", path, err), b.Close())
	}
	b.finishShrink()
	return b, nil
}

// create makes the file whole before it has its name, so an empty one is always damage.
func create(path string) error {
	temporary, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".new")
	if err != nil {
		return err
	}
	defer os.Remove(temporary.Name())
	if err := temporary.Close(); err != nil {
		return err
	}
	db, err := bbolt.Open(temporary.Name(), 0o600, nil)
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		if _, err := tx.CreateBucket([]byte(objectsBucket)); err != nil {
			return err
		}
		meta, err := tx.CreateBucket([]byte(metaBucket))
		if err != nil {
			return err
		}
		return errors.Join(putNumber(meta, formatKey, store.Format), putNumber(meta, revisionKey, 0), putNumber(meta, countKey, 0))
	})
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	if err := os.Link(temporary.Name(), path); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil // Open syncs the name
}

// openDatabase opens and locks a database, and returns the file that it holds open.
func openDatabase(path string) (db *bbolt.DB, file *os.File, err error) {
	db, err = bbolt.Open(path, 0o600, &bbolt.Options{
		Timeout: 100 * time.Millisecond, FreelistType: bbolt.FreelistMapType,
		OpenFile: func(name string, flag int, mode os.FileMode) (_ *os.File, err error) {
			file, err = os.OpenFile(name, flag, mode)
			return file, err
		},
	})
	if err != nil {
		return nil, nil, err
	}
	// While this process waited for the lock, the holder may have shrunk the file, and so replaced it.
	held, _ := file.Stat()
	named, _ := os.Stat(path)
	if !os.SameFile(held, named) {
		return nil, nil, errors.Join(bolterrors.ErrTimeout, db.Close())
	}
	db.AllocSize = growthStep
	return db, file, nil
}

func (b *Backend) open() error {
	if info, err := os.Stat(b.path); err != nil {
		return err
	} else if info.Size() == 0 {
		return b.damaged(errors.New("it is empty"))
	}
	var file *os.File
	err := b.guard(func() (err error) {
		b.db, file, err = openDatabase(b.path)
		return err
	})
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return fmt.Errorf("%s is %w", b.path, ErrLocked)
	case errors.As(err, new(damage)):
		return err
	case errors.As(err, new(syscall.Errno)): // the system's refusal says nothing of what is in the file
		return fmt.Errorf("cannot open the store: %w", err)
	case err != nil:
		return b.damaged(err)
	}
	if err := b.guard(func() error { return b.db.View(b.checkFile) }); err != nil {
		return errors.Join(err, b.Close())
	}
	b.space.attach(file)
	b.space.measure(b.db, 0)
	return nil
}

func (b *Backend) checkFile(tx *bbolt.Tx) error {
	if info, err := os.Stat(b.path); err != nil {
		return err
	} else if info.Size() < tx.Size() {
		return b.damaged(fmt.Errorf("it has %d of its %d bytes", info.Size(), tx.Size()))
	}
	switch format, err := number(tx.Bucket([]byte(metaBucket)), formatKey); {
	case err != nil:
		return b.damaged(err)
	case format > store.Format:
		return fmt.Errorf("%s has format %d, and this version of Wherry reads up to %d: run the newer version that wrote it",
			b.path, format, store.Format)
	}
	return nil
}

type damage struct{ error }

func (b *Backend) damaged(why error) error {
	return damage{fmt.Errorf("%s is damaged (%w): "+
		"it was left as it is; move it aside, and bring back a backup with `wherry restore FILE`", b.path, why)}
}

// guard turns the panics and faults with which bbolt meets a damaged page into an error.
func (b *Backend) guard(read func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if failure := recover(); failure != nil {
			err = b.damaged(fmt.Errorf("%v", failure))
		}
	}()
	return read()
}

// Load reads every record. After a failed commit it opens the file anew, because
// bbolt's idea of the free pages may no longer match it.
func (b *Backend) Load(ctx context.Context, each func(store.Record) error) (revision uint64, err error) {
	if b.db == nil {
		if err := b.open(); err != nil {
			return 0, err
		}
	}
	var readingAhead sync.WaitGroup
	defer readingAhead.Wait()
	readingAhead.Go(func() { readAhead(b.path) })
	largest := 0
	measured := func(r store.Record) error {
		largest = max(largest, len(r.Value))
		return each(r)
	}
	err = b.guard(func() error {
		return b.db.View(func(tx *bbolt.Tx) error {
			if revision, err = read(tx, measured); err != nil {
				return b.damaged(err)
			}
			return nil
		})
	})
	b.space.measure(b.db, largest)
	if err == nil && revision != 0 && revision == b.unsynced {
		err = b.Commit(ctx, revision, nil)
	}
	return revision, err
}

// readAhead brings a file into the kernel's cache. After a boot, bbolt would fetch it a page at a time.
func readAhead(path string) {
	if file, err := os.Open(path); err == nil {
		_, _ = io.Copy(io.Discard, file) // bbolt reports what cannot be read
		_ = file.Close()
	}
}

func read(tx *bbolt.Tx, each func(store.Record) error) (revision uint64, err error) {
	meta := tx.Bucket([]byte(metaBucket))
	var found uint64
	err = tx.Bucket([]byte(objectsBucket)).ForEach(func(k, v []byte) error {
		key, ok := store.ParseKey(string(k))
		if !ok || len(v) < crc32.Size || binary.BigEndian.Uint32(v) != checksum(k, v[crc32.Size:]) {
			return fmt.Errorf("the record of %.100q fails its checksum", k)
		}
		found++
		return each(store.Record{Key: key, Value: v[crc32.Size:]})
	})
	if err != nil {
		return 0, err
	}
	if count, err := number(meta, countKey); err != nil || count != found {
		return 0, fmt.Errorf("it holds %d of its %d records", found, count)
	}
	return number(meta, revisionKey)
}

// buffers hold the values of a commit, which bbolt needs only until it ends.
var buffers = sync.Pool{New: func() any { return new([]byte) }}

// Commit stores a batch.
func (b *Backend) Commit(_ context.Context, revision uint64, records []store.Record) error {
	if err := b.syncRename(); err != nil {
		return fmt.Errorf("%w: %w", err, store.ErrNotCommitted)
	}
	slices.SortFunc(records, func(a, b store.Record) int { return a.Key.Compare(b.Key) })
	buffer := buffers.Get().(*[]byte)
	defer buffers.Put(buffer)
	size, largest := 0, 0
	for _, r := range records {
		size += crc32.Size + len(r.Value)
		largest = max(largest, len(r.Value))
	}
	*buffer = slices.Grow(*buffer, size)
	err := b.db.Update(func(tx *bbolt.Tx) error {
		free := *buffer
		meta, objects := tx.Bucket([]byte(metaBucket)), tx.Bucket([]byte(objectsBucket))
		count, err := number(meta, countKey)
		for _, r := range records {
			if err != nil {
				return err
			}
			key := []byte(r.Key.String())
			if objects.Get(key) != nil {
				count--
			}
			if r.Value == nil {
				err = objects.Delete(key)
				continue
			}
			count++
			value := append(binary.BigEndian.AppendUint32(free, checksum(key, r.Value)), r.Value...)
			free, err = value[len(value):], objects.Put(key, value)
		}
		return errors.Join(err, putNumber(meta, countKey, count), putNumber(meta, revisionKey, revision))
	})
	b.unsynced = 0
	if err != nil {
		b.unsynced = revision
		_ = b.Close() // the commit's error is the one that matters
		return err
	}
	b.space.measure(b.db, largest)
	b.maybeShrink()
	return nil
}

// Capacity bounds the memory that a commit takes.
func (*Backend) Capacity() (records, bytes int) { return 4096, 8 << 20 }

// Close closes the file.
func (b *Backend) Close() error {
	b.space.attach(nil)
	db := b.db
	b.db = nil
	if db == nil {
		return nil
	}
	return db.Close()
}

func checksum(key, value []byte) uint32 {
	table := crc32.MakeTable(crc32.Castagnoli)
	return crc32.Update(crc32.Checksum(key, table), table, value)
}

func putNumber(meta *bbolt.Bucket, key string, n uint64) error {
	return meta.Put([]byte(key), strconv.AppendUint(nil, n, 10))
}

func number(meta *bbolt.Bucket, key string) (uint64, error) {
	if meta == nil {
		return 0, errors.New("it is not a Wherry store")
	}
	n, err := strconv.ParseUint(string(meta.Get([]byte(key))), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("its %s cannot be read", key)
	}
	return n, nil
}
