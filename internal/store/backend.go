package store

import (
	"context"
	"errors"
)

// Format is the version of what backends store: keys as Key.String gives them,
// values as the Codec writes them, and the revision counter. A backend records it
// and refuses data of a later one.
const Format = 1

// Limits of one transaction. Every backend can commit this much at once.
const (
	MaxTxObjects = 100
	MaxTxBytes   = 1536*1024 - 32*1024 // etcd's default request limit, less keys and framing
)

// ErrNotCommitted marks a failed commit that certainly stored nothing. After any
// other failure the outcome is unknown, and the store reloads before it writes again.
var ErrNotCommitted = errors.New("nothing was stored")

// Record is an encoded object. In a commit, a nil Value deletes the key.
type Record struct {
	Key   Key
	Value []byte
}

// Backend keeps the store's state across restarts. Its methods are never called concurrently.
type Backend interface {
	// Load passes every record to each, which must not keep Value, and returns the revision.
	Load(ctx context.Context, each func(Record) error) (revision uint64, err error)
	// Commit stores all of records and the new revision, or none of them.
	Commit(ctx context.Context, revision uint64, records []Record) error
	// Capacity returns how much to gather into one Commit. A transaction alone always fits.
	Capacity() (records, bytes int)
	Close() error
}

// Codec gives the store what it needs to know of kinds.
type Codec interface {
	Encode(Key, Object) ([]byte, error)
	// DecodeAll returns the objects of records, which may share memory with each other, and keeps no Value.
	DecodeAll(records []Record) ([]Object, error)
	// Size returns the length of the object's encoding.
	Size(Object) int
	// IndexValues returns what the object is listed under, sorted and without repeats.
	IndexValues(Key, Object) []IndexValue
}
