//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	pods = 20
	// rest is how long a side is left alone before its memory is read.
	rest = 20 * time.Second
)

// result has its times in milliseconds.
type result struct {
	Median, Slowest, FirstAnswer float64
	Anonymous, PSS               float64 // in mebibytes
	FailedReads, FailedPosts     float64
	SleeperMemory, SleeperKernel float64 // in kibibytes
	IdleCPU, SleepersCPU         float64 // in a minute
}

// side is what differs between the two.
type side struct {
	// idle measures an application that is not in use.
	idle func(context.Context, *kubernetes.Clientset, *result) error
	// ingress says that it serves Ingresses.
	ingress bool
}

// measure prints the result for the cluster in whose namespaces it runs.
func measure(kubeconfig string, s side) error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	config.QPS = -1
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	if err := publishShop(ctx, client); err != nil { // so that the edge is listening throughout
		return err
	}
	var times []float64
	for i := range pods {
		took, err := startPod(ctx, client.CoreV1().Pods(metav1.NamespaceDefault), fmt.Sprint("pod-", i))
		if err != nil {
			return err
		}
		times = append(times, took.Seconds()*1000)
	}
	slices.Sort(times)
	r := result{Median: times[pods/2], Slowest: times[pods-1]}
	time.Sleep(rest)
	r.Anonymous, r.PSS = memory("Pss_Anon"), memory("Pss")
	if err := s.idle(ctx, client, &r); err != nil {
		return err
	}
	if err := measureBadRelease(ctx, client, s, &r); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(r)
}

// startPod returns the time from asking for a pod to seeing it Ready.
func startPod(ctx context.Context, client corev1client.PodInterface, name string) (time.Duration, error) {
	watch, err := client.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"})
	if err != nil {
		return 0, err
	}
	defer watch.Stop()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}}
	pod.Spec.Containers = []corev1.Container{{Name: "app", Image: image}}
	began := time.Now()
	if _, err := client.Create(ctx, pod, metav1.CreateOptions{}); err != nil {
		return 0, err
	}
	for event := range watch.ResultChan() {
		if pod, ok := event.Object.(*corev1.Pod); ok && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		}) {
			return time.Since(began), nil
		}
	}
	return 0, errors.Join(fmt.Errorf("%s did not become ready", name), ctx.Err())
}

// systemProcesses returns the directories in /proc of the processes in this PID
// namespace, but for the applications, its init and this program.
func systemProcesses() (found []string) {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		command, _ := os.ReadFile(dir + "/cmdline")
		if name, _, _ := strings.Cut(string(command), "\x00"); dir != "/proc/1" && name != "/app" && name != os.Args[0] {
			found = append(found, dir)
		}
	}
	return found
}

// memory adds up a field of their smaps_rollup, in mebibytes.
func memory(field string) (total float64) {
	for _, dir := range systemProcesses() {
		rollup, _ := os.ReadFile(dir + "/smaps_rollup")
		_, line, _ := strings.Cut(string(rollup), "\n"+field+":")
		var kibibytes float64
		_, _ = fmt.Sscan(line, &kibibytes) // the process may have ended
		total += kibibytes / 1024
	}
	return total
}
