//go:build linux

// Package filesystem has the system calls on directories and disks that a node's packages share.
package filesystem

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// PathOf returns a path that leads to a descriptor's very file, whatever has become of its name.
func PathOf[FD int | uintptr](fd FD) string { return "/proc/self/fd/" + strconv.Itoa(int(fd)) }

// FreeBytes returns the room on the file system that holds dir.
func FreeBytes(dir string) (int64, error) {
	var disk unix.Statfs_t
	err := unix.Statfs(dir, &disk)
	return int64(disk.Bavail) * disk.Bsize, err
}

// SyncDir has the names in a directory outlast a power cut.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// SyncAll syncs the whole file system that holds a directory.
func SyncAll(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(unix.Syncfs(int(dir.Fd())), dir.Close())
}

// Attribute returns an extended attribute of a file.
func Attribute(path, name string) (string, error) {
	return readSized(func(buffer []byte) (int, error) { return unix.Getxattr(path, name, buffer) })
}

// AttributeNames lists a file's extended attributes, in order. A file system that cannot have any lists none.
func AttributeNames(path string) ([]string, error) {
	list, err := readSized(func(buffer []byte) (int, error) { return unix.Listxattr(path, buffer) })
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	}
	return slices.Sorted(strings.FieldsFuncSeq(list, func(r rune) bool { return r == 0 })), err
}

// readSized makes a system call that fails if its buffer is too small.
func readSized(call func(buffer []byte) (int, error)) (string, error) {
	const usual, most = 256, 64 << 10
	buffer := make([]byte, usual)
	n, err := call(buffer)
	if errors.Is(err, unix.ERANGE) {
		buffer = make([]byte, most)
		n, err = call(buffer)
	}
	return string(buffer[:max(n, 0)]), err
}
