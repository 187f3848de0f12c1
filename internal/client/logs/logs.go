// Package logs reads the logs of a workload's pods as one, in order of time. A Wherry
// cluster also has those of pods that are gone; any other gives its present pods'.
package logs

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

// A Line is one line of a log. Its text is as the container wrote it, without the newline, and so may hold anything.
type Line struct {
	Time                 time.Time
	Pod, Container, Text string
}

// A Query selects lines.
type Query struct {
	// Kind, in any case, is Pod, Deployment, CronJob, or a kind that owns pods itself. The object need not exist any more.
	Namespace, Kind, Name string
	// Since leaves out older lines, and Tail all but the last so many of the merge. Zero leaves out none.
	Since time.Duration
	Tail  int
	// Follow goes on with new lines, of new pods too, until the context ends.
	Follow bool
	// Missed is told of each log that cannot be read, such as one on a node that is down.
	// If it is nil, Read returns the first such error once it has passed on the other logs.
	Missed func(error)
}

// Read passes the lines that q selects to each, one at a time, and stops at its first error.
// It makes a request for each run of a container, so the client should not limit its rate.
//
// The client is a clientset's CoreV1, since a whole clientset would link every API group's.
func Read(ctx context.Context, client corev1client.CoreV1Interface, q Query, each func(Line) error) error {
	r := newReader(client, q)
	runs, err := r.findRuns(ctx)
	if err != nil {
		return err
	}
	if q.Tail > 0 {
		err = r.tail(ctx, runs, each)
	} else {
		err = r.merge(ctx, runs, each)
	}
	if err == nil && q.Follow {
		err = r.follow(ctx, runs, each)
	}
	return errors.Join(err, r.firstMiss)
}

// reader is the state of one Read.
type reader struct {
	Query
	client corev1client.CoreV1Interface
	since  time.Time
	// owned says, for the ReplicaSets or Jobs that have been looked up, whether they are the workload's.
	owned     map[string]bool
	firstMiss error
}

func newReader(client corev1client.CoreV1Interface, q Query) *reader {
	r := &reader{Query: q, client: client, owned: map[string]bool{}}
	if q.Since > 0 {
		r.since = time.Now().Add(-q.Since)
	}
	return r
}

func isDenial(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) }

// miss deals with a run's log that could not be read. It returns an error if there is no use in going on.
func (r *reader) miss(ctx context.Context, run *run, err error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err == nil:
		return nil
	case isDenial(err):
		return err
	}
	err = fmt.Errorf("cannot read the log of pod %s: %w", run.Pod.Name, err)
	if r.Missed != nil {
		r.Missed(err)
	} else if r.firstMiss == nil {
		r.firstMiss = err
	}
	return nil
}
