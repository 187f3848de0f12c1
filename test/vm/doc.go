// Package vm tests Wherry on the machine that it is made for: a Debian server with 512 MiB, one
// processor, systemd and cgroup v2. The tests need root, and the build tag vm: run `make test-vm`.
//
// QEMU emulates the machine, which has no way out. Its SSH and API ports are forwarded from loopback,
// and the test's image registry is forwarded to it over SSH. Emulation is some twenty times slower than
// a real machine, so the cases share one, in order. Any of them can be run alone.
//
// The machine's image is kept in wherry-test-vm, in the user's cache directory.
package vm
