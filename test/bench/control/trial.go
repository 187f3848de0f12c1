//go:build linux

package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
)

// figure is one measurement of one side. Less is better.
type figure struct {
	work, unit string
	value      float64
}

// trial is some work on one side, and what it has measured.
type trial struct {
	side
	kubernetes.Interface
	start    starter
	dir      string
	launched time.Time
	figures  []figure
}

// measure does work on a new cluster.
func measure(ctx context.Context, start starter, work func(context.Context, *trial) error) ([]figure, error) {
	dir, err := os.MkdirTemp("", "wherry-bench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	t := &trial{start: start, dir: dir}
	defer t.halt()
	if err = t.launch(ctx); err == nil {
		err = work(ctx, t)
	}
	return t.figures, err
}

func (t *trial) launch(ctx context.Context) (err error) {
	t.launched = time.Now()
	if t.side, err = t.start(ctx, t.dir); err != nil {
		return err
	}
	t.config.QPS, t.config.ContentType = -1, runtime.ContentTypeProtobuf // as kubelets speak
	t.Interface, err = kubernetes.NewForConfig(t.config)
	return err
}

func (t *trial) halt() {
	if t.stop != nil {
		t.stop()
		t.side = side{}
	}
}

func (t *trial) record(work, unit string, value float64) {
	t.figures = append(t.figures, figure{work, unit, value})
}

// profile keeps the server's CPU profile until stop is called, and then its heap's,
// if the flag asks for them. The first comes in pieces, which pprof adds up.
func (t *trial) profile(ctx context.Context, name string) (stop func()) {
	if *profiles == "" {
		return func() {}
	}
	save := func(profile, file string) bool {
		data, err := t.Discovery().RESTClient().Get().AbsPath("/debug/pprof", profile).Param("seconds", "5").DoRaw(ctx)
		if err == nil {
			err = os.WriteFile(filepath.Join(*profiles, name+file), data, 0o644)
		}
		if err != nil {
			log.Print("saving a profile: ", err)
		}
		return err == nil
	}
	wanted, enough := context.WithCancel(ctx)
	var saving sync.WaitGroup
	saving.Go(func() {
		for wanted.Err() == nil && save("profile", fmt.Sprintf("-%d.cpu", time.Now().Unix())) {
		}
	})
	return func() {
		enough()
		saving.Wait()
		save("heap", ".heap")
	}
}
