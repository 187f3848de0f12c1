//go:build linux

// Package host makes this Linux machine a node: it puts together the container
// runtime, the images and the network that an agent drives.
package host

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/wherry-k8s/wherry/internal/node"
	"github.com/wherry-k8s/wherry/internal/node/images"
	"github.com/wherry-k8s/wherry/internal/node/network"
	"github.com/wherry-k8s/wherry/internal/node/oci"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
	"github.com/wherry-k8s/wherry/internal/store"
	"github.com/wherry-k8s/wherry/internal/version"
)

// What the node keeps in a data directory.
const (
	nodeDir   = "node"
	imageDir  = "node/images"
	volumeDir = "volumes"
)

const (
	maxPods      = 110
	clusterRange = "10.244.0.0/16"
	podRange     = "10.244.0.0/24"
)

// Config configures a Host.
type Config struct {
	// DataDir exists, and the caller has it to itself.
	DataDir string
	// Store is loaded, and is only read.
	Store        *store.Store
	ServiceRange netip.Prefix
	// API is where the API server listens.
	API netip.AddrPort
	Log *slog.Logger
}

// Host is this machine, as a node.
type Host struct {
	// Node and Runtime are for node.Config.
	Node    *corev1.Node
	Runtime *oci.Runtime

	network *network.Network
}

// Check says why this machine cannot run containers, if it cannot. It changes nothing.
func Check() error {
	if os.Geteuid() != 0 {
		return errors.New("containers need root: run with sudo, or use --runtime simulated")
	}
	_, err := oci.FindProgram()
	return err
}

// Open prepares the machine, and takes over the network that an earlier process left.
func Open(cfg Config) (_ *Host, err error) {
	if err := Check(); err != nil {
		return nil, err
	}
	dataDir, err := resolve(cfg.DataDir)
	if err != nil {
		return nil, err
	}
	own := oci.Config{
		Dir: filepath.Join(dataDir, nodeDir), VolumeDir: filepath.Join(dataDir, volumeDir),
		Log: cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
	}
	if own.Program, err = oci.FindProgram(); err != nil {
		return nil, err
	}
	if own.Images, err = Images(dataDir); err != nil {
		return nil, err
	}
	d, err := describe(own.Dir, own.Program)
	if err != nil {
		return nil, err
	}
	own.Memory = d.Capacity.Memory().Value()
	own.Network, err = network.Open(network.Config{
		Store: cfg.Store, Node: d.Name, Owner: dataDir, API: cfg.API, Log: cfg.Log,
		PodRange: d.PodRange, ClusterRange: netip.MustParsePrefix(clusterRange), ServiceRange: cfg.ServiceRange,
	})
	if err != nil {
		return nil, err
	}
	d.Address = own.Network.Address()
	h := &Host{Node: node.NewNode(d), network: own.Network}
	h.Node.Annotations = map[string]string{node.VolumeRootAnnotation: own.VolumeDir}
	if h.Runtime, err = oci.New(own); err != nil {
		return nil, errors.Join(err, own.Network.Close())
	}
	return h, nil
}

// Run serves the Service rules, DNS and the ingress until ctx ends.
func (h *Host) Run(ctx context.Context) error { return h.network.Run(ctx) }

// Close follows Run and the agent's Run. Containers and their traffic go on.
func (h *Host) Close() error {
	h.Runtime.Close()
	return h.network.Close()
}

// Images opens the images of a data directory, which a running server may share.
func Images(dataDir string) (*images.Store, error) {
	return images.Open(filepath.Join(dataDir, imageDir))
}

// Reset removes the containers, links, rules, mounts and cgroups of a data
// directory's node, and its pods' files, images and volumes. The caller has the
// directory to itself.
func Reset(dataDir string) error {
	dataDir, err := resolve(dataDir)
	if err != nil {
		return err
	}
	if !Exists(dataDir) {
		return nil
	}
	if os.Geteuid() != 0 {
		return errors.New("removing containers needs root: run with sudo")
	}
	dir, volumeRoot := filepath.Join(dataDir, nodeDir), filepath.Join(dataDir, volumeDir)
	if err := network.Reset(dataDir); err != nil {
		return err
	}
	if err := oci.Reset(dir); err != nil {
		return err
	}
	entries, _ := os.ReadDir(volumeRoot)
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), "pvc-") {
			err = errors.Join(err, volumes.RemoveProvisioned(volumeRoot, filepath.Join(volumeRoot, e.Name())))
		}
	}
	if _ = unix.Rmdir(volumeRoot); err != nil { // it may be a disk of its own
		return err
	}
	return volumes.RemoveAll(dir)
}

// Exists reports whether a node has kept anything in a data directory.
func Exists(dataDir string) bool {
	_, err := os.Lstat(filepath.Join(dataDir, imageDir, "layers"))
	return !errors.Is(err, fs.ErrNotExist)
}

// resolve returns the one name by which the kernel knows a directory.
func resolve(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

func describe(dir, program string) (d node.Description, err error) {
	if d.Name, err = nodeName(dir); err != nil {
		return d, err
	}
	var system unix.Sysinfo_t
	var kernel unix.Utsname
	var disk unix.Statfs_t
	if err := errors.Join(unix.Sysinfo(&system), unix.Uname(&kernel), unix.Statfs(dir, &disk)); err != nil {
		return d, fmt.Errorf("measure the machine: %w", err)
	}
	d.PodRange = netip.MustParsePrefix(podRange)
	d.Capacity = corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewQuantity(int64(runtime.NumCPU()), resource.DecimalSI),
		corev1.ResourceMemory:           bytesOf(system.Totalram, system.Unit),
		corev1.ResourceEphemeralStorage: bytesOf(disk.Blocks, disk.Bsize),
		corev1.ResourcePods:             *resource.NewQuantity(maxPods, resource.DecimalSI),
	}
	_, release, _ := strings.Cut(readText("/etc/os-release"), "PRETTY_NAME=")
	release, _, _ = strings.Cut(release, "\n")
	d.Info = corev1.NodeSystemInfo{
		Architecture: runtime.GOARCH, KernelVersion: unix.ByteSliceToString(kernel.Release[:]), OSImage: strings.Trim(release, `"'`),
		MachineID: readText("/etc/machine-id"), BootID: readText("/proc/sys/kernel/random/boot_id"),
		ContainerRuntimeVersion: "wherry://" + version.Wherry() + "+" + filepath.Base(program),
	}
	return d, nil
}

// bytesOf multiplies numbers whose types differ between architectures.
func bytesOf[N, S ~int32 | ~int64 | ~uint32 | ~uint64](count N, size S) resource.Quantity {
	return *resource.NewQuantity(int64(count)*int64(size), resource.BinarySI)
}

func readText(path string) string {
	data, _ := os.ReadFile(path)
	return string(bytes.TrimSpace(data))
}

// nodeName is the machine's name when the node first started. It stays, since
// pods and volumes are bound to it.
func nodeName(dir string) (string, error) {
	path := filepath.Join(dir, "name")
	if name := readText(path); name != "" {
		return name, nil
	}
	name, _ := os.Hostname()
	if name = strings.ToLower(name); len(validation.IsDNS1123Subdomain(name))+len(validation.IsValidLabelValue(name)) > 0 {
		name = "wherry"
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	return name, os.WriteFile(path, []byte(name+"\n"), 0o600)
}
