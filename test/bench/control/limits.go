//go:build linux

package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	podsPerNode = 30
	// Each caller begins a round of calls this often, or as soon as the last has ended.
	callers, callInterval = 4, 100 * time.Millisecond
)

// limits fills a cluster to Kubernetes' published limits, replaces a tenth of its
// pods, and restarts it. Single calls are timed for as long as pods are changing.
func limits(ctx context.Context, t *trial) error {
	all := fleet{*nodes * podsPerNode / 100, 100}
	stopProfile := t.profile(ctx, "limits")
	stopCalls := t.timeCalls(ctx)
	began := time.Now()
	err := t.bringUp(ctx, all)
	if err == nil {
		t.record(fmt.Sprint(all.pods(), " pods up on ", *nodes, " nodes"), "s", time.Since(began).Seconds())
		t.record("CPU for that", "s", t.cpu().Seconds())
		err = t.replace(ctx, fleet{max(all.deployments/10, 1), all.replicas})
	}
	if failure := stopCalls(); err == nil {
		err = failure
	}
	stopProfile()
	if err != nil {
		return err
	}
	t.record("Peak memory, resident", "MiB", t.sum("status", "VmHWM")/1024)
	t.record("Memory at the end, anonymous", "MiB", t.sum("status", "RssAnon")/1024)
	file, err := os.Stat(filepath.Join(t.dir, "store.db"))
	if err != nil {
		return err
	}
	t.record("Data file", "MiB", float64(file.Size())/(1<<20))
	return t.restart(ctx, all)
}

// restart times a start on the same data: until it answers, and until a new pod runs.
func (t *trial) restart(ctx context.Context, all fleet) error {
	t.halt()
	if err := t.launch(ctx); err != nil {
		return err
	}
	if _, err := t.AppsV1().Deployments("default").Get(ctx, appName(0), metav1.GetOptions{}); err != nil {
		return err
	}
	t.record("Restart to the first answer", "s", time.Since(t.launched).Seconds())
	t.record("CPU for that", "s", t.cpu().Seconds())
	defer t.profile(ctx, "restart")()
	if err := t.roll(ctx, fleet{1, all.replicas}, 3, func(name string) error {
		_, err := t.AppsV1().Deployments("default").Update(ctx, deployment(name, all.replicas+1, "web:2"), metav1.UpdateOptions{})
		return err
	}); err != nil {
		return err
	}
	t.record("Restart to a new pod's being ready", "s", time.Since(t.launched).Seconds())
	t.record("CPU for that", "s", t.cpu().Seconds())
	t.record("Memory then, anonymous", "MiB", t.sum("status", "RssAnon")/1024)
	return nil
}

// timeCalls takes pods through their lives one call at a time, until stop records the latencies.
func (t *trial) timeCalls(ctx context.Context) (stop func() error) {
	client := t.CoreV1().Pods("default")
	calls := []struct {
		name string
		do   func(pod string) error
	}{
		{"create a pod", func(pod string) error {
			t := template("probe", "web:1")
			t.Name = pod
			return failure(client.Create(ctx, &corev1.Pod{ObjectMeta: t.ObjectMeta, Spec: t.Spec}, metav1.CreateOptions{}))
		}},
		{"get a pod", func(pod string) error { return failure(client.Get(ctx, pod, metav1.GetOptions{})) }},
		{"patch a pod", func(pod string) error {
			return failure(client.Patch(ctx, pod, types.StrategicMergePatchType, []byte(labelPatch), metav1.PatchOptions{}))
		}},
		{"delete a pod", func(pod string) error { return client.Delete(ctx, pod, metav1.DeleteOptions{}) }},
		{"get a node", func(string) error {
			return failure(t.CoreV1().Nodes().Get(ctx, fmt.Sprint("node-", 1+rand.IntN(*nodes)), metav1.GetOptions{}))
		}},
	}

	wanted, enough := context.WithCancel(ctx)
	var group errgroup.Group
	var times [callers][]time.Duration // of each caller's calls, in order
	for caller := range callers {
		group.Go(func() error {
			for round, tick := 0, time.Tick(callInterval); round == 0 || wanted.Err() == nil; round++ {
				for _, call := range calls {
					began := time.Now()
					if err := call.do(fmt.Sprintf("probe-%d-%d", caller, round)); err != nil {
						return fmt.Errorf("%s: %w", call.name, err)
					}
					times[caller] = append(times[caller], time.Since(began))
				}
				<-tick
			}
			return nil
		})
	}
	return func() error {
		enough()
		if err := group.Wait(); err != nil {
			return err
		}
		for i, call := range calls {
			var own []time.Duration
			for round := range slices.Chunk(slices.Concat(times[:]...), len(calls)) {
				own = append(own, round[i])
			}
			slices.Sort(own)
			t.record(fmt.Sprintf("p99 to %s, of %d calls", call.name, len(own)), "ms", own[len(own)*99/100].Seconds()*1000)
		}
		return nil
	}
}

func failure[T any](_ T, err error) error { return err }
