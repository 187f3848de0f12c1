package testcluster

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/kinds"
)

const (
	// maxListed bounds each part of an explanation, and maxAsked the objects besides workloads that `why` is asked about.
	maxListed, maxAsked = 15, 100
	explainTimeout      = 30 * time.Second
	// explainer is the user whose calls are left out of everything, since they are the cluster's own.
	explainer = "wherry:explainer"
)

func isExplainer(u user.Info) bool { return u.GetName() == explainer }

// Explain says whatever may be why a test has failed. It returns "" if it has nothing to say.
func (c *Cluster) Explain() string {
	ctx, cancel := context.WithTimeout(context.Background(), explainTimeout)
	defer cancel()
	var text strings.Builder
	part := func(title string, lines []string) {
		if len(lines) > 0 {
			fmt.Fprintf(&text, "%s:\n  %s\n", title, strings.Join(lines, "\n  "))
		}
	}
	notReady, err := c.notReadyLines(ctx)
	if err != nil {
		notReady = append(notReady, "cannot tell: "+err.Error())
	}
	part("Not ready", notReady)
	part("Warnings, the latest last", c.warningLines())
	part("Refused requests, the latest last", c.journal.refusalLines())
	part("Hot loops", c.journal.hotLoopLines())
	part(c.faults.lines())
	return terminal.Plain(text.String())
}

func (c *Cluster) notReadyLines(ctx context.Context) (lines []string, err error) {
	config, err := c.configFor(explainer, user.SystemPrivilegedGroup)
	if err != nil {
		return nil, err
	}
	clientIn := func(namespace string) (*ops.Client, error) {
		return ops.New(config, namespace, terminal.New(io.Discard), terminal.New(io.Discard))
	}
	told := map[string]bool{}
	tell := func(object, namespace string, o *ops.Obstacle) {
		if namespace != "" {
			object += " in " + namespace
		}
		if !told[object] && len(told) < maxListed {
			told[object] = true
			lines = append(append(lines, object), o.Lines()...)
		}
	}
	client, err := clientIn("")
	if err != nil {
		return nil, err
	}
	status, err := client.Status(ctx, ops.StatusOptions{AllNamespaces: true})
	if err != nil {
		return nil, err
	}
	for _, p := range status.Problems {
		tell(strings.ToLower(p.Kind)+"/"+p.Name, p.Namespace, p.Obstacle)
	}

	// A status leaves out custom resources, and most of what is stuck in its deletion.
	clients, asked := map[string]*ops.Client{"": client}, 0
	for key, obj := range c.Store.Durable().All() {
		k := c.Registry.Catalog.ByResource(key.Resource)
		if k == nil || !k.Custom() && obj.GetDeletionTimestamp() == nil || asked == maxAsked {
			continue
		}
		asked++
		if clients[key.Namespace] == nil {
			if clients[key.Namespace], err = clientIn(key.Namespace); err != nil {
				return lines, err
			}
		}
		if v, err := clients[key.Namespace].Why(ctx, []string{key.Resource, key.Name}); err == nil && !v.Ready && !v.Unknown() {
			tell(v.Object, key.Namespace, v.Obstacle)
		}
	}
	return lines, nil
}

func (c *Cluster) warningLines() (lines []string) {
	warnings := slices.DeleteFunc(slices.Collect(kinds.Events.List(c.Store.Durable(), "")), func(e *corev1.Event) bool {
		return e.Type != corev1.EventTypeWarning
	})
	slices.SortStableFunc(warnings, func(a, b *corev1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
	for _, e := range warnings[max(len(warnings)-maxListed, 0):] {
		about := e.InvolvedObject
		lines = append(lines, fmt.Sprintf("%s/%s: %s: %s%s", strings.ToLower(about.Kind), about.Name, e.Reason, e.Message,
			times(int(e.Count))))
	}
	return lines
}

// lines returns the faults that calls have met, under a title with the seeds.
func (f *faults) lines() (title string, lines []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	title, lines = "Faults, the latest last", slices.Clone(f.met)
	for _, group := range slices.Sorted(maps.Keys(f.hostile)) {
		title += fmt.Sprintf(", from the seed %d", f.hostile[group].seed)
	}
	if len(f.hostile) > 0 && len(lines) == 0 {
		lines = []string{"none yet"}
	}
	return title, lines
}

// keepVariable may say how long a failed test's cluster stays up.
const keepVariable = "WHERRY_KEEP"

// KeepFor returns its value, or zero.
func KeepFor() (time.Duration, error) {
	text := os.Getenv(keepVariable)
	d, err := time.ParseDuration(text)
	if text != "" && (err != nil || d < 0) {
		return 0, fmt.Errorf("%s must be a time such as 10m, and is %q", keepVariable, text)
	}
	return d, nil
}
