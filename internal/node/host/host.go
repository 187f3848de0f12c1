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
	"io"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	goruntime "runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/edge/process"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/node/images"
	"github.com/wherry-k8s/wherry/internal/node/network"
	"github.com/wherry-k8s/wherry/internal/node/oci"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/node/volumes"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const maxPods = 110

// Config configures a Host.
type Config struct {
	// DataDir exists, and the caller has it to itself.
	DataDir string
	Reserve runtime.Reserve
	// Environment's store is loaded, and is only read.
	runtime.Environment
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
// Containers and their traffic go on after Close.
func Open(cfg Config) (nodes runtime.Nodes, err error) {
	if err := Check(); err != nil {
		return nodes, err
	}
	dir, err := resolve(cfg.DataDir)
	if err != nil {
		return nodes, err
	}
	own := oci.Config{
		Dir: dir.Node(), VolumeDir: dir.Volumes(), Cluster: cfg.Store, Clock: cfg.Clock,
		ShipLogs: filepath.Clean(cfg.DataDir) == datadir.System, // Only one cluster on a machine has that.
		Log:      cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
	}
	prepareControllers(cgroupMount, own.Log)
	if own.Program, err = oci.FindProgram(); err != nil {
		return nodes, err
	}
	if own.Images, err = images.Open(dir.Images()); err != nil {
		return nodes, err
	}
	d, err := describe(own.Dir, own.Program)
	if err != nil {
		return nodes, err
	}
	if d.Name, d.PodRange, err = cfg.identity(); err != nil {
		return nodes, err
	}
	own.Memory, own.Disk = d.Capacity.Memory().Value(), d.Capacity.StorageEphemeral().Value()
	if own.Reserve, d.Allocatable, err = divide(d.Capacity, cfg.Reserve); err != nil {
		return nodes, err
	}
	own.Images.Reserve = own.Reserve.Disk + own.Reserve.Disk/4 // A push must not bring the node to the edge of eviction.
	own.Images.Cluster = func(ctx context.Context, digest string) (io.ReadCloser, error) {
		return cfg.Images.OpenContent(ctx, digest)
	}
	own.PruneImages = func(ctx context.Context) error { return cfg.Images.PruneImages(ctx, d.Name) }
	own.Network, err = network.Open(network.Config{
		Store: cfg.Store, Node: d.Name, Owner: string(dir), Address: cfg.Address, API: cfg.API, Peers: cfg.Peers, Log: cfg.Log,
		PodRange: d.PodRange, ClusterRange: nodeapi.ClusterRange(), ServiceRange: cfg.ServiceRange,
		Dir: own.Dir, TrustedProxies: cfg.TrustedProxies, EdgeStarted: func(pid int) { oci.Shelter(own.Dir, pid) },
		Signal: func(ctx context.Context, report *traffic.Report) {
			_ = cfg.Signal(ctx, d.Name, nodeapi.Signal{Name: nodeapi.Traffic, Traffic: report}) // The edge repeats it.
		},
		Report: func(failure error) { cfg.SetCondition(d.Name, networkCondition(failure)) },
	})
	if err != nil {
		return nodes, err
	}
	raiseConntrack(netfilterSettings, d.Capacity.Memory().Value(), own.Log)
	d.Address = own.Network.Address()
	described := runtime.NewNode(d)
	described.Status.Conditions = append(described.Status.Conditions, networkCondition(nil))
	described.Status.DaemonEndpoints.KubeletEndpoint.Port = objects.KubeletPort
	described.Annotations = map[string]string{names.VolumeRoot: own.VolumeDir, names.EnforcesPolicies: "true"}
	containers, err := oci.New(own)
	if err != nil {
		return nodes, errors.Join(err, own.Network.Close())
	}
	return runtime.Nodes{
		Runtime: containers, Objects: []*corev1.Node{described},
		Release: own.Network.Release, SetAPI: own.Network.SetAPI,
		TrustProxies: own.Network.Edge().TrustProxies, Traffic: own.Network.Edge().Counts, SyncEdge: own.Network.Edge().Sync,
		Run: own.Network.Run, Requests: own.Network.Edge().Measure, Images: own.Images.Answer,
		Served: own.Network.Edge().TakeServed, OpenPorts: own.Network.OpenPorts,
		Close: func() error {
			containers.Close()
			return own.Network.Close()
		},
	}, nil
}

// networkCondition keeps new pods from a node whose network is not whole. The node stays Ready,
// because the kernel still carries its pods' traffic, which NotReady would take away.
func networkCondition(failure error) corev1.NodeCondition {
	c := corev1.NodeCondition{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: "NetworkReady"}
	if failure != nil {
		c.Status, c.Reason, c.Message = corev1.ConditionTrue, "NetworkFailed", failure.Error()
	}
	return c
}

// identity returns the node's name and pod range. A server's own node keeps those that it has had.
func (cfg Config) identity() (string, netip.Prefix, error) {
	if cfg.PodRange.IsValid() {
		return cfg.Name, cfg.PodRange, nil
	}
	dir := datadir.Dir(cfg.DataDir)
	name, err := dir.ChooseNodeName(cfg.Name)
	if err != nil {
		return "", netip.Prefix{}, err
	}
	state := cfg.Store.Durable()
	ranges := nodeapi.FreeRanges(state)
	if n := kinds.Nodes.Get(state, "", name); n != nil {
		if _, kept := dir.NodeName(); n.Annotations[names.NodeKey] != "" && !kept {
			return "", netip.Prefix{}, nodeapi.NameTaken(name) // its machine would be thrown out
		}
		if pods, err := netip.ParsePrefix(n.Spec.PodCIDR); err == nil && nodeapi.ClusterRange().Contains(pods.Addr()) {
			ranges = []netip.Prefix{pods}
		}
	}
	if len(ranges) == 0 {
		return "", netip.Prefix{}, nodeapi.ErrNoRange
	}
	return name, ranges[0], dir.KeepNodeName(name)
}

// Images opens the images of a data directory, which a running server may share.
func Images(dataDir string) (*images.Store, error) {
	return images.Open(datadir.Dir(dataDir).Images())
}

// Reset removes the containers, edge, links, rules, mounts and cgroups of a data
// directory's node, and its pods' files, images and volumes. The caller has the
// directory to itself.
func Reset(dataDir string) error {
	dir, err := resolve(dataDir)
	if err != nil {
		return err
	}
	if !dir.HasRunContainers() {
		return nil
	}
	if os.Geteuid() != 0 {
		return errors.New("removing containers needs root: run with sudo")
	}
	volumeRoot := dir.Volumes()
	if err := network.Reset(string(dir)); err != nil {
		return err
	}
	if err := errors.Join(process.Reset(dir.Node()), oci.Reset(dir.Node()), oci.StopShipping(dir.Node())); err != nil {
		return err
	}
	entries, _ := os.ReadDir(volumeRoot)
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), "pvc-") {
			err = errors.Join(err, volumes.RemoveProvisioned(volumeRoot, filepath.Join(volumeRoot, e.Name())))
		}
	}
	_ = unix.Rmdir(volumeRoot) // it may be a disk of its own
	if err != nil {
		return err
	}
	return volumes.RemoveAll(dir.Node())
}

