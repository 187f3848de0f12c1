package simulated

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	goruntime "runtime"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// maxNodes is how many nodes have room in 10.128.0.0/9.
const maxNodes = 1 << 15

// Nodes returns n nodes, named node-1 and so on. Each has 64 CPUs, 256 GiB of
// memory and room for 250 pods, and its own /24, whose first address is the node's.
func Nodes(n int) ([]*corev1.Node, error) {
	if n < 0 || n > maxNodes {
		return nil, fmt.Errorf("cannot simulate %d nodes: the most is %d", n, maxNodes)
	}
	nodes := make([]*corev1.Node, n)
	for i := range nodes {
		nodes[i] = Numbered(i + 1)
	}
	return nodes, nil
}

// Numbered returns the nth of them.
func Numbered(n int) *corev1.Node {
	i := n - 1
	return Node(fmt.Sprint("node-", n), netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(128 + i>>8), byte(i), 0}), 24))
}

// Node returns one such node.
func Node(name string, pods netip.Prefix) *corev1.Node {
	return runtime.NewNode(runtime.Description{
		Name: name, Address: pods.Addr().Next(), PodRange: pods,
		Info: corev1.NodeSystemInfo{Architecture: goruntime.GOARCH, OSImage: "Simulated", ContainerRuntimeVersion: "simulated://1"},
		Capacity: corev1.ResourceList{
			corev1.ResourceCPU:              resource.MustParse("64"),
			corev1.ResourceMemory:           resource.MustParse("256Gi"),
			corev1.ResourceEphemeralStorage: resource.MustParse("1Ti"),
			corev1.ResourcePods:             resource.MustParse("250"),
		},
	})
}

// addressRange hands out the addresses of a /24 in turn, so that one just freed
// is the last to be used again.
type addressRange struct {
	base [4]byte
	last byte
	used [256]bool
}

func (r *addressRange) take() (netip.Addr, error) {
	for range r.used {
		r.last++
		if r.last > 1 && r.last < 255 && !r.used[r.last] {
			r.used[r.last] = true
			return netip.AddrFrom4([4]byte{r.base[0], r.base[1], r.base[2], r.last}), nil
		}
	}
	return netip.Addr{}, errors.New("no IP addresses available in the node's range")
}

func (r *addressRange) mark(address netip.Addr, used bool) {
	if address.Is4() {
		r.used[address.As4()[3]] = used
	}
}

// Factory makes n nodes with no processes, or the one that has joined. A nil rule lets every pod run.
func Factory(n int, rule Rule) runtime.Factory {
	return func(_ context.Context, env runtime.Environment) (runtime.Nodes, error) {
		objects, err := Nodes(n)
		if err != nil {
			return runtime.Nodes{}, err
		}
		if env.PodRange.IsValid() {
			objects = append(objects[:0], Node(env.Name, env.PodRange))
		}
		r := New(env.Clock, objects, rule)
		return runtime.Nodes{Runtime: r, Objects: objects, Close: r.Close}, nil
	}
}
