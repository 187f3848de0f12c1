package server

import (
	"fmt"
	"os"
	"path/filepath"
)

// StoreFile returns the path of the store in a data directory.
func StoreFile(dataDir string) string { return filepath.Join(dataDir, "store.db") }

// SharedFile returns the path of what a data directory has in place of a store when
// its cluster is in etcd: the certificate of that cluster's authority.
func SharedFile(dataDir string) string { return filepath.Join(dataDir, "shared-cluster.crt") }

// KubeconfigFile returns the path of the kubeconfig that every data directory has.
func KubeconfigFile(dataDir string) string { return filepath.Join(dataDir, "kubeconfig") }

// HasServed reports whether a data directory is a server's, alone or one of several.
func HasServed(dataDir string) bool { return exists(StoreFile(dataDir)) || exists(SharedFile(dataDir)) }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// leaveEtcd lets a directory that served a cluster in etcd go on only with a
// restored store. With a new, empty one, its node would stop every container.
func leaveEtcd(dir string) error {
	if !exists(SharedFile(dir)) {
		return nil
	}
	if !exists(StoreFile(dir)) {
		return fmt.Errorf("%s belongs to a cluster in etcd: give --etcd, or bring the cluster here with `wherry restore FILE`", dir)
	}
	return os.Remove(SharedFile(dir))
}
