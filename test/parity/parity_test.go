package parity

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/restmapper"

	"github.com/wherry-k8s/wherry"
	"github.com/wherry-k8s/wherry/test/upstream"
)

var (
	live   = flag.Bool("upstream", false, "ask upstream, and not the golden files")
	update = flag.Bool("update", false, "with -upstream, rewrite the golden files")
	quick  = flag.Bool("quick", false, "with -upstream, try one corruption of each field and not all")
	only   = flag.String("only", "", "try only the corruptions whose names match this expression")
	seed   = flag.Int("seed", 1, "choose the one corruption of each field; the golden files are for 1")
	words  = flag.Bool("words", false, "with -upstream, also list the refusals that differ only in their words")
)

// gates are on by default in the version that Wherry follows, and off in 1.34.
const gates = "ContainerRestartRules=true,DeploymentReplicaSetTerminatingReplicas=true,EnvFiles=true,HostnameOverride=true," +
	"HPAConfigurableTolerance=true,HPAScaleToZero=true,ImageVolume=true,MaxUnavailableStatefulSet=true," +
	"MutableCSINodeAllocatableCount=true,RelaxedServiceNameValidation=true,StrictIPCIDRValidation=true"

// A comparison is Wherry and, with -upstream, the other side.
type comparison struct {
	ours, theirs *server
	mapper       meta.RESTMapper

	asWritten, corrupted, worded tally
}

type tally struct{ same, all int }

func (t *tally) add(same bool) {
	t.all++
	if same {
		t.same++
	}
}

func (t tally) percent() float64 { return 100 * float64(t.same) / float64(max(t.all, 1)) }
func (t tally) String() string   { return fmt.Sprintf("%d of %d (%.2f%%)", t.same, t.all, t.percent()) }

// start starts both sides. flags are for upstream.
func start(t *testing.T, flags ...string) *comparison {
	cluster, err := wherry.Start(t.Context(), wherry.Config{Controllers: []string{"none"}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := cluster.Close(); err != nil {
			t.Error(err)
		}
	})
	groups, err := restmapper.GetAPIGroupResources(discovery.NewDiscoveryClientForConfigOrDie(cluster.RESTConfig()))
	if err != nil {
		t.Fatal(err)
	}
	c := &comparison{ours: connect(t, cluster.RESTConfig()), mapper: restmapper.NewDiscoveryRESTMapper(groups)}
	// Upstream has no default classes.
	for _, classes := range []string{"/apis/storage.k8s.io/v1/storageclasses", "/apis/networking.k8s.io/v1/ingressclasses"} {
		code, body, err := c.ours.send(t.Context(), request{method: http.MethodDelete, path: classes})
		if err != nil || code != http.StatusOK {
			t.Fatalf("deleting %s: %v %s", classes, err, body)
		}
	}
	if *live {
		theirs, err := upstream.Start(t.Context(), upstream.Options{
			Dir:            t.TempDir(),
			APIServerFlags: append([]string{"--feature-gates=" + gates, "--enable-priority-and-fairness=false"}, flags...),
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(theirs.Close)
		c.theirs = connect(t, theirs.Config)
	}
	return c
}

func TestParity(t *testing.T) {
	c := start(t)
	t.Run("discovery", func(t *testing.T) { c.compareDiscovery(t) })
	t.Run("own", func(t *testing.T) { c.compareFolder(t, "testdata", true) })
	if folder := os.Getenv("WHERRY_MANIFESTS"); *live && folder != "" {
		t.Run("extra", func(t *testing.T) { c.compareFolder(t, folder, false) })
	}
}

func (c *comparison) compareFolder(t *testing.T, folder string, own bool) {
	files, err := filepath.Glob(filepath.Join(folder, "*.yaml"))
	if err != nil || len(files) == 0 {
		t.Fatalf("no manifests in %s: %v", folder, err)
	}
	c.asWritten, c.corrupted, c.worded = tally{}, tally{}, tally{}
	for _, file := range files {
		name := strings.TrimSuffix(filepath.Base(file), ".yaml")
		t.Run(name, func(t *testing.T) {
			golden := &golden{}
			if own {
				golden = openGolden(t, name)
			}
			s := &script{
				T: t, mapper: c.mapper, custom: meta.NewDefaultRESTMapper(nil), upstream: c.theirs, namespace: name,
				try: func(trials ...trial) verdict { return c.try(t, golden, trials) },
			}
			s.play(file)
		})
	}
	if !*live {
		return
	}
	t.Logf("the same as upstream: %v as written, %v corrupted; refusals in the same words: %v", c.asWritten, c.corrupted, c.worded)
	if c.asWritten.percent() < 99 || c.corrupted.all > 0 && c.corrupted.percent() < 97 {
		t.Error("parity is below 99% as written, or 97% corrupted")
	}
}

// try sends trials to both sides, several at a time, and returns Wherry's first verdict.
func (c *comparison) try(t *testing.T, golden *golden, trials []trial) verdict {
	wanted := regexp.MustCompile(*only)
	trials = slices.DeleteFunc(trials, func(tr trial) bool {
		return tr.corrupt && (!wanted.MatchString(tr.id) || !tr.golden && (*quick || !*live))
	})
	if len(trials) == 0 {
		return verdict{}
	}
	ours, theirs := make([]verdict, len(trials)), make([]verdict, len(trials))
	group, ctx := errgroup.WithContext(t.Context())
	group.SetLimit(8)
	for i, tr := range trials {
		group.Go(func() (err error) {
			if ours[i], err = c.ours.ask(ctx, tr.request); err != nil || !*live {
				return wrap(tr.id, err)
			}
			if theirs[i], err = c.theirs.ask(ctx, tr.request); err != nil && strings.Contains(err.Error(), "INTERNAL_ERROR") {
				theirs[i], err = verdict{code: http.StatusInternalServerError, words: []string{"panic"}}, nil
			}
			return wrap(tr.id+", upstream", err)
		})
	}
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
	for i, tr := range trials {
		switch {
		case tr.id == "":
		case *live:
			c.score(t, tr, ours[i], theirs[i])
			if tr.golden {
				golden.record(tr.id, ours[i].String(), theirs[i].String())
			}
		default:
			golden.check(t, tr.id, ours[i].String(), ours[i].words)
		}
	}
	return ours[0]
}

func (c *comparison) score(t *testing.T, tr trial, ours, theirs verdict) {
	same := ours.String() == theirs.String()
	if tr.corrupt {
		c.corrupted.add(same)
	} else {
		c.asWritten.add(same)
	}
	switch {
	case same && ours.object == nil:
		c.worded.add(slices.Equal(ours.words, theirs.words))
		if *words && !slices.Equal(ours.words, theirs.words) {
			t.Logf("WORDS %s\nupstream: %.600q\nwherry:   %.600q", tr.id, theirs.words, ours.words)
		}
	case same:
	case ours.object != nil && theirs.object != nil:
		t.Logf("DIFFERS %s (-upstream +wherry)\n%s", tr.id, changedLines(cmp.Diff(theirs.object, ours.object)))
	default:
		t.Logf("DIFFERS %s\nupstream: %d %.300q\nwherry:   %d %.300q", tr.id, theirs.code, theirs.words, ours.code, ours.words)
	}
}

func changedLines(diff string) string {
	lines := slices.DeleteFunc(strings.Split(diff, "\n"), func(l string) bool {
		return !strings.HasPrefix(l, "-") && !strings.HasPrefix(l, "+")
	})
	return strings.Join(lines, "\n")
}

func wrap(what string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}
