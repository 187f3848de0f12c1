package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/wherry-k8s/wherry/wherrytest"
)

var seeds = flag.Uint64("seeds", 20, "how many seeds the correct operator is tried with")

func newCluster(t *testing.T) *wherrytest.Cluster {
	return wherrytest.New(t, wherrytest.Manifests("config/definition.yaml", "config/rbac.yaml"))
}

// liveOutThreeSites has the operator make three Sites and clear them away, and returns what it got wrong.
func liveOutThreeSites(t *testing.T, c *wherrytest.Cluster, planted bug, options ...wherrytest.ClientOption) error {
	ctrl.SetLogger(logr.Discard())
	manager, err := newManager(c.ClientConfig(options...), ctrl.Options{
		Metrics: metrics.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: new(true)},
	}, planted)
	must(t, err)
	stopped := make(chan error, 1)
	go func() { stopped <- manager.Start(t.Context()) }()
	t.Cleanup(func() { must(t, <-stopped) })
	user, err := client.New(c.RESTConfig(), client.Options{Scheme: manager.GetScheme()})
	must(t, err)

	for _, name := range []string{"blog", "shop", "wiki"} {
		s := site("web:1")
		s.Name, s.Spec.Host = name, name+".example.com"
		must(t, user.Create(t.Context(), s))
	}
	c.SettleAll()
	var sites SiteList
	var jobs batchv1.JobList
	must(t, errors.Join(user.List(t.Context(), &sites), user.List(t.Context(), &jobs)))
	if len(jobs.Items) != 3 {
		return fmt.Errorf("three Sites have %d Jobs", len(jobs.Items))
	}
	if slices.ContainsFunc(sites.Items, func(s Site) bool { return s.Status.Ready != 2 }) {
		return fmt.Errorf("a Site is not ready: %+v", sites.Items)
	}

	must(t, user.DeleteAllOf(t.Context(), &Site{}, client.InNamespace("default")))
	c.SettleAll()
	var listed corev1.ConfigMap
	must(t, errors.Join(user.List(t.Context(), &sites),
		user.Get(t.Context(), client.ObjectKey{Namespace: "default", Name: directory}, &listed)))
	if len(sites.Items)+len(listed.Data) > 0 {
		return fmt.Errorf("%d Sites are left, and the directory still has %d", len(sites.Items), len(listed.Data))
	}
	return nil
}

func TestTheOperatorSurvivesAHostileAPI(t *testing.T) {
	t.Parallel()
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			must(t, liveOutThreeSites(t, newCluster(t), noBug, wherrytest.Hostile(seed)))
		})
	}
}

func TestAHostileAPIFindsWhatAQuietOneDoesNot(t *testing.T) {
	for planted, symptom := range map[bug]string{staleRead: "Jobs", lostFinalizer: "the directory still has", unsafeRepeat: "Jobs"} {
		t.Run(string(planted), func(t *testing.T) {
			err := liveOutThreeSites(t, newCluster(t), planted)
			if err != nil && planted == staleRead { // On a busy machine a cache lags by itself, once in a while.
				err = liveOutThreeSites(t, newCluster(t), planted)
			}
			must(t, err)
			t.Parallel()
			for seed := range uint64(20) {
				if err := liveOutThreeSites(t, newCluster(t), planted, wherrytest.Hostile(seed)); err != nil {
					if t.Logf("seed %d: %v", seed, err); !strings.Contains(err.Error(), symptom) {
						t.Error("that is another failure than the one that was planted")
					}
					return
				}
			}
			t.Error("no seed found it")
		})
	}
}

func TestTheOperatorsRoleFits(t *testing.T) {
	c := newCluster(t)
	must(t, liveOutThreeSites(t, c, noBug, wherrytest.ServiceAccount("default", "operator")))
	// An informer lists only on a server that cannot send it the first objects in its watch.
	unused := []string{"list deployments.apps", "list jobs.batch", "list sites.example.com"}
	if rights := c.Rights("default", "operator"); len(rights.Denied) > 0 || !slices.Equal(rights.Unused, unused) {
		t.Errorf("got %+v", rights)
	}
}
