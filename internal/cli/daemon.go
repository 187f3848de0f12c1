package cli

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/wherry-k8s/wherry/internal/base/heap"
	"github.com/wherry-k8s/wherry/internal/base/memory"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// daemon is what `wherry up` and `wherry join` have in common.
type daemon struct {
	level   slog.Level
	reserve runtime.Reserve
}

func (d *daemon) addFlags(cmd *cobra.Command, nodeName *string, nodeIP *netip.Addr) {
	f := cmd.Flags()
	f.StringVar(nodeName, "node-name", "", "name of this machine's node, for good (default: the machine's)")
	f.TextVar(nodeIP, "node-ip", netip.Addr{}, "IPv4 `address` at which other machines reach this one "+
		"(default, or with 0.0.0.0: that of the default route); join and --etcd remember it")
	f.Func("system-reserved", "what to keep from pods, as a `list` such as memory=200Mi,ephemeral-storage=1Gi "+
		"(default: by the machine's size)", d.setReserve)
	f.Func("pod-max-pids", "greatest `number` of processes and threads in one pod (default: by the machine's size)", d.setPodTasks)
	f.TextVar(&d.level, "log-level", slog.LevelInfo, "least `level` to log: debug, info, warn or error")
}

func (d *daemon) setReserve(list string) error {
	fields := map[string]*int64{"memory": &d.reserve.Memory, "ephemeral-storage": &d.reserve.Disk}
	for pair := range strings.SplitSeq(list, ",") {
		name, text, _ := strings.Cut(strings.TrimSpace(pair), "=")
		amount, err := resource.ParseQuantity(text)
		if fields[name] == nil || err != nil || amount.Value() < 1<<20 {
			return fmt.Errorf("%q is not memory or ephemeral-storage with an amount of 1Mi or more, such as memory=200Mi", pair)
		}
		*fields[name] = amount.Value()
	}
	return nil
}

func (d *daemon) setPodTasks(text string) (err error) {
	const least, most = 32, 1 << 22 // A container cannot start with fewer, and the kernel allows no more.
	d.reserve.PodTasks, err = strconv.ParseInt(text, 10, 64)
	if err != nil || d.reserve.PodTasks < least || d.reserve.PodTasks > most {
		return fmt.Errorf("give a whole number from %d to %d", least, most)
	}
	return nil
}

// serve tunes the heap for as long as fn runs. fn gets a log, and a function to call once it is ready.
func (d daemon) serve(ctx context.Context, fn func(ctx context.Context, log *slog.Logger, ready func(details ...any)) error) error {
	const longestStart = 20 * time.Second // One that waits for etcd or a server may never be ready.
	var tuning sync.WaitGroup
	defer tuning.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	starting, started := context.WithTimeout(ctx, longestStart)
	defer started()
	limit := memory.Limit() / 4 * 3 // The rest is for the executable, sockets and the store's file.
	tuning.Go(func() { heap.Tune(ctx, limit, starting.Done()) })
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: d.level}))
	return fn(ctx, log, func(details ...any) {
		announceReady(log, details...)
		started()
	})
}
