// Package datadir knows what is where in a data directory, and whose the directory is.
// The layout is stored data: a path is never moved.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/wherry-k8s/wherry/internal/base/kubeconfig"
)

// Dir is the path of a data directory, which need not exist.
type Dir string

// System is the data directory of a machine's own cluster.
const System = "/var/lib/wherry"

func (d Dir) join(parts ...string) string { return filepath.Join(string(d), filepath.Join(parts...)) }

// Store is the file that holds a lone server's cluster. A running server has it locked.
func (d Dir) Store() string { return d.join("store.db") }

// SharedAuthority is what a server on etcd has in place of a store: the certificate of its cluster's authority.
func (d Dir) SharedAuthority() string { return d.join("shared-cluster.crt") }

// Kubeconfig is the administrator's, which every server writes.
func (d Dir) Kubeconfig() string { return d.join("kubeconfig") }

// InMemoryKubeconfig is that of a cluster that keeps nothing else here. It has its
// own name because a durable cluster may be running too.
func (d Dir) InMemoryKubeconfig() string { return d.join("kubeconfig-in-memory") }

// History is the checkpoint of the measurements that this server has kept.
func (d Dir) History() string { return d.join("history.json.gz") }

// Mirror is a joined node's copy of what it may read. A running agent has it locked.
func (d Dir) Mirror() string { return d.join("agent", "mirror.db") }

// MembershipFile holds a joined node's Membership.
func (d Dir) MembershipFile() string { return d.join("agent", "membership.json") }

// Node is the container runtime's directory, with the pods' files and Images inside.
func (d Dir) Node() string { return d.join("node") }

// Images is the directory of the image store.
func (d Dir) Images() string { return d.join("node", "images") }

// Layers is where the image store has its unpacked layers.
func (d Dir) Layers() string { return d.join("node", "images", "layers") }

// Volumes is the directory of provisioned volumes. It may be a disk of its own.
func (d Dir) Volumes() string { return d.join("volumes") }

func (d Dir) nameFile() string { return d.join("node", "name") }

// Role is what a data directory has been used for.
type Role int

// A directory that has had several roles has the last of these that its files show.
const (
	// Empty holds no cluster and no member of one, though perhaps images.
	Empty Role = iota
	// JoinedNode is a node of a cluster whose servers are elsewhere.
	JoinedNode
	// SharedServer is one of the servers of a cluster in etcd.
	SharedServer
	// Server holds a whole cluster.
	Server
)

// Role looks at the directory. Files that cannot be read count as absent: whoever opens them reports why.
func (d Dir) Role() Role {
	membership, _ := d.Membership()
	switch {
	case exists(d.Store()):
		return Server
	case exists(d.SharedAuthority()):
		return SharedServer
	case membership.Joined():
		return JoinedNode
	}
	return Empty
}

// HasRunContainers reports whether a node may have left images, containers or mounts.
func (d Dir) HasRunContainers() bool {
	_, err := os.Lstat(d.Layers())
	return !errors.Is(err, fs.ErrNotExist)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Make creates the directory if need be, and returns the one name by which the kernel knows it.
func (d Dir) Make() (Dir, error) {
	path, err := filepath.Abs(string(d))
	if err == nil {
		err = makeDir(path)
	}
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	return Dir(path), err
}

const restorePrefix = ".restore"

// BeginRestore returns a new directory in which to make a store.
func (d Dir) BeginRestore() (string, error) { return os.MkdirTemp(string(d), restorePrefix) }

// Restores returns the directories that BeginRestore has made. One that is left is of a restore that was killed.
func (d Dir) Restores() (paths []string) {
	entries, _ := os.ReadDir(string(d))
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), restorePrefix) {
			paths = append(paths, d.join(e.Name()))
		}
	}
	return paths
}

// DropRestores removes them.
func (d Dir) DropRestores() (err error) {
	for _, path := range d.Restores() {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

// PrepareServer makes the directory ready for a lone server's store. It refuses one
// that belongs to another cluster, since with a new, empty store its node would stop every container.
func (d Dir) PrepareServer() error {
	switch d.Role() {
	case JoinedNode:
		return fmt.Errorf("%s holds a node that has joined a cluster: start it with `wherry join`, or remove it with `wherry reset`", d)
	case SharedServer:
		return fmt.Errorf("%s belongs to a cluster in etcd: give --etcd, or bring the cluster here with `wherry restore FILE`", d)
	}
	if err := makeDir(string(d)); err != nil {
		return err
	}
	return removeFile(d.SharedAuthority()) // the store may have been restored from etcd
}

// PrepareJoinedNode makes the directory ready for a membership and a mirror.
func (d Dir) PrepareJoinedNode() error { return makeDir(filepath.Dir(d.Mirror())) }

func makeDir(path string) error {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return fmt.Errorf("%w: give --data-dir a directory that you can write to", err)
	}
	return nil
}

// Locked is the error for a directory whose store or mirror another process has open.
func (d Dir) Locked() error {
	return fmt.Errorf("the data directory %s is locked by another Wherry: stop that one, or give --data-dir another directory", d)
}

// Remove deletes the files that make the directory a server's or a node's, and
// the directories that this leaves empty. Containers and volumes must be gone already.
func (d Dir) Remove() error {
	if kubeconfig.Check(d.Kubeconfig()) == nil {
		_ = os.Remove(d.Kubeconfig()) // it may have been written elsewhere
	}
	const unfinishedCopy = ".shrinking" // what a crash leaves beside a bbolt file that was being shrunk
	for _, path := range []string{
		d.nameFile(), d.MembershipFile(), d.Mirror() + unfinishedCopy, d.Mirror(), d.SharedAuthority(),
		d.History(), d.Store() + unfinishedCopy, d.Store(),
	} {
		if err := removeFile(path); err != nil {
			return err
		}
		_ = syscall.Rmdir(filepath.Dir(path)) // it stays if it is a mount point, or holds other files
	}
	return nil
}

// DropMirror deletes the mirror, which a server can fill again.
func (d Dir) DropMirror() error { return removeFile(d.Mirror()) }

func removeFile(path string) error {
	if !exists(path) {
		return nil // a read-only disk would refuse even this
	}
	return os.Remove(path)
}
