package ops

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/client/manifest"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

// DeployOptions are the choices of Deploy.
type DeployOptions struct {
	// Timeout bounds the rollouts. 0 is no bound.
	Timeout time.Duration
	// Settle is how long new pods must stay up. Nil leaves it to each workload.
	Settle *time.Duration
	// OneNamespace refuses objects that name another namespace than the client's.
	OneNamespace       bool
	NoRollback, DryRun bool
	// Canary has the Deployments' rollouts judged by their requests.
	Canary bool
	// Origin, unless it is nil, has what is deployed recorded. Prunes, which needs that, is
	// asked by its labels whether to delete each object of an earlier deploy that this one lacks.
	Origin *Origin
	Prunes func(labels map[string]string) bool
}

// A deployRun is one run of Deploy.
type deployRun struct {
	*Client
	DeployOptions
	items []*item
	// applied counts the items that have been, and workloads holds those of them that are followed.
	applied       int
	workloads     []ref
	announced     map[string]bool // as in followOptions
	set           *applySet       // nil if no record is kept
	recorded      bool
	changedConfig []*item
	// rolled holds the workloads that this run created or gave a new template.
	rolled map[string]bool
	// addedMinReady holds those to which it added minReadySeconds for the length of the rollout.
	addedMinReady map[string]bool
	// lostBefore is as in followOptions.
	lostBefore map[string]string
}

// Deploy checks objects, applies them and follows their rollouts. If one fails, the
// workloads that were changed go back to their last good revisions.
func (c *Client) Deploy(ctx context.Context, objects []manifest.Object, o DeployOptions) error {
	if len(objects) == 0 {
		return errors.New("there are no objects to deploy")
	}
	items, err := c.resolve(ctx, objects, o.OneNamespace)
	if err == nil && o.Canary {
		err = c.askForCanary(ctx, items)
	}
	if err == nil {
		err = c.check(ctx, items, items)
	}
	d := &deployRun{
		Client: c, DeployOptions: o, items: items,
		rolled: map[string]bool{}, addedMinReady: map[string]bool{}, lostBefore: map[string]string{}, announced: map[string]bool{},
	}
	var groups [][]*item
	if err == nil {
		groups, err = waves(items)
	}
	if err == nil {
		err = d.joinSet(ctx, items)
	}
	if err != nil {
		return fmt.Errorf("%w\nNothing was applied.", err)
	}
	c.warnOfServices(ctx, items)
	items = slices.Concat(groups...)
	if o.DryRun {
		for _, it := range items {
			c.reportWrite(true, "%s %s", it.ref, it.change())
		}
		return d.prune(ctx, items)
	}
	for i, wave := range groups {
		first := len(d.workloads)
		if err := d.applyAll(ctx, items, len(wave)); err != nil {
			return d.giveUp(ctx, err, nil)
		}
		if i < len(groups)-1 {
			if err := d.awaitWave(ctx, first, items[d.applied:]); err != nil {
				return err
			}
		}
	}
	if err := d.finish(ctx); err != nil {
		return err
	}
	c.warnOfTakenPorts(ctx, items)
	return d.prune(ctx, items)
}

// applyAll applies the next n of the items.
func (d *deployRun) applyAll(ctx context.Context, items []*item, n int) error {
	for range n {
		it := items[d.applied]
		err := d.awaitCRDs(ctx, items, d.applied)
		if err == nil && d.set != nil && !d.recorded && !it.kind.is("", "Namespace") {
			d.recorded = true
			err = d.excuseRecord(d.saveSet(ctx, d.set))
		}
		if err == nil {
			err = it.locate(d.apply(ctx, it))
		}
		if err != nil {
			return fmt.Errorf("%w\nOnly %d of %s were applied.", err, d.applied, terminal.Count(len(items), "object"))
		}
		d.applied++
	}
	return nil
}

// awaitWave follows the workloads from the first on, for which the rest of the items wait.
func (d *deployRun) awaitWave(ctx context.Context, first int, rest []*item) error {
	options := followOptions{timeout: d.Timeout, lostBefore: d.lostBefore, announced: d.announced}
	rollouts, err := d.follow(ctx, options, d.workloads[first:]...)
	if err == nil { // A Job is over, and its time to live may end before the rest is.
		d.workloads = slices.DeleteFunc(d.workloads, func(r ref) bool { return r.kind.is("batch", "Job") })
		return nil
	}
	var held []string
	for _, it := range rest {
		if it.kind.runsPods() {
			held = append(held, it.ref.String())
		}
	}
	if len(held) > 0 && ctx.Err() == nil {
		err = fmt.Errorf("%w\nNot applied, since they come after it: %s.", err, strings.Join(held, ", "))
	}
	if failedForGood(rollouts) {
		return d.giveUp(ctx, err, rollouts)
	}
	return waitLonger(err)
}

