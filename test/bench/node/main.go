//go:build linux

// Node measures a Wherry node beside an upstream one: how soon a new pod is
// Ready, how much memory everything but the applications takes with 20 pods, how
// soon an idle application answers, which sleeps on one side and has no replica on the other,
// and how many requests a bad release fails.
// Run it as root from the repository's root. Each side runs in private
// namespaces, one after the other, and the same code measures both.
//
// UPSTREAM_NODE names a program that runs upstream's control plane, kubelet,
// kube-proxy and containerd in network, mount and PID namespaces of their own:
//
//	up DIR --tuned     start them, with the controllers' rate limits lifted
//	import DIR FILE    load an image archive
//	run DIR COMMAND... run a command inside, with KUBECONFIG set
//	down DIR           stop them
//
// Without it, only Wherry is measured.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"text/tabwriter"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
	"github.com/wherry-k8s/wherry/internal/base/sandbox"
)

const image = "docker.io/library/app:v1"

func main() {
	var err error
	switch {
	case len(os.Args) == 2 && os.Args[1] == "measure":
		err = measure(os.Getenv("KUBECONFIG"), side{idle: measureScalingFromZero})
	case len(os.Args) == 3 && os.Args[1] == "wherry":
		sandbox.Main()
		err = measureWherry(os.Args[2])
	default:
		err = compare()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// run returns a command's output.
func run(argv ...string) ([]byte, error) {
	var complaint bytes.Buffer
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), &complaint
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%q: %w\n%s", argv, err, &complaint)
	}
	return out, err
}

func resultOf(argv ...string) (r result, err error) {
	out, err := run(argv...)
	if err != nil {
		return r, err
	}
	return r, json.Unmarshal(out, &r)
}

func compare() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "wherry-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if _, err := run("go", "build", "-tags=grpcnotrace", "-ldflags=-s -w", "-o", dir+"/", "./cmd/wherry", "./test/e2e/app"); err != nil {
		return err
	}
	app := imagefile.Image{Name: image, Config: v1.Config{Entrypoint: []string{"/app"}}}
	if err := imagefile.Create(dir+"/image.tar", imagefile.Files{"/app": dir + "/app"}, app); err != nil {
		return err
	}
	ours, err := resultOf(self, "wherry", dir)
	if err != nil {
		return err
	}
	var theirs result
	if launcher := os.Getenv("UPSTREAM_NODE"); launcher != "" {
		if theirs, err = measureUpstream(launcher, self, dir); err != nil {
			return err
		}
	}

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\tWherry\tUpstream\tRatio")
	row := func(name, unit string, ours, theirs float64) {
		fmt.Fprintf(table, "%s\t%.1f %s\t", name, ours, unit)
		if theirs > 0 {
			fmt.Fprintf(table, "%.1f %s\t", theirs, unit)
		}
		if theirs > 0 && ours > 0 {
			fmt.Fprintf(table, "%.1f", theirs/ours)
		}
		fmt.Fprintln(table)
	}
	row("Create to Ready, median", "ms", ours.Median, theirs.Median)
	row("Create to Ready, slowest", "ms", ours.Slowest, theirs.Slowest)
	row(fmt.Sprintf("Memory with %d pods, anonymous", pods), "MiB", ours.Anonymous, theirs.Anonymous)
	row(fmt.Sprintf("Memory with %d pods, PSS", pods), "MiB", ours.PSS, theirs.PSS)
	row(fmt.Sprintf("Reads that a bad release fails in %v", visit), "", ours.FailedReads, theirs.FailedReads)
	row("  and posts", "", ours.FailedPosts, theirs.FailedPosts)
	row("First answer of an idle application, median", "ms", ours.FirstAnswer, theirs.FirstAnswer)
	row("Memory for a sleeping pod, anonymous", "KiB", ours.SleeperMemory, 0)
	row("  and in the kernel", "KiB", ours.SleeperKernel, 0)
	row("Idle CPU in a minute", "ms", ours.IdleCPU, 0)
	row(fmt.Sprintf("  with %d more sleeping pods", sleepers), "ms", ours.SleepersCPU, 0)
	return table.Flush()
}

func measureUpstream(launcher, self, dir string) (r result, err error) {
	home := filepath.Join(dir, "upstream")
	if _, err := run(launcher, "up", home, "--tuned"); err != nil {
		return r, err
	}
	defer func() {
		_, down := run(launcher, "down", home)
		err = errors.Join(err, down)
	}()
	if _, err := run(launcher, "import", home, dir+"/image.tar"); err != nil {
		return r, err
	}
	return resultOf(launcher, "run", home, self, "measure")
}

func measureWherry(dir string) (err error) {
	wherry, data := filepath.Join(dir, "wherry"), "--data-dir="+filepath.Join(dir, "data")
	if _, err := run(wherry, "image", "load", data, dir+"/image.tar"); err != nil {
		return err
	}
	server := exec.Command(wherry, "up", data, "--log-level=warn")
	server.Stderr = os.Stderr
	if err := server.Start(); err != nil {
		return err
	}
	defer func() {
		stopped := errors.Join(server.Process.Signal(syscall.SIGTERM), server.Wait())
		_, reset := run(wherry, "reset", "--yes", data)
		err = errors.Join(err, stopped, reset)
	}()
	kubeconfig := filepath.Join(dir, "data", "kubeconfig")
	for began := time.Now(); syscall.Access(kubeconfig, 0) != nil; time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			return errors.New("wherry up wrote no kubeconfig")
		}
	}
	return measure(kubeconfig, side{idle: measureSleep, ingress: true})
}
