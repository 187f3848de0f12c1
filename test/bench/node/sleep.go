//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	wakings  = 21
	sleepers = 80
	// quiet is how long idle CPU is measured for. The history takes one sample in that time.
	quiet = time.Minute
)

// awaitRest waits until there are just so many pods, all asleep, and the node has had time to tidy up.
func (a *application) awaitRest(ctx context.Context, count int) error {
	defer time.Sleep(time.Second)
	return wait.PollUntilContextCancel(ctx, 200*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		list, err := a.CoreV1().Pods(metav1.NamespaceDefault).List(ctx, metav1.ListOptions{LabelSelector: "app=" + a.name})
		awake := func(pod corev1.Pod) bool { return !objects.PodAsleep(&pod) }
		return err == nil && len(list.Items) == count && !slices.ContainsFunc(list.Items, awake), err
	})
}

// median times act in milliseconds, each time after prepare.
func median(prepare, act func() error) (float64, error) {
	var times []float64
	for range wakings {
		if err := prepare(); err != nil {
			return 0, err
		}
		began := time.Now()
		if err := act(); err != nil {
			return 0, err
		}
		times = append(times, time.Since(began).Seconds()*1000)
	}
	slices.Sort(times)
	return times[wakings/2], nil
}

// measureScalingFromZero times the first answer from the moment that a replica is asked for.
func measureScalingFromZero(ctx context.Context, client *kubernetes.Clientset, r *result) error {
	a, err := deploy(ctx, client, "web", nil)
	if err != nil {
		return err
	}
	r.FirstAnswer, err = median(func() error {
		if err := a.scale(ctx, 0); err != nil {
			return err
		}
		return a.awaitRest(ctx, 0)
	}, func() error {
		if err := a.scale(ctx, 1); err != nil {
			return err
		}
		return a.awaitAnswer(ctx)
	})
	return err
}

// measureSleep times one request to a sleeping pod, and then finds what more of them cost.
func measureSleep(ctx context.Context, client *kubernetes.Clientset, r *result) error {
	a, err := deploy(ctx, client, "web", map[string]string{names.SleepAfter: "200ms"})
	if err != nil {
		return err
	}
	r.FirstAnswer, err = median(func() error { return a.awaitRest(ctx, 1) }, func() error { return a.ask(time.Minute) })
	if err != nil {
		return err
	}
	r.IdleCPU = idleCPU()
	own := memory("Pss_Anon")
	kernel := kernelMemory()
	if err := a.scale(ctx, 1+sleepers); err != nil {
		return err
	}
	if err := a.awaitRest(ctx, 1+sleepers); err != nil {
		return err
	}
	r.SleepersCPU = idleCPU()
	total := memory("Pss_Anon")
	r.SleeperMemory, r.SleeperKernel = (total-own)*1024/sleepers, (kernelMemory()-kernel)/sleepers
	return nil
}

// kernelMemory returns the kibibytes that the whole machine's kernel holds and cannot give back.
func kernelMemory() (total float64) {
	info, _ := os.ReadFile("/proc/meminfo")
	for line := range strings.Lines(string(info)) {
		var name string
		var kibibytes float64
		_, _ = fmt.Sscan(line, &name, &kibibytes)
		if slices.Contains([]string{"SUnreclaim:", "Shmem:", "Percpu:", "VmallocUsed:", "PageTables:"}, name) {
			total += kibibytes
		}
	}
	return total
}

// idleCPU returns the milliseconds of CPU in a minute that Wherry's processes take, once they have been left alone.
func idleCPU() float64 {
	used := func() (total time.Duration) {
		for _, dir := range systemProcesses() {
			threads, _ := filepath.Glob(dir + "/task/*/schedstat")
			for _, file := range threads {
				var running time.Duration
				stat, _ := os.ReadFile(file)
				_, _ = fmt.Sscanf(string(stat), "%d", &running) // the thread may have ended
				total += running
			}
		}
		return total
	}
	time.Sleep(rest)
	before := used()
	time.Sleep(quiet)
	return (used() - before).Seconds() * 1000 / quiet.Minutes()
}