// resolve returns the one name by which the kernel knows a directory.
func resolve(dir string) (datadir.Dir, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	dir, err = filepath.EvalSymlinks(dir)
	return datadir.Dir(dir), err
}

func describe(dir, program string) (d runtime.Description, err error) {
	var system unix.Sysinfo_t
	var kernel unix.Utsname
	var disk unix.Statfs_t
	if err := errors.Join(unix.Sysinfo(&system), unix.Uname(&kernel), unix.Statfs(dir, &disk)); err != nil {
		return d, fmt.Errorf("measure the machine: %w", err)
	}
	d.Capacity = corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewQuantity(int64(goruntime.NumCPU()), resource.DecimalSI),
		corev1.ResourceMemory:           bytesOf(system.Totalram, system.Unit),
		corev1.ResourceEphemeralStorage: bytesOf(disk.Blocks, disk.Bsize),
		corev1.ResourcePods:             *resource.NewQuantity(maxPods, resource.DecimalSI),
	}
	// In a container, the pods have no more than it does.
	for _, file := range []string{"memory.max", "memory/memory.limit_in_bytes"} {
		limit, err := strconv.ParseInt(readText(filepath.Join(cgroupMount, file)), 10, 64)
		if err == nil && limit < d.Capacity.Memory().Value() {
			d.Capacity[corev1.ResourceMemory] = bytesOf(limit, int64(1))
		}
	}
	_, release, _ := strings.Cut(readText("/etc/os-release"), "PRETTY_NAME=")
	release, _, _ = strings.Cut(release, "\n")
	d.Info = corev1.NodeSystemInfo{
		Architecture: goruntime.GOARCH, KernelVersion: unix.ByteSliceToString(kernel.Release[:]), OSImage: strings.Trim(release, `"'`),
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