func failedForGood(rollouts []*rollout) bool {
	return slices.ContainsFunc(rollouts, func(r *rollout) bool { return r.failed && !r.slowJob() })
}

func waitLonger(err error) error {
	if stalled(err) {
		return fmt.Errorf("%w\nNothing was rolled back. Run the command again to wait longer.", err)
	}
	return err
}

// finish follows every rollout to its end, and records how it went.
func (d *deployRun) finish(ctx context.Context) error {
	options := followOptions{timeout: d.Timeout, settle: d.settle, lostBefore: d.lostBefore, announced: d.announced}
	rollouts, err := d.follow(ctx, options, d.workloads...)
	if failedForGood(rollouts) {
		return d.giveUp(ctx, err, rollouts)
	}
	err = waitLonger(err)
	for _, r := range rollouts {
		if !r.over {
			continue
		}
		if r.current != nil && r.current.tally().ready > 0 {
			d.record(ctx, r.current, completed)
		}
		err = errors.Join(err, d.removeMinReady(ctx, r.ref))
	}
	if err == nil {
		d.warnOfFailingRequests(ctx)
	}
	return err
}

func (r ref) id() string { return r.namespace + "/" + r.String() }

// change says what applying the item does, in kubectl's words.
func (it *item) change() string {
	if it.live == nil {
		return "created"
	} else if it.replace {
		return "replaced"
	}
	before, after := it.live.DeepCopy(), it.result.DeepCopy()
	if after == nil {
		return "configured"
	}
	for _, obj := range []*object{before, after} {
		stripServerFields(obj)
		stripAnnotations(obj)
		leaveSet(obj)
	}
	if equality.Semantic.DeepEqual(before, after) {
		return "unchanged"
	}
	return "configured"
}

// awaitCRDs acts once the last CRD has been applied, before items[next]:
// it waits for the new kinds, and checks their objects, which could not be done earlier.
func (d *deployRun) awaitCRDs(ctx context.Context, items []*item, next int) error {
	if next == 0 || !isCRD(items[next-1].Unstructured) || isCRD(items[next].Unstructured) {
		return nil
	}
	ctx, cancel := withTimeout(ctx, d.Timeout)
	defer cancel()
	for _, it := range items[:next] {
		if !isCRD(it.Unstructured) {
			continue
		}
		established := func(crd *anyObject) (bool, error) {
			return crd != nil && crd.isTrue("Established"), nil
		}
		if err := until(ctx, d.at(it.ref), it.name, established); err != nil {
			return fmt.Errorf("%s is not established: %w", it.ref, err)
		}
	}
	late := slices.DeleteFunc(slices.Clone(items), func(it *item) bool { return !it.awaitsCRD })
	for _, it := range late {
		it.awaitsCRD = false
	}
	return d.check(ctx, late, items)
}

func (d *deployRun) apply(ctx context.Context, it *item) (err error) {
	var before *state
	if it.replace {
		if err = d.removeAndWait(ctx, it.ref, it.live); err != nil {
			return err
		}
	} else if it.live != nil {
		err = d.adoptFields(ctx, it.ref)
		if err == nil && it.kind.hasRevisions() {
			before, err = d.stateOf(ctx, it.ref)
		}
		if err != nil {
			return err
		}
	}
	if err = d.addMinReady(it, before); err != nil {
		return err
	}
	if err = d.send(ctx, it, false); err != nil {
		return err
	}
	d.out.Say("%s %s", it.ref, it.change())
	if err = d.joinLate(ctx, it); err != nil {
		return err
	}
	if it.changedConfig() {
		d.changedConfig = append(d.changedConfig, it)
	}
	if !it.kind.runsPods() {
		return nil
	}
	after := as[workload](it.result)
	if before != nil && before.Generation != after.Generation && before.currentWorks() {
		d.record(ctx, before.current, completed)
	}
	rolled := it.live == nil || it.changesPods()
	switch {
	case after.Spec.Paused:
		d.warning("%s is paused, and will not roll out until it is resumed", it.ref)
		return nil
	case after.Spec.Suspend:
		d.warning("%s is suspended, and is not waited for", it.ref)
		return nil
	case ptr.Deref(after.Spec.TTLSecondsAfterFinished, 1) == 0:
		d.warning("%s is deleted the moment it ends, and is not waited for", it.ref)
		return nil
	case rolled && it.live != nil && !it.replace && (!it.kind.hasRevisions() || after.Spec.UpdateStrategy.Type == "OnDelete"):
		d.warning("%s does not replace its pods when its template changes: those that run now stay as they are", it.ref)
	}
	d.workloads = append(d.workloads, it.ref)
	d.rolled[it.id()], d.lostBefore[it.id()] = rolled, after.lostTrial()
	return nil
}
